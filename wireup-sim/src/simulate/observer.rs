//! Holds what a rank says of itself and of others, in events and in its status, against the truth.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::{ErrorKind, FailurePolicy, Phase, Rail, RailState, Rank, RankSet, Time};
use wireup_job::{Job, JobEvent};

use super::network::SimTransport;
use super::plan::Plan;
use super::witness::Witness;
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I3, I4, I6, I7, I9, I12};

/// What each connection may hold beyond the budget.
const FLOORS_BYTES: usize = 16 << 10;

/// How long a rail may take to work once nothing is wrong with it.
const RECOVERY: Duration = Duration::from_secs(18);

/// What the events of one rank have said so far.
#[derive(Default)]
pub(super) struct Observer {
    joined_at: Option<Time>,
    group_failed: bool,
    left: RankSet,
    failed: RankSet,
    /// Each with when it came up.
    rails_up: BTreeMap<(Rank, Rail), Time>,
}

impl Observer {
    pub fn check_event(
        &mut self,
        event: &JobEvent,
        job: &Job<SimTransport>,
        plan: &Plan,
        witness: &mut Witness,
    ) -> Result<(), Breach> {
        let record = |rank: Rank| &witness.records[rank.index()];
        // Links are let go without a word once either end is on its way out.
        let is_parting = |rank: Rank| {
            job.failure().is_some() || record(rank).closing || job.rank().is_some_and(|me| record(me).closing)
        };
        let (invariant, right) = match event {
            JobEvent::Joined => (I4, self.joined_at.replace(job.now()).is_none()),
            JobEvent::Progress { missing } => {
                (I4, self.joined_at.is_none() && missing.iter().all(|rank| rank.0 < plan.size))
            }
            JobEvent::PeerLeft(rank) => (I12, record(*rank).left && self.left.insert(*rank)),
            JobEvent::PeerFailed(error) => {
                witness.errors.push(error.clone());
                (I12, plan.policy == FailurePolicy::Isolate && self.failed.merge(error.blamed()))
            }
            JobEvent::GroupFailed(error) => {
                witness.errors.push(error.clone());
                (I9, job.failure() == Some(error) && !std::mem::replace(&mut self.group_failed, true))
            }
            JobEvent::RailUp(rank, rail) => {
                (I7, self.rails_up.insert((*rank, *rail), job.now()).is_none() || is_parting(*rank))
            }
            JobEvent::RailDown(rank, rail, _) => {
                self.rails_up.remove(&(*rank, *rail));
                (I3, !witness.is_calm || is_parting(*rank))
            }
            JobEvent::Warning(_) | JobEvent::Waiting(_) | JobEvent::Surveyed => (I9, !witness.is_calm),
        };
        invariant.require(right, || format!("an event is untrue, or comes twice: {event:?}"))
    }

    /// What must hold after every step, once all events have been taken.
    pub fn check_step(&self, job: &Job<SimTransport>, plan: &Plan) -> Result<(), Breach> {
        let told = (self.joined_at.is_some(), self.group_failed) == (job.epoch().is_some(), job.failure().is_some());
        I9.require(told, || "no event says that it has joined, or that its group has failed".into())?;
        let (held, most) = (job.unmatched_bytes(), 2 * (plan.budget_bytes + FLOORS_BYTES * (plan.size as usize + 1)));
        I6.require(held <= most, || format!("it holds {held} bytes that no receive has taken"))
    }

    /// Asks a rank that has joined, and has not begun to close, about the others.
    pub fn check_status(&self, job: &Job<SimTransport>, plan: &Plan, witness: &mut Witness) -> Result<(), Breach> {
        let status = job.status();
        let mut absent = status.left.clone();
        absent.merge(&status.failed);
        let right = (status.rank, status.size, status.error.as_ref()) == (job.rank(), plan.size, job.failure())
            && !matches!(status.phase, Phase::Join | Phase::Close)
            && status.missing.is_empty()
            && status.present == absent.complement(plan.size)
            && (job.failure().is_some() || (status.left == self.left && status.failed == self.failed));
        I9.require(right, || format!("its status disagrees with its events: {status:?}"))?;
        for rank in (0..plan.size).map(Rank) {
            let Some(error) = job.peer_error(rank) else {
                I9.require(!status.failed.contains(rank), || format!("rank {rank} has failed, and has no error"))?;
                continue;
            };
            let right = [Some(rank), job.rank()].into_iter().flatten().any(|rank| error.blamed().contains(rank));
            I12.require(right, || format!("the error of rank {rank} is about another: {error}"))?;
            // A dial of a rank that has left may be refused before the news of that has come.
            let has_left = witness.records[rank.index()].left;
            if !has_left || !matches!(error.kind(), ErrorKind::PeerLeft | ErrorKind::Unreachable) {
                witness.errors.push(error);
            }
        }
        Ok(())
    }

    /// Demands that, long after the last fault, every rail to a peer that is still there works, and that events say so.
    pub fn check_rails(&self, job: &Job<SimTransport>, plan: &Plan, witness: &Witness) -> Result<(), Breach> {
        if job.now() < witness.healed_at + RECOVERY {
            return Ok(());
        }
        let has_waited = self.joined_at.is_some_and(|at| at + RECOVERY <= job.now());
        let stays = |rank: &Rank| Some(*rank) != job.rank() && !witness.records[rank.index()].closing;
        for rank in (0..plan.size).map(Rank).filter(stays) {
            if plan.connects_all && has_waited && witness.records.iter().all(|record| !record.short) {
                let is_connected = job.poll_connect(rank) == Ok(true) && !job.unconnected().contains(rank);
                I6.require(is_connected, || format!("all has healed, and it is not connected to rank {rank}"))?;
            }
            let was_ready = self.rails_up.iter().any(|(up, &since)| up.0 == rank && since + RECOVERY <= job.now());
            for rail in job.rails(rank).into_iter().filter(|rail| rail.expected && was_ready) {
                let works = rail.state == RailState::Ready && rail.device == rail.peer_device && rail.problem.is_none();
                let is_known =
                    self.rails_up.contains_key(&(rank, rail.rail)) && (rail.failures == 0 || !witness.is_calm);
                I3.require(works && is_known, || format!("all has healed, and a rail to rank {rank} is {rail:?}"))?;
            }
        }
        Ok(())
    }
}
