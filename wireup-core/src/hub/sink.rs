//! Hands each of the transport's reports to the connection that owns the link, or to the lobby.

use std::fmt::Display;

use super::Hub;
use crate::Buffer;
use crate::connection::{Connection, Shared};
use crate::transport::{LinkError, LinkId, Sink};

impl Hub {
    #[inline]
    fn with_owner<R>(&mut self, link: LinkId, change: impl FnOnce(&mut Connection, &mut Shared) -> R) -> Option<R> {
        self.with(*self.shared.owners.get(&link)?, change)
    }

    /// The link may have ended, so the label says whose piece this is.
    fn give_back(&mut self, link: LinkId, label: u64, buffer: Buffer, filled: bool) {
        if let Some(id) = self.connections.at_mut((label >> 32) as u32).map(|connection| connection.id) {
            self.with(id, |connection, shared| connection.handle_returned(link, label, buffer, filled, shared));
        }
    }
}

impl Sink for Hub {
    fn accepted(&mut self, link: LinkId, from: &dyn Display) {
        self.handle_stranger(link, from.to_string());
    }

    fn connected(&mut self, link: LinkId) {
        self.with_owner(link, |connection, _| connection.handle_connected(link));
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        let Some(connection) = self.shared.owners.get(&link).and_then(|id| self.connections.get_mut(id.0)) else {
            return self.handle_lobby_packet(link, bytes);
        };
        self.hot = Some(link);
        connection.handle_packet(link, bytes, &mut self.shared);
        if !(connection.resting && connection.is_at_rest()) {
            let id = connection.id;
            self.with(id, |_, _| ());
        }
    }

    fn place(&mut self, link: LinkId, label: u64, len: usize) -> Option<Buffer> {
        let place = self.with_owner(link, |connection, shared| connection.handle_place(link, label, len, shared));
        if place.is_none() && self.lobby.remove(link).is_some() {
            self.shared.doomed.push(link);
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
        if self.with_owner(link, |connection, shared| connection.handle_closed(link, error, shared)).is_none() {
            self.lobby.remove(link);
        }
    }

    fn accept_failed(&mut self, error: LinkError) {
        self.handle_accept_failed(&error);
    }
}
