//! Everything under the group's lock: the protocol, and what has to move along with it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use wireup_core::internal::{JobEvent, Lane};
use wireup_core::{Buffer, Completion, Error, OpId, Payload, Rail, RailInfo, RailState, Rank, Tag, Transport};

use crate::Message;
use crate::collectives::Collectives;
use crate::handover::{self, Errand, earlier};
use crate::notice::{Event, Notice, Reporter};
use crate::watch::Watches;

pub(crate) type AnyTransport = Box<dyn Transport + Send>;
pub(crate) type Job = wireup_core::internal::Job<AnyTransport>;

/// A posted send that follows another within this time is part of a burst, and waits to leave with the rest.
const BURST_GAP: Duration = Duration::from_micros(20);
/// How many events are kept for a program that does not ask. The oldest go first.
const MAX_EVENTS: usize = 1024;

pub(crate) struct Engine {
    pub job: Job,
    pub collectives: Collectives,
    pub watches: Watches,
    pub events: VecDeque<Event>,
    notices: Vec<Notice>,
    reporter: Reporter,
    pub size: u32,
    /// False in manual mode, where nobody would come back for a batch.
    batches: bool,
    /// When the last send was posted, unless there has been a wait since.
    last_post: Option<Instant>,
    /// Whether sends are being held back for a batch.
    holding: bool,
    /// Changes that the job does not know of.
    own_changes: u64,
    /// The count of changes when `Group::progress` last returned.
    pub changes_seen: u64,
    /// Is reused once the payloads cut from it have been dropped.
    scratch: BytesMut,
}

impl Engine {
    pub(crate) fn new(job: Job, size: u32, batches: bool, reporter: Reporter) -> Engine {
        Engine {
            job,
            collectives: Collectives::default(),
            watches: Watches::default(),
            events: VecDeque::new(),
            notices: Vec::new(),
            reporter,
            size,
            batches,
            last_post: None,
            holding: false,
            own_changes: 0,
            changes_seen: 0,
            scratch: BytesMut::new(),
        }
    }

    /// Follows every posted send. The first of a burst leaves at once, so a lone message is never delayed.
    #[inline]
    pub(crate) fn batch_or_flush(&mut self) {
        if let Some(last) = self.last_post {
            let now = Instant::now();
            if now.saturating_duration_since(last) < BURST_GAP {
                (self.last_post, self.holding) = (Some(now), true);
                return;
            }
        }
        handover::Engine::flush(self);
        self.last_post = self.batches.then(Instant::now);
    }

    pub(crate) fn copy_small(&mut self, bytes: &[u8]) -> Payload {
        self.scratch.extend_from_slice(bytes);
        self.scratch.split().freeze().into()
    }

    #[inline]
    pub(crate) fn post_recv(&mut self, from: Option<Rank>, tag: Tag, into: Option<Buffer>, rail: Option<Rail>) -> OpId {
        let op = self.job.post_recv(Lane::User, from, tag, into, rail);
        // It may have matched a large message, whose sender now has to be asked for it.
        if !self.holding && self.job.wants_progress() {
            self.job.flush();
        }
        op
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
    pub(crate) fn take_received(&mut self, op: OpId) -> Option<Result<Message, (Error, Option<Buffer>)>> {
        match self.job.take(op)? {
            Completion::Received(message) => Some(Ok(Message(message))),
            Completion::RecvFailed(error, buffer) => Some(Err((error, buffer))),
            _ => None,
        }
    }

    /// Acts on what the job has just found.
    #[inline]
    fn digest(&mut self) {
        if self.collectives.is_busy() {
            self.own_changes += self.collectives.advance(&mut self.job);
        }
        while let Some(event) = self.job.poll_event() {
            self.handle_event(event);
        }
    }

    #[cold]
    fn gather_errand(&mut self) -> Option<Errand> {
        let wakers = self.watches.take_due_wakers(&self.job, self.job.changes() + self.own_changes);
        if self.notices.is_empty() && wakers.is_empty() {
            return None;
        }
        let (notices, reporter) = (std::mem::take(&mut self.notices), self.reporter.clone());
        Some(Box::new(move || {
            wakers.into_iter().for_each(std::task::Waker::wake);
            notices.iter().for_each(|notice| reporter.report(notice));
        }))
    }

    #[cold]
    fn handle_event(&mut self, event: JobEvent) {
        let event = match event {
            JobEvent::Progress { missing } => {
                self.notices.retain(|notice| !matches!(notice, Notice::Joining { .. }));
                return self.notices.push(Notice::Joining { size: self.size, missing });
            }
            JobEvent::Joined => return,
            JobEvent::Warning(text) => return self.notices.push(Notice::Warning(text)),
            JobEvent::PeerLeft(rank) => Event::PeerLeft { rank },
            JobEvent::PeerFailed(error) => Event::PeerFailed { error },
            JobEvent::GroupFailed(error) => Event::GroupFailed { error },
            JobEvent::RailUp(rank, rail) => Event::RailUp { rank, rail },
            JobEvent::RailDown(rank, rail, why) => {
                // With no rail left, either the peer's failure is about to be reported, or the wait for it will say so.
                let rails = self.job.rails(rank);
                if rails.iter().any(|other| other.rail != rail && other.state == RailState::Ready)
                    && let Some(RailInfo { device, .. }) = rails.iter().find(|info| info.rail == rail)
                {
                    let peer = self.job.describe(&rank.into());
                    self.notices.push(Notice::Warning(format!("the rail from {device} to {peer} is down: {why}")));
                }
                Event::RailDown { rank, rail, reason: why }
            }
        };
        tracing::debug!(?event);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.own_changes += 1;
    }
}

impl handover::Engine for Engine {
    fn poll(&mut self) {
        (self.last_post, self.holding) = (None, false);
        self.watches.review(&mut self.job, &self.collectives, &mut self.notices);
        self.job.poll();
        self.digest();
    }

    fn poll_hot(&mut self) {
        self.job.poll_hot();
        self.digest();
    }

    #[inline]
    fn flush(&mut self) {
        (self.last_post, self.holding) = (None, false);
        // Every wait flushes, and most find nothing to do. This spares them the clock.
        if self.job.wants_progress() {
            self.job.flush();
        }
        self.digest();
    }

    #[inline]
    fn changes(&self) -> u64 {
        self.job.changes() + self.own_changes
    }

    #[inline]
    fn wants_progress(&self) -> bool {
        self.holding || self.job.wants_progress() || self.collectives.is_busy()
    }

    #[inline]
    fn is_awaited(&self) -> bool {
        self.watches.has_wakers()
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        let before = self.job.changes();
        let timeout = if self.holding { Some(Duration::ZERO) } else { self.job.prepare_wait() };
        if self.job.changes() != before {
            return Some(Duration::ZERO);
        }
        earlier(timeout, self.watches.until_review())
    }

    #[inline]
    fn take_errand(&mut self) -> Option<Errand> {
        if self.notices.is_empty() && !self.watches.has_wakers() { None } else { self.gather_errand() }
    }
}
