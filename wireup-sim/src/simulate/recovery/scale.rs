//! How long a very large group takes to recover: the production [`Agreement`] and [`Barrier`], in a model of costs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::time::Duration;

use wireup_barrier::Barrier;
use wireup_core::{Rank, RankSet};
use wireup_job::{Agreement, AgreementAction, JobConfig, Note, Rules, Verdict, Wish};

const LATENCY: Duration = Duration::from_micros(50);
/// What a process spends on one connection, and on sending or receiving one message.
const WORK: Duration = Duration::from_micros(10);
/// A link takes TCP's round trip and the handshake's before its first message leaves.
const LINKING: Duration = Duration::from_micros(4 * 50 + 4 * 10);

enum Input {
    Note(u32, Note),
    /// From a rank of the new generation.
    Signal(u32),
    Gone(RankSet),
}

#[derive(Default)]
struct Wires {
    due: BinaryHeap<Reverse<(Duration, u64, u32)>>,
    inputs: HashMap<u64, Input>,
    sent: u64,
    /// When each link is up. None is at first, so the figure holds for a group that has used few.
    links: HashMap<(u32, u32), Duration>,
}

impl Wires {
    fn put(&mut self, at: Duration, to: u32, input: Input) {
        self.sent += 1;
        self.due.push(Reverse((at, self.sent, to)));
        self.inputs.insert(self.sent, input);
    }

    fn send(&mut self, now: &mut Duration, from: u32, to: u32, input: Input) {
        let up = *self.links.entry((from.min(to), from.max(to))).or_insert_with(|| {
            *now += WORK;
            *now + LINKING
        });
        *now += WORK;
        self.put(up.max(*now) + LATENCY, to, input);
    }
}

/// From when all know that `deaths` ranks have died, rank 0 among them, until all have passed a barrier in the next
/// generation. The rank that would decide dies too, as the others report to it, which they hear of after `alarm`.
pub fn recover(size: u32, deaths: u32, alarm: Duration) -> Result<Duration, String> {
    let first: RankSet = (0..deaths).map(|nth| Rank(nth * (size / deaths))).collect();
    let (rules, mut all_dead) = (Rules { fanout: JobConfig::new(None, size).fanout, quorum: None }, first.clone());
    all_dead.insert(Rank(1));
    let survivors: Vec<Rank> = all_dead.complement(size).iter().collect();
    let mut ranks: BTreeMap<u32, (Duration, Agreement, Barrier)> = BTreeMap::new();
    let mut wires = Wires::default();
    for (new, &old) in (0..).zip(&survivors) {
        let barrier = Barrier::new(new, survivors.len() as u32).map_err(|error| error.to_string())?;
        ranks.insert(old.0, (Duration::ZERO, Agreement::new(old, size, rules), barrier));
        wires.put(Duration::ZERO, old.0, Input::Gone(first.clone()));
        wires.put(alarm, old.0, Input::Gone(all_dead.clone()));
    }
    while let Some(Reverse((at, number, me))) = wires.due.pop() {
        let (Some(input), Some((now, agreement, barrier))) = (wires.inputs.remove(&number), ranks.get_mut(&me)) else {
            continue;
        };
        *now = at.max(*now) + WORK;
        match input {
            Input::Note(from, note) => agreement.handle_note(Rank(from), note),
            Input::Signal(from) => barrier.handle_signal(from, 1).map_err(|error| error.to_string())?,
            Input::Gone(gone) => {
                agreement.handle_gone(&gone, &RankSet::new());
                agreement.enter(Wish::Successor(None));
            }
        }
        while let Some(action) = agreement.poll_action() {
            match action {
                AgreementAction::Send(to, note) => wires.send(now, me, to.0, Input::Note(me, note)),
                AgreementAction::Decided(Verdict::Successor { gone, .. }) if gone == all_dead => _ = barrier.enter(),
                AgreementAction::Decided(other) => return Err(format!("rank {me} has decided {other:?}")),
            }
        }
        while let Some(signal) = barrier.poll_signal() {
            let new = survivors.partition_point(|old| old.0 < me) as u32;
            wires.send(now, me, survivors[signal.to as usize].0, Input::Signal(new));
        }
    }
    let passed = ranks.values().map(|rank| (rank.2.passed() == 1).then_some(rank.0)).collect::<Option<Vec<_>>>();
    passed.and_then(|times| times.into_iter().max()).ok_or("a survivor has not recovered".into())
}

#[test]
fn every_survivor_recovers_whenever_the_second_death_is_heard_of() {
    for (size, alarm_micros) in [(20, 1), (1000, 300), (1000, 50_000), (10_000, 5000)] {
        let alarm = Duration::from_micros(alarm_micros);
        let took = recover(size, (size / 100).max(1), alarm).unwrap();
        println!("{size} ranks: {took:?}");
        assert!(took > alarm && took < Duration::from_secs(1), "{size} ranks: {took:?}");
    }
}
