//! A connection's byte stream, which outlives any one link (I6).
//!
//! It runs over one link at a time, except in a race. Each link starts from the last acknowledged byte, so the
//! receiver may see bytes twice, but never a gap, and needs no buffer for reordering.

use crate::types::ids::Topic;
use crate::wire::codec::{Decoded, Malformed};
use crate::wire::frame::{RECORD_PREFIX_BYTES, Record};

/// A receiver acknowledges unasked after this much. Otherwise acknowledgements ride on other traffic.
const ACK_EVERY_BYTES: u64 = 128 << 10;
/// A buffer that has grown past this is freed once it is empty.
const KEPT_BYTES: usize = 4 << 20;

/// Acknowledged bytes in front of others stay until they are half of the buffer, and half of this.
const SPENT_BYTES: usize = 512;

/// How much room is made for a record ahead of its bytes.
const RESERVED_BYTES: usize = 1 << 20;

/// The bytes that the peer has not acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SendStream {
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

    /// The same for a [`Record::Eager`].
    #[inline(always)]
    pub fn push_eager(&mut self, topic: Topic, header: &[u8], payload: &[u8]) -> u64 {
        Record::encode_eager(&mut self.bytes, topic, header, payload);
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

    /// The bytes from `offset` on, which is not before the last acknowledged one.
    pub fn since(&self, offset: u64) -> &[u8] {
        &self.bytes[(offset - self.base) as usize..]
    }

    /// Goes on with another link, which has been given all up to `offset`.
    pub fn resume_at(&mut self, offset: u64) {
        self.sent = offset.max(self.acked);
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
        if spent == self.bytes.len() && self.bytes.capacity() <= KEPT_BYTES {
            self.bytes.clear();
            self.base = self.acked;
        } else if spent == self.bytes.len() || spent * 2 >= self.bytes.len().max(SPENT_BYTES) {
            self.drop_spent(spent);
        }
        Ok(())
    }

    #[inline(never)]
    fn drop_spent(&mut self, spent: usize) {
        self.bytes.drain(..spent);
        self.base = self.acked;
        if self.bytes.is_empty() {
            self.bytes = Vec::new();
        }
    }
}

/// How far the peer's stream has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RecvStream {
    received: u64,
    acked: u64,
    /// The peer is closing, and waits for its last acknowledgement.
    prompt: bool,
    /// The start of a record that a packet's end has cut.
    partial: Vec<u8>,
}

/// A whole record, still in its packet if it came in one piece.
pub type RecordBytes<'a> = std::borrow::Cow<'a, [u8]>;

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

    /// Whether the next record begins at `offset`.
    #[inline]
    pub fn is_at(&self, offset: u64) -> bool {
        self.received == offset && self.partial.is_empty()
    }

    /// So many bytes of whole records, from where it [is](RecvStream::is_at), have been taken in.
    #[inline]
    pub fn pass(&mut self, len: usize) {
        self.received += len as u64;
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
        self.received - self.acked >= if self.prompt { 1 } else { ACK_EVERY_BYTES }
    }

    /// Acknowledges everything at once from now on.
    pub fn handle_closing(&mut self) {
        self.prompt = true;
    }

    /// The link that carried the last acknowledgement may have lost it.
    pub fn handle_link_changed(&mut self) {
        if self.prompt {
            self.acked = 0;
        }
    }

    pub fn note_acked(&mut self) {
        self.acked = self.received;
    }
}
