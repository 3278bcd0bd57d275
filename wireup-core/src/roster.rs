//! The list of a group's members: one immutable indexed buffer, read in place (I4).
//!
//! ```text
//! epoch u64 | size u32 | offset u32, for each rank | entry, for each rank
//! ```

use bytes::Bytes;

use crate::advert::{Advert, Identity, Incarnation};
use crate::wire::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use crate::{Epoch, Rank};

/// The largest group.
pub const MAX_RANKS: u32 = 1 << 20;
const INDEX_AT: usize = 12;

/// All that others need to know of one rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Who it is, with its addresses for control links.
    pub identity: Identity,
    /// Its addresses for data, if that has a transport of its own.
    pub data: Option<Advert>,
}

impl Entry {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.identity.encode(out);
        out.flag(self.data.is_some());
        self.data.iter().for_each(|advert| advert.encode(out));
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Decoded<Entry> {
        let identity = Identity::decode(reader)?;
        Ok(Entry { identity, data: reader.flag()?.then(|| Advert::decode(reader)).transpose()? })
    }
}

/// A complete roster. There is no way to make one with a rank missing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Roster {
    bytes: Bytes,
    epoch: Epoch,
    size: u32,
}

impl Roster {
    /// The roster of `entries`, one for each rank in order, or `None` if any is not there.
    pub fn seal<'a>(epoch: Epoch, entries: impl ExactSizeIterator<Item = Option<&'a Entry>>) -> Option<Roster> {
        let (size, mut bytes) = (entries.len(), Vec::new());
        bytes.u64(epoch.0).u32(size as u32).resize(INDEX_AT + 4 * size, 0);
        for (rank, entry) in entries.enumerate() {
            let offset = u32::try_from(bytes.len()).ok()?;
            bytes[INDEX_AT + 4 * rank..][..4].copy_from_slice(&offset.to_le_bytes());
            entry?.encode(&mut bytes);
        }
        Some(Roster { bytes: bytes.into(), epoch, size: size as u32 })
    }

    /// Takes a roster that has arrived. An entry is checked when it is read, so this takes the same time at any size.
    pub(crate) fn decode(bytes: Bytes) -> Decoded<Roster> {
        let mut reader = Reader(&bytes);
        let (epoch, size) = (Epoch(reader.u64()?), reader.u32()?);
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Malformed("the roster's size is out of range"));
        }
        reader.take(4 * size as usize)?;
        Ok(Roster { bytes, epoch, size })
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The epoch that the root minted for it.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    fn reader(&self, rank: Rank) -> Option<Reader<'_>> {
        let index = self.bytes.get(INDEX_AT + 4 * Some(rank).filter(|rank| rank.0 < self.size)?.index()..)?;
        self.bytes.get(Reader(index).u32().ok()? as usize..).map(Reader)
    }

    /// The entry of `rank`, unless that is out of range or the root wrote nonsense.
    pub fn entry(&self, rank: Rank) -> Option<Entry> {
        Entry::decode(&mut self.reader(rank)?).ok()
    }

    /// The name of the host of `rank`, unescaped and read in place.
    pub(crate) fn host(&self, rank: Rank) -> Option<&[u8]> {
        let mut reader = self.reader(rank)?;
        let (_incarnation, _pid) = (reader.u64().ok()?, reader.u32().ok()?);
        reader.short(MAX_NAME_BYTES).ok()
    }

    /// The incarnation of `rank`, which is cheaper than its entry.
    pub fn incarnation(&self, rank: Rank) -> Option<Incarnation> {
        self.reader(rank)?.u64().ok().map(Incarnation)
    }
}
