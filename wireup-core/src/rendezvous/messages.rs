//! What joiners, their parents in the tree and the root say to each other.

use bytes::Bytes;

use crate::advert::Identity;
use crate::roster::{Entry, MAX_RANKS, Roster};
use crate::wire::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use crate::{Error, Rank, RankSet};

/// The most seats in one report, which keeps it within what a guest may send.
pub(super) const MAX_REPORTED: usize = 4096;
/// The most runs of missing ranks that travel down the tree.
pub(super) const MAX_MISSING_RUNS: usize = 1024;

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
    /// What goes into the roster.
    pub entry: Entry,
}

/// Numbers each placing of a rank, so that news of an earlier one can be told from news of the last.
pub(super) type Ticket = u32;

/// What a parent knows of a child. Within one ticket it only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Presence {
    /// The root has told it where to attach.
    Placed,
    Attached,
    /// It left, because its own deadline passed.
    GaveUp,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Message {
    /// To the root. `avoid` is a parent that did not work.
    Join {
        claim: Box<Claim>,
        avoid: Option<Rank>,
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
    Roster(Roster),
    Fail(Error),
}

impl Message {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        match self {
            Message::Join { claim, avoid } => {
                out.u8(1).maybe_rank(claim.rank).u32(claim.size).maybe_rank(*avoid);
                for text in [&claim.size_origin, &claim.transport, &claim.transport_origin] {
                    out.text(text, MAX_NAME_BYTES);
                }
                claim.entry.encode(&mut out);
            }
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
            Message::Roster(roster) => drop(out.u8(6).raw(roster.bytes())),
            Message::Fail(error) => drop(out.u8(7).error(error)),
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
                let (rank, size, avoid) = (reader.maybe_rank()?, reader.u32()?, reader.maybe_rank()?);
                let mut text = || reader.text(MAX_NAME_BYTES);
                let (size_origin, transport, transport_origin) = (text()?, text()?, text()?);
                if size > MAX_RANKS || rank.is_some_and(|rank| rank.0 >= size) {
                    return Err(Malformed("a rank is out of range"));
                }
                let entry = Entry::decode(reader)?;
                Message::Join {
                    claim: Box::new(Claim { rank, size, size_origin, transport, transport_origin, entry }),
                    avoid,
                }
            }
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
            6 => Message::Roster(Roster::decode(bytes.slice(1..))?),
            // Ranks that disagree on the size can blame a rank beyond ours.
            7 => Message::Fail(reader.error(MAX_RANKS)?),
            _ => return Err(Malformed("a message of the rendezvous is of no known kind")),
        })
    }
}
