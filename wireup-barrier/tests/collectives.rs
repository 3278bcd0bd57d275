//! Whole groups, with messages delivered in any order.

// Only the library has to be pure.
#![allow(clippy::disallowed_types)]

use std::collections::HashSet;

use proptest::prelude::*;
use wireup_barrier::{Allgather, Barrier, Broadcast, Bytes, Error, Outgoing};

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    ranks: Vec<Barrier>,
    entered: Vec<u64>,
    /// From, to and number.
    in_flight: Vec<(u32, u32, u64)>,
    sent: u64,
}

impl World {
    fn new(size: u32) -> World {
        let ranks = (0..size).map(|rank| Barrier::new(rank, size).unwrap()).collect();
        World { ranks, entered: vec![0; size as usize], in_flight: Vec::new(), sent: 0 }
    }

    fn may_enter(&self, rounds: u64) -> Vec<usize> {
        (0..self.ranks.len())
            .filter(|&r| self.entered[r] == self.ranks[r].passed() && self.entered[r] < rounds)
            .collect()
    }

    fn choices(&self, rounds: u64) -> usize {
        self.in_flight.len() + self.may_enter(rounds).len()
    }

    fn step(&mut self, choice: usize, rounds: u64) {
        let rank = if choice < self.in_flight.len() {
            let (from, to, number) = self.in_flight.remove(choice);
            self.ranks[to as usize].handle_signal(from, number).unwrap();
            to as usize
        } else {
            let rank = self.may_enter(rounds)[choice - self.in_flight.len()];
            self.entered[rank] = self.ranks[rank].enter().unwrap();
            rank
        };
        while let Some(signal) = self.ranks[rank].poll_signal() {
            assert!((rank as u32 ^ signal.to).is_power_of_two());
            self.in_flight.push((rank as u32, signal.to, signal.number));
            self.sent += 1;
        }
        self.in_flight.sort_unstable();
        assert!(self.entered.iter().all(|&entered| entered >= self.ranks[rank].passed()), "rank {rank} left early");
    }

    fn assert_finished(&self, rounds: u64) {
        assert!(self.ranks.iter().all(|rank| rank.passed() == rounds && rank.awaited().len() == 0));
        assert_eq!(self.sent, rounds * 2 * (self.ranks.len() as u64 - 1));
    }
}

#[test]
fn barriers_hold_in_every_order_up_to_eight_ranks() {
    for size in 1..=8 {
        let (mut seen, mut open) = (HashSet::new(), vec![World::new(size)]);
        while let Some(world) = open.pop() {
            if world.choices(3) == 0 {
                world.assert_finished(3);
            }
            for choice in 0..world.choices(3) {
                let mut next = world.clone();
                next.step(choice, 3);
                if seen.insert(next.clone()) {
                    open.push(next);
                }
            }
        }
    }
}

#[test]
fn a_barrier_takes_logarithmically_many_steps() {
    for (size, most) in [(1, 0), (2, 1), (3, 3), (8, 5), (100, 13), (100_000, 33)] {
        let mut ranks: Vec<_> = (0..size).map(|rank| Barrier::new(rank, size).unwrap()).collect();
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.enter(), Ok(1)));
        for _ in 0..=most {
            assert!(size == 1 || ranks.iter().any(|rank| rank.passed() == 0));
            let mut wave = Vec::new();
            for (from, rank) in (0..).zip(&mut ranks) {
                wave.extend(std::iter::from_fn(|| rank.poll_signal()).map(|signal| (from, signal)));
            }
            for (from, signal) in wave {
                ranks[signal.to as usize].handle_signal(from, signal.number).unwrap();
            }
            if ranks.iter().all(|rank| rank.passed() == 1) {
                break;
            }
        }
        assert!(ranks.iter().all(|rank| rank.passed() == 1), "{size} ranks need more than {most} steps");
    }
}

#[test]
fn wrong_calls_and_signals_change_nothing() {
    assert_eq!(Barrier::new(0, 0), Err(Error::NoSuchRank { rank: 0, size: 0 }));
    assert_eq!(Broadcast::new(0, 2, 2, ""), Err(Error::NoSuchRank { rank: 2, size: 2 }));
    let mut barrier = Barrier::new(2, 8).unwrap();
    barrier.enter().unwrap();
    let before = barrier.clone();
    assert_eq!(barrier.enter(), Err(Error::StillInside));
    // A stranger, itself, a release before its time, and a child in the wrong barrier.
    for (from, number) in [(5, 1), (2, 1), (u32::MAX, 1), (0, 1), (3, 0), (3, 2), (3, u64::MAX)] {
        assert_eq!(barrier.handle_signal(from, number), Err(Error::Unexpected { from }));
    }
    assert_eq!(barrier, before);
    barrier.handle_signal(3, 1).unwrap();
    assert_eq!(barrier.handle_signal(3, 1), Err(Error::Unexpected { from: 3 }));
    assert_eq!(barrier.awaited().collect::<Vec<_>>(), [0]);
}

#[test]
fn malformed_tables_are_refused() {
    let mut gather = Allgather::new(0, 2, b"mine").unwrap();
    let before = gather.clone();
    for table in [&[][..], &[1, 0, 0], &[0xff; 8], &[2, 0, 0, 0, 0, 0, 0, 0, 7], &[0; 9], &[0; 16]] {
        assert_eq!(gather.handle_message(1, Bytes::copy_from_slice(table)), Err(Error::Malformed { from: 1 }));
    }
    assert_eq!(gather, before);
}

/// Delivers until nothing is left, picking by `order`, and says how many messages there were.
fn deliver<M>(
    ranks: &mut [M],
    order: &[usize],
    poll: fn(&mut M) -> Option<Outgoing>,
    handle: fn(&mut M, u32, Bytes) -> Result<(), Error>,
) -> usize {
    let mut in_flight = Vec::new();
    for (from, rank) in (0..).zip(&mut *ranks) {
        in_flight.extend(std::iter::from_fn(|| poll(rank)).map(|message| (from, message)));
    }
    let mut count = 0;
    while !in_flight.is_empty() {
        let (from, Outgoing { to, bytes, .. }) = in_flight.swap_remove(order[count % order.len()] % in_flight.len());
        assert!(u32::is_power_of_two(from ^ to));
        handle(&mut ranks[to as usize], from, bytes).unwrap();
        in_flight.extend(std::iter::from_fn(|| poll(&mut ranks[to as usize])).map(|message| (to, message)));
        count += 1;
    }
    count
}

#[test]
fn a_broadcast_reaches_everyone_from_every_root() {
    for size in 1..=70 {
        for root in 0..size {
            let part = |rank: u32| Broadcast::new(rank, size, root, rank.to_string()).unwrap();
            let mut ranks: Vec<_> = (0..size).map(part).collect();
            let count = deliver(&mut ranks, &[0, 5], Broadcast::poll_message, Broadcast::handle_message);
            assert_eq!(count, size as usize - 1);
            assert!(ranks.iter().all(|rank| rank.output().unwrap() == &root.to_string()));
        }
    }
}

proptest! {
    #[test]
    fn barriers_hold_at_any_size(size in 1..70u32, order in prop::collection::vec(any::<usize>(), 1..50)) {
        let mut world = World::new(size);
        for pick in order.iter().cycle() {
            match world.choices(2) {
                0 => break,
                choices => world.step(pick % choices, 2),
            }
        }
        world.assert_finished(2);
    }

    #[test]
    fn an_allgather_gives_everyone_every_part(
        parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 1..70),
        order in prop::collection::vec(any::<usize>(), 1..50),
    ) {
        let size = parts.len() as u32;
        let mut ranks: Vec<_> = (0..).zip(&parts).map(|(rank, part)| Allgather::new(rank, size, part).unwrap()).collect();
        let count = deliver(&mut ranks, &order, Allgather::poll_message, Allgather::handle_message);
        prop_assert_eq!(count, 2 * (parts.len() - 1));
        for rank in &ranks {
            prop_assert_eq!(&rank.output().unwrap(), &parts);
        }
    }

    #[test]
    fn the_largest_groups_do_not_overflow(below in 0..5u32, rank in any::<u32>(), root in any::<u32>()) {
        let size = u32::MAX - below;
        for rank in [0, 1 << 31, size - 1, rank % size] {
            let mut gather = Allgather::new(rank, size, b"").unwrap();
            prop_assert!(gather.poll_message().is_none_or(|message| message.to < size));
            for from in gather.awaited() {
                prop_assert!(from < size && gather.handle_message(from, Bytes::new()).is_err());
            }
            prop_assert!(Broadcast::new(rank, size, root % size, "").unwrap().awaited().all(|from| from < size));
        }
    }
}
