//! What a receive yields.

use smallvec::SmallVec;
use wireup_core::{Buffer, Rank, Tag};

/// A message that has arrived whole.
#[derive(Debug)]
pub struct Message(pub(crate) wireup_core::Message);

impl Message {
    /// The rank that sent it.
    pub fn source(&self) -> Rank {
        // Within a group every message has one.
        self.0.source().unwrap_or_default()
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> Tag {
        self.0.tag()
    }

    /// The header that it was sent with, often empty.
    pub fn header(&self) -> &[u8] {
        self.0.header()
    }

    /// The payload, in the buffer that was posted if one was.
    pub fn payload(&self) -> &Buffer {
        self.0.payload()
    }

    /// The payload's buffer, to keep or to post again.
    pub fn into_payload(self) -> Buffer {
        self.0.into_payload()
    }

    #[inline]
    pub(crate) fn envelope(&self) -> Envelope {
        Envelope::of(self.source(), self.tag(), self.header(), self.payload().total_len())
    }
}

/// All of a message but its payload, from a probe or a receive into the caller's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    source: Rank,
    tag: Tag,
    header: SmallVec<[u8; 24]>,
    len: usize,
}

impl Envelope {
    #[inline]
    pub(crate) fn of(source: Rank, tag: Tag, header: &[u8], len: usize) -> Envelope {
        Envelope {
            source,
            tag,
            header: if header.is_empty() { SmallVec::new() } else { SmallVec::from_slice(header) },
            len,
        }
    }

    /// The length of its payload.
    pub fn payload_bytes(&self) -> usize {
        self.len
    }

    /// The rank that sent it.
    pub fn source(&self) -> Rank {
        self.source
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// The header that it was sent with, often empty.
    pub fn header(&self) -> &[u8] {
        &self.header
    }
}
