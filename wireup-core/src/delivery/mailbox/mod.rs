//! The matching of receives with messages.
//!
//! In each flow, messages are matched in order, receives complete in that order, and nothing that follows a lost message
//! is received (I11). A flow never has both a receive and a message waiting.

pub(crate) mod flows;
pub(crate) mod mail;
pub(crate) mod ops;
mod probe;
mod recall;
mod retired;
#[cfg(test)]
mod tests;
pub(crate) mod tray;

use std::collections::BTreeMap;

use self::flows::{Flow, Flows};
use self::mail::{Body, Claim, Envelope, Mail, Moving, Origin};
use self::ops::{Op, Ops, Place};
use self::probe::Arrivals;
use self::retired::Retired;
use self::tray::Tray;
use super::line::Line;
use crate::types::ids::{Context, Incarnation, Issuer, Source};
use crate::{Buffer, Completion, ConnectionId, Error, ErrorKind, Message, OpId, Phase, Rail};

/// What a message needs of a receive.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub len: u64,
    /// Its payload is still with the sender, so a receive that brings no buffer has to allocate one.
    pub is_offer: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mailbox {
    pub ops: Ops,
    posted: Flows<OpId>,
    mail: Flows<Mail>,
    tray: Tray,
    pub retired: Retired,
    /// The messages whose payloads are arriving, by flow and order.
    moving: BTreeMap<(Flow, u64), Moving>,
    /// The receives whose messages were taken back, with their buffers and connections, for the hub to post again.
    pub withdrawn: Vec<(OpId, Buffer, ConnectionId)>,
    arrivals: Option<Box<Arrivals>>,
    /// The receives that complete once the earlier messages of their flows have arrived.
    behind: BTreeMap<(Flow, u64), OpId>,
    /// Where the search for a message from any source goes on, so that all sources get their turn.
    turn: Source,
    order: u64,
    max_message_bytes: usize,
    /// A simulated process that is short of memory has a lower one.
    pub max_allocation_bytes: usize,
}

impl Mailbox {
    pub fn new(issuer: Issuer, max_message_bytes: usize, lists_all: bool) -> Mailbox {
        Mailbox {
            ops: Ops::new(issuer, lists_all),
            posted: Flows::new(),
            mail: Flows::new(),
            tray: Tray::default(),
            retired: Retired::default(),
            moving: BTreeMap::new(),
            withdrawn: Vec::new(),
            arrivals: None,
            behind: BTreeMap::new(),
            turn: Source::Any,
            order: 0,
            max_message_bytes,
            max_allocation_bytes: usize::MAX,
        }
    }

    #[inline]
    pub fn next_order(&mut self) -> u64 {
        self.order += 1;
        self.order
    }

    /// Posts a receive, and gives the message that is already there for it, if one is and it fits.
    #[inline]
    pub fn post(&mut self, flow: Flow, buffer: Option<Buffer>, rail: Option<Rail>) -> (OpId, Option<(Claim, Mail)>) {
        let order = self.next_order();
        let op = self.ops.insert(Op::Posted { flow, order, buffer, rail });
        (op, self.seek(op, flow, order))
    }

    /// Matches a posted receive with a message that is there, or else has it wait.
    #[inline]
    fn seek(&mut self, op: OpId, flow: Flow, order: u64) -> Option<(Claim, Mail)> {
        if self.tray.concerns(flow) {
            self.spill_tray();
        }
        let Some((_, mail)) = self.find_flow(flow).and_then(|found| self.mail.front(&found)) else {
            self.posted.insert(flow, order, op);
            return None;
        };
        let (found, size) =
            (mail.envelope.flow, Size { len: mail.envelope.len, is_offer: matches!(mail.body, Body::Offer(_)) });
        if flow.source == Source::Any {
            self.turn = found.source;
        }
        Some((self.fit(op, size)?, self.mail.take(&found, Line::pop_front)?))
    }

    /// The flow that a receive takes its message from. If it is for any source, that is the one whose turn it is.
    #[inline]
    fn find_flow(&self, flow: Flow) -> Option<Flow> {
        if flow.source != Source::Any {
            return Some(flow);
        }
        let (first, last) =
            (Flow { source: Source::Member(Incarnation::ANY), ..flow }, Flow { source: self.turn, ..flow });
        let later = self.mail.range(last..=flow).find(|(found, _)| **found != last);
        later.or_else(|| self.mail.range(first..flow).next()).map(|(&found, _)| found)
    }

    /// The oldest posted receive that takes a message. Those that cannot fail on the way, so none gets a later one.
    #[inline]
    pub fn claim(&mut self, flow: Flow, size: Size) -> Option<Claim> {
        loop {
            let any = Flow { source: Source::Any, ..flow };
            // A stream or a ping-pong has receives posted for one flow only, and needs no search.
            let from = if self.posted.has_only(&flow) {
                flow
            } else {
                match (self.posted.front(&flow), self.posted.front(&any)) {
                    (None, None) => return None,
                    (Some(named), open) if open.is_none_or(|open| named.0 < open.0) => flow,
                    _ => any,
                }
            };
            let op = self.posted.take(&from, Line::pop_front)?;
            if let Some(claim) = self.fit(op, size) {
                return Some(claim);
            }
        }
    }

    #[inline]
    fn fit(&mut self, op: OpId, Size { len, is_offer }: Size) -> Option<Claim> {
        let Some(Op::Posted { buffer, rail, flow, order }) = self.ops.get_mut(op) else { return None };
        let (buffer, rail, origin) = (buffer.take(), *rail, Origin { source: flow.source, order: *order });
        let room = buffer.as_ref().map_or(self.max_message_bytes, Buffer::capacity);
        let too_large = |kind: ErrorKind, what: &str| {
            Error::new(kind, Phase::Transfer, format!("the message has {len} bytes, and {what} {room}"))
                .needing(len as usize)
        };
        let error = match buffer {
            Some(_) if len > room as u64 => too_large(ErrorKind::BufferTooSmall, "the buffer holds"),
            None if len > room as u64 => too_large(ErrorKind::TooLarge, "the limit is"),
            None if is_offer => match Buffer::try_zeroed_up_to(len as usize, self.max_allocation_bytes) {
                Ok(buffer) => return Some(Claim { op, buffer: Some(buffer), rail, origin, was_given: false }),
                Err(error) => error,
            },
            _ => return Some(Claim { op, buffer, rail, origin, was_given: true }),
        };
        self.ops.complete(op, Completion::RecvFailed(error, buffer));
        None
    }

    /// Keeps a message for a later receive, unless none can come.
    #[inline]
    pub fn keep(&mut self, mail: Mail) {
        if mail.charge.is_none() && self.retired.contains(mail.envelope.flow.topic.context) {
            return;
        }
        self.arrivals.take_if(|arrivals| !arrivals.insert(mail.envelope.flow, mail.envelope.order));
        // A probe may be waiting for it.
        self.ops.completed += 1;
        self.mail.insert(mail.envelope.flow, mail.envelope.order, mail);
    }

    /// Completes a receive with a copy of `bytes`.
    #[inline]
    pub fn deliver(&mut self, claim: Claim, envelope: Envelope, bytes: &[u8]) {
        let payload = match claim.buffer {
            Some(mut buffer) => {
                buffer.fill(bytes);
                buffer
            }
            None => bytes::BytesMut::from(bytes).into(),
        };
        self.received(claim.op, envelope, payload);
    }

    /// Gives a receive a message whose payload is here, or is on its way for an abandoned receive.
    #[inline]
    pub fn deliver_body(&mut self, claim: Claim, envelope: Envelope, body: Body) {
        match body {
            Body::Eager(bytes) if claim.buffer.is_none() && bytes.spilled() => {
                self.received(claim.op, envelope, bytes.into_vec().into());
            }
            Body::Eager(bytes) => self.deliver(claim, envelope, &bytes),
            Body::Held(buffer) if claim.buffer.is_none() => self.received(claim.op, envelope, buffer),
            Body::Held(buffer) => self.deliver(claim, envelope, &buffer),
            Body::Moving(abandoned) => {
                self.ops.set(abandoned, Op::Abandoned { envelope, taken_over_by: Some(claim.op) });
                self.ops.set(claim.op, Op::TakingOver { abandoned, buffer: claim.buffer, origin: claim.origin });
            }
            Body::Offer(_) => debug_assert!(false, "an offer is its connection's to fetch"),
        }
    }

    #[inline]
    fn is_behind(&self, flow: Flow, order: u64) -> bool {
        #[cfg(wireup_faults)]
        if crate::faults::Race::SkippedMessage.is_back() {
            return false;
        }
        !self.moving.is_empty() && self.moving.range((flow, 0)..(flow, order)).next().is_some()
    }

    #[inline]
    fn received(&mut self, op: OpId, envelope: Envelope, payload: Buffer) {
        let Envelope { flow, order, .. } = envelope;
        if self.is_behind(flow, order) {
            self.behind.insert((flow, order), op);
            return self.ops.set(op, Op::Behind(Box::new(envelope), payload));
        }
        let message = Message::new(flow.source, flow.topic.tag, envelope.header, payload);
        let place = Place { lane: flow.topic.lane, context: flow.topic.context, order };
        self.ops.set(op, Op::Done(Completion::Received(message), Some(place)));
        self.ops.note_done(op);
    }

    pub fn start_moving(&mut self, op: OpId, envelope: Envelope, moving: Moving) {
        self.moving.insert((envelope.flow, envelope.order), moving);
        self.ops.set(op, Op::Moving(envelope));
    }

    /// Ends a receive whose payload came in pieces. It fails only after [`cut`](Mailbox::cut).
    pub fn finish_moving(&mut self, op: OpId, buffer: Buffer, failure: Option<Error>) {
        let Some(Op::Moving(envelope) | Op::Abandoned { envelope, .. }) = self.ops.get(op) else { return };
        let envelope = envelope.clone();
        let Envelope { flow, order, .. } = envelope;
        self.moving.remove(&(flow, order));
        match (self.ops.get(op), failure) {
            (Some(&Op::Abandoned { taken_over_by, .. }), failure) => {
                self.ops.remove(op);
                self.mail.take(&flow, |line| line.remove(order));
                self.hand_on(taken_over_by, envelope, buffer, failure);
            }
            (_, None) => self.received(op, envelope, buffer),
            (_, Some(error)) => self.ops.complete(op, Completion::RecvFailed(error, Some(buffer))),
        }
        self.release_behind(flow);
    }

    /// Ends the transfer of a message that its sender has taken back.
    pub fn note_withdrawn(&mut self, op: OpId, buffer: Buffer) {
        let Some(Op::Moving(envelope) | Op::Abandoned { envelope, .. }) = self.ops.get(op) else { return };
        let connection = self.moving.get(&(envelope.flow, envelope.order)).map(|moving| moving.connection);
        self.withdrawn.extend(connection.map(|connection| (op, buffer, connection)));
    }

    /// Completes the receives of `flow` that no longer wait for an earlier message.
    fn release_behind(&mut self, flow: Flow) {
        while let Some((&(_, next), &op)) = self.behind.range((flow, 0)..(flow, u64::MAX)).next()
            && !self.is_behind(flow, next)
        {
            self.behind.remove(&(flow, next));
            if let Some(Op::Behind(envelope, buffer)) = self.ops.get_mut(op) {
                let (envelope, buffer) = (Envelope::clone(envelope), std::mem::take(buffer));
                self.received(op, envelope, buffer);
            }
        }
    }

    /// Gives what has arrived for an abandoned receive to the one that took over, or puts it back in line.
    fn hand_on(&mut self, to: Option<OpId>, envelope: Envelope, buffer: Buffer, failure: Option<Error>) {
        let claim = to.and_then(|op| match self.ops.get_mut(op)? {
            Op::TakingOver { buffer, origin, .. } => {
                Some(Claim { op, buffer: buffer.take(), rail: None, origin: *origin, was_given: true })
            }
            _ => None,
        });
        let buffer = if buffer.is_lent() && failure.is_none() { buffer.to_own() } else { buffer };
        match (claim, failure) {
            (Some(claim), None) => self.deliver_body(claim, envelope, Body::Held(buffer)),
            (Some(claim), Some(error)) => self.ops.complete(claim.op, Completion::RecvFailed(error, claim.buffer)),
            (None, None) => self.keep(Mail { envelope, body: Body::Held(buffer), charge: None }),
            (None, Some(_)) => {}
        }
    }

    /// No more payloads will come from `source`. In each flow, the first message that lacks its payload is lost, and
    /// so is every later one (I11). Gives those that no receive had matched.
    pub fn cut(&mut self, source: Source, error: &Error) -> Vec<Mail> {
        self.spill_tray();
        #[cfg(wireup_faults)]
        if crate::faults::Race::SkippedMessage.is_back() {
            return self.mail.extract(|flow, mail| flow.source == source && matches!(mail.body, Body::Offer(_)));
        }
        let lines = self.mail.range(..).filter(|(flow, _)| flow.source == source);
        let offers = lines.filter_map(|(&flow, line)| {
            line.iter().find(|(_, mail)| matches!(mail.body, Body::Offer(_))).map(|(&order, _)| (flow, order))
        });
        let mut first_lost = BTreeMap::new();
        for (flow, order) in self.moving.keys().copied().filter(|(flow, _)| flow.source == source).chain(offers) {
            first_lost.entry(flow).or_insert(order);
        }
        for (_, op) in self.behind.extract_if(.., |(flow, _), _| flow.source == source) {
            if let Some(Op::Behind(_, buffer)) = self.ops.get_mut(op) {
                let failed = Completion::RecvFailed(error.clone(), Some(std::mem::take(buffer)));
                self.ops.complete(op, failed);
            }
        }
        self.mail.extract(|flow, mail| first_lost.get(flow).is_some_and(|&first| mail.envelope.order >= first))
    }

    /// Fails a receive that no message has matched, and says whether `op` was one.
    pub fn fail_posted(&mut self, op: OpId, error: &Error) -> bool {
        let Some(Op::Posted { flow, order, buffer, .. }) = self.ops.get_mut(op) else { return false };
        let buffer = buffer.take();
        self.posted.take(flow, |line| line.remove(*order));
        self.ops.complete(op, Completion::RecvFailed(error.clone(), buffer));
        true
    }

    /// Fails the unmatched receives from the sources that `which` picks.
    pub fn fail_receives(&mut self, which: impl Fn(Source) -> bool, error: &Error) {
        self.fail_flows(|flow| which(flow.source), error);
    }

    /// Fails the unmatched receives of the flows that `which` picks.
    pub fn fail_flows(&mut self, which: impl Fn(&Flow) -> bool, error: &Error) {
        let lines = self.posted.range(..).filter(|(flow, _)| which(flow));
        for op in lines.flat_map(|(_, line)| line.iter()).map(|(_, &op)| op).collect::<Vec<_>>() {
            self.fail_posted(op, error);
        }
    }

    pub fn has_mail(&self, source: Source) -> bool {
        self.tray.has_mail(source) || self.mail.range(..).any(|(flow, _)| flow.source == source)
    }

    /// Removes the messages from the sources that `which` picks.
    pub fn purge(&mut self, which: impl Fn(Source) -> bool) -> Vec<Mail> {
        self.spill_tray();
        self.mail.extract(|flow, _| which(flow.source))
    }

    /// Removes the messages of `context`, and keeps none from now on.
    pub fn retire(&mut self, context: Context) -> Vec<Mail> {
        self.retired.insert(context);
        self.spill_tray();
        self.mail.extract(|flow, _| flow.topic.context == context)
    }
}
