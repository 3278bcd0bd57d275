//! What a connection gives the transport.

use super::{Live, Standing};
use crate::connection::closing::Closing;
use crate::connection::ending::Cause;
use crate::connection::shared::Shared;
use crate::link::state::{LinkState, Precedence};
use crate::transport::MIN_PACKET_BYTES;
use crate::types::ids::Incarnation;
use crate::wire::advert::Identity;
use crate::wire::frame::{Frame, STREAM_PREFIX_BYTES};
use crate::wire::handshake::{FEATURES, Hello};
use crate::{Time, Transport};

/// The most pulls in one packet. They fit the smallest that a transport may offer.
const PULLS_PER_PACKET: usize = 128;

impl Live {
    /// Does all that is due: deadlines, dials, hellos, the stream, pulls and bulks. Says whether the end has come.
    #[inline]
    pub(crate) fn service(&mut self, timer: bool, shared: &mut Shared, transport: &mut dyn Transport) -> bool {
        let (now, open) = (shared.local.now, self.is_open());
        shared.store.changes += self.rails.time_pongs(now);
        if timer {
            self.handle_timeouts(shared, transport);
        }
        #[cfg(wireup_faults)]
        if crate::faults::Race::PeerByHalves.is_back() {
            self.rails.plan(now + crate::link::rails::FOLLOWER_DELAY, &shared.local);
        }
        self.outbox.admit(&mut shared.store);
        if let Some(cause) = self.closing.as_mut().and_then(|closing| closing.advance(open, &mut self.outbox, now)) {
            self.end(cause);
        }
        if self.rails.paths.is_empty() && !self.rails.awaits_address(&shared.local) {
            self.end(Cause::Absent { strangers: false });
        }
        if self.cause.is_none() {
            if self.rails.links.len() > 1 && self.name.connector && self.standing() >= Some(Standing::Confirmed) {
                self.rails.drop_needless_rail(&mut shared.local);
            }
            self.rails.dial(self.demand(), &mut shared.local, transport);
            self.digest(shared);
            if self.sounding.is_some() {
                self.sound(shared, transport);
            }
        }
        if self.cause.is_none() {
            self.inbox.grant(&mut self.outbox.stream, &mut shared.store);
            self.choose_primary();
            self.inbox.transfers.ask(&mut self.rails.links, self.id.0.index, &shared.local);
            for at in 0..self.rails.links.len() {
                let link = &mut self.rails.links[at];
                match link.state {
                    LinkState::Connected => self.greet(at, shared, transport),
                    LinkState::Ready => self.transmit(at, shared, transport),
                    LinkState::Greeted(_) | LinkState::Beaten if link.unflushed => {
                        link.unflushed = !transport.flush(link.id);
                    }
                    _ => {}
                }
            }
            if self.race.is_on() || (self.rails.links.len() > 1 && self.race.is_due(now)) {
                self.run_race(shared, transport);
            }
            if !self.first.is_empty() && self.is_ready() {
                self.take_first(shared);
                return self.service(false, shared, transport);
            }
        }
        self.cause.is_some()
    }

    /// Tells the peer that its goodbye has arrived, unless our own, which tells it as much, is on its way.
    pub(super) fn acknowledge_goodbye(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        if self.closing.as_ref().and_then(Closing::goodbye_end).is_some_and(|end| self.outbox.stream.sent() >= end) {
            return;
        }
        for link in self.rails.links.iter_mut().filter(|link| link.carries()) {
            shared.scratch.clear();
            link.confirm.take().into_iter().for_each(|proof| Frame::Confirm(proof).encode(&mut shared.scratch));
            Frame::Stream { acked: self.inbox.stream.received(), offset: 0, bytes: &[] }.encode(&mut shared.scratch);
            // If there is no room, the peer finds out when it dials again.
            let _ = transport.send(link.id, &[&shared.scratch]);
        }
    }

    /// Keeps the stream on the best rail, but moves it off a working one only when nothing would be sent twice.
    #[inline]
    fn choose_primary(&mut self) {
        let (stream, links) = (&mut self.outbox.stream, &self.rails.links);
        let works = links.iter().any(|link| Some(link.id) == self.primary && link.carries());
        if works && (links.len() == 1 || stream.sent() > stream.acked()) {
            return;
        }
        stream.rewind();
        if std::mem::replace(&mut self.primary, self.rails.best()) != self.primary {
            self.inbox.stream.handle_link_changed();
            self.race.reset();
        }
    }

    pub(super) fn hello(&self, rail: usize, padded: bool, shared: &mut Shared) -> Hello {
        let path = &self.rails.paths[rail];
        let (advert, me) = (self.rails.local_advert(&shared.local).clone(), &shared.local.me);
        Hello {
            features: FEATURES,
            purpose: self.purpose,
            from: Identity { advert, host: me.host.clone(), ..*me },
            to: self.peer().incarnation,
            serial: self.name.serial,
            connector: self.name.connector,
            resumes: self.standing() >= Some(Standing::Confirmed)
                || !self.first.is_empty()
                || self.inbox.stream.received() > 0,
            heartbeats: shared.local.config.heartbeats,
            rail: (path.ends.local, path.ends.remote),
            generation: path.generation.saturating_add(1),
            nonce: shared.local.nonces.draw(),
            dialled: match self.peer().incarnation {
                Incarnation::ANY => self.peer().advert.locator(path.ends.remote).to_vec(),
                _ => Vec::new(),
            },
            padded_bytes: if padded { shared.local.padded_bytes() } else { 0 },
        }
    }

    fn greet(&mut self, at: usize, shared: &mut Shared, transport: &mut dyn Transport) {
        let rail = self.rails.links[at].rail.index();
        let hello = self.hello(rail, self.rails.paths[rail].has_worked(), shared);
        let (packet, proof) = hello.encode(&shared.local.config);
        let link = &mut self.rails.links[at];
        if transport.send(link.id, &[&packet]).is_ok() {
            link.state = LinkState::Greeted(proof);
            link.precedence =
                Precedence { generation: hello.generation, by_connector: self.name.connector, nonce: hello.nonce };
            link.unflushed = !transport.flush(link.id);
        }
    }

    /// Sends all that a ready link owes, until the transport is full.
    #[inline]
    pub(crate) fn transmit(&mut self, at: usize, shared: &mut Shared, transport: &mut dyn Transport) {
        let has_rivals = self.rails.links.len() > 1;
        let (link, stream) = (&mut self.rails.links[at], &mut self.outbox.stream);
        let (primary, path) = (self.primary == Some(link.id), &mut self.rails.paths[link.rail.index()]);
        // Small packets spare each of thousands of joiners the memory in which to put a large one together.
        let max_packet_bytes =
            if self.purpose.is_brief() { MIN_PACKET_BYTES } else { shared.local.capabilities.max_packet_bytes };
        if !link.is_declared {
            link.is_declared = true;
            transport.proven(link.id);
        }
        let mut wrote = false;
        loop {
            let head = &mut shared.scratch;
            head.clear();
            link.confirm.iter().for_each(|&proof| Frame::Confirm(proof).encode(head));
            if link.ping {
                Frame::Ping((shared.local.now - Time::ZERO).as_nanos() as u64).encode(head);
            }
            link.pong.iter().for_each(|&stamp| Frame::Pong(stamp).encode(head));
            link.pulls.iter().take(PULLS_PER_PACKET).for_each(|&pull| Frame::Pull(pull).encode(head));
            let unsent = if primary { stream.unsent() } else { &[] };
            if head.is_empty() && unsent.is_empty() && !link.vouch && !(primary && self.inbox.stream.ack_is_due()) {
                break;
            }
            let room = max_packet_bytes - head.len() - STREAM_PREFIX_BYTES;
            let bytes = &unsent[..unsent.len().min(room)];
            head.extend_from_slice(&Frame::stream_prefix(self.inbox.stream.received(), stream.sent()));
            wrote = true;
            if transport.send(link.id, &[head, bytes]).is_err() {
                break;
            }
            path.count_sent(head.len() + bytes.len(), shared.tally.of(path.ends.local));
            if has_rivals && !bytes.is_empty() {
                self.race.handle_sent(bytes.len());
            }
            stream.advance(bytes.len());
            (link.confirm, link.ping, link.pong, link.vouch) = (None, false, None, false);
            link.pulls.drain(..link.pulls.len().min(PULLS_PER_PACKET));
            if primary {
                self.inbox.stream.note_acked();
            }
        }
        if primary && stream.sent() > stream.acked() {
            link.expecting_since.get_or_insert(shared.local.now);
        }
        while let Some(pull) = link.pulled.front() {
            match self.outbox.slice(pull, shared.local.capabilities.returns_memory) {
                Ok(Some(payload)) => {
                    wrote = true;
                    if transport.send_bulk(link.id, pull.label, &payload).is_err() {
                        break;
                    }
                    self.outbox.handle_served(pull);
                    path.count_sent(payload.len(), shared.tally.of(path.ends.local));
                    link.expecting_since.get_or_insert(shared.local.now);
                }
                Ok(None) => {}
                Err(malformed) => self.cause = Some(Cause::Broke(malformed)),
            }
            link.pulled.pop_front();
        }
        if wrote || link.unflushed {
            link.unflushed = !transport.flush(link.id);
        }
        let flushed = !link.unflushed && link.confirm.is_none();
        let left = if flushed && primary { self.outbox.stream.sent() } else { self.outbox.stream.acked() };
        self.outbox.handle_flushed(left, &mut shared.store);
        #[cfg(wireup_faults)]
        let flushed = flushed || crate::faults::Race::ConnectYieldsEarly.is_back();
        // I2: the dialler's owner hears of the connection only when the confirmation needs no more polling.
        if flushed {
            self.advance_to(Standing::Ready, shared);
        }
    }
}
