//! Sending, and knowing when what was sent has left.

use std::time::Duration;

use wireup_core::Payload;
use wireup_core::transport::{Full, LinkId, Sink};

use super::UcxTransport;
use super::link::{Outbound, Stage};
use crate::ffi::{Protocol, Status, Ticket};
use crate::frame::{Head, weight};
use crate::routes;

/// What UCX may hold uncompleted for one link before that is full.
const MAX_FRAMES: usize = 256;
const MAX_FRAME_BYTES: usize = 256 << 10;
const MAX_BULKS: usize = 16;
/// From this size a bulk moves straight into its place. A smaller one is not worth the round trip.
const RENDEZVOUS_BYTES: usize = 32 << 10;
/// What the socket buffers between two workers are sure to take.
const SOCKET_ROOM: usize = 16 << 10;

impl Outbound {
    #[inline]
    fn has_room(&self) -> bool {
        self.frames < MAX_FRAMES && self.frame_bytes < MAX_FRAME_BYTES
    }
}

impl UcxTransport {
    #[inline]
    pub(super) fn send_packet(&mut self, key: u64, parts: &[&[u8]]) -> Result<(), Full> {
        let Some(link) = self.links.get_mut(key).filter(|link| link.is_up()) else { return Ok(()) };
        if !link.outbound.has_room() {
            link.outbound.wants_room = true;
            return Err(Full);
        }
        // An empty one would close the link.
        if parts.iter().any(|part| !part.is_empty()) {
            self.send_in_turn(key, parts);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send_in_turn(&mut self, key: u64, parts: &[&[u8]]) {
        let Some(link) = self.links.get_mut(key) else { return };
        let position = link.outbound.position;
        link.outbound.position = position.wrapping_add(weight(parts.iter().map(|part| part.len()).sum()));
        link.outbound.unflushed = true;
        let head = Head::Packet { position, seen: link.order.seen() };
        self.send_frame(key, Protocol::Eager, head, parts);
    }

    #[inline]
    pub(super) fn send_frame(&mut self, key: u64, protocol: Protocol, head: Head, parts: &[&[u8]]) {
        let Some(link) = self.links.get_mut(key) else { return };
        let Some(endpoint) = link.endpoint else { return };
        let ticket = Ticket { link: key, endpoint, label: 0, len: parts.iter().map(|part| part.len()).sum() };
        match self.worker.send(ticket, protocol, &head.encode(link.remote), parts, None) {
            Ok(false) => {}
            Ok(true) => {
                link.outbound.frames += 1;
                link.outbound.frame_bytes += ticket.len;
                self.routes.began(endpoint, false);
            }
            Err(status) => self.on_endpoint_error(endpoint, status),
        }
    }

    pub(super) fn start_bulk(&mut self, key: u64, label: u64, payload: &Payload) -> Result<(), Full> {
        let Some(link) = self.links.get_mut(key).filter(|link| link.is_up()) else { return Ok(()) };
        let Some(endpoint) = link.endpoint else { return Ok(()) };
        if link.outbound.bulks >= MAX_BULKS {
            link.outbound.wants_bulk_room = true;
            return Err(Full);
        }
        let ticket = Ticket { link: key, endpoint, label, len: payload.len() };
        let head = Head::Bulk { label }.encode(link.remote);
        let protocol = if payload.len() < RENDEZVOUS_BYTES { Protocol::Eager } else { Protocol::Rendezvous };
        // The peer never says that it has seen a bulk, so from here on the sockets may be full of them.
        link.outbound.bulk_since = Some(link.outbound.position);
        match self.worker.send(ticket, protocol, &head, &[], Some(payload)) {
            Ok(false) => {}
            Ok(true) => {
                link.outbound.bulks += 1;
                self.routes.began(endpoint, true);
            }
            Err(status) => self.on_endpoint_error(endpoint, status),
        }
        Ok(())
    }

    /// UCX's `tcp` completes a send that the socket took only part of, and writes the rest when it is next polled (I2).
    /// It takes no other message meanwhile. So whenever the socket could be full, a trailer follows the packets, and it
    /// is the trailer that may be left behind. `ucp_ep_flush` would wait for the peer instead.
    #[inline]
    pub(super) fn flush_link(&mut self, key: u64) -> bool {
        let Some(link) = self.links.get_mut(key) else { return true };
        let out = &mut link.outbound;
        if out.unflushed && link.ending.is_none() {
            out.unflushed = false;
            let unseen = out.position.wrapping_sub(out.seen) as usize;
            out.bulk_since.take_if(|since| (out.seen.wrapping_sub(*since) as i32) > 0);
            let route = link.endpoint.and_then(|endpoint| self.routes.get_mut(endpoint));
            let crowded = route.is_some_and(|route| route.bulks > 0 || unseen * route.links.len() > SOCKET_ROOM);
            if crowded || out.bulk_since.is_some() {
                self.send_frame(key, Protocol::Eager, Head::Trailer, &[]);
            }
        }
        let Some(link) = self.links.get_mut(key) else { return true };
        link.outbound.wants_drain = link.outbound.frames > 0;
        link.outbound.frames == 0 && link.ending.is_none()
    }

    pub(super) fn on_sent(&mut self, ticket: Ticket, bulk: bool, status: Status, sink: &mut dyn Sink) {
        self.routes.ended(ticket.endpoint, bulk);
        let Some(link) = self.links.get_mut(ticket.link) else { return };
        let out = &mut link.outbound;
        if bulk {
            out.bulks -= 1;
        } else {
            out.frames -= 1;
            out.frame_bytes -= ticket.len;
        }
        match link.stage {
            // The endpoint's own error follows, and says more.
            Stage::Dialling(_) => {}
            _ if status != Status::OK => self.fail(ticket.link, routes::link_error(status, "send"), Duration::ZERO),
            Stage::Closing { .. } => self.say_goodbye(ticket.link),
            Stage::Up => {
                let room = out.wants_room && out.frames <= MAX_FRAMES / 2 && out.frame_bytes <= MAX_FRAME_BYTES / 2;
                let bulk_room = out.wants_bulk_room && bulk;
                let drained = out.wants_drain && out.frames == 0;
                out.wants_room &= !room;
                out.wants_bulk_room &= !bulk_room;
                out.wants_drain &= !drained;
                if room || bulk_room || drained {
                    sink.writable(LinkId(ticket.link));
                }
            }
            Stage::Accepting { .. } => {}
        }
    }
}
