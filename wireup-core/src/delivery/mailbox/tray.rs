//! Small messages that a caller takes as they are, with no operation.
//!
//! The *tray* holds the kept messages of the one sender that a caller last asked for, end to end in one buffer. It is a
//! cheaper form of the mail, and is emptied into that before anything else looks there.

use super::Mailbox;
use super::flows::Flow;
use super::mail::{Body, Envelope, Mail};
use crate::delivery::budget::cost;
use crate::delivery::line::Line;
use crate::types::ids::{Context, Lane, Source, Topic};
use crate::types::message::Header;
use crate::{ConnectionId, Tag};

/// The largest payload. A longer one is better copied once, into a posted buffer.
pub const TRAY_BYTES: usize = 4 << 10;
/// An entry begins with its order, its tag, and the lengths of its header and payload.
const PREFIX_BYTES: usize = 20;
/// The space of taken entries is used again once there is this much, and no more than twice that is kept.
const KEPT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sender {
    connection: ConnectionId,
    source: Source,
    lane: Lane,
    context: Context,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tray {
    sender: Option<Sender>,
    bytes: Vec<u8>,
    taken: usize,
}

struct Entry<'a> {
    order: u64,
    tag: Tag,
    header: &'a [u8],
    payload: &'a [u8],
}

/// What became of a try to take a message with no operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taking {
    /// The caller has had it.
    Taken,
    /// There is none yet.
    Nothing,
    /// It takes a posted receive. Nothing was done.
    Declined,
}

impl Tray {
    #[inline(always)]
    fn front(&self) -> Option<Entry<'_>> {
        let (prefix, rest) = self.bytes[self.taken..].split_first_chunk::<PREFIX_BYTES>()?;
        let word = |at: usize| u64::from_ne_bytes(std::array::from_fn(|byte| prefix[at + byte]));
        let len = |at: usize| usize::from(u16::from_ne_bytes([prefix[at], prefix[at + 1]]));
        let (header, rest) = rest.split_at(len(16));
        Some(Entry { order: word(0), tag: Tag(word(8)), header, payload: &rest[..len(18)] })
    }

    #[inline(always)]
    fn pass(&mut self, len: usize) {
        self.taken += PREFIX_BYTES + len;
        if self.taken == self.bytes.len() {
            self.bytes.clear();
            self.taken = 0;
        } else if self.taken >= KEPT_BYTES.max(self.bytes.len() / 2) {
            self.drop_taken();
        }
    }

    #[cold]
    fn drop_taken(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
    }

    pub fn has_mail(&self, source: Source) -> bool {
        !self.bytes.is_empty() && self.sender.is_some_and(|sender| sender.source == source)
    }

    /// Whether a receive for `flow` could be for one of its messages.
    #[inline]
    pub fn concerns(&self, Flow { topic, source }: Flow) -> bool {
        let is_of = |it: Sender| it.context == topic.context && (source == it.source || source == Source::Any);
        self.sender.is_some_and(|sender| sender.lane == topic.lane && is_of(sender))
    }
}

impl Mailbox {
    /// Has small messages of `flow`'s source, lane and context go to the tray from now on.
    #[inline]
    pub fn set_tray(&mut self, connection: ConnectionId, Flow { topic, source }: Flow) {
        let sender = Some(Sender { connection, source, lane: topic.lane, context: topic.context });
        if self.tray.sender != sender {
            self.spill_tray();
            self.tray.sender = sender;
        }
    }

    /// Whether a message belongs in the tray, since no receive is posted for it.
    #[inline]
    pub fn is_for_tray(&self, flow: Flow, len: usize) -> bool {
        let is_unwanted = |source| self.posted.front(&Flow { source, ..flow }).is_none();
        (len <= TRAY_BYTES && self.tray.concerns(flow))
            && (self.posted.is_empty() || (is_unwanted(flow.source) && is_unwanted(Source::Any)))
    }

    /// The lane and context in which every small message of `source` belongs in the tray.
    #[inline(always)]
    pub fn open_tray(&self, source: Source) -> Option<(Lane, Context)> {
        let Sender { lane, context, .. } = self.tray.sender.filter(|sender| sender.source == source)?;
        (self.posted.is_empty() && !self.retired.contains(context)).then_some((lane, context))
    }

    #[inline(always)]
    pub fn put_in_tray(&mut self, tag: Tag, header: &[u8], payload: &[u8]) {
        let mut prefix = [0; PREFIX_BYTES];
        prefix[..8].copy_from_slice(&self.next_order().to_ne_bytes());
        prefix[8..16].copy_from_slice(&tag.0.to_ne_bytes());
        prefix[16..18].copy_from_slice(&(header.len() as u16).to_ne_bytes());
        prefix[18..].copy_from_slice(&(payload.len() as u16).to_ne_bytes());
        self.tray.bytes.extend_from_slice(&prefix);
        if !header.is_empty() {
            self.tray.bytes.extend_from_slice(header);
        }
        if !payload.is_empty() {
            self.tray.bytes.extend_from_slice(payload);
        }
        self.ops.completed += 1;
    }

    /// Shows the next message of `flow`, which the tray is set for, to `accept`. If that takes it, gives its credit too.
    #[inline(always)]
    pub fn take_now(&mut self, flow: Flow, accept: impl FnOnce(&[u8], &[u8]) -> bool) -> (Taking, u64) {
        if !self.mail.is_empty() || !self.moving.is_empty() {
            if self.mail.front(&flow).is_some() {
                return self.take_mail_now(flow, accept);
            }
            if self.is_behind(flow, u64::MAX) {
                return (Taking::Declined, 0);
            }
        }
        match self.tray.front() {
            None => (Taking::Nothing, 0),
            Some(Entry { tag, header, payload, .. }) if tag == flow.topic.tag && accept(header, payload) => {
                let (cost, len) = (cost(header, payload.len()), header.len() + payload.len());
                self.tray.pass(len);
                (Taking::Taken, cost)
            }
            Some(_) => (Taking::Declined, 0),
        }
    }

    /// The same for a message that came before the tray was set.
    #[inline(never)]
    fn take_mail_now(&mut self, flow: Flow, accept: impl FnOnce(&[u8], &[u8]) -> bool) -> (Taking, u64) {
        let is_first = |order| self.tray.front().is_none_or(|next| order < next.order) && !self.is_behind(flow, order);
        match self.mail.front(&flow) {
            Some((order, Mail { envelope, body: Body::Eager(payload), charge: Some((_, cost)) }))
                if is_first(order) && accept(&envelope.header, payload) =>
            {
                let cost = *cost;
                self.mail.take(&flow, Line::pop_front);
                (Taking::Taken, cost)
            }
            _ => (Taking::Declined, 0),
        }
    }

    /// Moves the tray's messages to the mail, and sends no more there.
    pub(super) fn spill_tray(&mut self) {
        let Some(Sender { connection, source, lane, context }) = self.tray.sender.take() else { return };
        while let Some(Entry { order, tag, header, payload }) = self.tray.front() {
            let (flow, len) = (Flow { topic: Topic { lane, context, tag }, source }, header.len() + payload.len());
            let envelope = Envelope { flow, order, header: Header::from_slice(header), len: payload.len() as u64 };
            let charge = Some((connection, cost(header, payload.len())));
            self.keep(Mail { envelope, body: Body::Eager(payload.into()), charge });
            self.tray.pass(len);
        }
        self.tray.bytes.shrink_to(2 * KEPT_BYTES);
    }
}
