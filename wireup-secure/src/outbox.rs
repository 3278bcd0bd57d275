//! What one link has yet to give the transport below. Bulks are sealed only as that has room, so packets overtake them.

use std::collections::VecDeque;

use wireup_core::transport::LinkId;
use wireup_core::{Payload, Transport};

use crate::record::{self, BULK, CHUNK, Cipher, PACKET, PART};

const MAX_BULKS: usize = 64;

/// Where records go.
pub(crate) struct Below<'a> {
    pub transport: &'a mut dyn Transport,
    pub link: LinkId,
    pub scratch: &'a mut Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// Packets of the transport's that it had no room for. A record has used its nonce, so it has to go next.
    held: VecDeque<Vec<u8>>,
    /// Each with how much of it has been sealed, once its label has.
    bulks: VecDeque<(u64, Payload, Option<usize>)>,
    /// Until a packet has left, no more of the bulks is put behind it, or a flush might never be through.
    has_unflushed_packet: bool,
}

impl Outbox {
    pub fn takes_packet(&self) -> bool {
        self.held.is_empty()
    }

    pub fn takes_bulk(&self) -> bool {
        self.bulks.len() < MAX_BULKS
    }

    /// Queues a message of the handshake, or a refusal.
    pub fn hold(&mut self, packet: Vec<u8>) {
        self.held.push_back(packet);
        self.has_unflushed_packet = true;
    }

    pub fn push_bulk(&mut self, label: u64, payload: &Payload) {
        self.bulks.push_back((label, payload.clone(), None));
    }

    pub fn drop_bulks(&mut self) {
        self.bulks.clear();
    }

    fn put(&mut self, kind: u8, parts: &[&[u8]], cipher: &mut Cipher, below: &mut Below<'_>) {
        cipher.seal(kind, parts, below.scratch);
        if !self.held.is_empty() || below.transport.send(below.link, &[below.scratch]).is_err() {
            self.held.push_back(below.scratch.clone());
        }
    }

    pub fn push_packet(&mut self, parts: &[&[u8]], cipher: &mut Cipher, below: &mut Below<'_>) {
        let room = record::text_bytes(below.transport.info().capabilities.max_packet_bytes);
        self.has_unflushed_packet = true;
        if parts.iter().map(|part| part.len()).sum::<usize>() <= room {
            return self.put(PACKET, parts, cipher, below);
        }
        let whole = parts.concat();
        let mut pieces = whole.chunks(room).peekable();
        while let Some(piece) = pieces.next() {
            self.put(if pieces.peek().is_some() { PART } else { PACKET }, &[piece], cipher, below);
        }
    }

    /// Gives the transport what is held, as far as it has room.
    pub fn release(&mut self, below: &mut Below<'_>) {
        while self.held.pop_front_if(|packet| below.transport.send(below.link, &[packet]).is_ok()).is_some() {}
    }

    /// Starts all that can be, and says whether every packet has left. If not, or if a bulk is left, the transport will
    /// say when it is writable.
    pub fn flush(&mut self, cipher: Option<&mut Cipher>, below: &mut Below<'_>) -> bool {
        self.release(below);
        if below.transport.flush(below.link) && self.held.is_empty() {
            self.has_unflushed_packet = false;
        }
        if let Some(cipher) = cipher.filter(|_| !self.has_unflushed_packet && !self.bulks.is_empty()) {
            self.seal_bulks(cipher, below);
            below.transport.flush(below.link);
        }
        !self.has_unflushed_packet
    }

    fn seal_bulks(&mut self, cipher: &mut Cipher, below: &mut Below<'_>) {
        let room = record::text_bytes(below.transport.info().capabilities.max_packet_bytes);
        while self.held.is_empty()
            && let Some((label, payload, sealed)) = self.bulks.pop_front()
        {
            let start = sealed.unwrap_or(0);
            let end = sealed.map_or(0, |start| payload.len().min(start + room));
            match sealed {
                None => self.put(BULK, &[&label.to_le_bytes(), &(payload.len() as u32).to_le_bytes()], cipher, below),
                Some(_) => self.put(CHUNK, &[&payload[start..end]], cipher, below),
            }
            if end < payload.len() {
                self.bulks.push_front((label, payload, Some(end)));
            }
        }
    }
}
