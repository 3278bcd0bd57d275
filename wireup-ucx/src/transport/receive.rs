//! Progressing UCX, and acting on what its callbacks recorded.

use std::mem;

use wireup_core::Buffer;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};

use super::UcxTransport;
use super::end::HANG_UP_GRACE;
use super::link::Stage;
use crate::ffi::{Done, EndpointId, Event, Rendezvous, Status, Ticket};
use crate::frame::{Head, Position};
use crate::routes;
use crate::side::Channel;

impl UcxTransport {
    /// One round. True if anything happened.
    #[inline]
    pub(super) fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        let progressed = self.worker.progress() | self.worker.has_events();
        if progressed {
            self.restless = 0;
            self.handle_events(sink);
        }
        progressed
    }

    fn handle_events(&mut self, sink: &mut dyn Sink) {
        let mut inbox = mem::take(&mut self.inbox);
        self.worker.swap_inbox(&mut inbox);
        for event in inbox.events.drain(..) {
            match event {
                Event::Message { bytes, from } => self.on_message(&inbox.bytes[bytes], from, sink),
                Event::Announced { header, payload } => self.on_announced(&inbox.bytes[header], payload, sink),
                Event::Completed { operation, status } => match self.worker.finish(operation, status) {
                    Done::Frame(ticket) => self.on_sent(ticket, false, status, sink),
                    Done::Bulk(ticket) => self.on_sent(ticket, true, status, sink),
                    Done::Received(ticket, buffer) => self.on_fetched(ticket, buffer, status, sink),
                    Done::Flushed(ticket) => self.on_wired(ticket, status),
                    Done::Closed => {}
                },
                Event::Failed { endpoint, status } => self.on_endpoint_error(endpoint, status),
                Event::Requested(request) => self.on_request(request),
            }
        }
        inbox.bytes.clear();
        self.inbox = inbox;
    }

    #[inline]
    fn on_message(&mut self, bytes: &[u8], from: Option<EndpointId>, sink: &mut dyn Sink) {
        match Head::decode(bytes) {
            Some((Head::Packet { position, seen }, key, packet)) => self.on_packet(key, position, seen, packet, sink),
            Some((Head::Open { sender }, key, proof)) => self.on_open(key, from, sender, proof, sink),
            Some((Head::Bulk { label }, key, payload)) => {
                if let Some(mut buffer) = self.place(key, label, payload.len(), sink) {
                    buffer.copy_from_slice(payload);
                    sink.filled(LinkId(key), label, buffer);
                }
            }
            Some((Head::Trailer, ..)) | None => {}
        }
    }

    #[inline]
    fn on_packet(&mut self, key: u64, position: Position, seen: Position, packet: &[u8], sink: &mut dyn Sink) {
        let Some(link) = self.links.get_mut(key) else { return };
        match link.stage {
            Stage::Up => {}
            // Both ends have closed, and neither wants the other's packets.
            Stage::Closing { .. } if packet.is_empty() => return self.remove(key),
            _ => return,
        }
        link.outbound.seen = seen;
        let mut goodbye = false;
        let taken = packet.len() <= self.info.capabilities.max_packet_bytes
            && (link.order)
                .take(position, packet, |packet| match packet {
                    [] => goodbye = true,
                    _ if goodbye => {}
                    _ => sink.packet(LinkId(key), packet),
                })
                .is_ok();
        if goodbye {
            self.end(key, LinkError::new(LinkErrorKind::Reset, "the peer closed the link"), sink);
        } else if !taken {
            self.end(key, LinkError::new(LinkErrorKind::Malformed, "a packet is too long, or out of all order"), sink);
        } else if link.ending.is_some() {
            self.prolong(key);
        }
    }

    /// Asks the protocol for the place of a bulk.
    fn place(&mut self, key: u64, label: u64, len: usize, sink: &mut dyn Sink) -> Option<Buffer> {
        self.links.get(key).filter(|link| matches!(link.stage, Stage::Up))?;
        if !(1..=self.info.capabilities.max_bulk_bytes).contains(&len) {
            self.end(key, LinkError::new(LinkErrorKind::Malformed, "a bulk is empty or too long"), sink);
            return None;
        }
        sink.place(LinkId(key), label, len)
    }

    fn on_announced(&mut self, header: &[u8], payload: Rendezvous, sink: &mut dyn Sink) {
        if let Some((Head::Bulk { label }, key, _)) = Head::decode(header)
            // Fetching from a peer that is known to be gone only gives UCX an error to log.
            && let Some(endpoint) = self.links.get(key).filter(|link| link.is_up()).and_then(|link| link.endpoint)
            && let Some(buffer) = self.place(key, label, payload.len, sink)
        {
            let mut exposed = false;
            if let Some(link) = self.links.get_mut(key) {
                link.receiving += 1;
                // Without a side channel, it is not known where the peer is.
                exposed = self.has_cma && (link.local || link.channel.is_none());
            }
            self.routes.began(endpoint, false);
            self.worker.fetch(Ticket { link: key, endpoint, label, len: payload.len }, payload, buffer, exposed);
        } else {
            self.worker.decline(payload);
        }
    }

    fn on_fetched(&mut self, ticket: Ticket, buffer: Option<Buffer>, status: Status, sink: &mut dyn Sink) {
        self.routes.ended(ticket.endpoint, false);
        let Some(buffer) = buffer else { return };
        let Some(link) = self.links.get_mut(ticket.link).filter(|link| link.is_reported()) else {
            return sink.unfilled(LinkId(ticket.link), ticket.label, buffer);
        };
        link.receiving -= 1;
        // `cma` reads the sender's memory even after the sender has cancelled and reused it. A sender always hangs up
        // before it cancels, so the bytes are sound if it still has not.
        let fetched = status.result().map_err(|status| routes::link_error(status, "receive"));
        match fetched.and_then(|()| link.channel.as_mut().map_or(Ok(()), Channel::watch)) {
            Ok(()) => sink.filled(LinkId(ticket.link), ticket.label, buffer),
            Err(error) => {
                link.spoiled.push((ticket.label, buffer));
                self.fail(ticket.link, error, HANG_UP_GRACE);
            }
        }
    }
}
