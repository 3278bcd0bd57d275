//! The sending half of a connection: messages wait for credit, enter the stream, and are kept until they are done with.

use std::collections::{BTreeMap, VecDeque};

use super::budget::{FLOOR_BYTES, cost};
use super::line::Line;
use super::mailbox::ops::SendStage;
use super::returns::Loan;
use super::store::Store;
use super::stream::SendStream;
use crate::types::ids::{Context, Lane, Topic};
use crate::types::message::Header;
use crate::wire::codec::{Decoded, Malformed};
use crate::wire::frame::{EAGER_BYTES, Pull, Record};
use crate::{Completion, Error, OpId, Payload};

/// A message up to this size always waits for credit. A larger one may be announced instead, which the floor covers.
const WAITS_BYTES: usize = 2 << 10;
/// No message enters the stream while this much is unacknowledged.
const MAX_UNACKED_BYTES: usize = 8 << 20;
/// Beyond this and its longest control message, a peer that does not acknowledge breaks the protocol.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// How much of borrowed sends may wait for credit on one lane of one connection.
const MAX_QUEUED_BYTES: u64 = 256 << 10;

/// A message that this end still holds. With no `op` it is a copy of a borrowed one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Outgoing {
    topic: Topic,
    header: Header,
    payload: Payload,
    op: Option<OpId>,
    /// How much of it the transport has been given. While that is less than all, the peer cannot have it.
    served_bytes: usize,
    loan: Loan,
}

impl Outgoing {
    fn queue_cost(&self) -> u64 {
        let len = self.payload.total_len();
        cost(&self.header, if len <= EAGER_BYTES { len } else { 0 })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Credit {
    limit: u64,
    used: u64,
    /// The limit at which the receiver was last asked for more.
    asked_at: u64,
    /// The receiver has answered that it has no more to give.
    spent: bool,
    queue: Line<Outgoing>,
    queued_cost: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Outbox {
    pub stream: SendStream,
    lanes: [Credit; 2],
    /// How many messages have had to wait.
    queued: u64,
    /// Sends that complete when the stream has left up to an offset.
    unflushed: VecDeque<(u64, OpId, Payload)>,
    offers: BTreeMap<u64, Outgoing>,
    offered: u64,
    /// Offers that a closing peer will not take. The owner says what they fail with.
    declined: Vec<Outgoing>,
    /// This connection's share of [`Store::copied_bytes`].
    copied_bytes: usize,
    /// The ends of the last message of each lane in the stream, and of the last control message that a close has to deliver.
    message_ends: [u64; 2],
    control_end: u64,
    longest_control: usize,
    has_sought_ack: bool,
}

impl Outbox {
    pub fn new() -> Outbox {
        Outbox { lanes: [(); 2].map(|()| Credit { limit: FLOOR_BYTES, ..Credit::default() }), ..Outbox::default() }
    }

    /// Puts a message straight into the stream, if it is small, first in line and covered by credit.
    #[inline(always)]
    pub fn try_eager(&mut self, topic: Topic, header: &[u8], payload: &[u8]) -> bool {
        let (credit, cost) = (&mut self.lanes[topic.lane as usize], cost(header, payload.len()));
        let fits = payload.len() <= EAGER_BYTES
            && cost <= credit.limit - credit.used
            && credit.queue.is_empty()
            && self.stream.unacked_bytes() < MAX_UNACKED_BYTES;
        if fits {
            credit.used += cost;
            self.message_ends[topic.lane as usize] = self.stream.push_eager(topic, header, payload);
        }
        fits
    }

    fn enqueue(&mut self, topic: Topic, header: &[u8], payload: Payload, op: Option<OpId>) -> u64 {
        let message =
            Outgoing { topic, header: Header::from_slice(header), payload, op, served_bytes: 0, loan: Loan::default() };
        let credit = &mut self.lanes[topic.lane as usize];
        self.queued += 1;
        credit.queued_cost += message.queue_cost();
        credit.queue.insert(self.queued, message);
        self.queued
    }

    #[inline]
    pub fn post(&mut self, topic: Topic, header: &[u8], payload: Payload, op: OpId, store: &mut Store) {
        if payload.total_len() <= EAGER_BYTES && self.try_eager(topic, header, &payload.joined()) {
            self.unflushed.push_back((self.stream.end(), op, payload));
        } else {
            store.mailbox.ops.note_stage(op, SendStage::Queued(self.enqueue(topic, header, payload, Some(op))));
        }
    }

    /// Queues a message as if all that wait pointed at one header.
    #[cfg(wireup_faults)]
    pub fn post_with_shared_header(&mut self, topic: Topic, header: &[u8], payload: Payload, op: OpId) {
        let credit = &mut self.lanes[topic.lane as usize];
        credit.queued_cost = 0;
        for earlier in credit.queue.extract(|_| true) {
            self.enqueue(earlier.topic, header, earlier.payload, earlier.op);
        }
        self.enqueue(topic, header, payload, Some(op));
    }

    /// Makes room for a copy of `len` bytes of a borrowed message, if there is any (I5). Beyond the `budget`, a
    /// connection may still have one copy, so that one slow peer holds up no other.
    pub fn reserve_copy(&mut self, lane: Lane, len: usize, budget_bytes: usize, store: &mut Store) -> bool {
        let in_budget = len <= WAITS_BYTES || store.copied_bytes.saturating_add(len) <= budget_bytes;
        let fits = self.lanes[lane as usize].queued_cost < MAX_QUEUED_BYTES && (in_budget || self.copied_bytes == 0);
        if fits {
            self.copied_bytes += len;
            store.copied_bytes += len;
        }
        fits
    }

    pub fn release_copy(&mut self, len: usize, store: &mut Store) {
        self.copied_bytes -= len;
        store.release_copy(len);
    }

    /// Queues a copy for which room has been made.
    pub fn post_copy(&mut self, topic: Topic, header: &[u8], payload: Payload) {
        self.enqueue(topic, header, payload, None);
    }

    fn finish(&mut self, message: Outgoing, failure: Option<&Error>, store: &mut Store) {
        let Outgoing { payload, op, loan, .. } = message;
        let Some(op) = op else { return self.release_copy(payload.len(), store) };
        let completion = match failure {
            None => Completion::Sent(payload),
            Some(error) => Completion::SendFailed(error.clone(), payload),
        };
        store.returns.complete(op, completion, loan, &mut store.mailbox);
    }

    pub fn push_control(&mut self, bytes: &[u8], owed: bool) {
        self.longest_control = self.longest_control.max(bytes.len());
        let end = self.stream.push(&Record::Control(bytes));
        if owed {
            self.control_end = end;
        }
    }

    /// Asks the peer to acknowledge promptly, if a message is still to be.
    pub fn seek_ack(&mut self) {
        if !self.is_acknowledged() && !std::mem::replace(&mut self.has_sought_ack, true) {
            self.stream.push(&Record::Closing);
        }
    }

    /// Moves waiting messages into the stream as far as credit goes, and asks for more if it ran short.
    #[inline]
    pub fn admit(&mut self, store: &mut Store) {
        for lane in Lane::ALL {
            if self.is_blocked(lane) {
                self.admit_lane(lane, store);
            }
        }
    }

    fn admit_lane(&mut self, lane: Lane, store: &mut Store) {
        let mut short = false;
        while self.stream.unacked_bytes() < MAX_UNACKED_BYTES {
            let credit = &mut self.lanes[lane as usize];
            let Some((_, next)) = credit.queue.front() else { break };
            let (len, room, queue_cost) = (next.payload.total_len(), credit.limit - credit.used, next.queue_cost());
            let is_eager = len <= EAGER_BYTES && queue_cost <= room;
            // An announced send completes only when it is received. So one that someone waits for is announced only if
            // no credit is coming: otherwise peers that each send before they receive would wait for ever.
            let may_announce = len > EAGER_BYTES || (len > WAITS_BYTES && (credit.spent || next.op.is_none()));
            let used = if is_eager { queue_cost } else { cost(&next.header, 0) };
            short |= queue_cost > room;
            if used > room || !(is_eager || may_announce) {
                break;
            }
            let Some(message) = credit.queue.pop_front() else { break };
            credit.used += used;
            credit.queued_cost -= queue_cost;
            let Outgoing { topic, ref header, ref payload, op, .. } = message;
            if !is_eager {
                self.stream.push(&Record::Offer { topic, header, len: len as u64 });
                op.into_iter().for_each(|op| store.mailbox.ops.note_stage(op, SendStage::Offered(self.offered)));
                self.offers.insert(self.offered, message);
                self.offered += 1;
                store.changes += 1;
                continue;
            }
            self.message_ends[lane as usize] = self.stream.push_eager(topic, header, &payload.joined());
            match op {
                Some(op) => self.unflushed.push_back((self.stream.end(), op, message.payload)),
                None => self.release_copy(len, store),
            }
        }
        let credit = &mut self.lanes[lane as usize];
        if short && credit.asked_at != credit.limit {
            let wanted = credit.used + credit.queued_cost;
            // A request that is within the limit, as after an announcement, need not be answered. So it is no reason
            // not to ask again.
            if wanted > credit.limit {
                credit.asked_at = credit.limit;
            }
            self.stream.push(&Record::Blocked { lane, wanted });
        }
    }

    pub fn handle_credit(&mut self, lane: Lane, limit: u64, spent: bool) {
        let credit = &mut self.lanes[lane as usize];
        (credit.limit, credit.spent) = (credit.limit.max(limit), spent);
    }

    /// Completes the sends whose bytes have left this end, up to `offset`.
    #[inline]
    pub fn handle_flushed(&mut self, offset: u64, store: &mut Store) {
        while let Some((_, op, payload)) = self.unflushed.pop_front_if(|send| send.0 <= offset) {
            store.mailbox.ops.complete(op, Completion::Sent(payload));
        }
    }

    /// Ends an offer, and says whether it is the first of those that are declined and not yet failed.
    pub fn handle_settled(&mut self, offer: u64, taken: bool, store: &mut Store) -> bool {
        let Some(message) = self.offers.remove(&offer) else { return false };
        if taken {
            self.finish(message, None, store);
            return false;
        }
        self.declined.push(message);
        self.declined.len() == 1
    }

    pub fn fail_declined(&mut self, error: &Error, store: &mut Store) {
        std::mem::take(&mut self.declined).into_iter().for_each(|message| self.finish(message, Some(error), store));
    }

    /// The bytes that a pull asks for. There are none if the offer has been recalled, or the pull is from a link that its
    /// receiver has given up. A transport that does not promise to return memory gets a copy of the caller's.
    pub fn slice(&mut self, pull: &Pull, returns_memory: bool) -> Decoded<Option<Payload>> {
        let Some(Outgoing { payload, loan, .. }) = self.offers.get_mut(&pull.offer) else { return Ok(None) };
        let end = pull.offset.checked_add(pull.len.into()).filter(|&end| end <= payload.total_len() as u64);
        let range =
            pull.offset as usize..end.ok_or(Malformed("it asked for bytes beyond the end of a message"))? as usize;
        // No transport ever holds a small payload, so its owner is always dropped by whoever takes it back.
        let may_share = payload.total_len() > EAGER_BYTES && (returns_memory || !payload.is_lent());
        Ok(Some(match payload.share(range.clone()).filter(|_| may_share) {
            Some(piece) if payload.is_lent() => loan.count(piece),
            Some(piece) => piece,
            None => {
                payload.try_copy(range).map_err(|_| Malformed("there is no memory for a piece that it asked for"))?
            }
        }))
    }

    /// The transport has taken the answer to a pull.
    pub fn handle_served(&mut self, pull: &Pull) {
        if let Some(message) = self.offers.get_mut(&pull.offer) {
            message.served_bytes = message.served_bytes.saturating_add(pull.len as usize);
        }
    }

    /// Ends a send now. See [`Hub::recall`](crate::hub::Hub::recall).
    pub fn recall(&mut self, op: OpId, stage: SendStage, error: &Error, store: &mut Store) {
        match stage {
            SendStage::Offered(offer) => self.recall_offer(op, offer, error, store),
            SendStage::Queued(place) if self.cancel(place, error, store) => {}
            SendStage::Queued(_) | SendStage::Streamed => {
                // The stream has a copy.
                let at = self.unflushed.iter().position(|send| send.1 == op);
                if let Some((_, _, payload)) = at.and_then(|at| self.unflushed.remove(at)) {
                    store.mailbox.ops.complete(op, Completion::Sent(payload));
                }
            }
        }
    }

    fn recall_offer(&mut self, op: OpId, offer: u64, error: &Error, store: &mut Store) {
        let Some(message) = self.offers.get_mut(&offer).filter(|message| message.op == Some(op)) else { return };
        let len = message.payload.total_len();
        if message.served_bytes < len {
            self.control_end = self.stream.push(&Record::Withdrawn { offer });
            self.offers.remove(&offer).into_iter().for_each(|message| self.finish(message, Some(error), store));
        } else if let Ok(payload) = message.payload.try_copy(0..len) {
            let copy =
                Outgoing { payload, op: None, loan: Loan::default(), header: message.header.clone(), ..*message };
            let original = std::mem::replace(message, copy);
            self.copied_bytes += len;
            store.copied_bytes += len;
            self.finish(original, None, store);
        }
    }

    /// Withdraws the send that waits at `place`, if the peer has been told nothing of it.
    pub fn cancel(&mut self, place: u64, error: &Error, store: &mut Store) -> bool {
        let withdrawn = self.lanes.iter_mut().find_map(|credit| {
            credit.queue.remove(place).inspect(|message| credit.queued_cost -= message.queue_cost())
        });
        withdrawn.map(|message| self.finish(message, Some(error), store)).is_some()
    }

    /// Fails every send that is not complete, and owes the peer nothing more.
    pub fn fail_all(&mut self, error: &Error, store: &mut Store) {
        self.handle_flushed(self.stream.acked(), store);
        for (_, op, payload) in self.unflushed.drain(..) {
            store.mailbox.ops.complete(op, Completion::SendFailed(error.clone(), payload));
        }
        self.declined.extend(std::mem::take(&mut self.offers).into_values());
        for credit in &mut self.lanes {
            credit.queued_cost = 0;
            self.declined.extend(std::iter::from_fn(|| credit.queue.pop_front()));
        }
        self.fail_declined(error, store);
        self.excuse();
    }

    #[inline]
    pub fn check_backlog(&self) -> Decoded<()> {
        if self.stream.unacked_bytes() > MAX_BACKLOG_BYTES + self.longest_control {
            return Err(Malformed("it does not acknowledge what it is sent"));
        }
        Ok(())
    }

    #[inline]
    pub fn is_blocked(&self, lane: Lane) -> bool {
        !self.lanes[lane as usize].queue.is_empty()
    }

    /// Whether a message in `context` is still to enter the stream, or to be taken.
    pub fn holds(&self, context: Context) -> bool {
        let queued = self.lanes.iter().flat_map(|credit| credit.queue.iter().map(|(_, message)| message));
        queued.chain(self.offers.values()).any(|message| message.topic.context == context)
    }

    pub fn open_offers(&self) -> usize {
        self.offers.len()
    }

    /// Whether all that was sent is in the stream, or has been taken.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.offers.is_empty() && self.lanes.iter().all(|credit| credit.queue.is_empty())
    }

    /// Whether every send has completed.
    pub fn is_complete(&self) -> bool {
        self.is_drained() && self.unflushed.is_empty()
    }

    /// The peer wants nothing more, so no acknowledgement is awaited.
    pub fn excuse(&mut self) {
        (self.message_ends, self.control_end) = ([0; 2], 0);
    }

    /// Whether all that was sent has left, and every send has completed.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.is_drained() && self.unflushed.is_empty() && self.stream.sent() == self.stream.end()
    }

    /// Whether every message is known to have arrived, or to have been declined.
    pub fn is_acknowledged(&self) -> bool {
        self.is_drained() && self.message_ends.iter().all(|&end| self.stream.acked() >= end)
    }

    /// Whether a message on `lane` is not.
    pub fn is_owed(&self, lane: Lane) -> bool {
        let is_offered = self.offers.values().any(|message| message.topic.lane == lane);
        is_offered || self.is_blocked(lane) || self.stream.acked() < self.message_ends[lane as usize]
    }

    /// Whether the control messages that are owed have arrived too.
    pub fn is_delivered(&self) -> bool {
        self.is_acknowledged() && self.stream.acked() >= self.control_end
    }
}
