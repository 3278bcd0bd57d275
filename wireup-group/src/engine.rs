//! Everything under the group's lock: the protocol, and what has to move along with it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use wireup_core::internal::{Taking, Topic};
use wireup_core::{Buffer, Completion, EAGER_BYTES, Error, OpId, Payload, RailInfo, RailState, Rank};
use wireup_job::{Drivers, JobEvent, View};

use crate::Message;
use crate::deferred::{Task, Tasks};
use crate::events::Events;
use crate::handover::{self, Turn, earlier};
use crate::job::Job;
use crate::loans::{Loan, Loans};
use crate::notice::{Event, Notice, Reporter};
use crate::watch::Watches;

/// A posted send that follows another within this time is part of a burst, and waits to leave with the rest.
const BURST_GAP: Duration = Duration::from_micros(20);
/// The clock is read for one in so many posts of a burst.
const POSTS_PER_LOOK: u32 = 16;
/// A flush that is quicker has made no system call. The burst then leaves in parts, so that the peer can begin.
const CHEAP_FLUSH: Duration = Duration::from_nanos(900);

pub(crate) struct Engine {
    pub job: Job,
    pub collectives: Drivers,
    pub watches: Watches,
    pub events: Events,
    pub loans: Loans,
    tasks: Tasks,
    /// The sends, and the receives into the caller's memory, that are under way and whose requests have been dropped.
    forgotten: BTreeSet<OpId>,
    /// False in manual mode, where nobody would come back for a batch.
    batches: bool,
    /// When the last send was posted, unless there has been a wait since.
    last_post: Option<Instant>,
    /// Whether sends are being held back for a batch.
    holding: bool,
    unclocked_posts: u32,
    flushes_cheaply: bool,
    /// Changes that the job does not know of.
    own_changes: u64,
    /// The count of changes when `Group::progress` last returned.
    pub changes_seen: u64,
    /// Is reused once the payloads cut from it have been dropped.
    scratch: BytesMut,
}

impl Engine {
    pub(crate) fn new(job: Job, batches: bool, reporter: Reporter) -> Engine {
        Engine {
            job,
            collectives: Drivers::default(),
            watches: Watches::default(),
            events: Events::default(),
            loans: Loans::default(),
            tasks: Tasks::new(reporter),
            forgotten: BTreeSet::new(),
            batches,
            last_post: None,
            holding: false,
            unclocked_posts: 0,
            flushes_cheaply: false,
            own_changes: 0,
            changes_seen: 0,
            scratch: BytesMut::new(),
        }
    }

    /// Follows every posted send. The first of a burst leaves at once, so a lone message is never delayed.
    #[inline]
    pub(crate) fn batch_or_flush(&mut self) {
        if self.holding && self.unclocked_posts + 1 < POSTS_PER_LOOK {
            self.unclocked_posts += 1;
        } else {
            self.look_at_burst();
        }
    }

    fn look_at_burst(&mut self) {
        let now = self.batches.then(Instant::now);
        let is_within =
            |span| self.last_post.zip(now).is_some_and(|(last, now)| now.saturating_duration_since(last) < span);
        self.unclocked_posts = 0;
        if is_within(BURST_GAP) && !(self.holding && self.flushes_cheaply) {
            (self.last_post, self.holding) = (now, true);
            return;
        }
        let goes_on = is_within(BURST_GAP);
        handover::Engine::flush(self);
        if goes_on {
            (self.last_post, self.holding) = (now, true);
        } else if let Some(before) = now {
            let now = Instant::now();
            (self.last_post, self.flushes_cheaply) = (Some(now), now.saturating_duration_since(before) < CHEAP_FLUSH);
        }
    }

    /// A send has found no room, which what has arrived may make.
    #[cold]
    pub(crate) fn try_send_again(&mut self, topic: Topic, to: Rank, payload: &[u8]) -> Result<bool, Error> {
        handover::Engine::poll(self);
        self.job.try_send(topic, to, &[], payload)
    }

    pub(crate) fn copy_small(&mut self, bytes: &[u8]) -> Payload {
        self.scratch.extend_from_slice(bytes);
        self.scratch.split().freeze().into()
    }

    /// Gives the payload back at once if the job has been given a [stand-in](crate::loans) for it.
    #[inline]
    pub(crate) fn post_send(
        &mut self,
        to: Rank,
        topic: Topic,
        header: &[u8],
        payload: Payload,
    ) -> (OpId, Option<Payload>) {
        let (sent, kept) = match needs_stand_in(&payload) {
            false => (payload, None),
            true => (self.loans.lend(payload.clone(), None), Some(payload)),
        };
        let op = self.job.post_send(topic, to, header, sent);
        (op, kept)
    }

    /// The job would drop the payload of a send that it abandoned, under the lock. So this gives it back if the send
    /// is over, and otherwise leaves it to be dropped as a task.
    #[inline]
    pub(crate) fn forget_send(&mut self, op: OpId) -> Option<Payload> {
        let sent = self.take_sent(op);
        if sent.is_none() {
            self.job.watch(op);
            self.forgotten.insert(op);
        }
        unless_stand_in(sent?.1)
    }

    #[inline]
    pub(crate) fn flush_matched(&mut self) {
        // A receive may have matched a large message, whose sender now has to be asked for it.
        if !self.holding && self.job.wants_progress() {
            self.job.flush();
        }
    }

    /// Leaves the message of a receive into the caller's memory for the next one, and has that memory dropped as a task.
    pub(crate) fn forget_lent_recv(&mut self, op: OpId) {
        self.job.recall(op);
        self.job.watch(op);
        self.forgotten.insert(op);
    }

    /// What a turn of a dash has come to. It goes on only while nothing else needs this thread.
    #[inline(always)]
    pub(crate) fn turn(&mut self, taking: Taking) -> Turn {
        match taking {
            Taking::Taken => Turn::Done,
            Taking::Declined => Turn::GiveUp,
            Taking::Nothing if !handover::Engine::wants_progress(self) => Turn::Again,
            Taking::Nothing => {
                handover::Engine::flush(self);
                if handover::Engine::wants_progress(self) { Turn::GiveUp } else { Turn::Again }
            }
        }
    }

    /// The next token of a completion set.
    pub(crate) fn next_ready(&mut self, set: u64) -> Option<u64> {
        self.watches.wakers.next_ready(set).or_else(|| {
            self.gather();
            self.watches.wakers.next_ready(set)
        })
    }

    /// Something that the job does not know of may have ended a wait.
    pub(crate) fn note_change(&mut self) {
        self.own_changes += 1;
    }

    #[inline]
    pub(crate) fn take_sent(&mut self, op: OpId) -> Option<(Result<(), Error>, Payload)> {
        match self.job.take(op)? {
            Completion::Sent(payload) => Some((Ok(()), payload)),
            Completion::SendFailed(error, payload) => Some((Err(error), payload)),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn take_received(&mut self, view: &View, op: OpId) -> Option<Result<Message, (Error, Option<Buffer>)>> {
        match self.job.take(op)? {
            Completion::Received(mut message) => {
                message.set_source(message.source().and_then(|rank| view.inner(rank)));
                Some(Ok(Message(message)))
            }
            Completion::RecvFailed(error, buffer) => Some(Err((error, buffer))),
            _ => None,
        }
    }

    /// For the steps of a close.
    pub(crate) fn act_on_collectives<R>(&mut self, act: impl FnOnce(&mut Drivers, &mut Job) -> R) -> R {
        let result = act(&mut self.collectives, &mut self.job);
        self.own_changes += 1;
        handover::Engine::flush(self);
        result
    }

    /// Acts on what the job has just found.
    #[inline]
    fn digest(&mut self) {
        if self.collectives.is_busy() {
            self.own_changes += u64::from(self.collectives.advance(&mut self.job));
        }
        while let Some(event) = self.job.poll_event() {
            self.handle_event(event);
        }
    }

    #[inline(never)]
    fn flush_work(&mut self) {
        if self.job.wants_progress() {
            self.job.flush();
        }
        self.digest();
    }

    fn drop_forgotten(&mut self, op: OpId) {
        // If there was no memory for the first recall, a receive has gone on, and has its message.
        self.job.recall(op);
        let task = match self.job.take(op) {
            Some(Completion::Sent(payload) | Completion::SendFailed(_, payload)) => {
                unless_stand_in(payload).map(Task::Drop)
            }
            Some(Completion::RecvFailed(_, buffer)) => buffer.map(Task::DropBuffer),
            _ => return,
        };
        task.into_iter().for_each(|task| self.tasks.push(task));
        self.forgotten.remove(&op);
    }

    /// Finds the tasks, and the members of completion sets, that are due.
    #[inline(never)]
    fn gather(&mut self) {
        while let Some(op) = self.job.poll_done() {
            match self.forgotten.contains(&op) {
                true => self.drop_forgotten(op),
                false => self.watches.wakers.handle_done(op, &mut self.tasks),
            }
        }
        while let Some(Loan { payload, reserved_for }) = self.loans.poll_return() {
            if let Some(to) = reserved_for {
                self.job.release_copy(to, payload.len());
                self.own_changes += 1;
            }
            self.tasks.push(Task::Drop(payload));
        }
        while let Some(mut vector) = self.collectives.poll_orphan() {
            let memory = vector.take_memory().into_iter().flat_map(|(input, output)| [input, output.into()]);
            memory.for_each(|payload| self.tasks.push(Task::Drop(payload)));
        }
        let changes = handover::Engine::changes(self);
        self.watches.wakers.handle_changes(&self.job, changes, &self.collectives, &mut self.tasks);
    }

    /// Ranks share a log, so a warning says whose it is.
    fn warn(&mut self, text: &str) {
        let whose = self.job.rank().map(|rank| format!(" (reported by rank {})", self.job.launch_rank(rank)));
        self.tasks.warn(format!("{text}{}", whose.unwrap_or_default()));
    }

    #[cold]
    fn handle_event(&mut self, event: JobEvent) {
        let event = match event {
            JobEvent::Progress { missing } => {
                return self.tasks.push(Task::Report(Notice::Joining { size: self.job.size(), missing }));
            }
            JobEvent::Joined => return,
            JobEvent::Surveyed => return self.job.answer_survey(self.watches.waits(&self.job, &self.collectives)),
            JobEvent::Warning(text) => return self.warn(&text),
            JobEvent::PeerLeft(rank) => Event::PeerLeft { rank },
            JobEvent::PeerFailed(error) => Event::PeerFailed { error },
            JobEvent::GroupFailed(error) => Event::GroupFailed { error },
            JobEvent::Waiting(count) => Event::Waiting { count },
            JobEvent::RailUp(rank, rail) => Event::RailUp { rank, rail },
            JobEvent::RailDown(rank, rail, why) => {
                // With no rail left, either the peer's failure is about to be reported, or the wait for it will say so.
                let rails = self.job.rails(rank);
                if rails.iter().any(|other| other.rail != rail && other.state == RailState::Ready)
                    && let Some(RailInfo { device, problem, .. }) = rails.iter().find(|info| info.rail == rail)
                {
                    let peer = self.job.describe(&rank.into());
                    let why = problem.as_ref().filter(|problem| problem.starts_with(&why)).unwrap_or(&why);
                    self.warn(&format!("the rail from {device} to {peer} is down: {why}"));
                }
                Event::RailDown { rank, rail, reason: why }
            }
        };
        self.tasks.push(Task::Trace(event.clone()));
        self.events.push(event);
        self.own_changes += 1;
    }
}

/// A stand-in is dropped at once, so that its loan has ended by the time that the lock is let go.
#[inline]
fn unless_stand_in(payload: Payload) -> Option<Payload> {
    (!needs_stand_in(&payload)).then_some(payload)
}

/// The job itself sees to it that a transport never has the last clone of the caller's numbers.
#[inline]
fn needs_stand_in(payload: &Payload) -> bool {
    payload.len() > EAGER_BYTES && !payload.is_lent()
}

impl handover::Engine for Engine {
    type Deferred = Tasks;

    fn poll(&mut self) {
        (self.last_post, self.holding) = (None, false);
        self.watches.review(&mut self.job, &self.collectives, &mut self.tasks);
        self.job.poll();
        self.digest();
    }

    fn poll_hot(&mut self) {
        self.job.poll_hot();
        self.digest();
    }

    #[inline(always)]
    fn flush(&mut self) {
        (self.last_post, self.holding) = (None, false);
        // Every call flushes, and most find nothing to do.
        if self.job.wants_progress() || self.collectives.is_busy() || self.job.has_events() {
            self.flush_work();
        }
    }

    #[inline]
    fn changes(&self) -> u64 {
        self.job.changes() + self.own_changes
    }

    #[inline(always)]
    fn wants_progress(&self) -> bool {
        self.holding || self.job.wants_progress() || self.collectives.is_busy()
    }

    #[inline]
    fn is_transferring(&self) -> bool {
        self.job.wants_progress()
    }

    fn is_in_steps(&self) -> bool {
        self.collectives.is_moving_pieces()
    }

    #[inline]
    fn is_awaited(&self) -> bool {
        self.watches.wakers.has_futures()
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        let before = self.job.changes();
        let timeout =
            if self.holding || self.collectives.has_more() { Some(Duration::ZERO) } else { self.job.prepare_wait() };
        if self.job.changes() != before {
            return Some(Duration::ZERO);
        }
        earlier(timeout, self.watches.until_review())
    }

    #[inline]
    fn take_deferred(&mut self) -> Option<Tasks> {
        if !self.may_have_deferred() {
            return None;
        }
        self.gather();
        self.tasks.take()
    }

    #[inline(always)]
    fn may_have_deferred(&self) -> bool {
        let has_own = !self.tasks.is_empty() || !self.watches.wakers.is_empty() || !self.forgotten.is_empty();
        has_own || self.loans.has_returns() || self.collectives.has_orphans()
    }
}
