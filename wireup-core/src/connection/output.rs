//! What a connection gives the transport.

use super::link::LinkState;
use super::verdict::Verdict;
use super::{Connection, Shared};
use crate::advert::Identity;
use crate::budget::Ledger;
use crate::frame::{Frame, Lane, Record, STREAM_PREFIX_BYTES};
use crate::handshake::Hello;
use crate::transport::MIN_PACKET_BYTES;
use crate::{Time, Transport};

/// The most pulls in one packet. They fit the smallest that a transport may offer.
const PULLS_PER_PACKET: usize = 128;

impl Connection {
    /// Does all that is due: deadlines, dials, hellos, the stream, pulls and bulks, and the end.
    #[inline]
    pub fn service(&mut self, timer: bool, shared: &mut Shared, transport: &mut dyn Transport) {
        if self.ended.is_some() {
            return;
        }
        self.time_pongs(shared);
        if timer {
            self.handle_timeouts(shared);
        }
        #[cfg(wireup_faults)]
        if crate::faults::Race::PeerByHalves.is_back() {
            self.plan(shared.now + super::FOLLOWER_DELAY, shared);
        }
        self.outbox.admit(shared);
        if self.closing.is_some() {
            self.go_on_closing(shared.now);
        }
        if self.paths.is_empty() {
            self.verdict.get_or_insert(Verdict::Absent);
        }
        if self.links.len() > 1 {
            self.drop_needless_rails(shared);
        }
        self.dial(shared, transport);

        if self.verdict.is_none() {
            for lane in Lane::ALL {
                let pool = &mut shared.pools[lane as usize];
                if let Some(limit) = self.ledgers[lane as usize].poll_grant(pool, self.id, self.discards) {
                    self.outbox.stream.push(&Record::Credit { lane, limit });
                }
            }
            self.choose_primary();
            self.transfers.ask(&mut self.links, self.id.0.index, shared);
            for at in 0..self.links.len() {
                match self.links[at].state {
                    LinkState::Connected => self.greet(at, shared, transport),
                    LinkState::Ready => self.transmit(at, shared, transport),
                    LinkState::Greeted(_) | LinkState::Beaten if self.links[at].unflushed => {
                        self.links[at].unflushed = !transport.flush(self.links[at].id);
                    }
                    _ => {}
                }
            }
        }
        if let Some(verdict) = self.verdict.take() {
            if verdict == Verdict::PeerClosed {
                self.acknowledge_close(shared, transport);
            }
            self.conclude(verdict, shared, transport);
        }
    }

    /// Whether it has one working link, and [`service`](Connection::service) has nothing to do. A packet that finds it
    /// so and leaves it so has only put its deadlines off, and needs no service either.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        let [link] = &self.links[..] else { return false };
        let unquestioned = self.doubted_since.is_none() && self.closing.is_none() && self.verdict.is_none();
        (self.ready && unquestioned && link.is_at_rest() && self.primary == Some(link.id))
            && (self.outbox.is_at_rest() && self.transfers.is_empty() && !self.inbound.ack_is_due())
            && self.ledgers.iter().all(Ledger::is_ample)
    }

    fn go_on_closing(&mut self, now: Time) {
        let Some(closing) = &mut self.closing else { return };
        let verdict = match closing.said {
            Some((end, _)) if self.outbox.stream.acked() >= end => Verdict::Acknowledged,
            None if !self.open && self.outbox.is_delivered() => Verdict::Closed,
            None if self.open && self.outbox.is_drained() => {
                return closing.said = Some((self.outbox.stream.push(&Record::Close), now));
            }
            _ => return,
        };
        self.verdict.get_or_insert(verdict);
    }

    /// Tells the peer that its close has arrived, unless our own close, which tells it as much, is on its way.
    fn acknowledge_close(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        let said = self.closing.as_ref().and_then(|closing| closing.said);
        if said.is_some_and(|(end, _)| self.outbox.stream.sent() >= end) {
            return;
        }
        for link in self.links.iter_mut().filter(|link| link.carries()) {
            shared.scratch.clear();
            link.confirm.take().into_iter().for_each(|proof| Frame::Confirm(proof).encode(&mut shared.scratch));
            Frame::Stream { acked: self.inbound.received(), offset: 0, bytes: &[] }.encode(&mut shared.scratch);
            // If there is no room, the peer finds out when it dials again.
            let _ = transport.send(link.id, &[&shared.scratch]);
        }
    }

    /// Keeps the stream on the best rail, but moves it off a working one only when nothing would be sent twice.
    #[inline]
    fn choose_primary(&mut self) {
        let stream = &mut self.outbox.stream;
        let works = self.links.iter().any(|link| Some(link.id) == self.primary && link.carries());
        if works && (self.links.len() == 1 || stream.sent() > stream.acked()) {
            return;
        }
        let ready = self.links.iter().filter(|link| link.carries());
        let best =
            ready.min_by_key(|link| (link.outdone_at.is_some(), self.paths[link.rail.index()].ends.tier, link.rail));
        self.primary = best.map(|link| link.id);
        stream.rewind();
    }

    fn greet(&mut self, at: usize, shared: &mut Shared, transport: &mut dyn Transport) {
        let path = &self.paths[self.links[at].rail.index()];
        let hello = Hello {
            purpose: self.purpose,
            from: Identity { advert: self.local_advert(shared).clone(), host: shared.me.host.clone(), ..shared.me },
            to: self.peer.incarnation,
            serial: self.serial,
            connector: self.connector,
            resumes: self.confirmed,
            heartbeats: shared.config.heartbeats,
            rail: (path.ends.local, path.ends.remote),
            generation: path.generation.saturating_add(1),
            nonce: shared.nonces.draw(),
            padded: path.generation > 0,
        };
        let (packet, proof) = hello.encode(&shared.config);
        let link = &mut self.links[at];
        if transport.send(link.id, &[&packet]).is_ok() {
            link.state = LinkState::Greeted(proof);
            link.precedence = super::link::Precedence {
                generation: hello.generation,
                by_connector: self.connector,
                nonce: hello.nonce,
            };
            link.unflushed = !transport.flush(link.id);
        }
    }

    /// Sends all that a ready link owes, until the transport is full.
    #[inline]
    pub fn transmit(&mut self, at: usize, shared: &mut Shared, transport: &mut dyn Transport) {
        let (link, stream) = (&mut self.links[at], &mut self.outbox.stream);
        let (primary, path) = (self.primary == Some(link.id), &mut self.paths[link.rail.index()]);
        // Small packets spare each of thousands of joiners the memory in which to put a large one together.
        let max_packet_bytes =
            if self.purpose.is_brief() { MIN_PACKET_BYTES } else { shared.capabilities.max_packet_bytes };
        let mut wrote = false;
        loop {
            let head = &mut shared.scratch;
            head.clear();
            link.confirm.iter().for_each(|&proof| Frame::Confirm(proof).encode(head));
            if link.ping {
                Frame::Ping((shared.now - Time::ZERO).as_nanos() as u64).encode(head);
            }
            link.pong.iter().for_each(|&stamp| Frame::Pong(stamp).encode(head));
            link.pulls.iter().take(PULLS_PER_PACKET).for_each(|&pull| Frame::Pull(pull).encode(head));
            let unsent = if primary { stream.unsent() } else { &[] };
            if head.is_empty() && unsent.is_empty() && !(primary && self.inbound.ack_is_due()) {
                break;
            }
            let room = max_packet_bytes - head.len() - STREAM_PREFIX_BYTES;
            let bytes = &unsent[..unsent.len().min(room)];
            Frame::Stream { acked: self.inbound.received(), offset: stream.sent(), bytes: &[] }.encode(head);
            wrote = true;
            if transport.send(link.id, &[head, bytes]).is_err() {
                break;
            }
            path.bytes_sent += (head.len() + bytes.len()) as u64;
            stream.advance(bytes.len());
            (link.confirm, link.ping, link.pong) = (None, false, None);
            link.pulls.drain(..link.pulls.len().min(PULLS_PER_PACKET));
            if primary {
                self.inbound.note_acked();
            }
        }
        if primary && stream.sent() > stream.acked() {
            link.expecting_since.get_or_insert(shared.now);
        }
        while let Some(pull) = link.pulled.front() {
            match self.outbox.slice(pull) {
                Ok(Some(payload)) => {
                    wrote = true;
                    if transport.send_bulk(link.id, pull.label, &payload).is_err() {
                        break;
                    }
                    path.bytes_sent += payload.len() as u64;
                    link.expecting_since.get_or_insert(shared.now);
                }
                Ok(None) => {}
                Err(malformed) => self.verdict = Some(Verdict::Broke(malformed)),
            }
            link.pulled.pop_front();
        }
        if wrote || link.unflushed {
            link.unflushed = !transport.flush(link.id);
        }
        let flushed = !link.unflushed && link.confirm.is_none();
        let left = if flushed && primary { self.outbox.stream.sent() } else { self.outbox.stream.acked() };
        self.outbox.handle_flushed(left, shared);
        #[cfg(wireup_faults)]
        let flushed = flushed || crate::faults::Race::ConnectYieldsEarly.is_back();
        // I2: the dialler's owner hears of the connection only when the confirmation needs no more polling.
        if flushed {
            self.announce(shared);
        }
    }
}
