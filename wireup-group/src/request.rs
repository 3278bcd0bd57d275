//! Operations that have been posted, and are waited for later.

pub(crate) mod operands;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wireup_core::{Buffer, Error, ErrorKind, OpId, Payload, Phase};
use wireup_job::{Outcome, View};

use crate::Message;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::shared::{Limit, Shared};
use crate::wakers::{Pongs, Trigger, Waiter};
use crate::watch::Subject;

/// Takes an operation's result out of the engine, if it is there. An error is still in the job's ranks.
pub(crate) type Finish<T> = fn(&mut Engine, &View, &mut Ticket) -> Option<Result<T, Error>>;

type Convert<T> = fn(Outcome) -> Result<T, Error>;

/// What a request knows of its operation.
pub(crate) struct Ticket {
    pub subject: Subject,
    pub op: Option<OpId>,
    pub extra: Extra,
}

impl Ticket {
    fn trigger(&self) -> Trigger {
        match (self.op, self.subject, &self.extra) {
            (Some(op), ..) => Trigger::Op(op),
            (_, Subject::Collective(context, number), _) => Trigger::Collective(context, number),
            (_, Subject::Ping(peer), Extra::Pongs(_)) => Trigger::Pong(peer),
            (_, Subject::Ping(peer) | Subject::Connect(peer), _) => Trigger::Link(peer),
            (_, Subject::Probe(..), _) => Trigger::Change,
            _ => Trigger::Mesh,
        }
    }
}

#[derive(Default)]
pub(crate) enum Extra {
    #[default]
    None,
    /// As they were before a ping.
    Pongs(Pongs),
    /// The payload of a send under way, for which the job has a stand-in.
    Lent(Payload),
    /// A receive is into the caller's memory.
    IntoLent,
    Unsent(Payload),
    Unfilled(Buffer),
    /// A collective's result, on its way out of the lock.
    Outcome(Outcome),
    /// The input and the output of a collective that has failed.
    Operands(Box<(Payload, Buffer)>),
}

enum Stage {
    Posted,
    Failed(Error),
    Taken,
}

/// An operation under way, which yields a `T`.
///
/// It moves on whether or not it is waited for. If the request is dropped, a send or a collective still goes on, and
/// the message of a receive is left for the next receive. Memory that it was given is then dropped once nothing uses it:
/// [`recall`](Request::<Message>::recall) waits for that, and gives it back. With the feature `async` it is also a future.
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
    /// Makes a collective's result, which takes copies, once the lock has been let go.
    convert: Option<Convert<T>>,
    stage: Stage,
    /// Its entry among the engine's watches, once it has been polled as a future or added to a completion set.
    watch: Option<usize>,
    /// That set, and its token.
    member: Option<(u64, u64)>,
}

impl<T> Request<T> {
    #[inline]
    pub(crate) fn new(shared: &Arc<Shared>, subject: Subject, op: Option<OpId>, finish: Finish<T>) -> Request<T> {
        let ticket = Ticket { subject, op, extra: Extra::None };
        Request {
            shared: shared.clone(),
            ticket,
            finish,
            convert: None,
            stage: Stage::Posted,
            watch: None,
            member: None,
        }
    }

    pub(crate) fn of_collective(shared: &Arc<Shared>, number: u64, convert: Convert<T>) -> Request<T>
    where
        T: Default,
    {
        let subject = Subject::Collective(shared.view.context(), number);
        let mut request = Request::new(shared, subject, None, |engine, _, ticket| {
            let Subject::Collective(context, number) = ticket.subject else { return None };
            let outcome = engine.collectives.take(context, number)?;
            Some(outcome.map(|outcome| ticket.extra = Extra::Outcome(outcome)).map(|()| T::default()))
        });
        request.convert = Some(convert);
        request
    }

    pub(crate) fn refused(shared: &Arc<Shared>, subject: Subject, error: Error) -> Request<T> {
        let mut request = Request::new(shared, subject, None, |_, _, _| None);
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
        let result = self.shared.handover.wait(Some, |engine| {
            let result = (self.finish)(engine, &self.shared.view, &mut self.ticket);
            if let (None, Some(watch), Some((set, token))) = (&result, self.watch, self.member) {
                engine.watches.set_waiter(&mut engine.job, watch, self.ticket.trigger(), Waiter::Member { set, token });
            }
            result
        });
        result.map(|result| self.conclude(result)).transpose()
    }

    /// Waits for each of `requests` in turn, and gives their results. It is quicker than [`wait`](Request::wait) on each.
    pub fn wait_all(requests: &mut [Request<T>]) -> Vec<Result<T, Error>> {
        let mut results = Vec::with_capacity(requests.len());
        while let Some((first, rest)) = requests[results.len()..].split_first_mut() {
            results.push(first.wait());
            first.shared.handover.with(|engine| {
                for request in
                    rest.iter_mut().take_while(|request| request.is_plain() && request.shares_job(&first.shared))
                {
                    let Some(result) = (request.finish)(engine, &request.shared.view, &mut request.ticket) else {
                        break;
                    };
                    results.push(request.conclude(result));
                }
            });
        }
        results
    }

    /// Whether it is posted, and can be concluded under the lock.
    #[inline]
    fn is_plain(&self) -> bool {
        matches!(self.stage, Stage::Posted) && self.ticket.op.is_some() && self.watch.is_none()
    }

    #[inline]
    pub(crate) fn shares_job(&self, shared: &Shared) -> bool {
        Arc::ptr_eq(&self.shared.handover, &shared.handover)
    }

    /// Makes it a member of a completion set.
    pub(crate) fn enlist(&mut self, set: u64, token: u64) {
        self.member = Some((set, token));
        let _stale_waker = self.shared.handover.with(|engine| {
            let stale = self.watch.and_then(|watch| engine.watches.remove(watch));
            let watch = *self.watch.insert(engine.watches.insert(self.ticket.subject, Instant::now(), None));
            engine.watches.set_waiter(&mut engine.job, watch, self.ticket.trigger(), Waiter::Member { set, token });
            // Nothing will come for one that was refused, and the answers to a ping may have come already.
            if !matches!(self.stage, Stage::Posted) || matches!(self.ticket.subject, Subject::Ping(_)) {
                engine.watches.wakers.remove(self.ticket.trigger(), watch);
                engine.watches.wakers.make_ready(watch, set, token);
            }
            engine.note_change();
            stale
        });
    }

    /// Ends a send or a receive within a moment. One that has completed keeps its result, unless `undoes`.
    fn end(&mut self, undoes: bool) -> Result<T, Error> {
        if let (Stage::Posted, Some(op)) = (&self.stage, self.ticket.op) {
            self.shared.handover.with(|engine| {
                if undoes || !engine.job.is_done(op) {
                    engine.job.recall(op);
                }
            });
        }
        self.wait()
    }

    /// Waits for a send or a receive, and recalls it if the limit passes.
    pub(crate) fn finish_within(&mut self, limit: Limit) -> Result<T, Error> {
        match self.wait_within(limit) {
            Err(late) if matches!(self.stage, Stage::Posted) => {
                self.end(false).map_err(|error| if error.kind() == ErrorKind::Cancelled { late } else { error })
            }
            result => result,
        }
    }

    /// Withdraws a send or a receive, unless its message is already on the way, and says whether it did. If so, waiting
    /// gives [`ErrorKind::Cancelled`]. Other operations cannot be withdrawn.
    pub fn cancel(&mut self) -> bool {
        let (Stage::Posted, Some(op)) = (&self.stage, self.ticket.op) else { return false };
        let (cancelled, result) = self.shared.handover.with(|engine| {
            let cancelled = engine.job.cancel(op);
            let result = if cancelled { (self.finish)(engine, &self.shared.view, &mut self.ticket) } else { None };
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
        let result = self
            .shared
            .block(limit, self.ticket.subject, |engine| (self.finish)(engine, &self.shared.view, &mut self.ticket))?;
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
        let mut result = result.map_err(|error| self.shared.view.localize(error));
        if let Some(convert) = self.convert
            && let Extra::Outcome(outcome) = std::mem::take(&mut self.ticket.extra)
        {
            result = convert(outcome);
        }
        self.stage = result.as_ref().map_or_else(|error| Stage::Failed(error.clone()), |_| Stage::Taken);
        if let Some(watch) = self.watch.take() {
            self.shared.handover.with(|engine| engine.watches.remove(watch));
        }
        result
    }
}

impl Request<Payload> {
    /// Ends the send now, even if the peer is frozen, and gives its result (I15). After [`ErrorKind::Cancelled`] the message
    /// will never be received, and [`reclaim`](Request::<Payload>::reclaim) has the payload. One that may have arrived
    /// counts as sent, and a copy goes on.
    ///
    /// Pieces that the transport still holds after 20 ms are got back by resetting the links, which loses nothing.
    pub fn recall(&mut self) -> Result<Payload, Error> {
        self.end(false)
    }

    /// The payload of a send that has reported a failure or been cancelled.
    pub fn reclaim(&mut self) -> Option<Payload> {
        match std::mem::take(&mut self.ticket.extra) {
            Extra::Unsent(payload) => Some(payload),
            other => {
                self.ticket.extra = other;
                None
            }
        }
    }
}

impl Request<Message> {
    /// Ends the receive now, even if the peer is frozen, and gives its result (I15). After [`ErrorKind::Cancelled`] its
    /// message is left for the next receive, and [`reclaim`](Request::<Message>::reclaim) has the buffer.
    pub fn recall(&mut self) -> Result<Message, Error> {
        self.end(false)
    }

    /// Ends it, and leaves its message for the next receive even if it has it.
    pub(crate) fn undo(&mut self) {
        _ = self.end(true);
    }

    /// Waits until it has ended or `send` has failed, and takes no result.
    pub(crate) fn wait_beside(&self, send: &Request<Payload>, limit: Limit) -> Result<(), Error> {
        let Some((op, send)) = self.ticket.op.zip(send.ticket.op) else { return Ok(()) };
        self.shared.block(limit, self.ticket.subject, |engine| {
            (engine.job.is_done(op) || engine.job.has_failed(send)).then_some(())
        })
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.ticket.op.is_none_or(|op| self.shared.handover.read(|engine| engine.job.has_failed(op)))
    }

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
        this.member = None;
        let (result, _stale_waker) = this.shared.handover.with(|engine| {
            engine.flush();
            let result = (this.finish)(engine, &this.shared.view, &mut this.ticket);
            if result.is_some() {
                return (result, (Some(waker), this.watch.take().and_then(|watch| engine.watches.remove(watch))));
            }
            let (subject, trigger) = (this.ticket.subject, this.ticket.trigger());
            let watch = *this.watch.get_or_insert_with(|| engine.watches.insert(subject, Instant::now(), None));
            (None, (None, engine.watches.set_waiter(&mut engine.job, watch, trigger, Waiter::Future(waker))))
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
            // Both come out of the lock to be dropped.
            let (_waker, _payload) = self.shared.handover.with(|engine| {
                let (waker, mut payload) = (self.watch.and_then(|watch| engine.watches.remove(watch)), None);
                match (self.ticket.subject, self.ticket.op) {
                    (Subject::Send(..), Some(op)) => payload = engine.forget_send(op),
                    (_, Some(op)) if matches!(self.ticket.extra, Extra::IntoLent) => engine.forget_lent_recv(op),
                    (_, Some(op)) => engine.job.abandon(op),
                    (Subject::Collective(context, number), _) => {
                        engine.collectives.with(context, |driver| {
                            if self.watch.is_some() {
                                driver.note_impatience(number);
                            }
                            driver.abandon(number);
                        });
                    }
                    _ => {}
                }
                (waker, payload)
            });
        } else if let Some(watch) = self.watch {
            self.shared.handover.with(|engine| engine.watches.remove(watch));
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.ticket.subject).finish()
    }
}
