//! What a job reports without being asked.

use wireup_core::{Error, Rail, Rank, RankSet};

/// Something that has happened to a [`Job`](crate::Job).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum JobEvent {
    /// Start-up is waiting.
    Progress {
        /// For these ranks.
        missing: RankSet,
    },
    /// The roster has arrived.
    Joined,
    /// A rank has closed.
    PeerLeft(Rank),
    /// The ranks that the error blames have failed, and the group goes on.
    PeerFailed(Error),
    /// The group has failed.
    GroupFailed(Error),
    /// More processes wait to be admitted than before: this many.
    Waiting(u32),
    /// A rail to a rank has been proven.
    RailUp(Rank, Rail),
    /// A rail to a rank has failed, for this reason.
    RailDown(Rank, Rail, String),
    /// An operator asks what each rank waits for. [`Job::answer_survey`](crate::Job::answer_survey) tells.
    Surveyed,
    /// Something that an operator should know.
    Warning(String),
}
