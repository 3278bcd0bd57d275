//! Hands each of the transport's reports to the connection that owns the link, or to the lobby.

use std::fmt::Display;

use super::gate::Gate;
use super::{Hub, Slot};
use crate::Buffer;
use crate::connection::live::Live;
use crate::connection::shared::Shared;
use crate::transport::{LinkError, LinkId, Sink};

impl<G: Gate> Hub<G> {
    #[inline]
    fn with_owner<R>(&mut self, link: LinkId, change: impl FnOnce(&mut Live, &mut Shared) -> R) -> Option<R> {
        self.with(*self.shared.local.owners.get(&link)?, change)
    }

    #[inline(never)]
    fn handle_packet(&mut self, link: LinkId, bytes: &[u8]) {
        let Some(slot) = self.shared.local.owners.get(&link).and_then(|id| self.slots.get_mut(id.0)) else {
            return self.handle_lobby_packet(link, bytes);
        };
        let (id, Some(live)) = (slot.id, slot.connection.live_mut()) else { return };
        self.hot = Some((link, id));
        live.handle_packet(link, bytes, &mut self.shared);
        if !(slot.resting && live.is_at_rest()) {
            self.touch(id);
        }
    }

    /// The link may have ended, so the label says whose piece this is.
    fn give_back(&mut self, link: LinkId, label: u64, buffer: Buffer, filled: bool) {
        let Some(slot) = self.slots.at_mut((label >> 32) as u32) else { return };
        let id = slot.id;
        slot.connection.handle_returned(link, label, buffer, filled, &mut self.shared);
        if self.with(id, |_, _| ()).is_none() {
            self.sweep(id);
        }
    }
}

impl<G: Gate> Sink for Hub<G> {
    fn accepted(&mut self, link: LinkId, from: &dyn Display) {
        self.lobby.handle_accepted(link, from.to_string(), &mut self.shared.local);
    }

    fn came_from(&mut self, link: LinkId, locator: &[u8]) {
        self.lobby.handle_came_from(link, locator);
    }

    fn connected(&mut self, link: LinkId) {
        self.with_owner(link, |live, _| live.handle_connected(link));
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        let id = match self.hot {
            Some((hot, id)) if hot == link => Some(id),
            _ => self.shared.local.owners.get(&link).copied(),
        };
        if let Some(id) = id
            && let Some(live) = self.slots.get_mut(id.0).filter(|slot| slot.resting).and_then(Slot::live_mut)
            && live.handle_packet_at_rest(link, bytes, &mut self.shared)
        {
            self.hot = Some((link, id));
            if !live.inbox.is_at_rest() {
                self.touch(id);
            }
        } else {
            self.handle_packet(link, bytes);
        }
    }

    fn place(&mut self, link: LinkId, label: u64, len: usize) -> Option<Buffer> {
        let place = self.with_owner(link, |live, shared| live.handle_place(link, label, len, shared));
        if place.is_none() {
            self.lobby.evict(link, &mut self.shared.local);
        }
        place.flatten()
    }

    fn filled(&mut self, link: LinkId, label: u64, buffer: Buffer) {
        self.give_back(link, label, buffer, true);
    }

    fn unfilled(&mut self, link: LinkId, label: u64, buffer: Buffer) {
        self.give_back(link, label, buffer, false);
    }

    fn writable(&mut self, link: LinkId) {
        if self.with_owner(link, |_, _| ()).is_none() {
            self.lobby.handle_writable(link);
        }
    }

    fn closed(&mut self, link: LinkId, error: LinkError) {
        if self.with_owner(link, |live, shared| live.handle_closed(link, error, shared)).is_none() {
            self.lobby.handle_closed(link);
        }
    }

    fn warning(&mut self, text: &str) {
        self.lobby.warn(self.shared.local.now, || text.to_owned());
    }

    fn accept_failed(&mut self, error: LinkError) {
        self.lobby.handle_accept_failed(error, &mut self.shared.local);
    }
}
