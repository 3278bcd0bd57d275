//! A connection's byte stream, which outlives any one link (I6).
//!
//! It runs over one link at a time. On a change of link it starts again from the last acknowledged byte, so the
//! receiver may see bytes twice, but never a gap, and needs no buffer for reordering.

use crate::frame::{RECORD_PREFIX_BYTES, Record};
use crate::wire::{Decoded, Malformed};

/// A receiver acknowledges unasked after this much. Otherwise acknowledgements ride on other traffic.
const ACK_EVERY_BYTES: u64 = 128 << 10;
/// A buffer that has grown past this is freed once it is empty.
const KEPT_BYTES: usize = 4 << 20;

/// How much room is made for a record ahead of its bytes.
const RESERVED_BYTES: usize = 1 << 20;

/// The bytes that the peer has not acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SendStream {
    bytes: Vec<u8>,
    /// The stream offset of `bytes[0]`.
    base: u64,
    acked: u64,
    sent: u64,
}

impl SendStream {
    /// Appends a record, and gives the offset of its end.
    #[inline]
    pub fn push(&mut self, record: &Record<'_>) -> u64 {
        record.encode(&mut self.bytes);
        self.end()
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub fn unacked_bytes(&self) -> usize {
        (self.end() - self.acked) as usize
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.bytes[(self.sent - self.base) as usize..]
    }

    pub fn advance(&mut self, len: usize) {
        self.sent += len as u64;
    }

    /// Starts again from the last acknowledged byte, for another link.
    pub fn rewind(&mut self) {
        self.sent = self.acked;
    }

    #[inline]
    pub fn handle_ack(&mut self, acked: u64) -> Decoded<()> {
        if acked > self.end() {
            return Err(Malformed("it acknowledged bytes that were never sent"));
        }
        self.acked = self.acked.max(acked);
        self.sent = self.sent.max(acked);
        let spent = (self.acked - self.base) as usize;
        if spent > 0 && spent * 2 >= self.bytes.len() {
            self.bytes.drain(..spent);
            self.base = self.acked;
            if self.bytes.is_empty() && self.bytes.capacity() > KEPT_BYTES {
                self.bytes = Vec::new();
            }
        }
        Ok(())
    }
}

/// How far the peer's stream has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RecvStream {
    received: u64,
    acked: u64,
    /// The start of a record that a packet's end has cut.
    partial: Vec<u8>,
}

/// A whole record, still in its packet if it came in one piece.
pub(crate) type RecordBytes<'a> = std::borrow::Cow<'a, [u8]>;

impl RecvStream {
    /// The part of a stream frame that has not been seen before.
    #[inline]
    pub fn accept<'a>(&mut self, offset: u64, bytes: &'a [u8]) -> Decoded<&'a [u8]> {
        if bytes.is_empty() {
            return Ok(bytes);
        }
        let seen = self.received.checked_sub(offset).ok_or(Malformed("its stream has a gap"))?;
        let fresh = usize::try_from(seen).ok().and_then(|seen| bytes.get(seen..)).unwrap_or_default();
        self.received += fresh.len() as u64;
        Ok(fresh)
    }

    /// Takes the next whole record off `fresh`, or keeps what there is of it.
    #[inline]
    pub fn next_record<'a>(&mut self, fresh: &mut &'a [u8], max_control: usize) -> Decoded<Option<RecordBytes<'a>>> {
        if self.partial.is_empty()
            && let Some(whole) = Record::measure(fresh, max_control)?.and_then(|len| fresh.split_off(..len))
        {
            return Ok(Some(whole.into()));
        }
        while !fresh.is_empty() {
            let goal = Record::measure(&self.partial, max_control)?.unwrap_or(RECORD_PREFIX_BYTES);
            let (part, rest) = fresh.split_at(fresh.len().min(goal - self.partial.len()));
            self.partial.reserve((goal - self.partial.len()).min(RESERVED_BYTES));
            self.partial.extend_from_slice(part);
            *fresh = rest;
            if Record::measure(&self.partial, max_control)? == Some(self.partial.len()) {
                return Ok(Some(std::mem::take(&mut self.partial).into()));
            }
        }
        Ok(None)
    }

    /// Takes back the memory of a record that came in pieces, so that the next one allocates nothing.
    #[inline]
    pub fn recycle(&mut self, record: RecordBytes<'_>) {
        if let RecordBytes::Owned(mut bytes) = record
            && bytes.capacity() <= 4096
        {
            bytes.clear();
            self.partial = bytes;
        }
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn ack_is_due(&self) -> bool {
        self.received - self.acked >= ACK_EVERY_BYTES
    }

    pub fn note_acked(&mut self) {
        self.acked = self.received;
    }
}
