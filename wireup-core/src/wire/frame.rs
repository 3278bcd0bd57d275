//! What crosses a proven link. A packet holds [`Frame`]s; the stream that they carry holds [`Record`]s.
//!
//! A frame concerns one link and is lost with it. A record belongs to the connection, and is sent again until it is
//! acknowledged.

use crate::types::ids::{Context, Lane, Tag, Topic};
use crate::wire::advert::Advert;
use crate::wire::codec::{Decoded, Malformed, Put, Reader};
use crate::wire::handshake::{Proof, REFUSAL, Refusal};

/// The longest header that a message may have.
pub const MAX_HEADER_BYTES: usize = 256;
/// The largest payload that may travel without waiting for a receive. A larger one is announced, and moves once a
/// receive matches it.
///
/// It is a guide to speed, and may change. A program must not count on any posted send completing before its receive.
pub const EAGER_BYTES: usize = 32 << 10;
/// A record's kind and length.
pub const RECORD_PREFIX_BYTES: usize = 5;
/// The longest record other than [`Record::Control`].
pub const MAX_RECORD_BYTES: usize = EAGER_BYTES + MAX_HEADER_BYTES + 32;
/// A [`Frame::Stream`] without its bytes.
pub const STREAM_PREFIX_BYTES: usize = 17;

const STREAM: u8 = 4;
const EAGER: u8 = 1;
/// Is set in a lane's byte if a context follows. Context 0 is left out.
const HAS_CONTEXT: u8 = 0x80;

#[inline]
fn lane_of(byte: u8) -> Decoded<Lane> {
    Lane::ALL.get(usize::from(byte)).copied().ok_or(Malformed("a lane is unknown"))
}

#[inline]
fn put_topic(out: &mut Vec<u8>, topic: Topic) -> &mut Vec<u8> {
    match topic.context.0 {
        0 => out.u8(topic.lane as u8).u64(topic.tag.0),
        context => out.u8(topic.lane as u8 | HAS_CONTEXT).u64(context).u64(topic.tag.0),
    }
}

#[inline(always)]
fn read_topic(reader: &mut Reader<'_>) -> Decoded<Topic> {
    let byte = reader.u8()?;
    let context = Context(if byte & HAS_CONTEXT == 0 { 0 } else { reader.u64()? });
    Ok(Topic { lane: lane_of(byte & !HAS_CONTEXT)?, context, tag: Tag(reader.u64()?) })
}

/// Asks for part of an announced message, as a bulk with this label on this link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pull {
    pub label: u64,
    pub offer: u64,
    pub offset: u64,
    pub len: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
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
    /// A [`Frame::Stream`] without its bytes.
    #[inline]
    pub fn stream_prefix(acked: u64, offset: u64) -> [u8; STREAM_PREFIX_BYTES] {
        let mut prefix = [STREAM; STREAM_PREFIX_BYTES];
        prefix[1..9].copy_from_slice(&acked.to_le_bytes());
        prefix[9..].copy_from_slice(&offset.to_le_bytes());
        prefix
    }

    /// The fields of a packet that is one [`Frame::Stream`].
    #[inline]
    pub fn lone_stream(packet: &'a [u8]) -> Option<(u64, u64, &'a [u8])> {
        let (prefix, bytes) = packet.split_first_chunk::<STREAM_PREFIX_BYTES>().filter(|it| it.0[0] == STREAM)?;
        let word = |at: usize| prefix[at..].first_chunk().map(|word| u64::from_le_bytes(*word));
        Some((word(1)?, word(9)?, bytes))
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Frame::Refusal(refusal) => out.raw(&refusal.encode()),
            Frame::Confirm(proof) => out.u8(3).raw(proof),
            Frame::Stream { acked, offset, bytes } => out.raw(&Frame::stream_prefix(*acked, *offset)).raw(bytes),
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
            STREAM => Frame::Stream { acked: reader.u64()?, offset: reader.u64()?, bytes: reader.rest() },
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
pub enum Record<'a> {
    /// A whole small message.
    Eager { topic: Topic, header: &'a [u8], payload: &'a [u8] },
    /// Announces a message. Offers are numbered from 0 in the order of the stream.
    Offer { topic: Topic, header: &'a [u8], len: u64 },
    /// Ends an offer: it has all arrived, or the receiver is closing and will not take it.
    Settled { offer: u64, taken: bool },
    /// Raises the total cost of the messages that may be sent on a lane, or says that the budget is `spent`.
    Credit { lane: Lane, limit: u64, spent: bool },
    /// The limit that the sender would need for all that it has queued.
    Blocked { lane: Lane, wanted: u64 },
    /// A message of the rendezvous or the control links.
    Control(&'a [u8]),
    /// The last record. Its sender takes nothing more.
    Close,
    /// Its sender is about to close, and wants all that it has sent acknowledged at once.
    Closing,
    /// Its sender's addresses have changed, and these are all of them (I3).
    Advert(Box<Advert>),
    /// Takes an offer back, not all of which has been sent. No more pulls of it are answered.
    Withdrawn { offer: u64 },
}

/// The topic, header and payload of a [`Record::Eager`].
pub type Eager<'a> = (Topic, &'a [u8], &'a [u8]);

impl<'a> Record<'a> {
    /// Encodes a [`Record::Eager`], with as few appends as can be.
    #[inline(always)]
    pub fn encode_eager(out: &mut Vec<u8>, topic: Topic, header: &[u8], payload: &[u8]) {
        let start = |prefix_len: usize, lane: u8| {
            let len = (prefix_len + header.len() + payload.len()) as u128;
            len | u128::from(EAGER) << 32 | u128::from(lane) << 40
        };
        let (lane, tag, header_len) = (topic.lane as u8, u128::from(topic.tag.0), header.len() as u128);
        if topic.context.0 == 0 {
            out.raw(&(start(16, lane) | tag << 48 | header_len << 112).to_le_bytes());
        } else {
            out.raw(&(start(24, lane | HAS_CONTEXT) | u128::from(topic.context.0) << 48 | tag << 112).to_le_bytes());
            out.u64((tag >> 16 | header_len << 48) as u64);
        }
        if !header.is_empty() {
            out.raw(header);
        }
        if !payload.is_empty() {
            out.raw(payload);
        }
    }

    /// The record that `bytes` begins, if it is a whole and sound [`Record::Eager`], and what follows it.
    #[inline(always)]
    pub fn split_eager(bytes: &'a [u8]) -> Option<(Eager<'a>, &'a [u8])> {
        let &[a, b, c, d, EAGER] = bytes.first_chunk()? else { return None };
        let (record, rest) = bytes.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?;
        let reader = &mut Reader(record.get(RECORD_PREFIX_BYTES..).filter(|_| record.len() <= MAX_RECORD_BYTES)?);
        Some(((read_topic(reader).ok()?, reader.short(MAX_HEADER_BYTES).ok()?, reader.rest()), rest))
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.u32(0);
        match *self {
            Record::Eager { topic, header, payload } => put_topic(out.u8(EAGER), topic).short(header).raw(payload),
            Record::Offer { topic, header, len } => put_topic(out.u8(2), topic).short(header).u64(len),
            Record::Settled { offer, taken } => out.u8(3).u64(offer).flag(taken),
            Record::Credit { lane, limit, spent } => out.u8(4).u8(lane as u8).u64(limit).flag(spent),
            Record::Blocked { lane, wanted } => out.u8(5).u8(lane as u8).u64(wanted),
            Record::Control(bytes) => out.u8(6).raw(bytes),
            Record::Close => out.u8(7),
            Record::Closing => out.u8(8),
            Record::Withdrawn { offer } => out.u8(10).u64(offer),
            Record::Advert(ref advert) => {
                advert.encode(out.u8(9));
                &mut *out
            }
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
            kind @ (EAGER | 2) => {
                let (topic, header) = (read_topic(reader)?, reader.short(MAX_HEADER_BYTES)?);
                match kind {
                    EAGER => Record::Eager { topic, header, payload: reader.rest() },
                    _ => Record::Offer { topic, header, len: reader.u64()? },
                }
            }
            3 => Record::Settled { offer: reader.u64()?, taken: reader.flag()? },
            4 => Record::Credit { lane: lane_of(reader.u8()?)?, limit: reader.u64()?, spent: reader.flag()? },
            5 => Record::Blocked { lane: lane_of(reader.u8()?)?, wanted: reader.u64()? },
            6 => Record::Control(reader.rest()),
            7 => Record::Close,
            8 => Record::Closing,
            10 => Record::Withdrawn { offer: reader.u64()? },
            9 => Record::Advert(Box::new(Advert::decode(reader)?)),
            _ => return Err(Malformed("a record is of no known kind")),
        })
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn the_quick_forms_of_an_eager_record_agree_with_the_plain_ones(
        (lane, context, tag) in (0..2usize, proptest::prop_oneof![0..1u64, 0..u64::MAX], 0..u64::MAX),
        (header_len, len, damage) in (0..=MAX_HEADER_BYTES, 0..40usize, (0..30usize, 0..=255u8)),
    ) {
        let topic = Topic { lane: Lane::ALL[lane], context: Context(context), tag: Tag(tag) };
        let (header, payload, mut quick, mut plain) = (&vec![1; header_len], &vec![2; len], Vec::new(), Vec::new());
        Record::encode_eager(&mut quick, topic, header, payload);
        Record::Eager { topic, header, payload }.encode(&mut plain);
        assert_eq!(quick, plain);
        assert_eq!(Record::split_eager(&quick), Some(((topic, &header[..], &payload[..]), &[][..])));
        quick[damage.0 % plain.len()] ^= damage.1;
        if let Some(((topic, header, payload), rest)) = Record::split_eager(&quick) {
            let whole = &quick[..quick.len() - rest.len()];
            assert_eq!(Record::measure(&quick, 0), Ok(Some(whole.len())));
            assert_eq!(Record::decode(whole), Ok(Record::Eager { topic, header, payload }));
        }
    }
}
