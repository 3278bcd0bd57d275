//! What posted operations give back.

use smallvec::SmallVec;

use crate::arena::Key;
use crate::{Buffer, Error, Payload, Rank, Tag};

pub(crate) type Header = SmallVec<[u8; 24]>;

/// Names a posted send or receive until its completion has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub(crate) Key);

/// A message that has arrived whole.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Message {
    pub(crate) source: Option<Rank>,
    pub(crate) tag: Tag,
    pub(crate) header: Header,
    pub(crate) payload: Buffer,
}

impl Message {
    /// The rank that sent it, for `wireup-group`. There is none outside a group.
    #[doc(hidden)]
    pub fn source(&self) -> Option<Rank> {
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

    /// The payload, in the buffer that was posted if one was.
    pub fn payload(&self) -> &Buffer {
        &self.payload
    }

    /// The payload's buffer, to keep or to post again.
    pub fn into_payload(self) -> Buffer {
        self.payload
    }
}

/// How a posted operation ended. Whatever memory it took comes back here (I5).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Completion {
    /// The message needs nothing more from this end, unless a link fails under it.
    Sent(Payload),
    /// A message has arrived.
    Received(Message),
    /// A send failed or was cancelled.
    SendFailed(Error, Payload),
    /// A receive failed or was cancelled. What the buffer holds is unspecified.
    RecvFailed(Error, Option<Buffer>),
}
