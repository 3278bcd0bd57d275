//! The list of a group's members: immutable indexed pages, each read in place in the message that brought it (I4).
//!
//! ```text
//! epoch u64 | size u32 | page bits u8 | page number u16 | offset u32, for each rank | entry, for each rank
//! ```

use std::sync::Arc;

use bytes::Bytes;

use wireup_core::internal::{Advert, Identity, Incarnation};
use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use wireup_core::{Epoch, Error, Rank};

/// The largest group.
pub const MAX_RANKS: u32 = 1 << 20;
/// A page of 4,096 ranks has some 400 KB, which a parent passes on while the next is still coming.
pub const PAGE_BITS: u8 = 12;
const MAX_ROSTER_BYTES: usize = 512 << 20;
const INDEX_AT: usize = 15;
/// The offset of a rank that has no entry.
const ABSENT: u32 = u32::MAX;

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

/// What all the pages of one roster say alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Heading {
    epoch: Epoch,
    size: u32,
    /// A page lists two to the power of this many ranks.
    page_bits: u8,
}

impl Heading {
    fn pages(self) -> usize {
        self.size.div_ceil(1 << self.page_bits) as usize
    }
}

/// A part of a roster, which travels and is read by itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Page {
    heading: Heading,
    number: usize,
    pub bytes: Bytes,
}

impl Page {
    /// Takes a page that has arrived. An entry is checked when it is read, so this takes the same time at any size.
    pub fn decode(bytes: Bytes) -> Decoded<Page> {
        let mut reader = Reader(&bytes);
        let (epoch, size) = (wireup_core::internal::epoch(reader.u64()?), reader.u32()?);
        let (heading, number) = (Heading { epoch, size, page_bits: reader.u8()? }, usize::from(reader.u16()?));
        let is_in_range = (1..=MAX_RANKS).contains(&size) && u32::from(heading.page_bits) <= MAX_RANKS.ilog2();
        if !is_in_range || number >= heading.pages() {
            return Err(Malformed("the roster's size is out of range"));
        }
        reader.take(4 * (size as usize - (number << heading.page_bits)).min(1 << heading.page_bits))?;
        Ok(Page { heading, number, bytes })
    }
}

/// The pages that have arrived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Binder {
    heading: Option<Heading>,
    pages: Vec<Bytes>,
    bytes: usize,
}

impl Binder {
    /// Gives the number of `page` if it is the next. A new parent starts from the first again, and a new root's first
    /// page replaces all of the last one's.
    pub fn add(&mut self, page: Page) -> Option<usize> {
        if page.number == 0 && self.heading != Some(page.heading) {
            *self = Binder { heading: Some(page.heading), ..Binder::default() };
        }
        let is_next = self.heading == Some(page.heading) && page.number == self.pages.len();
        (is_next && self.bytes + page.bytes.len() <= MAX_ROSTER_BYTES).then(|| {
            self.bytes += page.bytes.len();
            self.pages.push(page.bytes);
            page.number
        })
    }

    /// The roster, once it is whole.
    pub fn take(&mut self, shortfall: Option<Error>) -> Option<Roster> {
        let heading = self.heading.filter(|heading| heading.pages() == self.pages.len())?;
        Some(Roster { pages: std::mem::take(self).pages.into(), heading, shortfall })
    }
}

/// A roster. It is complete, unless it bears the error that says who is missing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Roster {
    pages: Arc<[Bytes]>,
    heading: Heading,
    shortfall: Option<Error>,
}

impl Roster {
    /// The roster of `entries`, one for each rank in order, or `None` if any is not there.
    pub fn seal<'a>(epoch: Epoch, entries: impl ExactSizeIterator<Item = Option<&'a Entry>>) -> Option<Roster> {
        Roster::seal_with(epoch, PAGE_BITS, entries, None)
    }

    /// With a `shortfall`, entries may be lacking.
    pub(crate) fn seal_with<'a>(
        epoch: Epoch,
        page_bits: u8,
        mut entries: impl ExactSizeIterator<Item = Option<&'a Entry>>,
        shortfall: Option<Error>,
    ) -> Option<Roster> {
        let heading = Heading { epoch, size: entries.len() as u32, page_bits };
        let page = |number: usize| {
            let (count, mut bytes) = (entries.len().min(1 << page_bits), Vec::new());
            bytes.u64(epoch.get()).u32(heading.size).u8(page_bits).u16(u16::try_from(number).ok()?);
            bytes.resize(INDEX_AT + 4 * count, 0);
            for (index, entry) in entries.by_ref().take(count).enumerate() {
                let offset = match entry {
                    Some(_) => u32::try_from(bytes.len()).ok()?,
                    None => shortfall.as_ref().map(|_| ABSENT)?,
                };
                bytes[INDEX_AT + 4 * index..][..4].copy_from_slice(&offset.to_le_bytes());
                entry.iter().for_each(|entry| entry.encode(&mut bytes));
            }
            Some(Bytes::from(bytes))
        };
        let pages = (0..heading.pages()).map(page).collect::<Option<_>>()?;
        Some(Roster { pages, heading, shortfall })
    }

    /// Who did not join, if it holds only the ranks that did.
    pub fn shortfall(&self) -> Option<&Error> {
        self.shortfall.as_ref()
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = Page> {
        self.pages.iter().enumerate().map(|(number, bytes)| Page {
            heading: self.heading,
            number,
            bytes: bytes.clone(),
        })
    }

    /// The epoch that the root minted for it.
    pub fn epoch(&self) -> Epoch {
        self.heading.epoch
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.heading.size
    }

    fn reader(&self, rank: Rank) -> Option<Reader<'_>> {
        let (rank, bits) = (Some(rank).filter(|rank| rank.0 < self.heading.size)?.index(), self.heading.page_bits);
        let page = self.pages.get(rank >> bits)?;
        let index = page.get(INDEX_AT + 4 * (rank & ((1 << bits) - 1))..)?;
        page.get(Reader(index).u32().ok()? as usize..).map(Reader)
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

    /// The [network stack](Advert::network) of `rank`, read in place.
    pub(crate) fn network(&self, rank: Rank) -> Option<u64> {
        let mut reader = self.reader(rank)?;
        let (_incarnation, _pid, _host) = (reader.u64().ok()?, reader.u32().ok()?, reader.short(MAX_NAME_BYTES).ok()?);
        reader.u64().ok()
    }

    /// The incarnation of `rank`, which is cheaper than its entry.
    pub fn incarnation(&self, rank: Rank) -> Option<Incarnation> {
        self.reader(rank)?.u64().ok().map(Incarnation)
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::internal::epoch;

    use super::*;

    fn roster(seed: u64) -> Roster {
        let entry = |rank| Entry {
            identity: Identity { incarnation: Incarnation(seed + rank), ..Identity::whoever(&[]) },
            data: None,
        };
        Roster::seal_with(epoch(seed), 1, (0..5).map(entry).collect::<Vec<_>>().iter().map(Some), None).unwrap()
    }

    #[test]
    fn pages_of_two_rosters_are_never_bound_together_and_repeats_are_skipped() {
        let [old, new]: [Vec<Page>; 2] = [10, 20].map(|seed| roster(seed).pages().collect());
        let mut binder = Binder::default();
        let arrivals = [&old[0], &old[1], &new[2], &new[0], &old[2], &new[2], &new[1], &new[0], &new[1]];
        let taken = arrivals.map(|page| binder.add(Page::decode(page.bytes.clone()).unwrap()));
        assert_eq!(taken, [Some(0), Some(1), None, Some(0), None, None, Some(1), None, None]);
        assert_eq!((binder.take(None), binder.add(new[2].clone())), (None, Some(2)));
        let whole = binder.take(None).unwrap();
        let listed: Vec<_> = (0..6).filter_map(|rank| whole.incarnation(Rank(rank))).collect();
        assert_eq!(listed, (20..25).map(Incarnation).collect::<Vec<_>>());
    }
}
