//! What a connection does with what arrives.

use std::borrow::Cow;

use bytes::Bytes;

use super::link::LinkState;
use super::rails::Problem;
use super::verdict::Verdict;
use super::window::MAX_PIECES;
use super::{Connection, MAX_CONTROL_BYTES, MAX_GUEST_CONTROL_BYTES, MAX_ROSTER_BYTES, Notice, Shared};
use crate::advert::Incarnation;
use crate::budget::cost;
use crate::frame::{Frame, Lane, RECORD_PREFIX_BYTES, Record};
use crate::handshake::{Proof, Purpose, Refusal, Welcome};
use crate::mailbox::{Body, Claim, Envelope, Mail, Topic};
use crate::message::Header;
use crate::transport::{LinkError, LinkId};
use crate::wire::{Decoded, Malformed, Reader};
use crate::{Buffer, Completion, Tag};

impl Connection {
    pub fn handle_connected(&mut self, id: LinkId) {
        if let Some(link) = self.links.iter_mut().find(|link| link.id == id && link.state == LinkState::Dialling) {
            link.state = LinkState::Connected;
        }
    }

    pub fn handle_closed(&mut self, id: LinkId, error: LinkError, shared: &mut Shared) {
        if let Some(at) = self.position(id) {
            self.handle_link_lost(at, Problem::Transport(error), shared);
        }
    }

    #[inline]
    pub fn handle_packet(&mut self, id: LinkId, packet: &[u8], shared: &mut Shared) {
        let Some(at) = self.position(id).filter(|_| self.verdict.is_none()) else { return };
        match self.links[at].state {
            LinkState::Ready | LinkState::Beaten => {
                if let Err(malformed) = self.handle_frames(at, packet, shared) {
                    self.verdict.get_or_insert(Verdict::Broke(malformed));
                }
            }
            LinkState::Greeted(hello) => self.handle_answer(at, &hello, packet, shared),
            LinkState::Dialling | LinkState::Connected => {
                self.turn_away(at, Malformed("it spoke first").into(), shared)
            }
        }
    }

    fn turn_away(&mut self, at: usize, refusal: Refusal, shared: &mut Shared) {
        shared.doomed.push(self.links[at].id);
        self.handle_link_lost(at, Problem::TurnedAway(refusal), shared);
    }

    fn handle_answer(&mut self, at: usize, hello: &Proof, packet: &[u8], shared: &mut Shared) {
        match Welcome::check(packet, &shared.config, hello) {
            Ok((welcome, confirm)) if [Incarnation::ANY, welcome.from.incarnation].contains(&self.peer.incarnation) => {
                self.links[at].confirm = Some(confirm);
                self.learn(welcome.from, welcome.heartbeats, shared);
                self.handle_proven(self.links[at].id, shared);
            }
            Ok(_) => self.turn_away(at, Malformed("another process answered").into(), shared),
            Err(refusal) => self.turn_away(at, refusal, shared),
        }
    }

    #[inline]
    fn handle_frames(&mut self, at: usize, packet: &[u8], shared: &mut Shared) -> Decoded<()> {
        self.handle_heard(at, shared.now);
        let (id, rail) = (self.links[at].id, self.links[at].rail);
        self.paths[rail.index()].bytes_received += packet.len() as u64;
        let mut reader = Reader(packet);
        while !reader.0.is_empty() && self.verdict.is_none() {
            match Frame::decode(&mut reader)? {
                Frame::Stream { acked, offset, bytes } => self.handle_stream(acked, offset, bytes, shared)?,
                Frame::Ping(stamp) => self.links[at].pong = Some(stamp),
                Frame::Pong(stamp) => self.handle_pong(at, stamp, shared),
                Frame::Pull(pull) => {
                    let pulled = &mut self.links[at].pulled;
                    if pulled.len() >= MAX_PIECES
                        || !(1..=shared.capabilities.max_bulk_bytes).contains(&(pull.len as usize))
                    {
                        return Err(Malformed("it asked for too much at once"));
                    }
                    pulled.push_back(pull);
                }
                Frame::Refusal(refusal) => {
                    self.drop_links(|link| link.id == id, shared);
                    self.handle_refusal(refusal, shared);
                    return Ok(());
                }
                Frame::Confirm(_) => return Err(Malformed("it confirmed a link twice")),
            }
        }
        if self.links.len() > 1 && self.links[at].carries() {
            // The peer uses this link, so any other of its rail has no purpose left.
            self.drop_links(|link| link.rail == rail && !link.carries(), shared);
        }
        if self.outbox.stream.unacked_bytes() > self.max_unacked_bytes {
            return Err(Malformed("it does not acknowledge what it is sent"));
        }
        Ok(())
    }

    #[inline]
    fn handle_stream(&mut self, acked: u64, offset: u64, bytes: &[u8], shared: &mut Shared) -> Decoded<()> {
        self.outbox.stream.handle_ack(acked)?;
        let max_control = match self.purpose {
            Purpose::Listener(_) => 0,
            Purpose::Join if self.connector => MAX_ROSTER_BYTES,
            Purpose::Join | Purpose::Status if !self.connector => MAX_GUEST_CONTROL_BYTES,
            _ => MAX_CONTROL_BYTES,
        };
        let mut fresh = self.inbound.accept(offset, bytes)?;
        while self.verdict.is_none()
            && let Some(record) = self.inbound.next_record(&mut fresh, max_control)?
        {
            match (Record::decode(&record)?, &record) {
                // A roster is large, and came in pieces that have been copied together already.
                (Record::Control(_), Cow::Owned(_)) => {
                    self.handle_control(Bytes::from(record.into_owned()).slice(RECORD_PREFIX_BYTES..), shared);
                }
                (decoded, _) => {
                    self.handle_record(decoded, shared)?;
                    self.inbound.recycle(record);
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_record(&mut self, record: Record<'_>, shared: &mut Shared) -> Decoded<()> {
        match record {
            Record::Eager { lane, tag, header, payload } => {
                let cost = cost(header, payload.len());
                match self.arrive(lane, tag, header, payload.len() as u64, cost, shared)? {
                    (envelope, Some(claim)) => shared.mailbox.deliver(claim, envelope, payload),
                    _ if self.discards => {}
                    (envelope, None) => self.keep(envelope, Body::Eager(payload.into()), cost, shared),
                }
            }
            Record::Offer { len: 0, .. } => return Err(Malformed("it announced an empty message")),
            Record::Offer { lane, tag, header, len } => {
                let (offer, cost) = (self.offers_seen, cost(header, 0));
                self.offers_seen += 1;
                match self.arrive(lane, tag, header, len, cost, shared)? {
                    (envelope, Some(claim)) => self.fetch(offer, claim, envelope, shared),
                    _ if self.discards => self.settle(offer, false),
                    (envelope, None) => self.keep(envelope, Body::Offer(offer), cost, shared),
                }
            }
            Record::Settled { offer, taken } => {
                let declined = (!taken).then(|| self.left_error());
                self.outbox.handle_settled(offer, declined.as_ref(), shared);
            }
            Record::Credit { lane, limit } => self.outbox.handle_credit(lane, limit),
            Record::Blocked { lane, wanted } => self.ledgers[lane as usize].handle_blocked(wanted),
            Record::Control(bytes) => self.handle_control(Bytes::copy_from_slice(bytes), shared),
            Record::Close => self.verdict = Some(Verdict::PeerClosed),
        }
        Ok(())
    }

    fn handle_control(&mut self, bytes: Bytes, shared: &mut Shared) {
        self.mute_until = None;
        self.notify(Notice::Control(bytes), shared);
    }

    /// Charges for a message, and finds the receive that is waiting for it.
    #[inline]
    fn arrive(
        &mut self,
        lane: Lane,
        tag: Tag,
        header: &[u8],
        len: u64,
        cost: u64,
        shared: &mut Shared,
    ) -> Decoded<(Envelope, Option<Claim>)> {
        if self.purpose.is_brief() {
            return Err(Malformed("it sent a message before it had joined"));
        }
        let (topic, ledger) = (Topic { lane, tag, source: self.source() }, &mut self.ledgers[lane as usize]);
        ledger.check(cost)?;
        let envelope = Envelope { topic, order: shared.mailbox.next_order(), header: Header::from_slice(header), len };
        let claim = shared.mailbox.claim(topic, len);
        self.ledgers[lane as usize].charge(&mut shared.pools[lane as usize], cost, claim.is_none() && !self.discards);
        Ok((envelope, claim))
    }

    fn keep(&self, envelope: Envelope, body: Body, cost: u64, shared: &mut Shared) {
        shared.mailbox.keep(Mail { envelope, body, charge: Some((self.id, cost)) });
    }

    /// Frees the credit of a message that has been taken out of the mailbox.
    #[inline]
    pub fn release(&mut self, mail: &Mail, shared: &mut Shared) {
        let (lane, cost) = (mail.envelope.topic.lane as usize, mail.charge.map_or(0, |charge| charge.1));
        self.ledgers[lane].release(&mut shared.pools[lane], cost);
    }

    /// Throws away whatever arrives from now on, so that a peer that is closing too does not wait for this end.
    pub fn discard(&mut self) {
        self.discards = true;
    }

    pub fn settle(&mut self, offer: u64, taken: bool) {
        if taken || !self.excused {
            self.outbox.stream.push(&Record::Settled { offer, taken });
        }
    }

    /// Starts to fetch an announced message for the receive that has matched it.
    pub fn fetch(&mut self, offer: u64, claim: Claim, envelope: Envelope, shared: &mut Shared) {
        let len = envelope.len as usize;
        match claim.buffer.map_or_else(|| Buffer::try_zeroed(len), Ok) {
            Ok(buffer) => {
                shared.mailbox.start_moving(claim.op, envelope);
                self.transfers.start(offer, claim.op, buffer, len, claim.rail);
            }
            Err(error) => {
                shared.mailbox.complete(claim.op, Completion::RecvFailed(error, None));
                // The message waits for a receive that brings its own buffer.
                self.keep(envelope, Body::Offer(offer), 0, shared);
            }
        }
    }

    pub fn handle_place(&mut self, id: LinkId, label: u64, len: usize, shared: &mut Shared) -> Option<Buffer> {
        let at = self.position(id)?;
        let place = self.transfers.lend(id, label, len);
        match place {
            Some(_) => self.handle_heard(at, shared.now),
            None => drop(self.verdict.get_or_insert(Verdict::Broke(Malformed("it sent a bulk that nobody asked for")))),
        }
        place
    }

    pub fn handle_returned(&mut self, id: LinkId, label: u64, buffer: Buffer, filled: bool, shared: &mut Shared) {
        let len = buffer.capacity();
        let Some((asked_at, complete)) = self.transfers.take_back(label, buffer.into_whole(), filled, shared) else {
            return;
        };
        if let Some(error) = &self.ended {
            return self.transfers.fail_idle(error, shared);
        }
        if let Some(offer) = complete {
            self.settle(offer, true);
        }
        if let Some(at) = self.position(id) {
            let striping = self.links.len() > 1;
            self.links[at].window.handle_arrived(len, shared.now - asked_at, striping);
            if filled {
                self.paths[self.links[at].rail.index()].bytes_received += len as u64;
                self.handle_heard(at, shared.now);
            }
        }
    }
}
