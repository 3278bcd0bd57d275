//! Posting, taking and cancelling operations on a hub's connections.

use super::gate::Gate;
use super::recalling::cancelled;
use super::{Hub, Slot};
use crate::connection::ending::Cause;
use crate::connection::shared::Shared;
use crate::delivery::inbox::Intake;
use crate::delivery::mailbox::flows::Flow;
use crate::delivery::mailbox::mail::{Body, Claim, Mail};
use crate::delivery::mailbox::ops::SendStage;
use crate::types::arena::Arena;
use crate::types::ids::{Context, Lane, Source, Topic};
use crate::wire::frame::MAX_HEADER_BYTES;
use crate::{
    Buffer, Completion, ConnectionId, Envelope, Error, ErrorKind, OpId, Payload, Phase, Rail, Tag, Traffic, Transport,
};

#[cold]
fn too_large(what: &str, len: usize, limit: usize) -> Error {
    Error::new(ErrorKind::TooLarge, Phase::Transfer, format!("the {what} has {len} bytes, and the limit is {limit}"))
}

#[cold]
fn not_open(is_closing: bool) -> Error {
    match is_closing {
        true => Cause::Closed { acknowledged: false }.error("", ""),
        false => Error::new(ErrorKind::Closed, Phase::Transfer, "the connection has ended"),
    }
}

impl<G: Gate> Hub<G> {
    /// Refuses a message that is over a limit.
    #[inline(always)]
    fn check_sizes(&self, header: &[u8], len: usize) -> Result<(), Error> {
        match self.config().max_message_bytes {
            limit if len > limit => Err(too_large("message", len, limit)),
            _ if header.len() > MAX_HEADER_BYTES => Err(too_large("header", header.len(), MAX_HEADER_BYTES)),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn check_open(&self, id: ConnectionId) -> Result<(), Error> {
        match self.get(id) {
            #[cfg(wireup_faults)]
            Some(live) if !live.is_ready() && crate::faults::Race::NotConnected.is_back() => {
                Err(Error::new(ErrorKind::Unreachable, Phase::Transfer, "not connected"))
            }
            Some(live) if !live.is_closing() => Ok(()),
            live => Err(not_open(live.is_some())),
        }
    }

    /// Posts a send to the connection that the owner has looked up, or fails it with the owner's error.
    #[inline]
    pub fn post_send(
        &mut self,
        to: Result<ConnectionId, Error>,
        topic: Topic,
        header: &[u8],
        payload: Payload,
    ) -> OpId {
        let checked =
            self.check_sizes(header, payload.total_len()).and(self.shared.store.mailbox.ops.check_room()).and(to);
        let id = match checked.and_then(|id| self.check_open(id).map(|()| id)) {
            Ok(id) => id,
            Err(error) => return self.shared.store.mailbox.ops.refuse(Completion::SendFailed(error, payload)),
        };
        let op = self.shared.store.mailbox.ops.start_send(id);
        self.shared.tally.messages.sent += 1;
        self.with(id, |live, shared| {
            #[cfg(wireup_faults)]
            if crate::faults::Race::BorrowedHeader.is_back() && !live.is_open() {
                return live.outbox.post_with_shared_header(topic, header, payload, op);
            }
            live.outbox.post(topic, header, payload, op, &mut shared.store)
        });
        op
    }

    /// Takes a copy of a message. False means that there is no room yet.
    #[inline(always)]
    pub fn try_send(&mut self, id: ConnectionId, topic: Topic, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        let Some(slot) = Self::add_at_rest(&mut self.slots, &mut self.shared, id, topic, header, payload) else {
            return self.try_send_unrested(id, topic, header, payload);
        };
        if !std::mem::replace(&mut slot.dirty, true) {
            self.dirty.push(slot.id);
        }
        Ok(true)
    }

    /// Puts a small message into the stream of a connection that is at rest. `None` means that nothing was done.
    #[inline(always)]
    fn add_at_rest<'a>(
        slots: &'a mut Arena<Slot>,
        shared: &mut Shared,
        id: ConnectionId,
        topic: Topic,
        header: &[u8],
        payload: &[u8],
    ) -> Option<&'a mut Slot> {
        let (slot, limit) = (slots.get_mut(id.0)?, shared.local.config.max_message_bytes);
        let fits = payload.len() <= limit && header.len() <= MAX_HEADER_BYTES;
        if !(fits && slot.resting && slot.id == id && slot.live_mut()?.outbox.try_eager(topic, header, payload)) {
            return None;
        }
        shared.tally.messages.sent += 1;
        Some(slot)
    }

    #[inline(never)]
    fn try_send_unrested(
        &mut self,
        id: ConnectionId,
        topic: Topic,
        header: &[u8],
        payload: &[u8],
    ) -> Result<bool, Error> {
        self.check_sizes(header, payload.len())?;
        self.check_open(id)?;
        if self.with(id, |live, _| live.outbox.try_eager(topic, header, payload)) == Some(true) {
            self.shared.tally.messages.sent += 1;
            return Ok(true);
        }
        if !self.reserve_copy(id, topic.lane, payload.len())? {
            return Ok(false);
        }
        let copy = Payload::try_copy_from_slice(payload).inspect_err(|_| self.release_copy(Some(id), payload.len()))?;
        self.send_copy(id, topic, header, copy).inspect_err(|_| self.release_copy(Some(id), payload.len()))?;
        Ok(true)
    }

    /// Makes room for a copy that the caller is about to make. False means that there is none yet.
    pub fn reserve_copy(&mut self, id: ConnectionId, lane: Lane, len: usize) -> Result<bool, Error> {
        self.check_sizes(&[], len)?;
        self.check_open(id)?;
        let budget = self.config().copy_budget_bytes;
        Ok(self.with(id, |live, shared| live.outbox.reserve_copy(lane, len, budget, &mut shared.store)) == Some(true))
    }

    /// Gives back the room for a copy, whose connection may have ended meanwhile.
    pub fn release_copy(&mut self, id: Option<ConnectionId>, len: usize) {
        if id.and_then(|id| self.with(id, |live, shared| live.outbox.release_copy(len, &mut shared.store))).is_none() {
            self.shared.store.release_copy(len);
        }
    }

    /// Sends a copy for which room has been made. After an error, the room is still the caller's.
    pub fn send_copy(&mut self, id: ConnectionId, topic: Topic, header: &[u8], copy: Payload) -> Result<(), Error> {
        self.check_sizes(header, copy.len())?;
        self.check_open(id)?;
        self.with(id, |live, _| live.outbox.post_copy(topic, header, copy));
        self.shared.tally.messages.sent += 1;
        Ok(())
    }

    /// Sends a small message on a connection that is at rest, with no flush needed. False means that nothing was done.
    #[inline]
    pub fn send_at_once(
        &mut self,
        id: ConnectionId,
        topic: Topic,
        header: &[u8],
        payload: &[u8],
        transport: &mut dyn Transport,
    ) -> bool {
        let slot = Self::add_at_rest(&mut self.slots, &mut self.shared, id, topic, header, payload);
        let Some(live) = slot.and_then(Slot::live_mut) else { return false };
        if !live.transmit_at_rest(&mut self.shared, transport) {
            self.touch(id);
        }
        true
    }

    /// Posts a receive. With an `obstacle`, it takes only a message that is already there, and otherwise fails so.
    #[inline]
    pub fn post_recv(
        &mut self,
        source: Source,
        topic: Topic,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
        obstacle: Option<Error>,
    ) -> OpId {
        let mailbox = &mut self.shared.store.mailbox;
        if let Err(error) = mailbox.ops.check_room() {
            return mailbox.ops.refuse(Completion::RecvFailed(error, buffer));
        }
        let (op, found) = mailbox.post(Flow { topic, source }, buffer, rail);
        if let Some((claim, mail)) = found {
            self.give(claim, mail);
        } else if let Some(error) = obstacle {
            mailbox.fail_posted(op, &error);
        }
        op
    }

    /// Gives a receive the kept message that it has matched.
    #[inline]
    pub(super) fn give(&mut self, claim: Claim, mail: Mail) {
        self.uncharge(&mail);
        match (mail.body, mail.charge) {
            (Body::Offer(offer), Some((id, _))) => {
                self.with(id, |live, shared| live.inbox.fetch(offer, claim, mail.envelope, &mut shared.store));
            }
            (body, _) => self.shared.store.mailbox.deliver_body(claim, mail.envelope, body),
        }
    }

    /// The application's message that a receive from `source` would get. With no tag it is the oldest of any.
    pub fn probe(&mut self, source: Source, context: Context, tag: Option<Tag>) -> Option<Envelope> {
        self.shared.store.mailbox.probe(source, Lane::User, context, tag)
    }

    /// Frees the credit of a message that has been taken out of the mailbox.
    #[inline]
    pub(super) fn uncharge(&mut self, mail: &Mail) {
        let (Some((id, cost)), lane) = (mail.charge, mail.envelope.flow.topic.lane) else { return };
        if self.with(id, |live, shared| live.inbox.release(lane, cost, &mut shared.store)).is_none() {
            self.shared.store.pools[lane as usize].release_orphan(cost);
        }
    }

    /// Whether `op` was posted on this hub.
    #[inline]
    pub fn has_issued(&self, op: OpId) -> bool {
        op.1 == self.issuer()
    }

    /// Whether `op` has completed.
    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        self.shared.store.mailbox.ops.is_done(op)
    }

    /// Whether `op` has completed with an error.
    pub fn has_failed(&self, op: OpId) -> bool {
        self.shared.store.mailbox.ops.has_failed(op)
    }

    /// The completion of `op`, once.
    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        let completion = self.shared.store.mailbox.ops.take(op);
        self.shared.tally.messages.received += u64::from(matches!(completion, Some(Completion::Received(_))));
        completion
    }

    /// How many messages have been sent, and received.
    pub fn message_counts(&self) -> Traffic {
        self.shared.tally.messages
    }

    /// The bytes that each NIC has carried, if any.
    pub fn traffic(&self) -> impl Iterator<Item = (&str, Traffic)> {
        let all = self.me().advert.nics.iter().zip(&self.shared.tally.bytes);
        all.filter(|(_, bytes)| **bytes != Traffic::default()).map(|(nic, bytes)| (nic.name.as_str(), *bytes))
    }

    /// Has [`poll_done`](Hub::poll_done) give `op` once it has completed.
    pub fn watch(&mut self, op: OpId) {
        self.shared.store.mailbox.ops.watch(op);
    }

    /// The oldest listed operation that has completed, and has not been taken.
    #[inline]
    pub fn poll_done(&mut self) -> Option<OpId> {
        self.shared.store.mailbox.ops.poll_done()
    }

    pub(crate) fn has_done(&self) -> bool {
        self.shared.store.mailbox.ops.has_done()
    }

    /// Cancels an operation that has not reached the wire, or been matched.
    pub fn cancel(&mut self, op: OpId) -> bool {
        match self.shared.store.mailbox.ops.sending(op) {
            Some((id, SendStage::Queued(place))) => {
                self.with(id, |live, shared| live.outbox.cancel(place, &cancelled(), &mut shared.store)) == Some(true)
            }
            _ => self.shared.store.mailbox.fail_posted(op, &cancelled()),
        }
    }

    /// Forgets `op`. A send goes on, and a receive's message goes to the next receive.
    pub fn abandon(&mut self, op: OpId) {
        self.shared.store.mailbox.abandon(op);
    }

    /// Fails the unmatched receives that name `source`.
    pub fn fail_receives(&mut self, source: Source, error: &Error) {
        self.shared.store.mailbox.fail_receives(|other| other == source, error);
    }

    pub(crate) fn has_mail(&self, source: Source) -> bool {
        self.shared.store.mailbox.has_mail(source)
    }

    /// Takes nothing more from one connection, or from any: throws its messages away, and fails its receives.
    pub fn stop_receiving(&mut self, from: Option<ConnectionId>, error: &Error) {
        let picked = |source: Source| from.is_none_or(|id| source == Source::Connection(id));
        for id in from.map_or_else(|| self.connections().map(|live| live.id()).collect(), |id| vec![id]) {
            self.with(id, |live, _| live.inbox.restrict(Intake::Decline));
        }
        self.shared.store.mailbox.fail_receives(picked, error);
        let mail = self.shared.store.mailbox.purge(picked);
        self.throw_away(mail);
    }

    /// Frees the credit of messages that have been taken out of the mailbox, and declines the large ones.
    pub(super) fn throw_away(&mut self, mail: Vec<Mail>) {
        for mail in mail {
            self.uncharge(&mail);
            if let (Body::Offer(offer), Some((id, _))) = (mail.body, mail.charge) {
                self.with(id, |live, _| live.inbox.decline(offer, &mut live.outbox.stream));
            }
        }
    }

    /// How much of the budget is held by messages that no receive has taken.
    pub fn unmatched_bytes(&self) -> usize {
        self.shared.store.pools.iter().map(|pool| pool.held() as usize).sum()
    }

    /// How much is kept of the copies of borrowed sends.
    pub fn copied_bytes(&self) -> usize {
        self.shared.store.copied_bytes
    }

    /// Makes a receive's allocation fail if it is over `bytes`, for a simulated process that is short of memory.
    pub fn deny_allocations_over(&mut self, bytes: usize) {
        self.shared.store.mailbox.max_allocation_bytes = bytes;
    }
}
