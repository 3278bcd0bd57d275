//! What a group reports without being asked.

use std::io::Write;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use wireup_core::{Error, Rail, Rank, RankSet, Secret};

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
        /// The secret in force, which may have come from the launcher.
        secret: Option<Secret>,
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
    PeerLeft(Rank),
    /// The ranks that the error blames have failed.
    PeerFailed(Error),
    /// A rail to this rank has been proven.
    RailUp(Rank, Rail),
    /// A rail to this rank has been lost, for this reason.
    RailDown(Rank, Rail, String),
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
            // A panic has been printed by now. Unwinding further would leave the group with no driver.
            (Some(callback), _) => _ = catch_unwind(AssertUnwindSafe(|| callback(notice))),
            // One write, so that the lines of ranks that share a terminal do not mix.
            (None, Notice::Warning(text)) => _ = std::io::stderr().write_all(format!("wireup: {text}\n").as_bytes()),
            (None, _) => {}
        }
    }
}
