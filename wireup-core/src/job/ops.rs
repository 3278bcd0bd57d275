//! Sends, receives and the bookkeeping of collectives.

use std::time::Duration;

use super::Job;
use crate::arena::Key;
use crate::frame::Lane;
use crate::mailbox::{Source, Topic};
use crate::{Buffer, Completion, Error, OpId, Payload, Rail, Rank, RankSet, Tag, Transport};

/// Marks an operation of the data side. No mailbox has that many slots.
const ON_DATA_SIDE: u32 = 1 << 31;

#[inline]
fn mark(side: usize, op: OpId) -> OpId {
    OpId(Key { index: op.0.index | (side as u32 * ON_DATA_SIDE), ..op.0 })
}

impl<T: Transport> Job<T> {
    #[inline]
    fn unmark(&self, op: OpId) -> (usize, OpId) {
        let side = usize::from(op.0.index >= ON_DATA_SIDE).min(self.sides.len() - 1);
        (side, OpId(Key { index: op.0.index & !ON_DATA_SIDE, ..op.0 }))
    }

    /// Posts an owned send, and connects if it has to. One that is refused has completed when this returns.
    #[inline]
    pub fn post_send(&mut self, lane: Lane, to: Rank, tag: Tag, header: &[u8], payload: Payload) -> OpId {
        let side = self.side_of(lane);
        let connection = self.route(side, to);
        mark(side, self.sides[side].hub.post_send(connection, lane, tag, header, payload))
    }

    /// Takes a copy of a message, and connects if it has to. False means that there is no room yet.
    #[inline]
    pub fn try_send(&mut self, lane: Lane, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        let side = self.side_of(lane);
        let connection = self.route(side, to)?;
        self.sides[side].hub.try_send(connection, lane, tag, header, payload)
    }

    /// Like [`try_send`](Job::try_send) for a caller that flushes next. The message may leave at once, which is quicker.
    #[inline]
    pub fn send_now(&mut self, lane: Lane, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        let side = self.side_of(lane);
        let connection = self.route(side, to)?;
        let super::Side { hub, transport, .. } = &mut self.sides[side];
        if hub.send_at_once(connection, (lane, tag), header, payload, transport) {
            return Ok(true);
        }
        hub.try_send(connection, lane, tag, header, payload)
    }

    /// Posts a receive from one rank or any. A large message is fetched over `rail` alone, as long as that works.
    #[inline]
    pub fn post_recv(
        &mut self,
        lane: Lane,
        from: Option<Rank>,
        tag: Tag,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
    ) -> OpId {
        let side = self.side_of(lane);
        let error =
            from.map_or_else(|| self.refusal().or_else(|| self.alone.clone()), |rank| self.error_for(side, rank));
        let hub = &mut self.sides[side].hub;
        let op = hub.post_recv(Topic { lane, tag, source: from.map_or(Source::Any, Source::Rank) }, buffer, rail);
        // What a rank sent before it went can still be received.
        if let Some(error) = error {
            hub.shared.mailbox.fail_posted(op, &error);
        }
        mark(side, op)
    }

    /// Whether `op` has completed.
    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        let (side, op) = self.unmark(op);
        self.sides[side].hub.shared.mailbox.is_done(op)
    }

    /// The completion of `op`, once.
    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        let (side, op) = self.unmark(op);
        self.sides[side].hub.shared.mailbox.take(op)
    }

    /// Cancels a receive that no message has matched, or a send that still waits for credit.
    pub fn cancel(&mut self, op: OpId) -> bool {
        let (side, op) = self.unmark(op);
        self.sides[side].hub.cancel(op)
    }

    /// Forgets `op`. A send goes on, and a receive's message goes to the next receive.
    pub fn abandon(&mut self, op: OpId) {
        let (side, op) = self.unmark(op);
        self.sides[side].hub.shared.mailbox.abandon(op);
    }

    /// Zeroed memory that the data transport moves fastest.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        let side = self.side_of(Lane::User);
        self.sides[side].transport.allocate(len)
    }

    /// Measures the round trip of each ready rail to `rank`.
    pub fn ping(&mut self, rank: Rank) {
        let side = self.side_of(Lane::User);
        let side = &mut self.sides[side];
        if let Some(connection) = side.peers.get(&rank).and_then(|peer| peer.connection) {
            side.hub.with(connection, |connection, _| connection.ping());
        }
    }

    /// Says that this rank has entered collective `number`, counted from 1, and will wait at most `patience`.
    #[inline]
    pub fn enter_collective(&mut self, number: u64, patience: Option<Duration>) {
        let now = self.now();
        (self.in_collective, self.last_collective) = (true, number);
        self.membership.iter_mut().for_each(|membership| membership.overlay.handle_entered(number, patience, now));
    }

    /// Says that this rank is done with collective `number`.
    #[inline]
    pub fn finish_collective(&mut self, number: u64, was_barrier: bool) {
        self.in_collective = false;
        self.membership
            .iter_mut()
            .for_each(|membership| membership.overlay.handle_finished(number, was_barrier, self.now));
    }

    /// Who has not entered collective `number`, once it has stalled for long enough to ask.
    pub fn not_entered(&self, number: u64) -> Option<RankSet> {
        self.membership.as_ref()?.overlay.not_entered(number)
    }
}
