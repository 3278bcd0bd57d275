//! Each test takes the records of a flawless job, and spoils them in one way.

use wireup_group::{Error, Rank, RankSet};

use super::*;
use crate::content::Content;

const VICTIM: u32 = 2;
const FROM_VICTIM: Stream = Stream { from: VICTIM, to: 0, tag: 0 };
const TO_VICTIM: Stream = Stream { from: 1, to: VICTIM, tag: 0 };
const BYSTANDERS: Stream = Stream { from: 0, to: 1, tag: 0 };

/// Three ranks in a ring.
struct Case {
    plan: Plan,
    records: Vec<Record>,
}

impl Case {
    fn new(fault: Fault) -> Case {
        let (size, rounds, policy) = (3, 20, FailurePolicy::Isolate);
        let plan =
            Plan { size, rounds, policy, mesh: false, collectives: true, fault, victim: VICTIM, ..Plan::draw(0) };
        let record = |rank| {
            let mut facts = vec![(0, Fact::Joined)];
            for round in 0..rounds {
                let mut add = |fact| facts.push((u64::from(round), fact));
                add(Fact::Round(round));
                for (stream, number) in plan.streams().flat_map(|it| it.numbers(round).map(move |n| (it, n))) {
                    if stream.from == rank {
                        add(Fact::Sent(stream, number));
                    } else if stream.to == rank {
                        add(Fact::Received(stream, number));
                    }
                }
                add(Fact::Entering(round));
                add(Fact::Collected(round));
            }
            facts.extend([Fact::Closing, Fact::Closed].map(|fact| (rounds.into(), fact)));
            Record { facts, end: End::Exited }
        };
        Case { records: (0..size).map(record).collect(), plan }
    }

    /// The victim is killed just before its close.
    fn killed() -> Case {
        let mut case = Case::new(Fault::Kill);
        case.end_at(VICTIM, &Fact::Closing, Fact::Struck);
        case.records[VICTIM as usize].end = End::Killed;
        case
    }

    fn place(&self, rank: u32, fact: &Fact) -> usize {
        self.records[rank as usize].facts().position(|it| it == fact).unwrap()
    }

    fn replace(&mut self, rank: u32, old: &Fact, new: impl IntoIterator<Item = Fact>) {
        let (at, facts) = (self.place(rank, old), &mut self.records[rank as usize].facts);
        let at_us = facts[at].0;
        facts.splice(at..=at, new.into_iter().map(|fact| (at_us, fact)));
    }

    fn end_at(&mut self, rank: u32, old: &Fact, last: Fact) {
        let at = self.place(rank, old);
        self.records[rank as usize].facts.truncate(at + 1);
        self.replace(rank, old, [last]);
    }

    /// Makes the receive of a stream's last message fail.
    fn fail_last(&mut self, stream: Stream, blamed: &[u32]) {
        let last = Fact::Received(stream, stream.numbers(self.plan.rounds).start - 1);
        self.replace(stream.to, &last, [failed(Call::Receive(stream), ErrorKind::PeerFailed, blamed)]);
    }

    fn offences(&self) -> Vec<(Offence, u32)> {
        let findings = Judge { plan: &self.plan, records: &self.records }.findings();
        findings.iter().map(|finding| (finding.offence, finding.rank)).collect()
    }
}

fn failed(call: Call, kind: ErrorKind, blamed: &[u32]) -> Fact {
    let blamed: RankSet = blamed.iter().copied().map(Rank).collect();
    Fact::Failed(call, (&Error::new(kind, Phase::Transfer, "it failed").blaming(blamed)).into())
}

#[test]
fn a_flawless_job_and_a_prefix_that_ends_by_blaming_the_victim_are_right() {
    assert_eq!(Case::new(Fault::Resets).offences(), []);
    let mut case = Case::killed();
    case.fail_last(FROM_VICTIM, &[VICTIM]);
    assert_eq!(case.offences(), []);
}

#[test]
fn a_message_that_is_skipped_repeated_or_follows_an_error_is_wrong() {
    let (first, error) =
        (Fact::Received(FROM_VICTIM, 1), failed(Call::Receive(FROM_VICTIM), ErrorKind::PeerFailed, &[2]));
    for in_its_place in [vec![], vec![first.clone(), first.clone()], vec![error.clone()], vec![error, first.clone()]] {
        let mut case = Case::killed();
        case.replace(0, &first, in_its_place);
        assert_eq!(case.offences(), [(Offence::Gap, 0)]);
    }
}

#[test]
fn a_wrong_byte_length_or_header_in_a_message_is_wrong() {
    let plan = Case::new(Fault::Resets).plan;
    let content = Content::new(&plan);
    let number = (0..).find(|&number| plan.message_bytes(BYSTANDERS, number) > EAGER_BYTES).unwrap();
    let (header, bytes) = (number.to_le_bytes(), content.message(BYSTANDERS, number).to_vec());
    let is_corrupt = |header: &[u8], bytes: &[u8]| {
        let mut case = Case::new(Fault::Resets);
        case.replace(1, &Fact::Received(BYSTANDERS, number), [content.inspect(BYSTANDERS, header, bytes)]);
        case.offences().contains(&(Offence::Corruption, 1))
    };
    assert!(!is_corrupt(&header, &bytes));
    for at in [0, bytes.len() / 2, bytes.len() - 1] {
        let mut spoilt = bytes.clone();
        spoilt[at] ^= 1;
        assert!(is_corrupt(&header, &spoilt));
    }
    assert!(is_corrupt(&header, &bytes[..bytes.len() - 1]));
    assert!(is_corrupt(&header[1..], &bytes));
    assert!(is_corrupt(&(number + 1).to_le_bytes(), &bytes));
}

#[test]
fn a_share_of_a_collective_that_is_missing_or_misplaced_is_wrong() {
    let plan = Case::new(Fault::Resets).plan;
    let content = Content::new(&plan);
    let inspect = |ranks: &[u32]| {
        content.inspect_shares(1, 0..3, &Vec::from_iter(ranks.iter().map(|&rank| content.share(1, rank).to_vec())))
    };
    assert_eq!(inspect(&[0, 1, 2]), Fact::Collected(1));
    assert!(matches!([inspect(&[0, 1]), inspect(&[0, 2, 1])], [Fact::Corrupt(_), Fact::Corrupt(_)]));
}

#[test]
fn blaming_another_rank_a_further_rank_or_nobody_is_wrong() {
    for blamed in [&[1][..], &[1, VICTIM], &[]] {
        let mut case = Case::killed();
        case.fail_last(FROM_VICTIM, blamed);
        assert_eq!(case.offences(), [(Offence::WrongBlame, 0)]);
    }
}

#[test]
fn any_error_is_wrong_after_a_harmless_fault_or_one_that_never_struck() {
    let harmless = [Fault::BriefShortage, Fault::ShortStop, Fault::Pause, Fault::Resets, Fault::NoMemory];
    for (fault, struck) in harmless.map(|fault| (fault, true)).into_iter().chain([(Fault::LastingShortage, false)]) {
        let mut case = Case::new(fault);
        case.replace(VICTIM, &Fact::Joined, struck.then_some(Fact::Struck));
        case.replace(1, &Fact::Closed, [failed(Call::Close, ErrorKind::PeerFailed, &[VICTIM])]);
        assert_eq!(case.offences(), [(Offence::NeedlessError, 1)], "{fault:?}");
    }
}

#[test]
fn a_death_may_end_the_traffic_of_two_other_ranks_only_if_it_fails_the_group() {
    let mut case = Case::killed();
    case.fail_last(BYSTANDERS, &[VICTIM]);
    assert_eq!(case.offences(), [(Offence::NeedlessError, 1), (Offence::Loss, 1)]);
    case.plan.policy = FailurePolicy::FailGroup;
    assert_eq!(case.offences(), []);
}

#[test]
fn a_survivor_that_hangs_or_crashes_is_wrong() {
    let ends =
        [(End::Remained, Offence::Hang), (End::Killed, Offence::Crash), (End::Crashed("101".into()), Offence::Crash)];
    for (end, offence) in ends {
        let mut case = Case::killed();
        case.records[1].end = end;
        assert_eq!(case.offences(), [(offence, 1)]);
    }
}

#[test]
fn only_a_victim_that_was_stopped_for_good_may_remain() {
    for (fault, offences) in [(Fault::Stop, &[][..]), (Fault::LastingShortage, &[(Offence::Hang, VICTIM)])] {
        let mut case = Case::killed();
        (case.plan.fault, case.records[VICTIM as usize].end) = (fault, End::Remained);
        assert_eq!(case.offences(), offences);
    }
}

#[test]
fn a_close_that_succeeds_although_a_survivor_missed_a_message_is_wrong() {
    for policy in [FailurePolicy::FailGroup, FailurePolicy::Isolate] {
        let mut case = Case::new(Fault::LastingShortage);
        case.plan.policy = policy;
        case.replace(VICTIM, &Fact::Joined, [Fact::Struck]);
        case.fail_last(FROM_VICTIM, &[VICTIM]);
        assert_eq!(case.offences(), [(Offence::Loss, 0)]);
        case.replace(VICTIM, &Fact::Closed, [failed(Call::Close, ErrorKind::Exhausted, &[VICTIM])]);
        assert_eq!(case.offences(), []);
    }
}

#[test]
fn a_close_that_succeeds_although_the_victim_never_asked_for_a_large_message_is_wrong() {
    let mut case = Case::killed();
    case.plan.collectives = false;
    case.end_at(VICTIM, &Fact::Round(1), Fact::Struck);
    assert_eq!(case.offences(), [(Offence::Loss, VICTIM); 2], "one for each tag");
    case.replace(TO_VICTIM.from, &Fact::Closed, [failed(Call::Close, ErrorKind::PeerFailed, &[VICTIM])]);
    assert_eq!(case.offences(), []);
}

#[test]
fn a_lack_of_memory_may_fail_a_receive_but_not_lose_its_message() {
    let mut case = Case::new(Fault::NoMemory);
    let last = Fact::Received(TO_VICTIM, TO_VICTIM.numbers(case.plan.rounds).start - 1);
    case.replace(VICTIM, &last, [failed(Call::Receive(TO_VICTIM), ErrorKind::Exhausted, &[]), last.clone()]);
    assert_eq!(case.offences(), []);
    case.replace(VICTIM, &last, []);
    assert_eq!(case.offences(), [(Offence::Loss, VICTIM)]);
}

#[test]
fn leaving_a_barrier_before_another_rank_has_entered_it_is_wrong() {
    let mut case = Case::new(Fault::Resets);
    let round = (0..).find(|&round| case.plan.collective(round) == Some(Collective::Barrier)).unwrap();
    let at = case.place(0, &Fact::Entering(round));
    case.records[0].facts[at..at + 2].iter_mut().for_each(|(at_us, _)| *at_us += 1);
    assert_eq!(case.offences(), [(Offence::EarlyExit, 1), (Offence::EarlyExit, 2)]);
}
