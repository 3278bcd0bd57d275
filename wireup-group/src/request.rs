//! Operations that have been posted, and are waited for later.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wireup_core::{Buffer, Error, ErrorKind, OpId, Payload, Phase};

use crate::Message;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::shared::{Limit, Shared};
use crate::watch::Subject;

/// Takes an operation's result out of the engine, if it is there.
pub(crate) type Finish<T> = fn(&mut Engine, &mut Ticket) -> Option<Result<T, Error>>;

/// What a request knows of its operation.
pub(crate) struct Ticket {
    pub subject: Subject,
    pub op: Option<OpId>,
    pub extra: Extra,
}

#[derive(Default)]
pub(crate) enum Extra {
    #[default]
    None,
    /// How many pongs and failures each rail had seen before a ping, if it was ready then.
    Pongs(Vec<Option<(u64, u32)>>),
    Unsent(Payload),
    Unfilled(Buffer),
}

enum Stage {
    Posted,
    Failed(Error),
    Taken,
}

/// An operation under way, which yields a `T`.
///
/// It moves on whether or not it is waited for. If the request is dropped, a send or a collective still goes on, and
/// the message of a receive is left for the next receive. With the feature `async` it is also a future.
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use wireup_group::{Rank, Tag};
///
/// let peer = Rank(1 - group.rank().0);
/// let mut incoming = group.post_recv(peer, Tag(1), None);
/// let mut outgoing = group.post_send(peer, Tag(1), vec![7; 1 << 20]);
/// assert_eq!(incoming.wait()?.payload().len(), 1 << 20);
/// let reusable: Vec<u8> = outgoing.wait()?.into();
/// # Ok(()) });
/// ```
#[must_use = "a failure is only reported by the request, and dropping a receive withdraws it"]
pub struct Request<T> {
    shared: Arc<Shared>,
    ticket: Ticket,
    finish: Finish<T>,
    stage: Stage,
    /// Its entry among the engine's watches, once it has been polled as a future.
    watch: Option<usize>,
}

impl<T> Request<T> {
    #[inline]
    pub(crate) fn new(shared: &Arc<Shared>, subject: Subject, op: Option<OpId>, finish: Finish<T>) -> Request<T> {
        let ticket = Ticket { subject, op, extra: Extra::None };
        Request { shared: shared.clone(), ticket, finish, stage: Stage::Posted, watch: None }
    }

    pub(crate) fn refused(shared: &Arc<Shared>, subject: Subject, error: Error) -> Request<T> {
        let mut request = Request::new(shared, subject, None, |_, _| None);
        request.stage = Stage::Failed(error);
        request
    }

    pub(crate) fn with_extra(mut self, extra: Extra) -> Request<T> {
        self.ticket.extra = extra;
        self
    }

    /// Waits for the result. It is given once: after a success, further waits are [`ErrorKind::Usage`].
    pub fn wait(&mut self) -> Result<T, Error> {
        self.wait_within(Limit::None)
    }

    /// Like [`wait`](Request::wait), but gives [`ErrorKind::TimedOut`] after `timeout`. The operation is then still
    /// posted, and can be waited for again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T, Error> {
        self.wait_within(Limit::Within(timeout))
    }

    /// Like [`wait_timeout`](Request::wait_timeout), with a deadline.
    pub fn wait_until(&mut self, deadline: Instant) -> Result<T, Error> {
        self.wait_within(Limit::Until(deadline))
    }

    /// Polls the group once, and gives the result if it is there.
    pub fn test(&mut self) -> Result<Option<T>, Error> {
        self.check_posted()?;
        let result = self.shared.handover.wait(Some, |engine| (self.finish)(engine, &mut self.ticket));
        result.map(|result| self.conclude(result)).transpose()
    }

    /// Withdraws a send or a receive, unless its message is already on the way, and says whether it did. If so, waiting
    /// gives [`ErrorKind::Cancelled`]. Other operations cannot be withdrawn.
    pub fn cancel(&mut self) -> bool {
        let (Stage::Posted, Some(op)) = (&self.stage, self.ticket.op) else { return false };
        let (cancelled, result) = self.shared.handover.with(|engine| {
            let cancelled = engine.job.cancel(op);
            let result = if cancelled { (self.finish)(engine, &mut self.ticket) } else { None };
            engine.flush();
            (cancelled, result)
        });
        if let Some(result) = result {
            _ = self.conclude(result);
        }
        cancelled
    }

    #[inline]
    pub(crate) fn wait_within(&mut self, limit: Limit) -> Result<T, Error> {
        self.check_posted()?;
        let result = self.shared.block(limit, self.ticket.subject, |engine| (self.finish)(engine, &mut self.ticket))?;
        self.conclude(result)
    }

    #[inline]
    fn check_posted(&self) -> Result<(), Error> {
        match &self.stage {
            Stage::Posted => Ok(()),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Taken => Err(Error::new(ErrorKind::Usage, Phase::Transfer, "this request has given its result")),
        }
    }

    #[inline]
    fn conclude(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        self.stage = result.as_ref().map_or_else(|error| Stage::Failed(error.clone()), |_| Stage::Taken);
        if let Some(watch) = self.watch.take() {
            self.shared.handover.with(|engine| engine.watches.remove(watch));
        }
        result
    }
}

impl Request<Payload> {
    /// The payload of a send that has reported a failure or been cancelled.
    pub fn reclaim(&mut self) -> Option<Payload> {
        if let Extra::Unsent(payload) = std::mem::take(&mut self.ticket.extra) { Some(payload) } else { None }
    }
}

impl Request<Message> {
    /// The buffer of a receive that has reported a failure or been cancelled.
    pub fn reclaim(&mut self) -> Option<Buffer> {
        if let Extra::Unfilled(buffer) = std::mem::take(&mut self.ticket.extra) { Some(buffer) } else { None }
    }
}

/// Safe to cancel: await `&mut request` to keep the operation posted, or drop it and lose no message.
///
/// The standby thread wakes the task. In manual mode there is none, so something else has to drive the group.
#[cfg(feature = "async")]
impl<T> Future for Request<T> {
    type Output = Result<T, Error>;

    fn poll(self: std::pin::Pin<&mut Self>, context: &mut std::task::Context<'_>) -> std::task::Poll<Self::Output> {
        let this = self.get_mut();
        this.check_posted()?;
        let waker = context.waker().clone();
        let (result, _stale_waker) = this.shared.handover.with(|engine| {
            engine.flush();
            let result = (this.finish)(engine, &mut this.ticket);
            if result.is_some() {
                return (result, (Some(waker), this.watch.take().and_then(|watch| engine.watches.remove(watch))));
            }
            let Ticket { subject, op, .. } = this.ticket;
            let watch = *this.watch.get_or_insert_with(|| engine.watches.insert(subject, Instant::now(), None));
            (None, (None, engine.watches.set_waker(watch, waker, op)))
        });
        result.map_or(std::task::Poll::Pending, |result| this.conclude(result).into())
    }
}

impl<T> Drop for Request<T> {
    #[inline]
    fn drop(&mut self) {
        if self.shared.origin.is_forked() {
            // The engine is the parent's. The last reference to it must never go here.
            return std::mem::forget(self.shared.clone());
        }
        if let Stage::Posted = self.stage {
            self.shared.handover.with(|engine| {
                if let Some(op) = self.ticket.op {
                    engine.job.abandon(op);
                }
                if let Subject::Collective(number) = self.ticket.subject {
                    if self.watch.is_some() {
                        engine.collectives.note_impatience(number);
                    }
                    engine.collectives.abandon(number);
                }
                engine.watches.remove(self.watch?)
            });
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.ticket.subject).finish()
    }
}
