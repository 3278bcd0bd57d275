#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod allgather;
mod barrier;
mod broadcast;
mod topology;

pub use allgather::Allgather;
pub use barrier::{Barrier, Signal};
pub use broadcast::Broadcast;
pub use bytes::Bytes;
pub use topology::Neighbours;

/// A message of a [`Broadcast`] or an [`Allgather`], for the caller to deliver.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Outgoing {
    /// The rank whose `handle_message` is to be given the bytes.
    pub to: u32,
    /// What to deliver. Messages with the same content share their memory.
    pub bytes: Bytes,
}

/// A call or a message that was refused. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank is not below the size.
    #[error("there is no rank {rank} in a group of {size}")]
    NoSuchRank {
        /// The rank that was given.
        rank: u32,
        /// The size that was given.
        size: u32,
    },
    /// A barrier was entered before the one before it had been passed.
    #[error("the previous barrier has not been passed")]
    StillInside,
    /// No rank that follows the algorithm could have sent this message now.
    #[error("rank {from} sent a message that was not expected")]
    Unexpected {
        /// The sender.
        from: u32,
    },
    /// A message does not hold the parts that its sender owes.
    #[error("rank {from} sent a malformed message")]
    Malformed {
        /// The sender.
        from: u32,
    },
}
