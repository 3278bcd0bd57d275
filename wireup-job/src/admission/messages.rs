//! What a running group and a process that comes later say to each other.

use std::collections::BTreeMap;

use bytes::Bytes;
use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader, epoch};
use wireup_core::{Epoch, Error, Rank, RankSet};

use crate::codec::{PutRanks, ReadRanks};
use crate::generations::Lineage;
use crate::generations::messages::MAX_APPLICATION_BYTES;
use crate::roster::{Entry, MAX_RANKS};

const INVITE: u8 = 48;
const HOLD: u8 = 49;
const APPLY: u8 = 50;
const DECLINE: u8 = 51;
const WELCOME: u8 = 52;
/// A welcome is cut into pieces that even a guest may send.
const PIECE_BYTES: usize = 16 << 10;

/// What a newcomer says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Application {
    /// The rank that it was launched with.
    pub claim: Option<Rank>,
    /// As [`transport_terms`] puts it.
    pub transport: String,
    pub entry: Entry,
}

/// What a newcomer's transport must have in common with the members', for people too.
pub(crate) fn transport_terms(info: &wireup_core::transport::TransportInfo) -> String {
    format!("{} with WIREUP_ENCRYPTION={}", info.name, if info.capabilities.is_encrypted { "on" } else { "off" })
}

impl Application {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        self.entry.encode(out.maybe_rank(self.claim).text(&self.transport, MAX_NAME_BYTES));
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Decoded<Application> {
        let reader = &mut Reader(bytes);
        let (claim, transport, entry) = (reader.maybe_rank()?, reader.text(MAX_NAME_BYTES)?, Entry::decode(reader)?);
        let is_sound =
            bytes.len() <= MAX_APPLICATION_BYTES && reader.0.is_empty() && claim.is_none_or(|rank| rank.0 < MAX_RANKS);
        is_sound.then_some(Application { claim, transport, entry }).ok_or(Malformed("an application is out of range"))
    }
}

/// All that a newcomer needs to know of the generation that holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    pub epoch: Epoch,
    pub lineage: Lineage,
    /// How many seats there have been.
    pub seat_count: u32,
    /// By seat, the rank that each member was launched with, and its entry.
    pub members: BTreeMap<Rank, (Rank, Entry)>,
}

impl Welcome {
    /// The messages that carry it.
    pub fn pieces(&self) -> Vec<Vec<u8>> {
        let mut out = Vec::new();
        out.u64(self.epoch.get()).u64(self.lineage.number).ranks(&self.lineage.survivors).u32(self.seat_count);
        out.ranks(&self.members.keys().copied().collect::<RankSet>());
        self.members.values().for_each(|(name, entry)| entry.encode(out.u32(name.0)));
        let pieces = out.chunks(PIECE_BYTES);
        let last = pieces.len() - 1;
        pieces.enumerate().map(|(at, piece)| AdmissionMessage::Welcome(piece, at == last).encode()).collect()
    }

    pub fn decode(bytes: &[u8]) -> Decoded<Welcome> {
        let reader = &mut Reader(bytes);
        let (epoch, lineage) =
            (epoch(reader.u64()?), Lineage { number: reader.u64()?, survivors: reader.ranks(MAX_RANKS)? });
        let seat_count = reader.u32()?;
        if seat_count > MAX_RANKS || !(1..1 << 62).contains(&lineage.number) {
            return Err(Malformed("a welcome is out of range"));
        }
        let seats = reader.ranks(seat_count)?;
        let members = seats.iter().map(|seat| Ok((seat, (Rank(reader.u32()?), Entry::decode(reader)?))));
        Ok(Welcome { epoch, lineage, seat_count, members: members.collect::<Decoded<_>>()? })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AdmissionMessage<'a> {
    /// From a member: the group is running, and takes applications.
    Invite,
    /// From a process that is waiting itself: the group is running, and an invitation will follow.
    Hold,
    Apply(Application),
    Decline(Error),
    /// A piece of a [`Welcome`], and whether it is the last.
    Welcome(&'a [u8], bool),
}

impl AdmissionMessage<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            AdmissionMessage::Invite => out.u8(INVITE),
            AdmissionMessage::Hold => out.u8(HOLD),
            AdmissionMessage::Apply(application) => out.u8(APPLY).raw(&application.encode()),
            AdmissionMessage::Decline(error) => out.u8(DECLINE).error(error),
            AdmissionMessage::Welcome(piece, is_last) => out.u8(WELCOME).flag(*is_last).raw(piece),
        };
        out
    }

    /// Reads a message, unless it is of the rendezvous.
    pub fn decode(bytes: &[u8]) -> Decoded<Option<AdmissionMessage<'_>>> {
        let reader = &mut Reader(bytes);
        Ok(Some(match reader.u8()? {
            INVITE => AdmissionMessage::Invite,
            HOLD => AdmissionMessage::Hold,
            APPLY => AdmissionMessage::Apply(Application::decode(reader.0)?),
            DECLINE => AdmissionMessage::Decline(reader.error(MAX_RANKS)?),
            WELCOME => reader.flag().map(|is_last| AdmissionMessage::Welcome(reader.0, is_last))?,
            _ => return Ok(None),
        }))
    }
}
