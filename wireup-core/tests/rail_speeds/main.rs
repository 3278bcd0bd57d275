//! Which rails the traffic takes when their speeds differ, change or are equal. Time is virtual, so runs repeat exactly.

mod wire;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use wireup_core::{Completion, Config, ConnectionId, Endpoint, Payload, RailState, Tag};

use self::wire::{End, Wire};

const STEP: Duration = Duration::from_micros(100);
const SMALL: usize = 16 << 10;

struct Pair {
    wire: Rc<RefCell<Wire>>,
    ends: [Endpoint<End>; 2],
    connections: [ConnectionId; 2],
    noise: Payload,
    /// A rail is reset in one step of so many.
    resets: Option<(fastrand::Rng, u32)>,
}

fn step(wire: &RefCell<Wire>, ends: &mut [Endpoint<End>; 2]) {
    let now = wire.borrow().now + STEP;
    assert!(now < wireup_core::Time::ZERO + Duration::from_secs(60), "the traffic has stalled");
    wire.borrow_mut().now = now;
    ends.iter_mut().for_each(Endpoint::poll);
}

impl Pair {
    fn new(rates: &[u64]) -> Pair {
        let wire = Rc::new(RefCell::new(Wire::default()));
        wire.borrow_mut().rates = rates.to_vec();
        wire.borrow_mut().sent = vec![0; rates.len()];
        let mut ends = [0, 1].map(|side| Endpoint::new(End::new(&wire, side), Config::default()).unwrap());
        let (listener, address) = ends[1].listen().unwrap();
        let near = ends[0].connect(&address).unwrap();
        while ends[0].rails(near).iter().filter(|rail| rail.state == RailState::Ready).count() < rates.len() {
            step(&wire, &mut ends);
        }
        (0..20).for_each(|_| step(&wire, &mut ends));
        let (connections, mut noise) = ([near, ends[1].accept(listener).unwrap().unwrap()], vec![0; 2 << 20]);
        fastrand::Rng::with_seed(1).fill(&mut noise);
        Pair { wire, ends, connections, noise: noise.into(), resets: None }
    }

    /// Sends and checks `count` messages, with `window` under way. Gives each rail's bytes, in percent of theirs.
    fn send(&mut self, len: usize, count: usize, window: usize) -> Vec<usize> {
        self.wire.borrow_mut().sent.fill(0);
        let (mut payloads, mut posted) = ((0..count).map(|at| self.noise.slice(at..at + len)), VecDeque::new());
        loop {
            for payload in payloads.by_ref().take(window - posted.len()) {
                self.ends[0].post_send(self.connections[0], Tag(0), payload.clone());
                posted.push_back((self.ends[1].post_recv(self.connections[1], Tag(0), None), payload));
            }
            if posted.is_empty() {
                return self.wire.borrow().sent.iter().map(|bytes| 100 * bytes / (len * count)).collect();
            }
            step(&self.wire, &mut self.ends);
            if let Some((rng, odds)) = &mut self.resets
                && rng.u32(..*odds) == 0
            {
                let rail = rng.usize(..self.wire.borrow().rates.len());
                self.wire.borrow_mut().reset(rail);
            }
            while let Some((_, completion)) = self.ends[0].next_completion() {
                assert!(matches!(completion, Completion::Sent(_)), "{completion:?}");
            }
            while let Some(completion) = posted.front().and_then(|&(op, _)| self.ends[1].take(op)) {
                let (_, payload) = posted.pop_front().unwrap();
                assert!(matches!(completion, Completion::Received(message) if message.payload()[..] == payload[..]));
            }
        }
    }

    fn failures(&self) -> u32 {
        (0..2).flat_map(|side| self.ends[side].rails(self.connections[side])).map(|rail| rail.failures).sum()
    }
}

#[test]
fn small_messages_move_to_the_fastest_rail_wherever_it_is() {
    for rates in [[50, 1000, 50], [2, 500, 1000], [500, 1000, 2], [1000, 50, 500], [10_000, 25_000, 400]] {
        for window in [1, 64] {
            let mut pair = Pair::new(&rates);
            pair.send(SMALL, 256, window);
            let shares = pair.send(SMALL, 128, window);
            let fastest = (0..3).max_by_key(|&rail| rates[rail]).unwrap();
            // A lone message is raced only for a gain that is well above the noise of a real host.
            let is_close = window == 1 && rates.iter().filter(|&&rate| rate >= 500).count() > 1 || rates[0] > 1000;
            let used = (0..3).filter(|&rail| shares[rail] > 50).collect::<Vec<_>>();
            assert!(
                used == [fastest] || is_close && used.len() == 1 && rates[used[0]] >= 500,
                "{rates:?} {window}: {shares:?}"
            );
            assert_eq!(pair.failures(), 0, "a slow rail is not a dead one");
        }
    }
}

#[test]
fn among_equal_rails_small_messages_stay_where_they_are() {
    for (len, count, window) in [(SMALL, 1024, 64), (SMALL, 1024, 1), (1024, 4096, 1)] {
        let mut pair = Pair::new(&[100; 3]);
        let shares = pair.send(len, count, window);
        assert!(shares[0] >= 100 && shares[1] < 15 && shares[2] < 15, "{len} {window}: {shares:?}");
    }
}

#[test]
fn small_messages_leave_a_rail_that_becomes_slow() {
    let mut pair = Pair::new(&[1000, 1000]);
    pair.send(SMALL, 512, 64);
    pair.wire.borrow_mut().rates[0] = 50;
    pair.send(SMALL, 768, 64);
    assert_eq!(pair.send(SMALL, 128, 64), [0, 100]);
}

#[test]
fn lone_large_messages_do_not_wait_for_a_slow_rail_until_it_recovers() {
    for (rates, slow) in [([50, 1000], 0), ([1000, 50], 1)] {
        let mut pair = Pair::new(&rates);
        pair.send(256 << 10, 8, 1);
        let shares = pair.send(256 << 10, 64, 1);
        assert!(shares[slow] < 2, "{shares:?}");
        pair.wire.borrow_mut().rates[slow] = 1000;
        (0..40).for_each(|_| {
            (0..2000).for_each(|_| step(&pair.wire, &mut pair.ends));
            pair.send(256 << 10, 1, 1);
        });
        let shares = pair.send(256 << 10, 16, 1);
        assert!(shares[slow] > 30, "{shares:?}");
    }
}

#[test]
fn nothing_is_lost_or_repeated_when_rails_are_reset_during_races() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::new(&[(); 3].map(|()| [50, 400, 1000][rng.usize(..3)]));
        pair.resets = Some((rng.fork(), rng.u32(30..150)));
        for _ in 0..4 {
            pair.send([3000, SMALL, 30_000, 100_000][rng.usize(..4)], 64, [1, 8, 64][rng.usize(..3)]);
        }
        assert!(pair.failures() > 0, "seed {seed} reset nothing");
    }
}

#[test]
fn a_slow_rail_is_not_taken_for_dead_while_it_works_off_a_race() {
    let mut pair = Pair::new(&[1000, 1]);
    pair.send(SMALL, 60, 64);
    // Nothing acknowledges this, so all rails are pinged soon.
    pair.send(8, 1, 1);
    (0..30_000).for_each(|_| step(&pair.wire, &mut pair.ends));
    assert_eq!(pair.failures(), 0);
}
