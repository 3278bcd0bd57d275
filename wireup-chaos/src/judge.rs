//! Says what is wrong with the records of a trial, by I8 to I13 of `docs/protocol.md`.

#[cfg(test)]
mod tests;

use std::fmt;

use wireup_group::{EAGER_BYTES, ErrorKind, FailurePolicy, Phase};

use crate::plan::{Collective, Fault, LIMIT, Plan, Stream};
use crate::record::{Call, End, Fact, Failure, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offence {
    Hang,
    Crash,
    Corruption,
    /// A message came out of turn, or after an error on its stream.
    Gap,
    /// A message did not come, and nothing accounts for that.
    Loss,
    /// A rank left a barrier before another had entered it.
    EarlyExit,
    /// An error that no harm explains.
    NeedlessError,
    WrongBlame,
}

/// One offence, and the rank that saw it.
#[derive(Debug)]
pub struct Finding {
    pub offence: Offence,
    pub rank: u32,
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at rank {}: {}", self.offence, self.rank, self.detail)
    }
}

/// The records of a trial, in order of rank, beside its plan.
pub struct Judge<'a> {
    pub plan: &'a Plan,
    pub records: &'a [Record],
}

impl Judge<'_> {
    /// Nothing, if the trial went right.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (rank, record) in (0..).zip(self.records) {
            let of_facts = record.facts.iter().filter_map(|(at_us, fact)| self.weigh(rank, *at_us, fact));
            let streams = self.plan.streams().filter(|stream| stream.to == rank);
            let found = self.ending(rank).into_iter().chain(of_facts).chain(streams.filter_map(|it| self.delivery(it)));
            findings.extend(found.map(|(offence, detail)| Finding { offence, rank, detail }));
        }
        findings
    }

    /// Whether the main fault found something to act on: a rank that had not closed, a connection, or a receive.
    pub fn was_felt(&self) -> bool {
        let victim = self.record(self.plan.victim);
        match self.plan.fault {
            Fault::Resets => self.records.iter().flat_map(Record::facts).any(|fact| matches!(fact, Fact::Reset(1..))),
            Fault::NoMemory => victim.failures().any(|(call, it)| self.lacked_memory(self.plan.victim, call, it)),
            _ => victim.facts().take_while(|fact| **fact != Fact::Closed).any(|fact| *fact == Fact::Struck),
        }
    }

    fn record(&self, rank: u32) -> &Record {
        &self.records[rank as usize]
    }

    /// The one rank that may be blamed.
    fn harmed(&self) -> Option<u32> {
        // A victim that has closed has said all that it had to say, unless it lacked the means.
        let had_closed = self.plan.fault != Fault::LastingShortage && self.record(self.plan.victim).has(&Fact::Closed);
        (self.plan.fault.harms() && self.was_felt() && !had_closed).then_some(self.plan.victim)
    }

    /// Whether the harm may end what two other ranks do with each other.
    fn may_spread(&self) -> bool {
        let was_needed = |(call, _)| matches!(call, Call::Join | Call::Collective(_));
        self.plan.policy == FailurePolicy::FailGroup || self.records.iter().flat_map(Record::failures).any(was_needed)
    }

    fn ending(&self, rank: u32) -> Option<(Offence, String)> {
        let record = self.record(rank);
        let suffered = |fault| (self.plan.fault, self.plan.victim) == (fault, rank) && record.has(&Fact::Struck);
        let last = || record.facts().last();
        match &record.end {
            End::Exited => None,
            End::Killed if suffered(Fault::Kill) => None,
            End::Remained if suffered(Fault::Stop) => None,
            End::Remained => Some((Offence::Hang, format!("still there after {LIMIT:?}; last: {:?}", last()))),
            end => Some((Offence::Crash, format!("{end:?}; last: {:?}", last()))),
        }
    }

    fn weigh(&self, rank: u32, at_us: u64, fact: &Fact) -> Option<(Offence, String)> {
        match fact {
            Fact::Corrupt(flaw) => Some((Offence::Corruption, flaw.clone())),
            Fact::Collected(round) if self.plan.collective(*round) == Some(Collective::Barrier) => {
                let is_late = |other: &Record| other.time_us(&Fact::Entering(*round)).is_none_or(|it| it > at_us);
                let late = self.records.iter().position(is_late)?;
                Some((Offence::EarlyExit, format!("rank {late} had not entered the barrier of round {round}")))
            }
            Fact::Failed(call, failure) => {
                let Failure { kind, blamed, message, .. } = failure;
                Some((
                    self.blame(rank, *call, failure)?,
                    format!("{call:?} gave {kind}, blaming {blamed:?}: {message}"),
                ))
            }
            _ => None,
        }
    }

    fn blame(&self, rank: u32, call: Call, failure: &Failure) -> Option<Offence> {
        if self.lacked_memory(rank, call, failure) {
            return None;
        }
        let Some(harmed) = self.harmed() else { return Some(Offence::NeedlessError) };
        match call {
            // It could not even listen, and is in no group.
            Call::Join if rank == harmed && failure.phase == Phase::Setup.code() && failure.blamed.is_empty() => None,
            _ if failure.blamed != [harmed] => Some(Offence::WrongBlame),
            Call::Send(stream) | Call::Receive(stream) if ![stream.from, stream.to].contains(&harmed) => {
                (!self.may_spread()).then_some(Offence::NeedlessError)
            }
            _ => None,
        }
    }

    /// Whether this is the error that a lack of memory should give. It leaves the message for the next receive.
    fn lacked_memory(&self, rank: u32, call: Call, failure: &Failure) -> bool {
        (self.plan.fault, self.plan.victim) == (Fault::NoMemory, rank)
            && matches!(call, Call::Receive(_))
            && failure.kind == ErrorKind::Exhausted.code()
            && failure.blamed.iter().all(|&blamed| blamed == rank)
    }

    /// A stream is received as a prefix, and a short one has a reason.
    fn delivery(&self, stream: Stream) -> Option<(Offence, String)> {
        let (sender, receiver) = (self.record(stream.from), self.record(stream.to));
        let (mut due, mut has_failed) = (0, false);
        for fact in receiver.facts() {
            match fact {
                Fact::Received(of, number) if *of == stream && (*number != due || has_failed) => {
                    let after = if has_failed { ", after an error" } else { "" };
                    return Some((
                        Offence::Gap,
                        format!("got message {number} of {stream:?} when {due} was due{after}"),
                    ));
                }
                Fact::Received(of, _) if *of == stream => due += 1,
                Fact::Failed(call, failure) if *call == Call::Receive(stream) => {
                    has_failed |= !self.lacked_memory(stream.to, *call, failure);
                }
                _ => {}
            }
        }
        let is_harmed = self.harmed() == Some(stream.to);
        let had_cause = receiver.failures().any(|(call, failure)| !self.lacked_memory(stream.to, call, failure));
        if due < stream.numbers(self.plan.rounds).start && receiver.has(&Fact::Closed) && !had_cause {
            return Some((Offence::Loss, format!("message {due} of {stream:?} never came, and no call failed")));
        }
        if !sender.has(&Fact::Closed) {
            return None;
        }
        let sent =
            |fact: &Fact| if let Fact::Sent(of, number) = fact { (*of == stream).then_some(*number) } else { None };
        // A receive can fail with its message at hand if the group has failed for another rank's sake.
        let is_excused = is_harmed || (self.harmed() != Some(stream.from) && self.may_spread());
        let is_lost = |&number: &u32| {
            // A large message is acknowledged only by a receive, or by a close that declines it.
            let is_large = self.plan.message_bytes(stream, number) > EAGER_BYTES;
            let was_answered = receiver.has(&Fact::Round(stream.round_of(number))) || receiver.has(&Fact::Closing);
            (number >= due && has_failed && !is_excused) || (is_large && is_harmed && !was_answered)
        };
        let lost = sender.facts().filter_map(sent).find(is_lost)?;
        Some((Offence::Loss, format!("message {lost} of {stream:?} never came, yet its send and the close succeeded")))
    }
}
