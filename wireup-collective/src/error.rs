//! Why a collective cannot begin, or cannot go on.

use crate::call::Call;

/// Why a collective cannot begin, or cannot go on. Other ranks may be waiting for this one, and have to be told.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This rank's own arguments do not fit together. The collective has not begun.
    #[error("{0}")]
    Invalid(String),
    /// Another rank has made another call.
    #[error("rank {peer} has called {}, and this rank {ours}", theirs.map_or("something else".into(), |call| call.to_string()))]
    #[non_exhaustive]
    Conflict {
        /// The other rank.
        peer: u32,
        /// Its call, if that is one of this crate's.
        theirs: Option<Call>,
        /// This rank's call.
        ours: Call,
    },
    /// Another rank sends this one more or less than this one expects.
    #[error("rank {peer} sends {sent} elements, and this rank expects {expected}")]
    #[non_exhaustive]
    Counts {
        /// The sender.
        peer: u32,
        /// Its count for this rank.
        sent: u64,
        /// This rank's count for it.
        expected: u64,
    },
    /// The counts of some pair of ranks differ, and its receiver has [`Error::Counts`].
    #[error("the counts of two ranks differ, and another rank can tell which")]
    CountsElsewhere,
    /// No rank that follows the schedule could have sent this message.
    #[error("rank {peer} sent a message that has no place in the collective")]
    #[non_exhaustive]
    Malformed {
        /// The sender.
        peer: u32,
    },
}
