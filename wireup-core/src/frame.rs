//! What crosses a proven link. A packet holds [`Frame`]s; the stream that they carry holds [`Record`]s.
//!
//! A frame concerns one link and is lost with it. A record belongs to the connection, and is sent again until it is
//! acknowledged.

use crate::Tag;
use crate::handshake::{Proof, REFUSAL, Refusal};
use crate::wire::{Decoded, Malformed, Put, Reader};

/// The longest header that a message may have.
pub const MAX_HEADER_BYTES: usize = 256;
/// The largest payload that may travel without waiting for a receive. A larger one is announced, and moves once a
/// receive matches it.
///
/// It is a guide to speed, and may change. A program must not count on any posted send completing before its receive.
pub const EAGER_BYTES: usize = 32 << 10;
/// A record's kind and length.
pub(crate) const RECORD_PREFIX_BYTES: usize = 5;
/// The longest record other than [`Record::Control`].
pub(crate) const MAX_RECORD_BYTES: usize = EAGER_BYTES + MAX_HEADER_BYTES + 32;
/// A [`Frame::Stream`] without its bytes.
pub(crate) const STREAM_PREFIX_BYTES: usize = 17;

/// Kinds of traffic that never wait behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// The application's messages.
    User,
    /// The steps of barriers, broadcasts and allgathers.
    Collective,
}

impl Lane {
    pub(crate) const ALL: [Lane; 2] = [Lane::User, Lane::Collective];

    #[inline]
    fn decode(reader: &mut Reader<'_>) -> Decoded<Lane> {
        Lane::ALL.get(usize::from(reader.u8()?)).copied().ok_or(Malformed("a lane is unknown"))
    }
}

/// Asks for part of an announced message, as a bulk with this label on this link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pull {
    pub label: u64,
    pub offer: u64,
    pub offset: u64,
    pub len: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// From an acceptor that closed between its welcome and the confirmation.
    Refusal(Refusal),
    Confirm(Proof),
    /// Takes up the rest of its packet. With no bytes it is only an acknowledgement.
    Stream {
        acked: u64,
        offset: u64,
        bytes: &'a [u8],
    },
    Ping(u64),
    Pong(u64),
    Pull(Pull),
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Frame::Refusal(refusal) => out.raw(&refusal.encode()),
            Frame::Confirm(proof) => out.u8(3).raw(proof),
            Frame::Stream { acked, offset, bytes } => out.u8(4).u64(*acked).u64(*offset).raw(bytes),
            Frame::Ping(stamp) => out.u8(5).u64(*stamp),
            Frame::Pong(stamp) => out.u8(6).u64(*stamp),
            Frame::Pull(pull) => out.u8(7).u64(pull.label).u64(pull.offer).u64(pull.offset).u32(pull.len),
        };
    }

    #[inline]
    pub fn decode(reader: &mut Reader<'a>) -> Decoded<Frame<'a>> {
        Ok(match reader.u8()? {
            REFUSAL => Frame::Refusal(Refusal::decode(reader)?),
            3 => Frame::Confirm(reader.array()?),
            4 => Frame::Stream { acked: reader.u64()?, offset: reader.u64()?, bytes: reader.rest() },
            5 => Frame::Ping(reader.u64()?),
            6 => Frame::Pong(reader.u64()?),
            7 => Frame::Pull(Pull {
                label: reader.u64()?,
                offer: reader.u64()?,
                offset: reader.u64()?,
                len: reader.u32()?,
            }),
            _ => return Err(Malformed("a frame is of no known kind")),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// A whole small message.
    Eager { lane: Lane, tag: Tag, header: &'a [u8], payload: &'a [u8] },
    /// Announces a message. Offers are numbered from 0 in the order of the stream.
    Offer { lane: Lane, tag: Tag, header: &'a [u8], len: u64 },
    /// Ends an offer: it has all arrived, or the receiver is closing and will not take it.
    Settled { offer: u64, taken: bool },
    /// Raises the total cost of the messages that may be sent on a lane.
    Credit { lane: Lane, limit: u64 },
    /// The limit that the sender would need for all that it has queued.
    Blocked { lane: Lane, wanted: u64 },
    /// A message of the rendezvous or the control links.
    Control(&'a [u8]),
    /// The last record. Its sender takes nothing more.
    Close,
}

impl<'a> Record<'a> {
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.u32(0);
        match *self {
            Record::Eager { lane, tag, header, payload } => {
                out.u8(1).u8(lane as u8).u64(tag.0).short(header).raw(payload)
            }
            Record::Offer { lane, tag, header, len } => out.u8(2).u8(lane as u8).u64(tag.0).short(header).u64(len),
            Record::Settled { offer, taken } => out.u8(3).u64(offer).flag(taken),
            Record::Credit { lane, limit } => out.u8(4).u8(lane as u8).u64(limit),
            Record::Blocked { lane, wanted } => out.u8(5).u8(lane as u8).u64(wanted),
            Record::Control(bytes) => out.u8(6).raw(bytes),
            Record::Close => out.u8(7),
        };
        let len = (out.len() - start) as u32;
        out[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// The whole length of the record that `bytes` begins, once its prefix is there.
    #[inline]
    pub fn measure(bytes: &[u8], max_control_bytes: usize) -> Decoded<Option<usize>> {
        let Some(&[a, b, c, d, kind]) = bytes.first_chunk() else { return Ok(None) };
        let most = if kind == 6 { max_control_bytes } else { MAX_RECORD_BYTES };
        match u32::from_le_bytes([a, b, c, d]) as usize {
            len if (RECORD_PREFIX_BYTES..=most).contains(&len) => Ok(Some(len)),
            _ => Err(Malformed("a record's length is out of range")),
        }
    }

    /// Reads one whole record.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Decoded<Record<'a>> {
        let reader = &mut Reader(bytes);
        reader.u32()?;
        Ok(match reader.u8()? {
            kind @ (1 | 2) => {
                let (lane, tag, header) = (Lane::decode(reader)?, Tag(reader.u64()?), reader.short(MAX_HEADER_BYTES)?);
                match kind {
                    1 => Record::Eager { lane, tag, header, payload: reader.rest() },
                    _ => Record::Offer { lane, tag, header, len: reader.u64()? },
                }
            }
            3 => Record::Settled { offer: reader.u64()?, taken: reader.flag()? },
            4 => Record::Credit { lane: Lane::decode(reader)?, limit: reader.u64()? },
            5 => Record::Blocked { lane: Lane::decode(reader)?, wanted: reader.u64()? },
            6 => Record::Control(reader.rest()),
            7 => Record::Close,
            _ => return Err(Malformed("a record is of no known kind")),
        })
    }
}
