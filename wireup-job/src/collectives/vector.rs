//! A collective on vectors: the executor of `wireup-collective`, with the job for its messaging.
//!
//! It runs on the data transport. If that is the control transport too, its signals are the collective's. Otherwise they
//! have a topic of their own, and the run sends bare ones over the control links, where a barrier would be.

use smallvec::SmallVec;
use wireup_collective::{Action, Executor, Transfer};
use wireup_core::internal::{Lane, Taking, Topic};
use wireup_core::{Buffer, Completion, Error, ErrorKind, OpId, Payload, Phase, Rank, Tag, Transport};

use super::call::Call;
use super::errors::{conflict, ended, misplaced};
use super::operands::Operands;
use super::progress::Shortcut;
use super::scope::Scope;
use crate::Job;
use crate::job::ON_DATA;
use crate::tree::Signals;

/// Sets the tags of signals on the data transport apart from those of pieces. Those need no collective's number, since
/// none is sent until every rank has finished the collective before.
const SIGNALS: u64 = 1 << 62;

/// One rank's collective on vectors, from its post until its memory has been taken back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vector {
    executor: Executor,
    operands: Option<Operands>,
    /// The receive for the signal that the executor awaits.
    listening: Option<(Rank, OpId)>,
    /// The signals that could not leave at once.
    signalling: SmallVec<[OpId; 2]>,
    transfers: Vec<(OpId, Transfer)>,
    pub(super) failure: Option<Error>,
    /// There are some once a [shortcut](super::shortcut) has begun it.
    pub(super) begun: Option<Signals>,
}

/// Which collective a vector is.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub scope: &'a Scope,
    pub number: u64,
}

impl Setting<'_> {
    #[inline]
    fn signals<T: Transport>(self, job: &Job<T>) -> Topic {
        let tag = if job.data().is_some() { ON_DATA | SIGNALS | self.number } else { self.number };
        self.scope.view.topic(Lane::Collective, Tag(tag))
    }

    /// The topic and the outer rank of a transfer.
    fn route(self, transfer: &Transfer) -> (Topic, Rank) {
        let view = &self.scope.view;
        (view.topic(Lane::Collective, Tag(ON_DATA | u64::from(transfer.tag))), view.outer(Rank(transfer.peer)))
    }
}

impl Vector {
    /// `memory` is the input, which is ignored in place, and the output. Unless the executor
    /// [is small](Executor::is_small), it has to be given, and should be [lent](Buffer::is_lent).
    #[inline]
    pub fn new(executor: Executor, memory: Option<(Payload, Buffer)>) -> Vector {
        let operands = memory.map(|(input, output)| Operands::new(input, output));
        let (listening, signalling, transfers, failure) = Default::default();
        Vector { executor, operands, listening, signalling, transfers, failure, begun: None }
    }

    #[inline]
    pub(super) fn call(&self) -> Call {
        Call::Vector(self.executor.call())
    }

    pub(super) fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub(super) fn is_small(&self) -> bool {
        self.executor.is_small()
    }

    /// How it has ended. After a success, the executor has still to [finish](Executor::finish) an output that the vector
    /// was not given.
    #[inline]
    pub fn result(&self) -> Result<&Executor, Error> {
        self.failure.clone().map_or(Ok(&self.executor), Err)
    }

    /// The memory that it was given, once.
    #[inline]
    pub fn take_memory(&mut self) -> Option<(Payload, Buffer)> {
        self.operands.take().map(Operands::into_parts)
    }

    /// Takes in what has completed, and does what follows from it. Computing stops when it has used up `budget_bytes`.
    /// Says whether something has been posted that a flush would start.
    #[inline]
    pub(super) fn step<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        setting: Setting<'_>,
        budget_bytes: &mut usize,
    ) -> Result<bool, Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut wants_flush = false;
        if !self.transfers.is_empty() {
            self.conclude_transfers(job, setting)?;
        }
        while *budget_bytes > 0 {
            match self.executor.poll_action() {
                Ok(Some(Action::Signal { to })) => wants_flush |= self.signal(job, setting, Rank(to)),
                Ok(Some(action)) => self.act(job, setting, action, budget_bytes, &mut wants_flush)?,
                Ok(None) if self.listen(job, setting, &mut wants_flush)? => {}
                // The rank that can name the counts fails the group.
                Ok(None) | Err(wireup_collective::Error::CountsElsewhere) => break,
                Err(error) => return Err(self.explain(job, setting, error, &[])),
            }
        }
        while let Some(at) = self.signalling.iter().position(|&op| job.is_done(op)) {
            if let Some(Completion::SendFailed(error, _)) = job.take(self.signalling.swap_remove(at)) {
                return Err(self.ended_by(setting, &error));
            }
        }
        Ok(wants_flush)
    }

    /// One turn of a small one that has not been posted. An error is left for its first [`step`](Vector::step).
    #[inline]
    pub(super) fn cut<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        setting: Setting<'_>,
        shortcut: &mut Shortcut,
    ) -> Taking {
        self.begun = shortcut.signals;
        while self.signalling.is_empty() {
            if let Ok(Some(Action::Signal { to })) = self.executor.poll_action() {
                self.signal(job, setting, Rank(to));
                continue;
            }
            let Some(from) = self.executor.awaited() else { break };
            let (wanted, mut handled) = ((setting.signals(job), setting.scope.view.outer(Rank(from))), Ok(()));
            let taking = shortcut.take(job, wanted, |header, payload| {
                handled = self.executor.handle_signal(from, header, payload);
                !matches!(handled, Err(wireup_collective::Error::Conflict { .. }))
            });
            match (taking, handled) {
                (Taking::Taken, Ok(())) => {}
                (Taking::Taken, Err(error)) => {
                    self.failure = Some(self.explain(job, setting, error, &[]));
                    return Taking::Declined;
                }
                (other, _) => return other,
            }
        }
        if self.is_done() { Taking::Taken } else { Taking::Declined }
    }

    #[inline]
    fn signal<T: Transport>(&mut self, job: &mut Job<T>, setting: Setting<'_>, to: Rank) -> bool {
        let (topic, to) = (setting.signals(job), setting.scope.view.outer(to));
        let (header, payload) = (self.executor.header(), self.executor.signal());
        if job.send_at_once(topic, to, &header, payload) {
            return job.wants_progress();
        }
        self.signalling.push(job.post_send(topic, to, &header, Payload::copy_from_slice(payload)));
        true
    }

    /// Gives the executor the signal that it awaits, and says whether that was there.
    #[inline]
    fn listen<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        setting: Setting<'_>,
        wants_flush: &mut bool,
    ) -> Result<bool, Error> {
        if self.listening.is_none()
            && let Some(from) = self.executor.awaited().map(Rank)
        {
            let op = job.post_recv(setting.signals(job), Some(setting.scope.view.outer(from)), None, None);
            self.listening = Some((from, op));
            // It may have matched a message that was only announced, whose sender now has to be asked for it.
            *wants_flush |= !job.is_done(op) && job.wants_progress();
        }
        let Some((from, op)) = self.listening.take_if(|listening| job.is_done(listening.1)) else { return Ok(false) };
        match job.take(op) {
            Some(Completion::Received(message)) => {
                let handled = self.executor.handle_signal(from.0, message.header(), message.payload());
                handled.map(|()| true).map_err(|error| self.explain(job, setting, error, message.header()))
            }
            Some(Completion::RecvFailed(error, _)) => Err(self.ended_by(setting, &error)),
            _ => Ok(false),
        }
    }

    fn act<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        setting: Setting<'_>,
        action: Action,
        budget_bytes: &mut usize,
        wants_flush: &mut bool,
    ) -> Result<(), Error> {
        let no_memory = || Error::new(ErrorKind::Usage, Phase::Collective, "it was given no memory");
        let acted = self.operands.as_mut().ok_or_else(no_memory).and_then(|operands| {
            match action {
                Action::Send(transfer) => {
                    let (topic, to) = setting.route(&transfer);
                    self.transfers.push((job.post_send(topic, to, &[], operands.share(transfer.span)?), transfer));
                    *wants_flush = true;
                }
                Action::Receive(transfer) => {
                    let ((topic, from), room) =
                        (setting.route(&transfer), operands.take(transfer.span, &mut job.scratch)?);
                    self.transfers.push((job.post_recv(topic, Some(from), Some(room), None), transfer));
                    *wants_flush = true;
                }
                Action::Compute(compute) => {
                    // The other ranks get on with what has been posted meanwhile.
                    if std::mem::take(wants_flush) {
                        job.flush();
                    }
                    operands.compute(&compute, &mut job.scratch)?;
                    *budget_bytes = budget_bytes.saturating_sub(compute.into.len);
                }
                Action::Signal { .. } => {}
            }
            Ok(())
        });
        acted.map_err(|error| self.ended_by(setting, &error))
    }

    fn conclude_transfers<T: Transport>(&mut self, job: &mut Job<T>, setting: Setting<'_>) -> Result<(), Error> {
        let mut at = 0;
        while let Some(&(_, transfer)) = self.transfers.get(at) {
            match self.take_back(job, at) {
                None => at += 1,
                Some(Ok(None)) => self.executor.handle_sent(transfer.ticket),
                Some(Ok(Some(len))) => {
                    let handled = self.executor.handle_received(transfer.ticket, len);
                    handled.map_err(|error| self.explain(job, setting, error, &[]))?;
                }
                Some(Err(error)) if error.kind() == ErrorKind::BufferTooSmall => {
                    return Err(misplaced(job, setting.scope, setting.number, self.call(), Rank(transfer.peer)));
                }
                Some(Err(error)) => return Err(self.ended_by(setting, &error)),
            }
        }
        Ok(())
    }

    /// Removes a transfer and puts its memory back, if it has completed. A receive gives the length of its message.
    fn take_back<T: Transport>(&mut self, job: &mut Job<T>, at: usize) -> Option<Result<Option<usize>, Error>> {
        let (operands, op) = (self.operands.as_mut()?, Some(self.transfers[at].0).filter(|&op| job.is_done(op))?);
        let span = self.transfers.swap_remove(at).1.span;
        let (result, room) = match job.take(op)? {
            Completion::Received(message) => (Ok(Some(message.payload().len())), Some(message.into_payload())),
            Completion::RecvFailed(error, room) => (Err(error), room),
            Completion::SendFailed(error, payload) => (Err(error), drop_sent(payload)),
            Completion::Sent(payload) => (Ok(None), drop_sent(payload)),
            _ => return None,
        };
        match room {
            Some(room) => operands.put(span, room),
            None => operands.unshare(span),
        }
        Some(result)
    }

    /// Whether nothing more will be sent or received.
    #[inline]
    pub(super) fn is_done(&self) -> bool {
        self.executor.is_done() && self.signalling.is_empty()
    }

    /// Completes the output once it [is done](Vector::is_done). That copies 32 KiB at most.
    #[inline]
    pub(super) fn finish<T: Transport>(&mut self, job: &mut Job<T>) {
        if let Some(operands) = &mut self.operands {
            self.executor.finish(operands.output());
            operands.release_scratch(&mut job.scratch);
        }
    }

    /// The ranks that an operation is waiting for.
    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> {
        self.listening.iter().map(|listening| listening.0).chain(self.transfers.iter().map(|it| Rank(it.1.peer)))
    }

    /// Cuts it short. Its memory is whole again once [`settle`](Vector::settle) says so (I15).
    #[cold]
    pub(super) fn recall<T: Transport>(&mut self, job: &mut Job<T>) {
        let signals = self.signalling.drain(..).chain(self.listening.take().map(|listening| listening.1));
        signals.for_each(|op| job.abandon(op));
        if !self.settle(job) {
            self.transfers.iter().for_each(|&(op, _)| job.recall(op));
            job.flush();
        }
    }

    /// Takes back what has completed, and says whether no transfer is left.
    pub(super) fn settle<T: Transport>(&mut self, job: &mut Job<T>) -> bool {
        (0..self.transfers.len()).rev().for_each(|at| drop(self.take_back(job, at)));
        if self.transfers.is_empty()
            && let Some(operands) = &mut self.operands
        {
            operands.release_scratch(&mut job.scratch);
        }
        self.transfers.is_empty()
    }

    #[cold]
    fn ended_by(&self, setting: Setting<'_>, error: &Error) -> Error {
        ended(setting.number, self.call(), setting.scope, error)
    }

    /// The job's error for one of the executor's, which a message with `header` has caused.
    #[cold]
    fn explain<T: Transport>(
        &self,
        job: &Job<T>,
        setting: Setting<'_>,
        error: wireup_collective::Error,
        header: &[u8],
    ) -> Error {
        let (Setting { scope, number }, call) = (setting, self.call());
        match error {
            wireup_collective::Error::Conflict { peer, .. } => {
                conflict(job, scope, number, Rank(peer), &Call::describe(header), &call)
            }
            wireup_collective::Error::Counts { peer, sent, expected, .. } => {
                let me = scope.view.rank();
                let theirs = format!("{call} that sends {sent} to rank {me}");
                conflict(
                    job,
                    scope,
                    number,
                    Rank(peer),
                    &theirs,
                    &format!("{call} that expects {expected} from rank {peer}"),
                )
            }
            wireup_collective::Error::Malformed { peer, .. } => misplaced(job, scope, number, call, Rank(peer)),
            other => self.ended_by(setting, &Error::new(ErrorKind::Usage, Phase::Collective, other.to_string())),
        }
    }
}

/// The memory can be written again only once the last payload on it is gone.
fn drop_sent(_: Payload) -> Option<Buffer> {
    None
}
