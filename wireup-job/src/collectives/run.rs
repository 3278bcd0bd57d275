//! One rank's part in one collective that it has entered. Ranks are the view's, and become the job's at the call.

use std::collections::VecDeque;

use bytes::Bytes;
use wireup_barrier::Broadcast;
use wireup_core::internal::{Lane, Topic};
use wireup_core::{Completion, Error, ErrorKind, Message, OpId, Payload, Phase, Rank, Tag, Transport};

use super::call::{Call, Role};
use super::errors::{conflict, ended, misplaced};
use super::scope::Scope;
use super::table::Tables;
use super::values::{Collective, Outcome};
use crate::Job;
use crate::tree::{Signals, Tree};

/// How many receives are posted at once for the pieces of one table.
const PIECES_AT_ONCE: u32 = 8;

/// What a collective does besides signalling.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    Barrier,
    Broadcast(Broadcast),
    /// With the whole table, once it has been put together.
    Allgather(Box<Tables>, Option<Vec<Bytes>>),
    /// The driver has the [vector](super::vector), and says when that has yielded.
    Vector,
    /// The outcome has been given, and at most the signals are left.
    Yielded,
}

/// Operations that have not completed, oldest first. The lists are reused, so that a barrier allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Ops {
    sends: VecDeque<(Rank, OpId)>,
    receives: Vec<(Rank, OpId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Run {
    pub number: u64,
    pub call: Call,
    signals: Signals,
    has_told_parent: bool,
    work: Work,
    ops: Ops,
    /// Whether something has been posted that a flush would start.
    pub wants_flush: bool,
}

fn misuse(error: wireup_barrier::Error) -> Error {
    Error::new(ErrorKind::Usage, Phase::Collective, error.to_string())
}

impl Run {
    #[inline]
    pub fn enter<T: Transport>(
        job: &mut Job<T>,
        scope: &Scope,
        number: u64,
        entry: Collective,
        ops: Ops,
    ) -> Result<Run, Error> {
        let (me, size, Collective { call, given, begun, .. }) = (scope.view.rank(), scope.view.size(), entry);
        let work = match call {
            Call::Barrier => Work::Barrier,
            Call::Broadcast { root } => Work::Broadcast(Broadcast::new(me.0, size, root.0, given).map_err(misuse)?),
            // Its own signals are the collective's, unless they take another transport.
            Call::Vector(_) if job.data().is_none() => {
                let (signals, work) = (Signals::new(&Tree::default()), Work::Vector);
                return Ok(Run { number, call, signals, has_told_parent: true, work, ops, wants_flush: false });
            }
            Call::Vector(_) => {
                job.await_data_transport();
                Work::Vector
            }
            Call::Allgather | Call::Split => {
                Work::Allgather(Box::new(Tables::new(me, size, given, job.max_message_bytes())), None)
            }
        };
        let source = if let Work::Broadcast(machine) = &work { machine.awaited().next().map(Rank) } else { None };
        let signals = begun.unwrap_or_else(|| Signals::new(&scope.tree));
        let mut run = Run { number, call, signals, has_told_parent: false, work, ops, wants_flush: false };
        // The signal is on its way while the receives are posted.
        run.send_due(job, scope);
        signals.all_awaited(&scope.tree).chain(source).for_each(|from| run.receive(job, scope, from));
        Ok(run)
    }

    /// All messages of a collective have one tag, so whichever comes first from a neighbour shows its call.
    #[inline]
    fn topic(&self, scope: &Scope) -> Topic {
        scope.view.topic(Lane::Collective, Tag(self.number))
    }

    #[inline]
    fn receive<T: Transport>(&mut self, job: &mut Job<T>, scope: &Scope, from: Rank) {
        let op = job.post_recv(self.topic(scope), Some(scope.view.outer(from)), None, None);
        self.ops.receives.push((from, op));
        // It may have matched a large message, whose sender now has to be asked for it.
        self.wants_flush |= self.call != Call::Barrier && job.wants_progress();
    }

    #[inline]
    fn send<T: Transport>(&mut self, job: &mut Job<T>, scope: &Scope, to: Rank, role: Role, bytes: Bytes) {
        let (topic, outer) = (self.topic(scope), scope.view.outer(to));
        let posted = self.call.with_header(role, |header| {
            let has_left = job.send_at_once(topic, outer, header, &bytes);
            (!has_left).then(|| job.post_send(topic, outer, header, bytes.into()))
        });
        self.ops.sends.extend(posted.map(|op| (to, op)));
        self.has_told_parent |= Some(to) == scope.tree.parent;
        self.wants_flush |= posted.is_some() || job.wants_progress();
    }

    /// Before a later broadcast or vector begins. A parent that called something else never takes that one's data, which could
    /// use up the credit that this collective's signal needs to show it the mismatch.
    pub fn send_early_word<T: Transport>(&mut self, job: &mut Job<T>, scope: &Scope) {
        if let Some(parent) =
            scope.tree.parent.filter(|_| !self.has_told_parent && !matches!(self.call, Call::Vector(_)))
        {
            self.send(job, scope, parent, Role::EarlyWord, Bytes::new());
        }
    }

    /// Takes in what has completed, and posts what follows from it.
    #[inline]
    pub fn step<T: Transport>(&mut self, job: &mut Job<T>, scope: &Scope) -> Result<(), Error> {
        // The receives from one rank complete in order, so the first that has is the oldest from its rank.
        while let Some(at) = self.ops.receives.iter().position(|&(_, op)| job.is_done(op)) {
            let (from, op) = self.ops.receives.remove(at);
            if let Some(message) = self.conclude(job, scope, op)? {
                self.handle_message(job, scope, from, message)?;
                self.send_due(job, scope);
            }
        }
        while let Some((_, op)) = self.ops.sends.pop_front_if(|send| job.is_done(send.1)) {
            self.conclude(job, scope, op)?;
        }
        Ok(())
    }

    #[inline]
    fn conclude<T: Transport>(&self, job: &mut Job<T>, scope: &Scope, op: OpId) -> Result<Option<Message>, Error> {
        match job.take(op) {
            Some(Completion::Received(message)) => Ok(Some(message)),
            Some(Completion::SendFailed(error, _) | Completion::RecvFailed(error, _)) => {
                Err(self.ended_by(scope, &error))
            }
            _ => Ok(None),
        }
    }

    pub fn ended_by(&self, scope: &Scope, error: &Error) -> Error {
        ended(self.number, self.call, scope, error)
    }

    #[inline]
    fn handle_message<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        scope: &Scope,
        from: Rank,
        message: Message,
    ) -> Result<(), Error> {
        let (theirs, role) = (Call::of_header(message.header()), Role::of_header(message.header()));
        if theirs != Some(self.call) {
            return Err(conflict(job, scope, self.number, from, &Call::describe(message.header()), &self.call));
        }
        let Some(receives) = role.and_then(|role| self.apply(scope, from, role, message)) else {
            return Err(misplaced(job, scope, self.number, self.call, from));
        };
        (0..receives).for_each(|_| self.receive(job, scope, from));
        Ok(())
    }

    /// Gives how many more receives the message calls for, or `None` if it breaks the protocol.
    #[inline]
    fn apply(&mut self, Scope { tree, .. }: &Scope, from: Rank, role: Role, message: Message) -> Option<u32> {
        let bytes = || Bytes::from(Payload::from(message.into_payload()));
        match (role, &mut self.work) {
            (Role::Signal { more }, Work::Allgather(tables, _)) => {
                let is_first = tables.handle_piece(tree, from, bytes(), more)?;
                if more == 0 {
                    self.signals.handle(tree, from)?;
                }
                Some(if is_first { more.min(PIECES_AT_ONCE) } else { u32::from(more >= PIECES_AT_ONCE) })
            }
            (Role::Signal { more: 0 }, _) => self.signals.handle(tree, from).map(|()| 0),
            (Role::Data, Work::Broadcast(machine)) => machine.handle_message(from.0, bytes()).ok().map(|()| 0),
            (Role::EarlyWord, Work::Broadcast(_) | Work::Yielded) => Some(1),
            _ => None,
        }
    }

    #[inline]
    fn send_due<T: Transport>(&mut self, job: &mut Job<T>, scope: &Scope) {
        while let Work::Broadcast(machine) = &mut self.work
            && let Some(message) = machine.poll_message()
        {
            self.send(job, scope, Rank(message.to), Role::Data, message.bytes);
        }
        while let Some(to) = self.signals.poll(&scope.tree) {
            let pieces = match &mut self.work {
                Work::Allgather(tables, _) if Some(to) == scope.tree.parent => tables.subtree(),
                Work::Allgather(tables, whole) => whole.get_or_insert_with(|| tables.whole(&scope.tree)).clone(),
                _ => {
                    self.send(job, scope, to, Role::Signal { more: 0 }, Bytes::new());
                    continue;
                }
            };
            for (more, piece) in (0..pieces.len() as u32).rev().zip(pieces) {
                self.send(job, scope, to, Role::Signal { more }, piece);
            }
        }
    }

    /// Whether all ranks are known to have made this call, and this one has posted word of it.
    pub fn is_agreed(&self) -> bool {
        self.signals.have_passed()
    }

    #[inline]
    pub fn note_yielded(&mut self) {
        self.work = Work::Yielded;
    }

    pub fn has_yielded(&self) -> bool {
        matches!(self.work, Work::Yielded)
    }

    /// Whether nothing more will be sent or received.
    pub fn is_over(&self) -> bool {
        self.is_agreed() && self.ops.sends.is_empty() && self.ops.receives.is_empty()
    }

    /// The outcome, once. Only a broadcast yields before it and all earlier collectives are known to be agreed.
    pub fn poll_outcome(&mut self, scope: &Scope, is_oldest: bool) -> Option<Outcome> {
        let is_over = is_oldest && self.is_over();
        let outcome = match &mut self.work {
            Work::Broadcast(machine) if self.ops.sends.is_empty() => Outcome::Bytes(machine.output()?.clone()),
            Work::Barrier if is_over => Outcome::Passed,
            Work::Allgather(tables, whole) if is_over => {
                Outcome::Table(whole.take().unwrap_or_else(|| tables.whole(&scope.tree)), scope.placement.order.clone())
            }
            _ => return None,
        };
        self.work = Work::Yielded;
        Some(outcome)
    }

    /// The ranks that an operation is waiting for.
    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.ops.receives.iter().chain(self.ops.sends.front()).map(|op| op.0)
    }

    /// Forgets the operations that are left, and gives back their lists.
    pub fn end<T: Transport>(mut self, job: &mut Job<T>) -> Ops {
        self.ops.sends.drain(..).chain(self.ops.receives.drain(..)).for_each(|(_, op)| job.abandon(op));
        self.ops
    }
}
