//! The sending half of a connection: messages wait for credit, enter the stream, and are kept until they are done with.

use std::collections::{BTreeMap, VecDeque};

use super::Shared;
use crate::budget::{FLOOR_BYTES, cost};
use crate::frame::{EAGER_BYTES, Lane, Pull, Record};
use crate::message::Header;
use crate::stream::SendStream;
use crate::wire::{Decoded, Malformed};
use crate::{Completion, Error, OpId, Payload, Tag};

/// A message up to this size waits for credit. A larger one is announced instead, which the floor always covers.
const WAITS_BYTES: usize = 2 << 10;
/// No message enters the stream while this much is unacknowledged.
const MAX_UNACKED_BYTES: usize = 8 << 20;
/// How much of borrowed sends may wait for credit on one lane of one connection.
const MAX_QUEUED_BYTES: u64 = 256 << 10;
/// How much of large borrowed sends is kept, on all connections together. Beyond it, each connection and tag may still
/// have one, so that an unread message blocks no other tag.
const MAX_COPIED_BYTES: usize = 256 << 20;

/// A message that this end still holds. With no `op` it is a copy of a borrowed one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Outgoing {
    pub tag: Tag,
    pub header: Header,
    pub payload: Payload,
    pub op: Option<OpId>,
}

impl Outgoing {
    fn queue_cost(&self) -> u64 {
        cost(&self.header, if self.payload.len() <= EAGER_BYTES { self.payload.len() } else { 0 })
    }

    fn finish(self, failure: Option<&Error>, shared: &mut Shared) {
        match (self.op, failure) {
            (Some(op), None) => shared.mailbox.complete(op, Completion::Sent(self.payload)),
            (Some(op), Some(error)) => shared.mailbox.complete(op, Completion::SendFailed(error.clone(), self.payload)),
            (None, _) => shared.release_copy(self.payload.len()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Credit {
    limit: u64,
    used: u64,
    /// The limit at which the receiver was last asked for more.
    asked_at: u64,
    queue: VecDeque<Outgoing>,
    queued_cost: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Outbox {
    pub stream: SendStream,
    lanes: [Credit; 2],
    /// Sends that complete when the stream has left up to an offset.
    unflushed: VecDeque<(u64, OpId, Payload)>,
    offers: BTreeMap<u64, Outgoing>,
    offered: u64,
    /// The end of the last record that a close has to deliver.
    owed: u64,
}

impl Outbox {
    pub fn new() -> Outbox {
        let credit = || Credit { limit: FLOOR_BYTES, used: 0, asked_at: 0, queue: VecDeque::new(), queued_cost: 0 };
        let (stream, unflushed, offers) = Default::default();
        Outbox { stream, lanes: [credit(), credit()], unflushed, offers, offered: 0, owed: 0 }
    }

    /// Puts a message straight into the stream, if it is small, first in line and covered by credit.
    #[inline]
    pub fn try_eager(&mut self, lane: Lane, tag: Tag, header: &[u8], payload: &[u8]) -> bool {
        let (credit, cost) = (&mut self.lanes[lane as usize], cost(header, payload.len()));
        let fits = payload.len() <= EAGER_BYTES
            && cost <= credit.limit - credit.used
            && self.stream.unacked_bytes() < MAX_UNACKED_BYTES;
        if fits {
            credit.used += cost;
            self.owed = self.stream.push(&Record::Eager { lane, tag, header, payload });
        }
        fits
    }

    fn enqueue(&mut self, lane: Lane, message: Outgoing) {
        let credit = &mut self.lanes[lane as usize];
        credit.queued_cost += message.queue_cost();
        credit.queue.push_back(message);
    }

    #[inline]
    pub fn post(&mut self, lane: Lane, tag: Tag, header: &[u8], payload: Payload, op: OpId) {
        if self.lanes[lane as usize].queue.is_empty() && self.try_eager(lane, tag, header, &payload) {
            self.unflushed.push_back((self.owed, op, payload));
        } else {
            self.enqueue(lane, Outgoing { tag, header: Header::from_slice(header), payload, op: Some(op) });
        }
    }

    /// Queues a message as if all that wait pointed at one header.
    #[cfg(wireup_faults)]
    pub fn post_with_shared_header(&mut self, lane: Lane, tag: Tag, header: &[u8], payload: Payload, op: OpId) {
        self.enqueue(lane, Outgoing { tag, header: Header::from_slice(header), payload, op: Some(op) });
        self.lanes[lane as usize].queue.iter_mut().for_each(|message| message.header = Header::from_slice(header));
    }

    /// Takes a copy of a borrowed message, unless there is no room for it (I5).
    #[inline]
    pub fn try_copy(&mut self, lane: Lane, tag: Tag, header: &[u8], payload: &[u8], shared: &mut Shared) -> bool {
        if self.lanes[lane as usize].queue.is_empty() && self.try_eager(lane, tag, header, payload) {
            return true;
        }
        let credit = &self.lanes[lane as usize];
        let over_budget = payload.len() > WAITS_BYTES && shared.copied_bytes + payload.len() > MAX_COPIED_BYTES;
        let mut held = self.offers.values().chain(&credit.queue);
        if credit.queued_cost >= MAX_QUEUED_BYTES || (over_budget && held.any(|m| m.op.is_none() && m.tag == tag)) {
            return false;
        }
        shared.copied_bytes += payload.len();
        let (header, payload) = (Header::from_slice(header), Payload::copy_from_slice(payload));
        self.enqueue(lane, Outgoing { tag, header, payload, op: None });
        true
    }

    pub fn push_control(&mut self, bytes: &[u8], owed: bool) {
        let end = self.stream.push(&Record::Control(bytes));
        if owed {
            self.owed = end;
        }
    }

    /// Moves waiting messages into the stream as far as credit goes, and asks for more if it ran short.
    #[inline]
    pub fn admit(&mut self, shared: &mut Shared) {
        for lane in Lane::ALL {
            if !self.lanes[lane as usize].queue.is_empty() {
                self.admit_lane(lane, shared);
            }
        }
    }

    fn admit_lane(&mut self, lane: Lane, shared: &mut Shared) {
        let mut short = false;
        while let Some(message) = self.lanes[lane as usize].queue.pop_front() {
            let Outgoing { tag, header, payload, .. } = &message;
            let (queue_cost, offer_cost) = (message.queue_cost(), cost(header, 0));
            let eager = self.try_eager(lane, *tag, header, payload);
            let credit = &mut self.lanes[lane as usize];
            short |= !eager && queue_cost > credit.limit - credit.used;
            if eager {
                match message.op {
                    Some(op) => self.unflushed.push_back((self.owed, op, message.payload)),
                    None => message.finish(None, shared),
                }
            } else if payload.len() > WAITS_BYTES
                && offer_cost <= credit.limit - credit.used
                && self.stream.unacked_bytes() < MAX_UNACKED_BYTES
            {
                credit.used += offer_cost;
                self.stream.push(&Record::Offer { lane, tag: *tag, header, len: payload.len() as u64 });
                self.offers.insert(self.offered, message);
                self.offered += 1;
                shared.changes += 1;
            } else {
                credit.queue.push_front(message);
                break;
            }
            credit.queued_cost -= queue_cost;
        }
        let credit = &mut self.lanes[lane as usize];
        if short && credit.asked_at != credit.limit {
            credit.asked_at = credit.limit;
            self.stream.push(&Record::Blocked { lane, wanted: credit.used + credit.queued_cost });
        }
    }

    pub fn handle_credit(&mut self, lane: Lane, limit: u64) {
        let credit = &mut self.lanes[lane as usize];
        credit.limit = credit.limit.max(limit);
    }

    /// Completes the sends whose bytes have left this end, up to `offset`.
    #[inline]
    pub fn handle_flushed(&mut self, offset: u64, shared: &mut Shared) {
        while let Some((_, op, payload)) = self.unflushed.pop_front_if(|send| send.0 <= offset) {
            shared.mailbox.complete(op, Completion::Sent(payload));
        }
    }

    pub fn handle_settled(&mut self, offer: u64, declined: Option<&Error>, shared: &mut Shared) {
        if let Some(message) = self.offers.remove(&offer) {
            message.finish(declined, shared);
        }
    }

    /// The bytes that a pull asks for. There are none if the pull is from a link that its receiver has given up.
    pub fn slice(&self, pull: &Pull) -> Decoded<Option<Payload>> {
        let Some(message) = self.offers.get(&pull.offer) else { return Ok(None) };
        match pull.offset.checked_add(pull.len.into()) {
            Some(end) if end <= message.payload.len() as u64 => {
                Ok(Some(message.payload.slice(pull.offset as usize..end as usize)))
            }
            _ => Err(Malformed("it asked for bytes beyond the end of a message")),
        }
    }

    /// Withdraws a send of which the peer has been told nothing.
    pub fn cancel(&mut self, op: OpId, error: &Error, shared: &mut Shared) -> bool {
        for credit in &mut self.lanes {
            if let Some(message) =
                credit.queue.iter().position(|m| m.op == Some(op)).and_then(|at| credit.queue.remove(at))
            {
                credit.queued_cost -= message.queue_cost();
                message.finish(Some(error), shared);
                return true;
            }
        }
        false
    }

    /// Fails every send that is not complete, and owes the peer nothing more.
    pub fn fail_all(&mut self, error: &Error, shared: &mut Shared) {
        self.handle_flushed(self.stream.acked(), shared);
        for (_, op, payload) in self.unflushed.drain(..) {
            shared.mailbox.complete(op, Completion::SendFailed(error.clone(), payload));
        }
        std::mem::take(&mut self.offers).into_values().for_each(|message| message.finish(Some(error), shared));
        for credit in &mut self.lanes {
            credit.queued_cost = 0;
            credit.queue.drain(..).for_each(|message| message.finish(Some(error), shared));
        }
        self.owed = 0;
    }

    pub fn is_blocked(&self, lane: Lane) -> bool {
        !self.lanes[lane as usize].queue.is_empty()
    }

    pub fn open_offers(&self) -> usize {
        self.offers.len()
    }

    /// Whether all that was sent is in the stream, or has been taken.
    pub fn is_drained(&self) -> bool {
        self.offers.is_empty() && self.lanes.iter().all(|credit| credit.queue.is_empty())
    }

    /// Whether all that was sent has left, and every send has completed.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.is_drained() && self.unflushed.is_empty() && self.stream.sent() == self.stream.end()
    }

    /// Whether all that was sent is known to have arrived.
    pub fn is_delivered(&self) -> bool {
        self.is_drained() && self.stream.acked() >= self.owed
    }
}
