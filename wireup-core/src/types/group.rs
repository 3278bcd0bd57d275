//! Plain descriptions of a group, which `wireup-job` fills in. Nothing in this crate acts on them.

use std::collections::BTreeMap;

use super::waits::{DownRail, Traffic, Wait};
use crate::{Error, Phase, Rank, RankSet};

/// What one rank's failure means for the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailurePolicy {
    /// The whole group fails, on every rank, with the first cause.
    #[default]
    FailGroup,
    /// Messages among the other ranks go on, and only those to or from the failed rank fail. A collective needs every
    /// rank, so calling one then fails the whole group.
    Isolate,
    /// What needs the failed rank fails on every other: messages to and from it, receives from any rank, and the
    /// collectives of the groups that hold it. The others can then agree on a new group, and admit newcomers to it.
    Recover,
}

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Member {
    /// The rank.
    pub rank: Rank,
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
}

impl Member {
    #[doc(hidden)]
    pub fn new(rank: Rank, host: String, pid: u32) -> Member {
        Member { rank, host, pid }
    }
}

/// What one rank knows of its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The job's name.
    pub job: String,
    /// Its attempt, often empty.
    pub attempt: String,
    /// The rank that answered, if it has one yet.
    pub rank: Option<Rank>,
    /// The size of the group.
    pub size: u32,
    /// What that rank is doing.
    pub phase: Phase,
    /// The ranks that have joined, and have neither left nor failed.
    pub present: RankSet,
    /// The ranks that start-up is waiting for.
    pub missing: RankSet,
    /// The ranks that have closed.
    pub left: RankSet,
    /// The ranks that have failed.
    pub failed: RankSet,
    /// The number, from 1, of a collective that is stalled.
    pub collective: Option<u64>,
    /// The ranks that have not entered it.
    pub not_entered: RankSet,
    /// The hosts, where known, of the first 1,024 ranks that are missing, have failed or hold others up.
    pub hosts: BTreeMap<Rank, String>,
    /// Why the group has failed.
    pub error: Option<Error>,
    /// Who waits for whom. This and the fields below are found by asking every rank of a running job, so they are
    /// empty in a rank's status of itself. There are at most 1,024 kinds, and 16 of any one rank.
    pub waits: Vec<Wait>,
    /// The ranks that are waited for, and wait for nobody themselves.
    pub culprits: RankSet,
    /// Ranks of which each waits for the next, and the last for the first.
    pub cycle: Vec<Rank>,
    /// The ranks that did not answer in 1.5 s: they are stopped or cut off, or have no progress thread and do not poll.
    pub silent: RankSet,
    /// At most 256.
    pub rails_down: Vec<DownRail>,
    /// Bytes a second over all ranks, by device, during a quarter of a second.
    pub rates: BTreeMap<String, Traffic>,
}

impl Status {
    /// The status of a job of which nothing more is known.
    #[doc(hidden)]
    pub fn new(job: String, attempt: String, rank: Option<Rank>, size: u32, phase: Phase) -> Status {
        let (present, missing, left, failed, collective, not_entered, hosts, error) = Default::default();
        let (waits, culprits, cycle, silent, rails_down, rates) = Default::default();
        Status {
            job,
            attempt,
            rank,
            size,
            phase,
            present,
            missing,
            left,
            failed,
            collective,
            not_entered,
            hosts,
            error,
            waits,
            culprits,
            cycle,
            silent,
            rails_down,
            rates,
        }
    }
}
