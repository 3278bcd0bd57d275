//! Taking records off a link's socket and out of its ring.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use wireup_core::transport::{LinkError, Sink};
use wireup_os::unshared::Unshared;

use super::{Common, End, Link, reset};
use crate::inbox::Found;
use crate::peer;
use crate::record::{self, InRing};
use crate::ring::Corrupt;
use crate::socket::{self, link_error};

/// What one turn takes of a link, so that other links and the owner get theirs.
const TURN_MESSAGES: usize = 32;
const TURN_BYTES: usize = 1 << 20;
/// What a record counts for at least.
const MIN_RECORD_BYTES: usize = 1 << 10;

impl Link {
    pub(super) fn read_socket(&mut self, common: &mut Common, sink: &mut dyn Sink) -> Result<(), LinkError> {
        for _ in 0..TURN_MESSAGES {
            if matches!(self.end, Some(End::HungUp(_) | End::Watched(..))) {
                self.is_readable = false;
                break;
            }
            match self.pipe.socket.receive(&mut common.message, self.is_proven) {
                Err(Errno::AGAIN) => {
                    self.is_readable = false;
                    break;
                }
                // The peer left messages unread. Its own are still to be had.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Err(errno) => return Err(link_error(errno)),
                Ok((0, _)) => self.handle_silent_end(common),
                Ok((len, file)) => self.handle_message(len, file, common, sink)?,
            }
        }
        self.copy_loans(sink);
        Ok(())
    }

    fn handle_message(
        &mut self,
        len: usize,
        file: Option<Unshared<OwnedFd>>,
        common: &mut Common,
        sink: &mut dyn Sink,
    ) -> Result<(), Corrupt> {
        let (kind, body) = (common.message[0], &common.message[1..len]);
        match kind {
            _ if body.len() > socket::MAX_RECORD_BYTES => return Err(Corrupt("a message is too long")),
            record::BELL => {}
            record::BYE => self.end = Some(End::HungUp(reset())),
            record::OFFER => match file.and_then(|file| self.rings.adopt(file.as_fd(), common)) {
                Some(segment) => self.pipe.next = Some(segment),
                // If even this cannot be sent, the link goes on as it is.
                None => _ = self.pipe.socket.send(record::DECLINE, &[]),
            },
            record::DECLINE => self.rings.handle_declined(common),
            _ if self.has_ring() => return Err(Corrupt("a record is on the socket, although there is a ring")),
            _ if self.is_closing() && kind != record::SWITCH => {}
            _ => {
                let found = self.inbox.handle(kind, body, &mut common.packet, sink)?;
                if self.is_proven {
                    self.rings.handle_socket_record(len);
                }
                self.act(found, common, sink)?;
            }
        }
        Ok(())
    }

    /// Takes one small packet out of the ring, if there is one. False means that the link has to be served in full.
    #[inline(always)]
    pub fn take_packet(&mut self, common: &mut Common, sink: &mut dyn Sink) -> bool {
        let is_plain = self.is_at_rest() && !self.is_armed && self.inbox.is_between_packets();
        let (true, Some(ring)) = (is_plain, &mut self.rings.current) else { return false };
        match ring.peek() {
            Ok(None) => true,
            Ok(Some((record::PACKET, len @ 1..MIN_RECORD_BYTES))) => {
                let packet = &mut common.packet[..len];
                ring.read(packet);
                sink.packet(self.id, packet);
                if ring.advance(len) {
                    self.pipe.socket.ring();
                }
                self.is_stirred = true;
                true
            }
            _ => false,
        }
    }

    /// Says whether the ring is empty.
    #[inline]
    pub(super) fn read_ring(&mut self, common: &mut Common, sink: &mut dyn Sink) -> Result<bool, LinkError> {
        let (is_closing, mut turn_bytes, mut ring_bytes) = (self.is_closing(), 0, 0);
        while turn_bytes < TURN_BYTES {
            let Some(ring) = &mut self.rings.current else { return Ok(true) };
            let Some((kind, len)) = ring.peek()? else { break };
            let found = match is_closing && kind != record::SWITCH {
                true => Found::Nothing,
                false => self.inbox.handle(kind, &InRing(ring, len), &mut common.packet, sink)?,
            };
            if ring.advance(len) {
                self.pipe.socket.ring();
            }
            (self.is_stirred, ring_bytes, turn_bytes) =
                (true, ring_bytes + len, turn_bytes + len.max(MIN_RECORD_BYTES));
            if !matches!(found, Found::Nothing) {
                turn_bytes += self.act(found, common, sink)?;
            }
        }
        self.copy_loans(sink);
        if ring_bytes >= MIN_RECORD_BYTES {
            self.rings.handle_ring_turn(ring_bytes, common);
        }
        Ok(turn_bytes < TURN_BYTES)
    }

    /// Ends every turn.
    #[inline]
    fn copy_loans(&mut self, sink: &mut dyn Sink) {
        if self.inbox.has_loans() {
            let lender = *self.lender.get_or_insert_with(|| peer::own_process(self.pipe.socket.as_fd()));
            self.inbox.copy_loans(lender, &mut self.outbox.answer, sink);
        }
    }

    /// Gives the bytes that it is to copy.
    fn act(&mut self, found: Found, common: &mut Common, sink: &mut dyn Sink) -> Result<usize, Corrupt> {
        match found {
            Found::Nothing => {}
            Found::Answer(answer) => self.outbox.handle_answer(answer)?,
            Found::Slow(wanted) => self.outbox.answer.wanted = wanted,
            Found::Switch => self.rings.switch(common)?,
            Found::Loan(loan) => {
                if self.inbox.is_full_for(&loan) {
                    self.copy_loans(sink);
                }
                self.inbox.borrow(loan, sink)?;
                if self.is_proven {
                    self.rings.handle_loan(common);
                }
                return Ok(usize::try_from(loan.len).map_or(TURN_BYTES, |len| len.min(TURN_BYTES)));
            }
        }
        Ok(0)
    }
}
