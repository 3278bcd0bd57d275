//! What an answer to a hello brings besides the link: the acceptor's first messages, or its word that it is waiting.

use super::{Live, Stage};
use crate::connection::ending::Cause;
use crate::connection::shared::Shared;
use crate::types::countdown::Countdown;
use crate::types::ids::Lane;
use crate::wire::handshake::MAX_FIRST_BYTES;

impl Live {
    /// All of the stream, if that saves a packet by riding on a welcome.
    ///
    /// It must hold a message. An owner may begin a connection again that has ended with none, and the dialler would
    /// then have the start of two streams.
    pub(crate) fn first_bytes(&self) -> &[u8] {
        let has_message = Lane::ALL.into_iter().any(|lane| self.outbox.is_owed(lane));
        let is_fit = !self.is_open() && self.cause.is_none() && self.outbox.stream.end() <= MAX_FIRST_BYTES as u64;
        if has_message && is_fit { self.outbox.stream.unsent() } else { &[] }
    }

    /// Takes in what rode on a welcome. That waits until the confirmation has left, or a caller could have its message
    /// and stop polling while the acceptor still waits (I2).
    pub(super) fn take_first(&mut self, shared: &mut Shared) {
        let first = std::mem::take(&mut self.first);
        if let Err(malformed) = self.handle_stream(0, 0, &first, shared) {
            self.end(Cause::Broke(malformed));
        }
    }

    /// The peer has proven that it runs, and cannot admit link `at` yet. It will say whom it was waiting for if that
    /// fails, so its wait does not count against it (I12), for as long as a join may take.
    pub(super) fn handle_hold(&mut self, at: usize, shared: &Shared) {
        let (now, config) = (shared.local.now, &shared.local.config);
        let Stage::Connecting { deadline, held_at, .. } = &mut self.stage else { return };
        (self.rails.links[at].heard_at, self.rails.links[at].is_held) = (now, true);
        if now - *held_at.get_or_insert(now) < config.timeout && deadline.left(now) < config.peer_timeout {
            *deadline = Countdown::timeout(now, config.peer_timeout);
        }
    }
}
