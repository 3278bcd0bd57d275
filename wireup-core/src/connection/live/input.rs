//! What a connection does with what arrives.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;

use super::{Live, Stage, Standing};
use crate::connection::ending::Cause;
use crate::connection::liveness::Liveness;
use crate::connection::shared::{Notice, Shared};
use crate::link::path::Problem;
use crate::link::state::{LinkState, Precedence};
use crate::link::window::MAX_PIECES;
use crate::transport::{LinkError, LinkErrorKind, LinkId};
use crate::types::ids::Incarnation;
use crate::wire::advert::Identity;
use crate::wire::codec::{Decoded, Malformed, Reader};
use crate::wire::frame::{Frame, RECORD_PREFIX_BYTES, Record};
use crate::wire::handshake::{Hello, Proof, Purpose, Refusal, Welcome, holds};
use crate::{Buffer, Time};

/// The longest control message, other than those below.
const MAX_CONTROL_BYTES: usize = 4 << 20;
/// The longest control message from someone who has dialled in to join or to ask.
const MAX_GUEST_CONTROL_BYTES: usize = 64 << 10;
/// The longest control message to a joiner, which is the roster.
const MAX_ROSTER_BYTES: usize = 512 << 20;
/// How long someone who has dialled in to join or to ask may say nothing.
const MUTE_GUEST: Duration = Duration::from_secs(30);

impl Live {
    pub(crate) fn handle_closed(&mut self, id: LinkId, error: LinkError, shared: &mut Shared) {
        let Some(at) = self.rails.position(id) else { return self.handle_sounding_closed(id, shared) };
        self.rails.handle_link_lost(at, Problem::Transport(error), &mut shared.local);
        self.digest(shared);
    }

    /// Takes on a link that the peer dialled, and has confirmed. Its welcome had so many `first_bytes` of the stream.
    pub(crate) fn handle_accepted(&mut self, id: LinkId, hello: Hello, first_bytes: usize, shared: &mut Shared) {
        if let Err(malformed) = self.outbox.stream.handle_ack(first_bytes as u64) {
            self.end(Cause::Broke(malformed));
        }
        if self.purpose.is_brief() {
            self.mute_until = shared.local.now + MUTE_GUEST;
        }
        let precedence = Precedence { generation: hello.generation, by_connector: hello.connector, nonce: hello.nonce };
        let features = hello.common_features();
        if self.purpose == Purpose::Join {
            shared.local.handle_seen(id, hello.dialled);
        }
        self.handle_proof(hello.from, true, hello.heartbeats, features, shared);
        // The link names its rail by the addresses that came with it.
        self.digest(shared);
        self.rails.handle_accepted(id, hello.rail, precedence, &mut shared.local);
        self.digest(shared);
        self.advance_to(Standing::Confirmed, shared);
    }

    /// The peer has proven itself on a link. The first time, that opens the connection.
    fn handle_proof(&mut self, peer: Identity, it_dialled: bool, heartbeats: bool, features: u64, shared: &mut Shared) {
        let now = shared.local.now;
        shared.local.handle_peer_advert(&peer.advert);
        match &mut self.stage {
            Stage::Open { liveness, .. } => {
                liveness.handle_heard(now);
                if peer.advert.revision > 0 {
                    self.rails.handle_advertised(peer.advert);
                }
            }
            Stage::Connecting { .. } => {
                self.rails.learn(peer, it_dialled, &shared.local);
                self.stage =
                    Stage::Open { standing: Standing::Proven, liveness: Liveness::new(heartbeats, now), features };
                // They may have changed since the handshake carried them.
                self.advertise(&shared.local);
            }
        }
    }

    #[inline]
    pub(crate) fn handle_packet(&mut self, id: LinkId, packet: &[u8], shared: &mut Shared) {
        let Some(at) = self.rails.position(id).filter(|_| self.cause.is_none()) else {
            return self.handle_sounding_packet(id, packet, shared);
        };
        match self.rails.links[at].state {
            LinkState::Ready | LinkState::Beaten => {
                if let Err(malformed) = self.handle_frames(at, packet, shared) {
                    self.end(Cause::Broke(malformed));
                }
            }
            LinkState::Greeted(hello) if holds(&shared.local.config, &hello, packet) => self.handle_hold(at, shared),
            LinkState::Greeted(hello) => self.handle_answer(at, &hello, packet, shared),
            LinkState::Dialling | LinkState::Connected => {
                self.turn_away(at, Malformed("it spoke first").into(), shared)
            }
        }
        if !self.stale_links.is_empty() {
            let stale = std::mem::take(&mut self.stale_links);
            self.reset_links(|link| stale.contains(&link), shared);
        }
        self.digest(shared);
    }

    /// Ends the proven links that `which` picks, so that the transport lets go of what they hold. They are dialled again.
    #[cold]
    pub(crate) fn reset_links(&mut self, which: impl Fn(LinkId) -> bool, shared: &mut Shared) {
        while let Some(at) = self.rails.links.iter().position(|link| link.is_proven() && which(link.id)) {
            shared.local.doomed.push(self.rails.links[at].id);
            let error = LinkError::new(LinkErrorKind::Reset, "it was reset, to end a transfer that was recalled");
            self.rails.handle_link_lost(at, Problem::Transport(error), &mut shared.local);
        }
        self.digest(shared);
    }

    fn turn_away(&mut self, at: usize, refusal: Refusal, shared: &mut Shared) {
        shared.local.doomed.push(self.rails.links[at].id);
        self.rails.handle_link_lost(at, Problem::TurnedAway(refusal), &mut shared.local);
    }

    fn handle_answer(&mut self, at: usize, hello: &Proof, packet: &[u8], shared: &mut Shared) {
        let wanted = self.peer().incarnation;
        match Welcome::check(packet, &shared.local.config, hello) {
            Ok((welcome, confirm)) if [Incarnation::ANY, welcome.from.incarnation].contains(&wanted) => {
                self.rails.links[at].confirm = Some(confirm);
                if welcome.first.len() > self.first.len() {
                    self.first = welcome.first;
                }
                shared.local.handle_seen(self.rails.links[at].id, welcome.seen);
                self.handle_proof(welcome.from, false, welcome.heartbeats, welcome.features, shared);
                self.rails.handle_proven(at, &mut shared.local);
            }
            Ok(_) => self.turn_away(at, Malformed("another process answered").into(), shared),
            Err(refusal) => self.turn_away(at, refusal, shared),
        }
    }

    /// Something has arrived on a proven link.
    #[inline(always)]
    pub(super) fn handle_heard(&mut self, at: usize, bytes: usize, shared: &mut Shared) {
        let link = &mut self.rails.links[at];
        link.handle_heard(shared.local.now);
        let path = &mut self.rails.paths[link.rail.index()];
        path.bytes_received += bytes as u64;
        shared.tally.of(path.ends.local).received += bytes as u64;
        if let Stage::Open { liveness, .. } = &mut self.stage {
            liveness.handle_heard(shared.local.now);
        }
        if self.standing() < Some(Standing::Confirmed) {
            self.advance_to(Standing::Confirmed, shared);
        }
    }

    #[inline]
    fn handle_frames(&mut self, at: usize, packet: &[u8], shared: &mut Shared) -> Decoded<()> {
        self.handle_heard(at, packet.len(), shared);
        let (id, rail) = (self.rails.links[at].id, self.rails.links[at].rail);
        let mut reader = Reader(packet);
        while !reader.0.is_empty() && self.cause.is_none() {
            match Frame::decode(&mut reader)? {
                Frame::Stream { acked, offset, bytes } => {
                    if self.primary != Some(id) {
                        self.rails.links[at].handle_stream_aside(bytes.len(), shared.local.now);
                    }
                    self.handle_stream(acked, offset, bytes, shared)?
                }
                Frame::Ping(stamp) => self.rails.links[at].pong = Some(stamp),
                Frame::Pong(stamp) => {
                    let pinged_at = Time::ZERO + Duration::from_nanos(stamp);
                    self.rails.handle_pong(at, pinged_at, shared.local.now);
                    self.race.handle_pong(id, pinged_at, shared.local.now);
                }
                Frame::Pull(pull) => {
                    let (pulled, most) = (&mut self.rails.links[at].pulled, shared.local.capabilities.max_bulk_bytes);
                    if pulled.len() >= MAX_PIECES || !(1..=most).contains(&(pull.len as usize)) {
                        return Err(Malformed("it asked for too much at once"));
                    }
                    pulled.push_back(pull);
                }
                Frame::Refusal(refusal) => {
                    self.rails.drop_links(|link| link.id == id, &mut shared.local);
                    self.handle_refusal(refusal, shared);
                    return Ok(());
                }
                Frame::Confirm(_) => return Err(Malformed("it confirmed a link twice")),
            }
        }
        if self.rails.links.len() > 1 && self.rails.links[at].carries() {
            // The peer uses this link, so any other of its rail has no purpose left.
            self.rails.drop_links(|link| link.rail == rail && !link.carries(), &mut shared.local);
        }
        self.outbox.check_backlog()
    }

    #[inline]
    pub(super) fn handle_stream(&mut self, acked: u64, offset: u64, bytes: &[u8], shared: &mut Shared) -> Decoded<()> {
        self.outbox.stream.handle_ack(acked)?;
        let max_control = match (self.purpose, self.name.connector) {
            (Purpose::Listener(_), _) => 0,
            (Purpose::Join, true) => MAX_ROSTER_BYTES,
            (Purpose::Join | Purpose::Status, false) => MAX_GUEST_CONTROL_BYTES,
            (Purpose::Status, true) | (Purpose::Member { .. }, _) => MAX_CONTROL_BYTES,
        };
        let mut fresh = self.inbox.stream.accept(offset, bytes)?;
        while self.cause.is_none()
            && let Some(record) = self.inbox.stream.next_record(&mut fresh, max_control)?
        {
            match (Record::decode(&record)?, &record) {
                // A roster is large, and came in pieces that have been copied together already.
                (Record::Control(_), Cow::Owned(_)) => {
                    self.handle_control(Bytes::from(record.into_owned()).slice(RECORD_PREFIX_BYTES..), shared);
                }
                (decoded, _) => {
                    self.handle_record(decoded, shared)?;
                    self.inbox.stream.recycle(record);
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_record(&mut self, record: Record<'_>, shared: &mut Shared) -> Decoded<()> {
        let store = &mut shared.store;
        match record {
            Record::Eager { .. } | Record::Offer { .. } if self.purpose.is_brief() => {
                return Err(Malformed("it sent a message before it had joined"));
            }
            Record::Eager { topic, header, payload } => self.inbox.handle_eager(topic, header, payload, store)?,
            Record::Offer { topic, header, len } => {
                self.inbox.handle_offer(topic, header, len, &mut self.outbox.stream, store)?
            }
            Record::Settled { offer, taken } => {
                if self.outbox.handle_settled(offer, taken, store) {
                    self.notify(Notice::Declined, shared);
                }
            }
            Record::Withdrawn { offer } => {
                let links = self.inbox.handle_withdrawn(offer, store);
                self.stale_links.extend(links);
            }
            Record::Credit { lane, limit, spent } => self.outbox.handle_credit(lane, limit, spent),
            Record::Blocked { lane, wanted } => self.inbox.handle_blocked(lane, wanted),
            Record::Control(bytes) => self.handle_control(Bytes::copy_from_slice(bytes), shared),
            Record::Closing => self.inbox.stream.handle_closing(),
            Record::Advert(advert) => {
                shared.local.handle_peer_advert(&advert);
                self.rails.handle_advertised(*advert);
            }
            Record::Close => self.end(Cause::Goodbye),
        }
        Ok(())
    }

    fn handle_control(&mut self, bytes: Bytes, shared: &mut Shared) {
        self.mute_until = Time::NEVER;
        self.notify(Notice::Control(bytes), shared);
    }

    pub(crate) fn handle_place(&mut self, id: LinkId, label: u64, len: usize, shared: &mut Shared) -> Option<Buffer> {
        let at = self.rails.position(id)?;
        let place = self.inbox.transfers.lend(id, label, len, shared.local.capabilities.returns_memory);
        match place {
            Some(_) => self.handle_heard(at, 0, shared),
            None => self.end(Cause::Broke(Malformed("it sent a bulk that nobody asked for"))),
        }
        place
    }

    pub(crate) fn handle_returned(
        &mut self,
        id: LinkId,
        label: u64,
        buffer: Buffer,
        filled: bool,
        shared: &mut Shared,
    ) {
        let (len, mailbox) = (buffer.capacity(), &mut shared.store.mailbox);
        let Some((asked_at, complete)) = self.inbox.transfers.take_back(label, Some(buffer), filled, mailbox) else {
            return;
        };
        if let Some(offer) = complete {
            self.outbox.stream.push(&Record::Settled { offer, taken: true });
        }
        if let Some(at) = self.rails.position(id) {
            let striping = self.rails.links.len() > 1;
            self.rails.links[at].window.handle_arrived(len, shared.local.now - asked_at, striping);
            if filled && striping {
                self.rails.links[at].pace.handle_arrived(len, asked_at, shared.local.now);
            }
            if filled {
                self.handle_heard(at, len, shared);
            }
        }
    }
}
