//! What joiners, their parents in the tree and the root say to each other.

use bytes::Bytes;

use crate::codec::{PutRanks, ReadRanks};
use crate::roster::{Entry, MAX_RANKS, Page};
use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use wireup_core::internal::{Identity, Incarnation};
use wireup_core::{Error, Rank, RankSet};

/// The most seats in one report, which keeps it within what a guest may send.
pub(super) const MAX_REPORTED: usize = 4096;
/// The most runs of missing ranks that travel down the tree.
pub(super) const MAX_MISSING_RUNS: usize = 1024;

/// The most processes that one speaks for.
pub(super) const MAX_WARDS: usize = 127;

/// What a process claims, with all of its addresses, in one message (I4).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Claim {
    /// Its rank, or `None` to be given one.
    pub rank: Option<Rank>,
    /// The size of the group.
    pub size: u32,
    /// Where the size came from, for people.
    pub size_origin: String,
    /// The name of the transport for data.
    pub transport: String,
    /// Where that came from, for people.
    pub transport_origin: String,
    /// Whether it encrypts.
    pub is_encrypted: bool,
    /// What goes into the roster.
    pub entry: Entry,
}

impl Claim {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.maybe_rank(self.rank).u32(self.size);
        for text in [&self.size_origin, &self.transport, &self.transport_origin] {
            out.text(text, MAX_NAME_BYTES);
        }
        self.entry.encode(out.flag(self.is_encrypted));
    }

    fn decode(reader: &mut Reader<'_>) -> Decoded<Claim> {
        let (rank, size) = (reader.maybe_rank()?, reader.u32()?);
        let mut text = || reader.text(MAX_NAME_BYTES);
        let (size_origin, transport, transport_origin) = (text()?, text()?, text()?);
        if size > MAX_RANKS || rank.is_some_and(|rank| rank.0 >= size) {
            return Err(Malformed("a rank is out of range"));
        }
        let (is_encrypted, entry) = (reader.flag()?, Entry::decode(reader)?);
        Ok(Claim { rank, size, size_origin, transport, transport_origin, is_encrypted, entry })
    }
}

/// Reads the rest of a message, which has one item for each of a speaker's wards.
fn each_ward<T>(reader: &mut Reader<'_>, read: impl Fn(&mut Reader<'_>) -> Decoded<T>) -> Decoded<Vec<T>> {
    let items =
        std::iter::from_fn(|| (!reader.0.is_empty()).then(|| read(reader))).take(MAX_WARDS).collect::<Decoded<_>>()?;
    if reader.0.is_empty() { Ok(items) } else { Err(Malformed("it speaks for too many")) }
}

/// Numbers each placing of a rank, so that news of an earlier one can be told from news of the last.
pub(crate) type Ticket = u32;
/// A speaker's ward always has this one: it gets only a seat that nobody has had.
pub(super) const FIRST_TICKET: Ticket = 1;

/// What a parent knows of a child. Within one ticket it only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Presence {
    /// The root has told it where to attach.
    Placed,
    Attached,
    /// It left, because its own deadline passed.
    GaveUp,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Message {
    /// To the root. `avoid` is a parent that did not work.
    Join {
        claim: Box<Claim>,
        avoid: Option<Rank>,
        wards: Vec<Claim>,
    },
    /// To a speaker, which is to take the claim to the root.
    Entrust(Box<Claim>),
    /// To the root, from a speaker that has its own seat already.
    Wards {
        speaker: Rank,
        incarnation: Incarnation,
        wards: Vec<Claim>,
    },
    /// From the root: the rank of each ward, or none if it has to come itself.
    Seated {
        speaker: Rank,
        ranks: Vec<Option<Rank>>,
    },
    /// From a speaker: stay.
    Kept {
        rank: Rank,
        speaker: Rank,
    },
    /// From the root: attach to `parent`, or stay.
    Placed {
        rank: Rank,
        ticket: Ticket,
        parent: Option<(Rank, Identity)>,
    },
    Attach {
        rank: Rank,
        ticket: Ticket,
    },
    /// Up the tree.
    Report(Vec<(Rank, Ticket, Presence)>),
    /// Down the tree: who is still missing.
    Progress(RankSet),
    /// Down the tree, with the error that names the missing ranks if the roster is partial.
    Roster(Page, Option<Error>),
    Fail(Error),
    /// Up the tree: a rank that would take a partial roster has reached its deadline.
    Hurry,
    /// Down the tree: what the root lacks in order to let the others in, or that it no longer lacks anything.
    Hindered(Option<String>),
}

impl Message {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        match self {
            Message::Join { claim, avoid, wards } => {
                claim.encode(out.u8(1).maybe_rank(*avoid));
                wards.iter().for_each(|ward| ward.encode(&mut out));
            }
            Message::Entrust(claim) => claim.encode(out.u8(9)),
            Message::Wards { speaker, incarnation, wards } => {
                out.u8(10).u32(speaker.0).u64(incarnation.0);
                wards.iter().for_each(|ward| ward.encode(&mut out));
            }
            Message::Seated { speaker, ranks } => {
                out.u8(11).u32(speaker.0);
                ranks.iter().for_each(|&rank| _ = out.maybe_rank(rank));
            }
            Message::Kept { rank, speaker } => drop(out.u8(14).u32(rank.0).u32(speaker.0)),
            Message::Placed { rank, ticket, parent } => {
                out.u8(2).u32(rank.0).u32(*ticket).maybe_rank(parent.as_ref().map(|parent| parent.0));
                parent.iter().for_each(|parent| parent.1.encode(&mut out));
            }
            Message::Attach { rank, ticket } => drop(out.u8(3).u32(rank.0).u32(*ticket)),
            Message::Report(seats) => {
                out.u8(4);
                for &(rank, ticket, presence) in seats {
                    out.u32(rank.0).u32(ticket).u8(presence as u8);
                }
            }
            Message::Progress(missing) => drop(out.u8(5).first_runs(missing, MAX_MISSING_RUNS)),
            Message::Roster(page, None) => drop(out.u8(6).raw(&page.bytes)),
            Message::Roster(page, Some(error)) => drop(out.u8(12).error(error).raw(&page.bytes)),
            Message::Hurry => drop(out.u8(13)),
            Message::Fail(error) => drop(out.u8(7).error(error)),
            Message::Hindered(what) => drop(out.u8(8).text(what.as_deref().unwrap_or_default(), MAX_NAME_BYTES)),
        }
        out.into()
    }

    /// Reads a message in a group of `size`.
    pub fn decode(bytes: &Bytes, size: u32) -> Decoded<Message> {
        let reader = &mut Reader(bytes);
        let rank = |reader: &mut Reader<'_>| match reader.u32()? {
            rank if rank < size => Ok(Rank(rank)),
            _ => Err(Malformed("a rank is out of range")),
        };
        Ok(match reader.u8()? {
            1 => {
                let (avoid, claim) = (reader.maybe_rank()?, Box::new(Claim::decode(reader)?));
                Message::Join { claim, avoid, wards: each_ward(reader, Claim::decode)? }
            }
            9 => Message::Entrust(Box::new(Claim::decode(reader)?)),
            10 => {
                let (speaker, incarnation) = (rank(reader)?, Incarnation(reader.u64()?));
                Message::Wards { speaker, incarnation, wards: each_ward(reader, Claim::decode)? }
            }
            11 => {
                let seat = |reader: &mut Reader<'_>| Ok(reader.maybe_rank()?.filter(|rank| rank.0 < size));
                Message::Seated { speaker: rank(reader)?, ranks: each_ward(reader, seat)? }
            }
            14 => Message::Kept { rank: rank(reader)?, speaker: rank(reader)? },
            2 => {
                let (rank, ticket, parent) = (rank(reader)?, reader.u32()?, reader.maybe_rank()?);
                let parent =
                    parent.filter(|parent| parent.0 < size).map(|parent| Ok((parent, Identity::decode(reader)?)));
                Message::Placed { rank, ticket, parent: parent.transpose()? }
            }
            3 => Message::Attach { rank: rank(reader)?, ticket: reader.u32()? },
            4 => {
                let mut seats = Vec::new();
                while !reader.0.is_empty() {
                    let (rank, ticket, code) = (rank(reader)?, reader.u32()?, reader.u8()?);
                    let known = [Presence::Attached, Presence::GaveUp, Presence::Lost];
                    let presence = known.into_iter().find(|&presence| presence as u8 == code);
                    seats.push((rank, ticket, presence.ok_or(Malformed("a report is of no known kind"))?));
                }
                Message::Report(seats)
            }
            5 => Message::Progress(reader.ranks(size)?),
            6 => Message::Roster(Page::decode(bytes.slice(1..))?, None),
            // Ranks that disagree on the size can blame a rank beyond ours.
            7 => Message::Fail(reader.error(MAX_RANKS)?),
            12 => {
                let error = reader.error(size)?;
                Message::Roster(Page::decode(bytes.slice(bytes.len() - reader.0.len()..))?, Some(error))
            }
            13 => Message::Hurry,
            8 => Message::Hindered(Some(reader.text(MAX_NAME_BYTES)?).filter(|what| !what.is_empty())),
            _ => return Err(Malformed("a message of the rendezvous is of no known kind")),
        })
    }
}
