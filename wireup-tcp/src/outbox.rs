//! What one link has yet to write.
//!
//! Packets overtake all queued bulks but the first, so control traffic waits for one bulk at most and neither kind can
//! starve the other. The order on the wire is: the packets `ahead`, the first bulk, the other packets, the other bulks.

use std::collections::VecDeque;
use std::io::IoSlice;

use wireup_core::Payload;

use crate::frame::{self, BULK_HEADER_BYTES, GREETING, PACKET_HEADER_BYTES};
use crate::pool::Pool;

/// A queue takes packets until it holds this much.
const FULL_BYTES: usize = 256 << 10;
const MAX_BULKS: usize = 16;
pub(crate) const MAX_SLICES: usize = 2 + 2 * MAX_BULKS;

#[derive(Default)]
pub(crate) struct Outbox {
    greeted: bool,
    /// Framed packets, of which the first `written` bytes have left.
    packets: Vec<u8>,
    written: usize,
    /// How many unwritten bytes of `packets` precede the first bulk. All of them, if there is none.
    ahead: usize,
    bulks: VecDeque<([u8; BULK_HEADER_BYTES], Payload)>,
    /// How much of the first bulk has left, header included.
    bulk_written: usize,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.ahead == 0 && self.bulks.is_empty()
    }

    pub(crate) fn takes_packet(&self) -> bool {
        self.packets.len() - self.written < FULL_BYTES
    }

    pub(crate) fn takes_bulk(&self) -> bool {
        self.bulks.len() < MAX_BULKS
    }

    /// All that is queued, if it is one run of bytes.
    pub(crate) fn contiguous(&self) -> Option<&[u8]> {
        self.bulks.is_empty().then(|| &self.packets[self.written..])
    }

    fn greet(&mut self) {
        if !std::mem::replace(&mut self.greeted, true) {
            self.packets.extend_from_slice(&GREETING);
            self.ahead = GREETING.len();
        }
    }

    pub(crate) fn push_packet(&mut self, parts: &[&[u8]], len: usize, pool: &mut Pool) {
        self.greet();
        if self.written >= FULL_BYTES {
            self.packets.drain(..std::mem::take(&mut self.written));
        }
        pool.make_room(&mut self.packets, PACKET_HEADER_BYTES + len);
        self.packets.reserve(PACKET_HEADER_BYTES + len);
        self.packets.extend_from_slice(&frame::packet_header(len));
        for part in parts {
            self.packets.extend_from_slice(part);
        }
        if self.bulks.is_empty() {
            self.ahead += PACKET_HEADER_BYTES + len;
        }
    }

    pub(crate) fn push_bulk(&mut self, label: u64, payload: &Payload) {
        self.greet();
        self.bulks.push_back((frame::bulk_header(label, payload.len()), payload.clone()));
    }

    /// Lists all that is queued, in order, and says how many slices that took.
    pub(crate) fn gather<'a>(&'a self, slices: &mut [IoSlice<'a>; MAX_SLICES]) -> usize {
        let mut count = 0;
        let mut push = |bytes: &'a [u8]| {
            if !bytes.is_empty() {
                slices[count] = IoSlice::new(bytes);
                count += 1;
            }
        };
        let (ahead, mut behind) = self.packets[self.written..].split_at(self.ahead);
        let mut skip = self.bulk_written;
        push(ahead);
        for (header, payload) in &self.bulks {
            push(&header[skip.min(BULK_HEADER_BYTES)..]);
            push(&payload[skip.saturating_sub(BULK_HEADER_BYTES)..]);
            push(std::mem::take(&mut behind));
            skip = 0;
        }
        count
    }

    /// Forgets the first `len` bytes of what [`Outbox::gather`] listed.
    pub(crate) fn advance(&mut self, mut len: usize, pool: &mut Pool) {
        loop {
            let of_packets = len.min(self.ahead);
            self.ahead -= of_packets;
            self.written += of_packets;
            len -= of_packets;
            let Some((_, payload)) = self.bulks.front() else { break };
            let left = BULK_HEADER_BYTES + payload.len() - self.bulk_written;
            if len < left {
                self.bulk_written += len;
                break;
            }
            len -= left;
            self.bulks.pop_front();
            self.bulk_written = 0;
            self.ahead = self.packets.len() - self.written;
        }
        if self.written == self.packets.len() {
            self.written = 0;
            pool.clear(&mut self.packets);
        }
    }
}
