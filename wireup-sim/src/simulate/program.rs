//! What each simulated rank does: join, then rounds of messages and collectives, then close. It checks all that it gets.

use std::time::Duration;

use fastrand::Rng;
use wireup_core::internal;
use wireup_core::internal::Lane;
use wireup_core::{Error, Time};
use wireup_job::JobEvent;

use super::network::SimTransport;
use super::observer::Observer;
use super::plan::{Plan, Round};
use super::traffic::{Context, Traffic};
use super::witness::Witness;
use crate::member::Member;
use crate::oracle::blame::check_cause;
use crate::oracle::collective::Collective;
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I5, I11};

/// After this long a receive has its source dialled, as in `wireup-group`.
const SLOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Step {
    Joining,
    Resting {
        until: Time,
    },
    Exchanging {
        receives_at: Time,
        slow_at: Time,
    },
    InCollective(Collective),
    /// As with `connect_all` in `wireup-group`, it does not leave before the connections that it asked for are made.
    Connecting,
    Closing,
}

pub(super) struct Program {
    pub member: Member<SimTransport>,
    pub lacked_memory: bool,
    rng: Rng,
    observer: Observer,
    step: Step,
    round: usize,
    traffic: Option<Traffic>,
}

impl Program {
    pub fn new(member: Member<SimTransport>, rng: Rng) -> Program {
        let (observer, step) = (Observer::default(), Step::Joining);
        Program { member, lacked_memory: false, rng, observer, step, round: 0, traffic: None }
    }

    /// Polls, and goes as far as it can. Gives the result of the close once there is one.
    pub fn run(
        &mut self,
        hot: bool,
        plan: &Plan,
        witness: &mut Witness,
        tell: &mut dyn FnMut(&JobEvent),
    ) -> Result<Option<Result<(), Error>>, Breach> {
        self.member.poll(hot);
        loop {
            let before = self.member.job.changes();
            while let Some(event) = self.member.job.poll_event() {
                tell(&event);
                self.observer.check_event(&event, &self.member.job, plan, witness)?;
            }
            self.observer.check_step(&self.member.job, plan)?;
            self.member.check_failure()?;
            if self.advance(plan, witness)? {
                continue;
            }
            self.member.flush();
            if self.member.job.changes() == before {
                let closed = self.member.job.poll_close();
                closed.as_ref().map_or(Ok(()), |closed| self.finish(closed, plan, witness))?;
                return Ok(closed);
            }
        }
    }

    /// When it has to be run if nothing arrives.
    pub fn deadline(&self) -> Time {
        let own = match self.step {
            Step::Resting { until } => until,
            Step::Exchanging { receives_at, slow_at } if receives_at > self.member.job.now() => {
                receives_at.min(slow_at)
            }
            Step::Exchanging { slow_at, .. } => slow_at,
            _ => Time::NEVER,
        };
        own.min(self.member.job.next_deadline())
    }

    pub fn describe(&self) -> String {
        let why = self.member.job.explain_wait(Lane::User, None).unwrap_or_default();
        match (self.step, &self.traffic) {
            (Step::Exchanging { .. }, Some(traffic)) => {
                format!("in round {}, waiting for {:?} ({why})", self.round, traffic.awaited().collect::<Vec<_>>())
            }
            (step, _) => format!("{step:?} in round {}", self.round),
        }
    }

    /// Its rank, once it has the roster.
    pub fn rank(&self) -> Option<u32> {
        self.member.job.epoch().and(self.member.job.rank()).map(|rank| rank.0)
    }

    fn with_traffic(
        &mut self,
        plan: &Plan,
        witness: &mut Witness,
        work: impl FnOnce(&mut Traffic, &mut Context<'_>) -> Result<(), Breach>,
    ) -> Result<(), Breach> {
        let Some((me, traffic)) = self.rank().zip(self.traffic.as_mut()) else { return Ok(()) };
        let (member, rng, lacked_memory) = (&mut self.member, &mut self.rng, self.lacked_memory);
        work(traffic, &mut Context { member, me, plan, witness, rng, lacked_memory })
    }

    /// Goes on with the step that it is in, and says whether that is over.
    fn advance(&mut self, plan: &Plan, witness: &mut Witness) -> Result<bool, Breach> {
        let (now, me) = (self.member.job.now(), self.rank().unwrap_or(0));
        match self.step {
            Step::Closing => return Ok(false),
            Step::InCollective(call) => {
                let record = &mut witness.records[me as usize];
                match self.member.poll_collective(call, record.entered.len() as u64) {
                    Ok(None) => {
                        let number = record.entered.len();
                        let named = self.member.job.not_entered(internal::Context(0), number as u64);
                        return named.map_or(Ok(()), |named| witness.check_latecomers(number, &named)).map(|()| false);
                    }
                    Ok(Some(checked)) => {
                        checked?;
                        record.passed = if call.waits_for_all() { record.entered.len() } else { record.passed };
                        witness.check_collectives(me)?;
                    }
                    Err(error) => {
                        I11.require(self.member.job.failure().is_some(), || {
                            format!("a collective fails alone: {error}")
                        })?;
                        check_cause(&error, None, self.member.job.failure())?;
                    }
                }
                self.start_round(self.round + 1, plan);
            }
            _ if self.member.job.failure().is_some() => self.close(plan, witness)?,
            Step::Joining => {
                let Some(epoch) = self.member.job.epoch().filter(|_| self.member.job.poll_join() == Ok(true)) else {
                    return Ok(false);
                };
                witness.check_epoch(epoch)?;
                if plan.connects_all {
                    self.member.job.first_view().iter().for_each(|view| self.member.job.connect_all(view));
                }
                self.start_round(0, plan);
            }
            Step::Connecting if !self.member.job.unconnected().is_empty() => return Ok(false),
            Step::Connecting => self.close(plan, witness)?,
            Step::Resting { until } if now < until => return Ok(false),
            Step::Resting { .. } => {
                self.observer.check_rails(&self.member.job, plan, witness)?;
                self.traffic = Some(Traffic::new(plan, me, self.round));
                let receives_at = now + plan.rounds[self.round].lateness[me as usize];
                self.step = Step::Exchanging { receives_at, slow_at: receives_at + SLOW * self.rng.u32(..2) };
            }
            Step::Exchanging { receives_at, slow_at } => {
                witness.records[me as usize].receiving = self.round + usize::from(receives_at <= now);
                self.with_traffic(plan, witness, |traffic, cx| traffic.advance(cx, receives_at <= now))?;
                let Some(traffic) = self.traffic.as_ref().filter(|traffic| !traffic.is_done()) else {
                    return self.end_round(me, plan, witness).map(|()| true);
                };
                if slow_at <= now {
                    traffic.awaited().for_each(|source| self.member.job.note_slow_wait(internal::Context(0), source));
                    self.step = Step::Exchanging { receives_at, slow_at: Time::NEVER };
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn start_round(&mut self, round: usize, plan: &Plan) {
        let rests = |next: &Round| Step::Resting { until: self.member.job.now() + next.rest };
        (self.round, self.step) = (round, plan.rounds.get(round).map_or(Step::Connecting, rests));
    }

    fn end_round(&mut self, me: u32, plan: &Plan, witness: &mut Witness) -> Result<(), Breach> {
        let Some(calls) = &plan.rounds[self.round].collectives else {
            self.start_round(self.round + 1, plan);
            return Ok(());
        };
        let (call, entered) = (calls[me as usize], &mut witness.records[me as usize].entered);
        entered.push(call);
        self.step = Step::InCollective(call);
        self.member.enter(call, entered.len() as u64).or_else(|error| {
            check_cause(&error, None, self.member.job.failure())?;
            self.close(plan, witness)
        })
    }

    fn close(&mut self, plan: &Plan, witness: &mut Witness) -> Result<(), Breach> {
        if let Some(me) = self.rank() {
            while let Some(event) = self.member.job.poll_event() {
                self.observer.check_event(&event, &self.member.job, plan, witness)?;
            }
            self.observer.check_status(&self.member.job, plan, witness)?;
            let record = &mut witness.records[me as usize];
            (record.closing, record.left) = (true, self.member.job.failure().is_none());
        }
        self.step = Step::Closing;
        self.member.close();
        Ok(())
    }

    fn finish(&mut self, closed: &Result<(), Error>, plan: &Plan, witness: &mut Witness) -> Result<(), Breach> {
        self.with_traffic(plan, witness, Traffic::finish)?;
        let copied = self.member.job.copied_bytes();
        I5.require(copied == 0, || format!("it has closed, and still counts {copied} bytes of copies"))?;
        witness.errors.extend(closed.clone().err());
        let Some(me) = self.rank() else { return Ok(()) };
        let record = &mut witness.records[me as usize];
        record.closed_well = closed.is_ok();
        I11.require(closed.is_err() || record.unreached.is_empty(), || {
            format!("its close succeeds, although its messages have not reached [{}]", record.unreached)
        })?;
        (0..plan.size).try_for_each(|rank| witness.check_collectives(rank))
    }
}
