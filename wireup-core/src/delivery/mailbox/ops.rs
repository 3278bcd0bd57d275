//! The table of posted operations, and the list of those that have completed.

use std::collections::{BTreeSet, VecDeque};

use super::flows::Flow;
use super::mail::{Envelope, Origin};
use crate::types::arena::Arena;
use crate::types::ids::{Context, Issuer, Lane};
use crate::{Buffer, Completion, ConnectionId, Error, ErrorKind, OpId, Phase, Rail};

/// The most operations that may be posted and not yet taken.
const MAX_OPS: usize = 1 << 22;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Sending {
        connection: ConnectionId,
        stage: SendStage,
        abandoned: bool,
    },
    Posted {
        flow: Flow,
        order: u64,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
    },
    Moving(Envelope),
    /// A receive whose message is here, while an earlier one of its flow is still arriving.
    Behind(Box<Envelope>, Buffer),
    /// An abandoned receive whose message is still arriving, and the later receive that it is now for.
    Abandoned {
        envelope: Envelope,
        taken_over_by: Option<OpId>,
    },
    /// A receive that waits for the message which is arriving for an abandoned one.
    TakingOver {
        abandoned: OpId,
        buffer: Option<Buffer>,
        origin: Origin,
    },
    /// A receive that waits for the pieces of its buffer, and then fails.
    Recalled {
        abandoned: bool,
    },
    Done(Completion, Option<Place>),
}

// The compiler moves a larger value by a call to `memmove`, and each message moves several.
const _: () = assert!(size_of::<Option<Op>>() <= 128);

/// With its source and tag, where a received message gets back in line if the receive is abandoned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub lane: Lane,
    pub context: Context,
    pub order: u64,
}

/// Where its connection has a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SendStage {
    Streamed,
    /// It has had to wait for credit, under this number.
    Queued(u64),
    Offered(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ops {
    issuer: Issuer,
    table: Arena<Op>,
    /// The operations whose completion is to be listed, or `None` for all.
    watched: Option<BTreeSet<OpId>>,
    /// Those taken by name are skipped.
    done: VecDeque<OpId>,
    /// How many operations have completed.
    pub completed: u64,
}

impl Ops {
    pub(super) fn new(issuer: Issuer, lists_all: bool) -> Ops {
        let watched = (!lists_all).then(BTreeSet::new);
        Ops { issuer, table: Arena::default(), watched, done: VecDeque::new(), completed: 0 }
    }

    #[inline]
    pub fn issuer(&self) -> Issuer {
        self.issuer
    }

    #[inline]
    pub fn check_room(&self) -> Result<(), Error> {
        if self.table.len() < MAX_OPS {
            return Ok(());
        }
        let problem = format!("{MAX_OPS} operations are posted and not yet taken, which is the limit");
        Err(Error::new(ErrorKind::Exhausted, Phase::Transfer, problem))
    }

    #[inline]
    pub(super) fn insert(&mut self, op: Op) -> OpId {
        OpId(self.table.insert_with(|_| op), self.issuer)
    }

    #[inline]
    pub(super) fn get(&self, op: OpId) -> Option<&Op> {
        self.table.get(op.0).filter(|_| op.1 == self.issuer)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, op: OpId) -> Option<&mut Op> {
        self.table.get_mut(op.0).filter(|_| op.1 == self.issuer)
    }

    #[inline]
    pub(super) fn set(&mut self, op: OpId, state: Op) {
        if let Some(slot) = self.table.get_mut(op.0) {
            *slot = state;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, op: OpId) -> Option<Op> {
        self.table.remove(op.0)
    }

    #[inline]
    pub fn start_send(&mut self, connection: ConnectionId) -> OpId {
        self.insert(Op::Sending { connection, stage: SendStage::Streamed, abandoned: false })
    }

    pub fn note_stage(&mut self, op: OpId, reached: SendStage) {
        if let Some(Op::Sending { stage, .. }) = self.get_mut(op) {
            *stage = reached;
        }
    }

    /// The connection of a send that has not completed, and where that has it.
    pub fn sending(&self, op: OpId) -> Option<(ConnectionId, SendStage)> {
        if let &Op::Sending { connection, stage, .. } = self.get(op)? { Some((connection, stage)) } else { None }
    }

    /// An operation that is over as soon as it is posted.
    pub fn refuse(&mut self, completion: Completion) -> OpId {
        let op = self.insert(Op::Done(completion, None));
        self.note_done(op);
        op
    }

    #[inline]
    pub fn complete(&mut self, op: OpId, completion: Completion) {
        if let Some(Op::Sending { abandoned: true, .. } | Op::Recalled { abandoned: true }) = self.table.get(op.0) {
            self.remove(op);
        } else {
            self.set(op, Op::Done(completion, None));
            self.note_done(op);
        }
    }

    #[inline]
    pub(super) fn note_done(&mut self, op: OpId) {
        self.completed += 1;
        if self.watched.as_mut().is_none_or(|watched| !watched.is_empty() && watched.remove(&op)) {
            self.list(op);
        }
    }

    fn list(&mut self, op: OpId) {
        if self.done.len() > 2 * self.table.len() + 64 {
            self.done.retain(|op| self.table.get(op.0).is_some());
        }
        self.done.push_back(op);
    }

    /// Has `op` listed once it has completed, which may be at once.
    pub fn watch(&mut self, op: OpId) {
        match self.get(op) {
            Some(Op::Done(..)) => self.list(op),
            Some(_) => self.watched.iter_mut().for_each(|watched| _ = watched.insert(op)),
            None => {}
        }
    }

    pub(super) fn unwatch(&mut self, op: OpId) {
        self.watched.iter_mut().for_each(|watched| _ = watched.remove(&op));
    }

    /// The oldest listed operation whose completion has not been taken.
    #[inline]
    pub fn poll_done(&mut self) -> Option<OpId> {
        loop {
            let op = self.done.pop_front()?;
            if self.is_done(op) {
                return Some(op);
            }
        }
    }

    pub fn has_failed(&self, op: OpId) -> bool {
        matches!(self.get(op), Some(Op::Done(Completion::SendFailed(..) | Completion::RecvFailed(..), _)))
    }

    pub fn is_pending(&self, op: OpId) -> bool {
        self.get(op).is_some() && !self.is_done(op)
    }

    pub fn has_done(&self) -> bool {
        self.done.iter().any(|&op| self.is_done(op))
    }

    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        matches!(self.get(op), Some(Op::Done(..)))
    }

    /// The completion of `op`, once.
    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        match self.is_done(op).then(|| self.remove(op))?? {
            Op::Done(completion, _) => Some(completion),
            _ => None,
        }
    }
}
