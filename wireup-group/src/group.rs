//! The group: what it knows about itself, and how it ends. Its operations are in the modules below.

mod batches;
mod collective;
mod completions;
mod generations;
mod links;
mod messages;
mod posted_vectors;
mod probes;
mod slices;
mod stats;
mod subgroups;
mod vectors;

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use wireup_collective::Seat;
use wireup_core::{Buffer, Epoch, Error, ErrorKind, Member, Phase, Rank, Status};
use wireup_job::{Lineage, View};
use wireup_launch::internal::Registration;

pub use self::completions::{CompletionSet, Ready};
pub use self::messages::ANY_RANK;
pub use self::probes::ANY_TAG;
pub use self::stats::{DeviceStats, Stats};
use crate::Event;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::job::Job;
use crate::shared::{Limit, Shared};
use crate::watch::Subject;

/// How long a close that has given up on a collective outlasts its deadline, so that the others hear whom it blames.
const LAST_WORDS: Duration = Duration::from_millis(500);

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
    facts: Arc<Facts>,
    lineage: Arc<Lineage>,
    /// This rank's place on its host, and how many are there.
    local: OnceLock<(u32, u32)>,
    /// For collectives on vectors, from the first one on.
    seat: OnceLock<Result<Seat, Error>>,
    /// Manual mode has none. The last of the job's groups to close takes it.
    standby: Option<Arc<Mutex<Option<JoinHandle<()>>>>>,
    closed: bool,
    registration: Arc<Option<Registration>>,
}

/// What never changes after the join, and so needs no lock.
pub(crate) struct Facts {
    pub epoch: Epoch,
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
/// It is local, loses nothing, and the call can be made again. Only a [collective on slices](Group::collective) cannot.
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
    /// The group that a job begins with.
    pub(crate) fn first(
        shared: &Shared,
        facts: Facts,
        local: (u32, u32),
        standby: Option<JoinHandle<()>>,
        registration: Option<Registration>,
    ) -> Group {
        let (view, lineage) = shared.handover.with(|engine| {
            let view = engine.job.first_view().unwrap_or_default();
            engine.collectives.open(view.clone());
            (view, engine.job.lineage())
        });
        Group {
            shared: Arc::new(shared.with_view(view, 0)),
            facts: Arc::new(facts),
            // What the launcher says is about the first generation.
            local: if lineage.number == 0 { local.into() } else { OnceLock::new() },
            lineage: Arc::new(lineage),
            seat: OnceLock::new(),
            standby: standby.map(|standby| Arc::new(Mutex::new(Some(standby)))),
            closed: false,
            registration: Arc::new(registration),
        }
    }

    /// Another group of this job, with the view that `open` opens.
    fn sibling(&self, open: impl FnOnce(&mut Job) -> Result<View, Error>) -> Result<Group, Error> {
        let opened = self.shared.handover.with(|engine| {
            let view = open(&mut engine.job)?;
            engine.collectives.open(view.clone());
            Ok(self.shared.with_view(view, engine.events.count))
        });
        Ok(Group {
            shared: Arc::new(opened.map_err(|error| self.shared.view.localize(error))?),
            facts: self.facts.clone(),
            lineage: self.lineage.clone(),
            local: OnceLock::new(),
            seat: OnceLock::new(),
            standby: self.standby.clone(),
            closed: false,
            registration: self.registration.clone(),
        })
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.shared.view.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.shared.view.size()
    }

    /// The name of this group's roster, which is the same on every rank.
    pub fn epoch(&self) -> Epoch {
        self.facts.epoch
    }

    /// This rank's place among those on its host, as the launcher says, or else among those with its host's name.
    pub fn local_rank(&self) -> u32 {
        self.local().0
    }

    /// How many ranks are on this host, from the same source as [`local_rank`](Group::local_rank) if that tells.
    pub fn local_size(&self) -> u32 {
        self.local().1
    }

    fn local(&self) -> (u32, u32) {
        let (view, me) = (&self.shared.view, self.rank());
        let count = |engine: &Engine| {
            let local = (0..).map(Rank).zip(view.members()).filter(|it| engine.job.share_host(view.outer(me), it.1));
            local.fold((0, 0), |(before, all), (rank, _)| (before + u32::from(rank < me), all + 1))
        };
        *self.local.get_or_init(|| self.shared.handover.read(count))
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
        let outer = self.shared.outer(rank).ok()?;
        let Member { host, pid, .. } = self.shared.handover.read(|engine| engine.job.member(outer))?;
        Some(Member::new(rank, host, pid))
    }

    /// For `wireup check`: the host of `rank` or where it should have been, and a number for its network stack.
    #[doc(hidden)]
    pub fn placement(&self, rank: Rank) -> (Option<String>, Option<u64>) {
        let Ok(outer) = self.shared.outer(rank) else { return (None, None) };
        self.shared.handover.read(|engine| (engine.job.host_of(outer), engine.job.host_key(outer)))
    }

    /// What this rank knows by itself of what [`status`](crate::status) tells.
    pub fn status(&self) -> Status {
        self.shared.handover.read(|engine| engine.job.status())
    }

    /// Why the whole group has failed, if it has. Every later operation fails with this.
    pub fn failure(&self) -> Option<Error> {
        self.shared.handover.read(|engine| engine.job.failure().cloned()).map(|error| self.shared.view.localize(error))
    }

    /// Why `rank` can no longer be reached, if it has failed or left.
    pub fn peer_error(&self, rank: Rank) -> Option<Error> {
        let error = |outer| self.shared.handover.read(|engine| engine.job.peer_error(outer));
        self.shared.outer(rank).map_or_else(Some, error).map(|error| self.shared.view.localize(error))
    }

    /// How much of the [budget](crate::Builder::budget_bytes) is held by messages that no receive has taken.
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
        self.shared.handover.wait(|now| now.checked_add(timeout), |engine| self.shared.next_event(engine))
    }

    /// Starts the sends that are waiting to leave as a batch. Any wait does so too, and so does the standby thread
    /// within about two milliseconds.
    pub fn flush(&self) {
        self.shared.handover.with(|engine| engine.flush());
    }

    /// Drives the group until something changes, for at most `timeout`, and at least once. In
    /// [manual mode](crate::Builder::manual), this is how to keep it going between other calls.
    ///
    /// A change since the last call counts too, so a loop that tests several requests and then calls this never sleeps
    /// on one that has just ended. That holds as long as one thread at a time runs such a loop.
    pub fn progress(&self, timeout: Duration) {
        let has_changed = |engine: &mut Engine| {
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

    /// Delivers what has been sent, and leaves. It does not need the other ranks to close, and is no failure to
    /// them unless they still need this one. From eight ranks on it gives them a moment, since closing together is
    /// cheaper: 20 ms, and 1 ms for each rank up to 1,000. It fails if anything that was sent, and not cancelled, is not known to
    /// have arrived: with the cause, or at the [timeout](crate::Builder::timeout) with [`ErrorKind::Undelivered`].
    /// A small message is acknowledged with the next one that comes back, or a heartbeat, so a rank that dies before
    /// then fails this close even if it had the message. A rank that closes declines what it has not received, and
    /// that is no failure.
    ///
    /// Collectives that are still posted are finished first, and every rank must have entered the last broadcast. If a
    /// wait for one has timed out, the group fails instead, blaming the ranks that never entered it. The group's
    /// sockets are released once its last [`Request`](crate::Request) has been dropped too.
    ///
    /// While this process has [another group](Group::split) of the job open, only this group is closed. That waits for
    /// its collectives, and until its messages are on their way, or received if they are large. The last close
    /// reports one that is lost after that.
    pub fn close(mut self) -> Result<(), Error> {
        self.shut(self.facts.timeout, true)
    }

    /// Like [`close`](Group::close), with another bound.
    pub fn close_within(mut self, timeout: Duration) -> Result<(), Error> {
        self.shut(timeout, true)
    }

    /// Like [`close`](Group::close), on a thread of its own that starts at once and goes on if the future is dropped.
    #[cfg(feature = "async")]
    pub fn close_async(self) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        crate::offload::offload("wireup-close", |_| self.close())
    }

    /// With `waits`, it waits for this group's own work also if the job stays open.
    fn shut(&mut self, timeout: Duration, waits: bool) -> Result<(), Error> {
        if self.shared.origin.is_forked() {
            return Err(Error::new(ErrorKind::Usage, Phase::Close, "a forked child cannot close its parent's group"));
        }
        self.closed = true;
        let mut limit = Limit::Within(timeout).starting_now();
        let (handover, context) = (&self.shared.handover, self.shared.view.context());
        if handover.read(|engine| engine.collectives.is_busy()) {
            // A collective that was given up on may have ended since.
            self.progress(Duration::ZERO);
        }
        let (mut given_up, is_last) = handover.with(|engine| {
            engine.job.limit_close(timeout);
            engine.act_on_collectives(|drivers, job| (drivers.close(job, context), drivers.open_count() == 0))
        });
        let is_over = |engine: &mut Engine| (!engine.collectives.holds_up_close(context)).then_some(());
        if (waits || is_last) && self.shared.block(limit, Subject::Collective(context, u64::MAX), is_over).is_err() {
            given_up = handover.with(|engine| engine.act_on_collectives(|drivers, job| drivers.give_up(job, context)));
            limit = Limit::Within(LAST_WORDS);
        }
        let closed = match (is_last, waits) {
            (true, _) => self.leave(limit),
            (false, true) => self.see_messages_off(limit),
            (false, false) => Ok(()),
        };
        closed.and(given_up.map_or(Ok(()), |error| Err(self.shared.view.localize(error))))
    }

    /// The close of a group whose job stays open.
    fn see_messages_off(&self, limit: Limit) -> Result<(), Error> {
        let view = &self.shared.view;
        let sent = self.shared.block(limit, Subject::Close, |Engine { job, .. }| {
            let loss = job.failure().or_else(|| job.loss_in(view)).cloned();
            (loss.is_some() || !job.is_sending(view.context())).then_some(loss)
        });
        let loss = sent.map_err(|late| Error::new(ErrorKind::Undelivered, late.phase(), late.message()))?;
        loss.map_or(Ok(()), |error| Err(view.localize(error)))
    }

    /// The close of the job.
    fn leave(&self, limit: Limit) -> Result<(), Error> {
        let handover = &self.shared.handover;
        let result = self.shared.block(limit, Subject::Close, |engine| engine.job.poll_close());
        let result = result.unwrap_or_else(|late| {
            // Nobody will drive the engine again, so no request may be left waiting on it.
            let error = Error::new(ErrorKind::Undelivered, late.phase(), late.message());
            Err(handover.with(|engine| {
                engine.job.fail(error.clone());
                engine.flush();
                // If the group had failed before, that is the cause.
                engine.job.failure().cloned().unwrap_or(error)
            }))
        });
        handover.stop();
        // A waker that the standby thread drops can own the group.
        let standby = self.standby.as_ref().and_then(|it| it.lock().unwrap_or_else(PoisonError::into_inner).take());
        if let Some(standby) = standby.filter(|standby| standby.thread().id() != thread::current().id()) {
            _ = standby.join();
        }
        tracing::debug!(rank = self.rank().0, ?result, "closed");
        result.map_err(|error| self.shared.view.localize(error))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.shared.origin.is_forked() {
            // The sockets are the parent's, the thread does not exist here, and it may have held the lock.
            return std::mem::forget((self.shared.clone(), self.standby.take()));
        }
        if !self.closed {
            if thread::panicking() {
                self.abort("a thread that owned the group panicked");
            }
            _ = self.shut(self.facts.timeout.min(self.facts.peer_timeout), false);
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size, epoch) = (&self.rank(), &self.size(), &self.facts.epoch);
        f.debug_struct("Group").field("rank", rank).field("size", size).field("epoch", epoch).finish_non_exhaustive()
    }
}
