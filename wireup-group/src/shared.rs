//! What a group, its requests and its standby thread share.

use std::time::{Duration, Instant};

use wireup_core::Error;

use crate::engine::Engine;
use crate::handover::{Handover, earlier};
use crate::sys::{EventBed, Origin};
use crate::watch::{SLOW, Subject};

pub(crate) struct Shared {
    pub handover: Handover<Engine, EventBed>,
    pub origin: Origin,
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

    pub(crate) fn patience(self) -> Option<Duration> {
        match self {
            Limit::None => None,
            Limit::Within(span) => Some(span),
            Limit::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
        }
    }
}

impl Shared {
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
        self.handover.with(|engine| {
            ready(engine).ok_or_else(|| subject.expire(&mut engine.job, &mut engine.collectives, since.elapsed()))
        })
    }
}
