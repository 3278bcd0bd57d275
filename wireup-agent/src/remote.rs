//! Another agent, and the transfers to and from it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use wireup_blocks::internal::{PeerId, Plan, TransferId};
use wireup_blocks::{Blob, Block, Direction};
use wireup_core::{Error, ErrorKind, Phase, RailInfo, RailState};

use crate::engine::Shared;

/// When a wait first says what it is waiting for (I9). It says so again each time that the transfer's age has doubled.
const FIRST_WARNING: Duration = Duration::from_secs(10);

struct Peer {
    shared: Arc<Shared>,
    id: PeerId,
    name: String,
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.shared.with(|service| service.remove_peer(self.id, false));
    }
}

/// A connection to another agent. Its transfers end in the order of posting, but their bytes move at the same time.
///
/// If the connection fails, so do the transfers on it, and the next one makes it again. It closes when its last clone,
/// [`Prepared`] and [`Transfer`] have been dropped, and its transfers have ended.
#[derive(Clone)]
pub struct Remote(Arc<Peer>);

/// A list of blocks that can be posted any number of times, also while it is under way.
#[derive(Clone)]
pub struct Prepared {
    remote: Remote,
    plan: Plan,
}

/// A posted transfer. If it is dropped it goes on, and nobody hears how it ends.
#[must_use = "only a wait shows whether it has succeeded"]
pub struct Transfer {
    remote: Remote,
    id: TransferId,
    posted_at: Instant,
    warnings: AtomicU32,
}

impl Remote {
    pub(crate) fn new(shared: Arc<Shared>, blob: &Blob) -> Result<Remote, Error> {
        let id = shared.with(|service| service.add_peer(blob))??;
        Ok(Remote(Arc::new(Peer { shared, id, name: blob.name().into() })))
    }

    /// What it calls itself.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The rails of the connection, with their counters.
    pub fn rails(&self) -> Vec<RailInfo> {
        self.0.shared.with(|service| service.rails(self.0.id)).unwrap_or_default()
    }

    /// Makes a list of up to [`MAX_BLOCKS`](crate::MAX_BLOCKS) blocks, in any regions of the two agents, ready to post.
    pub fn prepare(&self, direction: Direction, blocks: impl IntoIterator<Item = Block>) -> Result<Prepared, Error> {
        Ok(Prepared { remote: self.clone(), plan: Plan::new(direction, blocks)? })
    }

    /// Posts a notification alone. It arrives after all that was posted to this remote before has ended there.
    pub fn notify(&self, bytes: &[u8]) -> Result<Transfer, Error> {
        self.prepare(Direction::Write, [])?.post_and_notify(bytes)
    }

    /// Ends the connection now, for every clone. Its transfers fail with [`ErrorKind::Cancelled`], and may have been
    /// done in part.
    pub fn remove(&self) {
        _ = self.0.shared.with(|service| service.remove_peer(self.0.id, true));
    }
}

impl Prepared {
    /// Starts the transfer, which waits for the connection if that is not up yet. If either agent finds a block out of
    /// bounds or a key revoked, it fails with [`ErrorKind::Denied`], and no byte is touched.
    pub fn post(&self) -> Result<Transfer, Error> {
        self.start(None)
    }

    /// The same, and the remote agent gets a [`Notification`](crate::Notification) once a write has landed there, or a
    /// read has no more need of its memory.
    pub fn post_and_notify(&self, bytes: &[u8]) -> Result<Transfer, Error> {
        self.start(Some(bytes))
    }

    fn start(&self, notification: Option<&[u8]>) -> Result<Transfer, Error> {
        let Peer { shared, id, .. } = &*self.remote.0;
        let id = shared.with(|service| service.post(*id, &self.plan, notification))??;
        Ok(Transfer { remote: self.remote.clone(), id, posted_at: Instant::now(), warnings: 0.into() })
    }
}

impl Transfer {
    /// Whether it has succeeded yet, or why it has failed. It does not wait.
    pub fn test(&self) -> Result<bool, Error> {
        self.poll(Duration::ZERO)
    }

    /// Waits until every byte is in place, with a warning if that takes long.
    pub fn wait(&self) -> Result<(), Error> {
        self.wait_timeout(Duration::MAX)
    }

    /// The same with a timeout, after which it goes on, and can be waited for again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<(), Error> {
        let started = Instant::now();
        loop {
            let warn_after = FIRST_WARNING.saturating_mul(1 << self.warnings.load(Relaxed).min(30));
            let until_warning = warn_after.saturating_sub(self.posted_at.elapsed());
            if self.poll(until_warning.min(timeout.saturating_sub(started.elapsed())))? {
                return Ok(());
            }
            if self.posted_at.elapsed() >= warn_after {
                let age = self.posted_at.elapsed();
                self.warnings.store((age.as_secs() / FIRST_WARNING.as_secs()).ilog2() + 1, Relaxed);
                self.remote.0.shared.reporter.warn(&format!("waited {age:.0?} for {}", self.describe()));
            }
            if started.elapsed() >= timeout {
                let problem = format!("timed out after {timeout:.1?} waiting for {}", self.describe());
                return Err(Error::new(ErrorKind::TimedOut, Phase::Transfer, problem));
            }
        }
    }

    fn poll(&self, span: Duration) -> Result<bool, Error> {
        Ok(self.remote.0.shared.wait(Some(span), |service| service.outcome(self.id))?.transpose()?.is_some())
    }

    fn describe(&self) -> String {
        let rails = self.remote.rails();
        let state = match rails.iter().find_map(|rail| Some((&rail.peer_address, rail.problem.as_ref()?))) {
            _ if rails.iter().any(|rail| rail.state == RailState::Ready) => "which is connected".into(),
            Some((address, problem)) => format!("which is not connected: {address}: {problem}"),
            None => "which is not connected".into(),
        };
        format!("a transfer with agent \"{}\", {state}", self.remote.name())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        _ = self.remote.0.shared.with(|service| service.forget(self.id));
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.name()).finish()
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Prepared").field(&self.remote).finish_non_exhaustive()
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transfer").field(&self.remote).finish_non_exhaustive()
    }
}
