//! Receives that end early, and messages that their senders take back. No message is lost by either (I15).

use super::flows::Flow;
use super::mail::{Body, Claim, Envelope, Mail, Origin};
use super::ops::{Op, Place};
use super::{Mailbox, Size};
use crate::types::ids::Topic;
use crate::{Buffer, Completion, ConnectionId, Error, ErrorKind, Message, OpId, Phase};

impl Mailbox {
    /// Forgets an operation. A send goes on; a receive's message goes back in line for the next one.
    pub fn abandon(&mut self, op: OpId) {
        self.ops.unwatch(op);
        match self.ops.get_mut(op) {
            None | Some(Op::Abandoned { .. }) => {}
            Some(Op::Sending { abandoned, .. } | Op::Recalled { abandoned }) => *abandoned = true,
            Some(Op::Moving(envelope)) => {
                let envelope = envelope.clone();
                self.put_back(envelope, Body::Moving(op));
            }
            Some(_) => drop(self.ops.remove(op).and_then(|state| self.undo(state, false))),
        }
    }

    /// Fails a receive none of whose buffer is with a transfer, even one that has completed, and puts its message back
    /// in line. Says whether `op` was one.
    pub fn recall(&mut self, op: OpId, error: fn() -> Error) -> bool {
        let Some(
            state @ (Op::Posted { .. } | Op::Behind(..) | Op::TakingOver { .. } | Op::Done(Completion::Received(_), _)),
        ) = self.ops.get_mut(op)
        else {
            return false;
        };
        let state = std::mem::replace(state, Op::Recalled { abandoned: false });
        let buffer = self.undo(state, true);
        self.ops.complete(op, Completion::RecvFailed(error(), buffer));
        true
    }

    /// Undoes a receive that is no longer in the table. Gives its buffer, unless that is `wanted` by nobody and can
    /// stay with the message.
    fn undo(&mut self, state: Op, wanted: bool) -> Option<Buffer> {
        let (envelope, payload) = match state {
            Op::Posted { flow, order, buffer, .. } => {
                self.posted.take(&flow, |line| line.remove(order));
                return buffer;
            }
            Op::TakingOver { abandoned, buffer, .. } => {
                if let Some(Op::Abandoned { envelope, .. }) = self.ops.get(abandoned) {
                    self.put_back(envelope.clone(), Body::Moving(abandoned));
                }
                return buffer;
            }
            Op::Done(Completion::Received(message), Some(Place { lane, context, order })) => {
                let (source, Message { tag, header, payload, .. }) = (message.origin()?, message);
                let flow = Flow { topic: Topic { lane, context, tag }, source };
                (Envelope { flow, order, header, len: payload.total_len() as u64 }, payload)
            }
            Op::Behind(envelope, payload) => {
                self.behind.remove(&(envelope.flow, envelope.order));
                (*envelope, payload)
            }
            _ => return None,
        };
        let (held, buffer) =
            if wanted || payload.is_lent() { (payload.to_own(), Some(payload)) } else { (payload, None) };
        self.put_back(envelope, Body::Held(held));
        buffer
    }

    fn put_back(&mut self, envelope: Envelope, body: Body) {
        if let Body::Moving(abandoned) = body {
            self.ops.set(abandoned, Op::Abandoned { envelope: envelope.clone(), taken_over_by: None });
        }
        match self.claim(envelope.flow, Size { len: envelope.len, is_offer: false }) {
            Some(claim) => self.deliver_body(claim, envelope, body),
            None => self.keep(Mail { envelope, body, charge: None }),
        }
        self.ops.completed += 1;
    }

    /// The connection and the offer that `op` is fetching, and the length.
    pub fn transfer_of(&self, op: OpId) -> Option<(ConnectionId, u64, usize)> {
        let Op::Moving(envelope) = self.ops.get(op)? else { return None };
        let moving = self.moving.get(&(envelope.flow, envelope.order))?;
        Some((moving.connection, moving.offer, envelope.len as usize))
    }

    /// Has the message that is arriving for `op` go back in line, under the operation that this gives.
    pub fn disown(&mut self, op: OpId) -> OpId {
        let Some(state @ Op::Moving(_)) = self.ops.get_mut(op) else { return op };
        let state = std::mem::replace(state, Op::Recalled { abandoned: false });
        let heir = self.ops.insert(state);
        self.abandon(heir);
        heir
    }

    /// Removes an announced message that no receive has matched.
    pub fn take_offer(&mut self, flow: Flow, order: u64) -> Option<Mail> {
        self.mail.take(&flow, |line| line.remove(order))
    }

    /// The sender has taken back the message that `op` was fetching, so that receive waits again if it `may`, and gives
    /// the message that is there for it. If a later one has matched meanwhile, it cannot keep its place, and fails.
    pub fn handle_withdrawn(&mut self, op: OpId, buffer: Buffer, may: bool) -> Option<(Claim, Mail)> {
        let (Op::Moving(envelope) | Op::Abandoned { envelope, .. }) = self.ops.get(op)? else { return None };
        let (flow, order) = (envelope.flow, envelope.order);
        let moving = self.moving.remove(&(flow, order))?;
        let later = (flow, order)..(flow, u64::MAX);
        let is_last = self.moving.range(later.clone()).next().is_none() && self.behind.range(later).next().is_none();
        let receive = match self.ops.get(op) {
            Some(&Op::Abandoned { taken_over_by, .. }) => {
                self.ops.remove(op);
                self.take_offer(flow, order);
                taken_over_by.and_then(|op| match self.ops.get_mut(op)? {
                    Op::TakingOver { buffer, origin, .. } => Some((op, buffer.take(), *origin)),
                    _ => None,
                })
            }
            _ => Some((op, moving.was_given.then_some(buffer), moving.origin)),
        };
        let found = receive.and_then(|(op, buffer, Origin { source, order })| {
            if may && is_last {
                let flow = Flow { source, ..flow };
                self.ops.set(op, Op::Posted { flow, order, buffer, rail: None });
                return self.seek(op, flow, order);
            }
            let error = Error::new(ErrorKind::Cancelled, Phase::Transfer, "the sender has recalled the message");
            self.ops.complete(op, Completion::RecvFailed(error, buffer));
            None
        });
        self.release_behind(flow);
        found
    }
}
