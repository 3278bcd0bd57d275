//! What a group and its requests share, and through the hand-over with the other groups of the job and the standby thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use wireup_core::internal::{Context, Lane, Topic};
use wireup_core::{Error, Phase, Rank, Tag};
use wireup_job::View;
use wireup_os::fork::Origin;

use crate::Event;
use crate::engine::Engine;
use crate::eventfd::EventfdSleeper;
use crate::handover::{Handover, earlier};
use crate::watch::{SLOW, Subject};

pub(crate) struct Shared {
    pub handover: Arc<Handover<Engine, EventfdSleeper>>,
    pub origin: Origin,
    /// The engine speaks of the job's ranks, and the group's caller of this view's.
    pub view: View,
    /// How many of the job's events this group has looked at. It changes only under the lock.
    events_seen: AtomicU64,
}

/// How long a call may wait.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    None,
    Within(Duration),
    Until(Instant),
}

impl Limit {
    pub(crate) fn deadline(self, now: Instant) -> Option<Instant> {
        match self {
            Limit::None => None,
            Limit::Within(span) => now.checked_add(span),
            Limit::Until(deadline) => Some(deadline),
        }
    }

    /// Whether a dash, which looks at no deadline, is short beside it.
    #[inline]
    pub(crate) fn allows_a_dash(self) -> bool {
        self.patience().is_none_or(|patience| patience >= Duration::from_millis(20))
    }

    /// For a call that waits more than once.
    pub(crate) fn starting_now(self) -> Limit {
        match self {
            Limit::Within(span) => Instant::now().checked_add(span).map_or(Limit::None, Limit::Until),
            other => other,
        }
    }

    pub(crate) fn patience(self) -> Option<Duration> {
        match self {
            Limit::None => None,
            Limit::Within(span) => Some(span),
            Limit::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
        }
    }
}

impl Shared {
    /// For the time until the job has a view.
    pub(crate) fn new(handover: Handover<Engine, EventfdSleeper>) -> Shared {
        Shared { handover: Arc::new(handover), origin: Origin::here(), view: View::default(), events_seen: 0.into() }
    }

    /// For another view of the same job, which gets the events after the first `events_seen`.
    pub(crate) fn with_view(&self, view: View, events_seen: u64) -> Shared {
        Shared { handover: self.handover.clone(), origin: self.origin, view, events_seen: events_seen.into() }
    }

    #[inline]
    pub(crate) fn topic(&self, tag: Tag) -> Topic {
        self.view.topic(Lane::User, tag)
    }

    /// The job's rank for one that the caller has named.
    #[inline]
    pub(crate) fn outer(&self, rank: Rank) -> Result<Rank, Error> {
        self.view.check(rank, Phase::Transfer)
    }

    /// The same for the source of a receive.
    #[inline]
    pub(crate) fn source(&self, from: Option<Rank>) -> Result<Option<Rank>, Error> {
        // A sub-group of one hears only itself, also when the job's other ranks have all gone.
        let only = (self.view.size() == 1 && self.view.context() != Context(0)).then_some(Rank(0));
        from.or(only).map(|rank| self.outer(rank)).transpose()
    }

    /// Takes the next event that concerns this group.
    pub(crate) fn next_event(&self, engine: &Engine) -> Option<Event> {
        self.peek_event(engine).inspect(|_| _ = self.events_seen.fetch_add(1, Ordering::Relaxed))
    }

    /// The same, and leaves it there.
    pub(crate) fn peek_event(&self, engine: &Engine) -> Option<Event> {
        let (seen, event) = engine.events.next_for(&self.view, self.events_seen.load(Ordering::Relaxed));
        self.events_seen.store(seen, Ordering::Relaxed);
        event
    }

    /// Waits until `ready` yields, with warnings if that takes long. The only error is that the limit has passed.
    #[inline]
    pub(crate) fn block<R>(
        &self,
        limit: Limit,
        subject: Subject,
        mut ready: impl FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R, Error> {
        let mut since = None;
        let briefly = |now| earlier(limit.deadline(*since.insert(now)), Some(now + SLOW));
        match self.handover.wait(briefly, &mut ready) {
            Some(result) => Ok(result),
            None => self.block_watched(since.unwrap_or_else(Instant::now), limit, subject, &mut ready),
        }
    }

    #[cold]
    fn block_watched<R>(
        &self,
        since: Instant,
        limit: Limit,
        subject: Subject,
        ready: &mut dyn FnMut(&mut Engine) -> Option<R>,
    ) -> Result<R, Error> {
        let deadline = limit.deadline(since);
        if deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let watch = self.handover.with(|engine| engine.watches.insert(subject, since, deadline));
            let result = self.handover.wait(|_| deadline, &mut *ready);
            self.handover.with(|engine| engine.watches.remove(watch));
            if let Some(result) = result {
                return Ok(result);
            }
        }
        self.handover
            .with(|engine| {
                ready(engine).ok_or_else(|| {
                    engine.watches.note_lapse(subject, since);
                    subject.expire(&mut engine.job, &mut engine.collectives, since.elapsed())
                })
            })
            .map_err(|error| self.view.localize(error))
    }
}
