//! The agent itself: its regions, its remotes, its notifications and its end.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use wireup_blocks::{Access, Blob, Notification};
use wireup_core::{Error, ErrorKind, Phase, Pod};
use wireup_memory::Span;

use crate::engine::{Reporter, Service, Shared};
use crate::region::Region;
use crate::remote::Remote;

/// How long a drop waits for the agent's own transfers, and then for its goodbyes.
const LINGER: Duration = Duration::from_secs(1);

/// One party to one-sided transfers. Any number of threads may share it and its handles.
///
/// Its thread serves other agents' reads and writes, so the program makes no call for them. Dropping it is a
/// [`close`](Agent::close) with a timeout of one second.
pub struct Agent {
    shared: Arc<Shared>,
    name: String,
}

impl Agent {
    pub(crate) fn start(service: Service, name: String, reporter: Reporter, has_thread: bool) -> Result<Agent, Error> {
        let shared = Arc::new(Shared::new(service, reporter, has_thread)?);
        // This wakes the thread, which from now on watches the transport whenever no caller does.
        shared.with(|_| ())?;
        Ok(Agent { shared, name })
    }

    /// What it calls itself.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Takes the caller's memory, such as a `Vec<f32>` or a [`RawMemory`](crate::RawMemory), until the region is
    /// [deregistered](Region::deregister). Nothing is copied.
    pub fn register<T: Pod>(&self, owner: impl AsMut<[T]> + Send + 'static, access: Access) -> Result<Region, Error> {
        Region::new(self.shared.clone(), Span::new(owner), access)
    }

    /// What another agent needs to reach this one, and these regions. With none, it can only notify.
    pub fn export<'a>(&self, regions: impl IntoIterator<Item = &'a Region>) -> Result<Blob, Error> {
        let keys: Vec<_> = regions.into_iter().map(Region::key).collect();
        self.shared.with(|service| service.export(keys))?
    }

    /// Begins to connect to the agent that exported `blob`, and waits for nothing. The remote also serves for the
    /// regions of that agent's later blobs.
    pub fn add_remote(&self, blob: &Blob) -> Result<Remote, Error> {
        Remote::new(self.shared.clone(), blob)
    }

    /// The next notification, or `None` once the timeout has passed. Those of one remote come in the order of posting.
    pub fn wait_notification(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Notification>, Error> {
        self.shared.wait(timeout.into(), |service| service.poll_notification().transpose())?.transpose()
    }

    /// Serves others and moves transfers for that long, and at least once. Only a [manual](crate::Builder::manual) agent
    /// needs it.
    pub fn progress(&self, span: Duration) -> Result<(), Error> {
        self.shared.wait(Some(span), |_| None::<()>).map(drop)
    }

    /// Waits until every transfer that it has posted has ended, and says whether they have.
    pub fn wait_idle(&self, timeout: impl Into<Option<Duration>>) -> Result<bool, Error> {
        Ok(self.shared.wait(timeout.into(), |service| (!service.has_transfers()).then_some(()))?.is_some())
    }

    /// Waits for the transfers that it has posted, fails those of others, and takes leave. It is an error if the timeout
    /// passes first, and then its own transfers fail too. Regions can still be read and deregistered.
    pub fn close(&self, timeout: impl Into<Option<Duration>>) -> Result<(), Error> {
        let finished = self.wait_idle(timeout)?.then_some(());
        self.shared.with(Service::close)?;
        self.shared.wait(Some(LINGER), |service| service.is_closed().then_some(()))?;
        finished.ok_or_else(|| {
            Error::new(ErrorKind::Undelivered, Phase::Close, "the agent closed with transfers unfinished")
        })
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if !self.shared.origin.is_another_process() {
            _ = self.close(LINGER);
        }
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("name", &self.name).finish_non_exhaustive()
    }
}
