//! What posted operations give back.

use smallvec::SmallVec;

use super::ids::Source;
use crate::{Buffer, ConnectionId, Error, Payload, Rank, Tag};

pub(crate) type Header = SmallVec<[u8; 24]>;

/// Where a message has come from, as this crate knows it or as a group does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Sender {
    Source(Source),
    Rank(Rank),
}

/// A message that has arrived whole.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Message {
    sender: Sender,
    pub(crate) tag: Tag,
    pub(crate) header: Header,
    pub(crate) payload: Buffer,
}

impl Message {
    #[inline]
    pub(crate) fn new(source: Source, tag: Tag, header: Header, payload: Buffer) -> Message {
        Message { sender: Sender::Source(source), tag, header, payload }
    }

    /// Where it has come from, until [`set_source`](Message::set_source) has been called.
    #[doc(hidden)]
    #[inline]
    pub fn origin(&self) -> Option<Source> {
        if let Sender::Source(source) = self.sender { Some(source) } else { None }
    }

    /// Says which rank sent it, for `wireup-job`.
    #[doc(hidden)]
    #[inline]
    pub fn set_source(&mut self, source: Option<Rank>) {
        self.sender = source.map_or(self.sender, Sender::Rank);
    }

    /// The rank that sent it, for `wireup-group`. There is none outside a group.
    #[doc(hidden)]
    pub fn source(&self) -> Option<Rank> {
        if let Sender::Rank(rank) = self.sender { Some(rank) } else { None }
    }

    /// The connection that it came by. Every message of an [`Endpoint`](crate::Endpoint) has one.
    pub fn connection(&self) -> Option<ConnectionId> {
        self.origin()?.connection()
    }

    pub(crate) fn envelope(&self) -> Option<Envelope> {
        Some(Envelope::new(self.origin()?, self.tag, self.header.clone(), self.payload.total_len()))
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

/// All of a message but its payload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Envelope {
    source: Source,
    tag: Tag,
    header: Header,
    len: usize,
}

impl Envelope {
    pub(crate) fn new(source: Source, tag: Tag, header: Header, len: usize) -> Envelope {
        Envelope { source, tag, header, len }
    }

    /// Where it comes from, for `wireup-job`.
    #[doc(hidden)]
    pub fn origin(&self) -> Source {
        self.source
    }

    /// The connection that it comes by. Every message of an [`Endpoint`](crate::Endpoint) has one.
    pub fn connection(&self) -> Option<ConnectionId> {
        self.source.connection()
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// The header that it was sent with, often empty.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The length of its payload.
    pub fn payload_bytes(&self) -> usize {
        self.len
    }
}
