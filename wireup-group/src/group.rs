//! The group: what it knows about itself, and how it ends. Its operations are in the modules below.

mod collective;
mod links;
mod messages;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use wireup_core::{Buffer, Epoch, Error, ErrorKind, Member, Phase, Rank, Status};

pub use self::messages::ANY_RANK;
use crate::handover::Engine as _;
use crate::registry::Registration;
use crate::shared::{Limit, Shared};
use crate::watch::Subject;
use crate::{Builder, Event};

/// One rank's view of a job whose processes have all found each other.
///
/// Any number of threads may use it at once. There is no "not connected" error: links are made when first needed.
/// Its rank, size and epoch never change.
///
/// Dropping a group closes it as [`close`](Group::close) does, but waits no longer than the peer timeout. Dropping it
/// in a panic aborts it. A forked child may drop its copy, which does nothing, but must not use it.
///
/// ```
/// # wireup_group::doctest_ranks(3, |group| {
/// use wireup_group::{Rank, Tag};
///
/// let (me, size) = (group.rank().0, group.size());
/// group.send(Rank((me + 1) % size), Tag(0), b"hello")?;
/// let message = group.recv(Rank((me + size - 1) % size), Tag(0))?;
/// assert_eq!(&message.payload()[..], b"hello");
/// group.barrier()?;
/// group.close()
/// # });
/// ```
pub struct Group {
    shared: Arc<Shared>,
    facts: Facts,
    /// Manual mode has none.
    standby: Option<JoinHandle<()>>,
    closed: bool,
    _registration: Option<Registration>,
}

/// What never changes after the join, and so needs no lock.
pub(crate) struct Facts {
    pub rank: Rank,
    pub size: u32,
    pub epoch: Epoch,
    pub local_rank: u32,
    pub local_size: u32,
    pub launcher: Option<&'static str>,
    pub addresses: Vec<SocketAddr>,
    pub transport_name: &'static str,
    pub transport_detail: String,
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub max_message_bytes: usize,
}

/// A group's blocking calls, with a deadline. Made by [`Group::within`] and [`Group::until`].
///
/// Expiry is [`ErrorKind::TimedOut`], and the error names whom the call was waiting for.
/// It is local, loses nothing, and the call can be made again.
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use std::time::Duration;
/// use wireup_group::{ANY_RANK, ErrorKind, Tag};
///
/// let error = group.within(Duration::from_millis(10)).recv(ANY_RANK, Tag(0)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::TimedOut);
/// group.within(Duration::from_secs(60)).barrier()
/// # });
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Timed<'a> {
    group: &'a Group,
    limit: Limit,
}

impl Group {
    pub(crate) fn new(
        shared: Arc<Shared>,
        facts: Facts,
        standby: Option<JoinHandle<()>>,
        registration: Option<Registration>,
    ) -> Group {
        Group { shared, facts, standby, closed: false, _registration: registration }
    }

    /// Joins the job that the launcher or the `WIREUP_` variables describe, and waits until every rank has.
    pub fn from_env() -> Result<Group, Error> {
        Builder::from_env()?.join()
    }

    /// A builder that has read nothing from the environment.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.facts.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.facts.size
    }

    /// The name of this group's roster, which is the same on every rank.
    pub fn epoch(&self) -> Epoch {
        self.facts.epoch
    }

    /// This rank's place among those on its host, as the launcher says, or else among those with its host's name.
    pub fn local_rank(&self) -> u32 {
        self.facts.local_rank
    }

    /// How many ranks are on this host, from the same source as [`local_rank`](Group::local_rank) if that tells.
    pub fn local_size(&self) -> u32 {
        self.facts.local_size
    }

    /// The launcher that the settings came from, for people.
    pub fn launcher(&self) -> Option<&'static str> {
        self.facts.launcher
    }

    /// Where [`status`](crate::status) reaches this rank.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.facts.addresses
    }

    /// The transport that carries messages: `tcp`, `verbs` or `ucx`.
    pub fn transport_name(&self) -> &'static str {
        self.facts.transport_name
    }

    /// More about the transport, for people. It may be empty.
    pub fn transport_detail(&self) -> &str {
        &self.facts.transport_detail
    }

    /// Where `rank` runs, if there is such a rank.
    pub fn member(&self, rank: Rank) -> Option<Member> {
        self.shared.handover.read(|engine| engine.job.member(rank))
    }

    /// What this rank would answer to [`status`](crate::status).
    pub fn status(&self) -> Status {
        self.shared.handover.read(|engine| engine.job.status())
    }

    /// Why the whole group has failed, if it has. Every later operation fails with this.
    pub fn failure(&self) -> Option<Error> {
        self.shared.handover.read(|engine| engine.job.failure().cloned())
    }

    /// Why `rank` can no longer be reached, if it has failed or left.
    pub fn peer_error(&self, rank: Rank) -> Option<Error> {
        self.shared.handover.read(|engine| engine.job.peer_error(rank))
    }

    /// How much of the [budget](Builder::budget_bytes) is held by messages that no receive has taken.
    pub fn unmatched_bytes(&self) -> usize {
        self.shared.handover.read(|engine| engine.job.unmatched_bytes())
    }

    /// Zeroed memory that the transport moves fastest, such as memory registered with an RDMA device.
    pub fn allocate(&self, len: usize) -> Result<Buffer, Error> {
        self.shared.handover.with(|engine| engine.job.allocate(len))
    }

    /// The blocking calls, each of which gives up after `timeout`.
    pub fn within(&self, timeout: Duration) -> Timed<'_> {
        Timed { group: self, limit: Limit::Within(timeout) }
    }

    /// The blocking calls, which give up at `deadline`.
    pub fn until(&self, deadline: Instant) -> Timed<'_> {
        Timed { group: self, limit: Limit::Until(deadline) }
    }

    #[inline]
    fn untimed(&self) -> Timed<'_> {
        Timed { group: self, limit: Limit::None }
    }

    /// The next event, if there is one. The latest 1,024 are kept.
    pub fn poll_event(&self) -> Option<Event> {
        self.wait_event(Duration::ZERO)
    }

    /// The next event, if there is one within `timeout`.
    pub fn wait_event(&self, timeout: Duration) -> Option<Event> {
        self.shared.handover.wait(|now| now.checked_add(timeout), |engine| engine.events.pop_front())
    }

    /// Starts the sends that are waiting to leave as a batch. Any wait does so too, and so does the standby thread
    /// within about two milliseconds.
    pub fn flush(&self) {
        self.shared.handover.with(|engine| engine.flush());
    }

    /// Drives the group until something changes, for at most `timeout`, and at least once. In
    /// [manual mode](Builder::manual), this is how to keep it going between other calls.
    ///
    /// A change since the last call counts too, so a loop that tests several requests and then calls this never sleeps
    /// on one that has just ended. That holds as long as one thread at a time runs such a loop.
    pub fn progress(&self, timeout: Duration) {
        let has_changed = |engine: &mut crate::engine::Engine| {
            let changes = engine.changes();
            (std::mem::replace(&mut engine.changes_seen, changes) != changes).then_some(())
        };
        let mut is_first = true;
        let handover = &self.shared.handover;
        // The first look never ends the wait, so that the group is driven at least once.
        let is_stale = handover.with(has_changed).is_some();
        handover.wait(
            |now| if is_stale { Some(now) } else { now.checked_add(timeout) },
            |engine| if std::mem::take(&mut is_first) { None } else { has_changed(engine) },
        );
    }

    /// Fails the group on every rank, which wakes all that wait there with [`Aborted`](ErrorKind::Aborted) and
    /// this reason. Close or drop the group before the process exits, so that the news has time to leave.
    pub fn abort(&self, reason: &str) {
        self.shared.handover.with(|engine| {
            engine.job.abort(reason);
            engine.flush();
        });
    }

    /// Delivers what has been sent, and leaves. It does not wait for the other ranks to close, and is no failure to
    /// them unless they still need this one. At the [timeout](Builder::timeout) it is [`ErrorKind::Undelivered`].
    ///
    /// Collectives that are still posted are finished first. But if a wait for one has timed out, the group fails,
    /// blaming the ranks that never entered it. The group's sockets are released once its last
    /// [`Request`](crate::Request) has been dropped too.
    pub fn close(mut self) -> Result<(), Error> {
        self.shut(self.facts.timeout)
    }

    /// Like [`close`](Group::close), with another bound.
    pub fn close_within(mut self, timeout: Duration) -> Result<(), Error> {
        self.shut(timeout)
    }

    /// Like [`close`](Group::close), on a thread of its own that starts at once and goes on if the future is dropped.
    #[cfg(feature = "async")]
    pub fn close_async(self) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        crate::offload::offload("wireup-close", |_| self.close())
    }

    fn shut(&mut self, timeout: Duration) -> Result<(), Error> {
        if self.shared.origin.is_forked() {
            return Err(Error::new(ErrorKind::Usage, Phase::Close, "a forked child cannot close its parent's group"));
        }
        self.closed = true;
        let limit = Instant::now().checked_add(timeout).map_or(Limit::None, Limit::Until);
        let handover = &self.shared.handover;
        let give_up = |even_if_patient| {
            handover.with(|engine| {
                engine.collectives.give_up(&mut engine.job, even_if_patient);
                engine.flush();
            });
        };
        if handover.read(|engine| engine.collectives.is_busy()) {
            self.progress(Duration::ZERO);
            give_up(false);
            let finished = |engine: &mut crate::engine::Engine| (!engine.collectives.is_busy()).then_some(());
            if self.shared.block(limit, Subject::Collective(u64::MAX), finished).is_err() {
                give_up(true);
            }
        }
        handover.with(|engine| engine.job.close());
        let result = self.shared.block(limit, Subject::Close, |engine| engine.job.poll_close());
        let result = result.map_err(|late| Error::new(ErrorKind::Undelivered, late.phase(), late.message()));
        if let Err(error) = &result {
            // Nobody will drive the engine again, so no request may be left waiting on it.
            handover.with(|engine| {
                engine.job.fail(error.clone());
                engine.flush();
            });
        }
        handover.stop();
        // A waker that the standby thread drops can own the group.
        if let Some(standby) = self.standby.take().filter(|standby| standby.thread().id() != thread::current().id()) {
            _ = standby.join();
        }
        let result = result.flatten();
        tracing::debug!(rank = self.facts.rank.0, ?result, "closed");
        result
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.shared.origin.is_forked() {
            // The sockets are the parent's, the thread does not exist here, and it may have held the lock (F10).
            return std::mem::forget((self.shared.clone(), self.standby.take()));
        }
        if !self.closed {
            if thread::panicking() {
                self.abort("a thread that owned the group panicked");
            }
            _ = self.shut(self.facts.timeout.min(self.facts.peer_timeout));
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Facts { rank, size, epoch, .. } = &self.facts;
        f.debug_struct("Group").field("rank", rank).field("size", size).field("epoch", epoch).finish_non_exhaustive()
    }
}
