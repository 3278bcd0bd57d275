//! What a group reports without being asked.

use std::io::Write;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use wireup_core::{Error, Rail, Rank, RankSet};

/// News for people, handed to the callback of [`Builder::on_notice`](crate::Builder::on_notice).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// This rank has begun to listen, and is about to join.
    #[non_exhaustive]
    Listening {
        /// Where [`status`](crate::status) reaches it.
        addresses: Vec<SocketAddr>,
        /// The job's name.
        job: String,
    },
    /// The set of ranks that have not joined has changed.
    #[non_exhaustive]
    Joining {
        /// How many ranks there are to be.
        size: u32,
        /// Those that have not joined, as far as this rank knows.
        missing: RankSet,
    },
    /// Something is slow or degraded, but has not failed. It is one printable line.
    Warning(String),
}

/// News for the program, from [`Group::poll_event`](crate::Group::poll_event).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A rank has closed.
    #[non_exhaustive]
    PeerLeft {
        /// The rank.
        rank: Rank,
    },
    /// Some ranks have failed, and the group goes on, as its [`FailurePolicy`](crate::FailurePolicy) allows.
    #[non_exhaustive]
    PeerFailed {
        /// It blames those ranks.
        error: Error,
    },
    /// The whole group has failed. Every operation fails from now on.
    #[non_exhaustive]
    GroupFailed {
        /// The first cause.
        error: Error,
    },
    /// More processes [wait to be admitted](crate::Group::waiting) than before.
    #[non_exhaustive]
    Waiting {
        /// How many do now.
        count: u32,
    },
    /// A rail has been proven, for the first time or again.
    #[non_exhaustive]
    RailUp {
        /// The rank that it leads to.
        rank: Rank,
        /// The rail.
        rail: Rail,
    },
    /// A rail has been lost.
    #[non_exhaustive]
    RailDown {
        /// The rank that it leads to.
        rank: Rank,
        /// The rail.
        rail: Rail,
        /// Why, for people.
        reason: String,
    },
}

/// Hands notices to `tracing`, and to the user's callback or else to standard error.
#[derive(Clone, Default)]
pub(crate) struct Reporter(pub Option<Arc<Callback>>);

type Callback = dyn Fn(&Notice) + Send + Sync;

impl Reporter {
    pub(crate) fn report(&self, notice: &Notice) {
        match notice {
            Notice::Listening { addresses, job, .. } => tracing::debug!(?addresses, job, "listening"),
            Notice::Joining { size, missing } => tracing::debug!(size, %missing, "joining"),
            Notice::Warning(text) => tracing::warn!("{text}"),
        }
        match (&self.0, notice) {
            // A panic has been printed by now. Unwinding further would end the join.
            (Some(callback), _) => _ = catch_unwind(AssertUnwindSafe(|| callback(notice))),
            // One write, so that the lines of ranks that share a terminal do not mix.
            (None, Notice::Warning(text)) => _ = std::io::stderr().write_all(format!("wireup: {text}\n").as_bytes()),
            (None, _) => {}
        }
    }
}
