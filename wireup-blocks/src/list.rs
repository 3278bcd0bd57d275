//! A list of blocks, as each end sees it, and how its bytes are cut into segments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Error, ErrorKind, Payload, Phase};

use crate::place::{Block, Direction, Key, Place};

/// The most blocks of one transfer.
pub const MAX_BLOCKS: usize = 1 << 18;
/// The most regions that one end of a transfer names.
const MAX_KEYS: usize = 4096;
const MAX_TRANSFER_BYTES: u64 = 256 << 30;
pub(crate) const MAX_ENCODED_BYTES: usize = 8 + MAX_KEYS * 16 + MAX_BLOCKS * 18;
/// The blocks' bytes, end to end, travel as messages of this size, whatever the size of a block.
pub(crate) const SEGMENT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extent {
    /// The place of its key.
    pub region: u16,
    pub offset: u64,
    pub len: u64,
}

/// One end's half of every block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    pub keys: Vec<Key>,
    pub extents: Vec<Extent>,
    pub total_bytes: u64,
}

/// A place in the bytes of a list: a block, and how far into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Cursor(usize, u64);

impl Side {
    fn of(blocks: &[Block], place: fn(&Block) -> Place) -> Option<Side> {
        let (mut side, mut numbers) = (Side::default(), BTreeMap::new());
        for block in blocks {
            let Place { key, offset } = place(block);
            let region = *numbers.entry(key).or_insert_with(|| {
                side.keys.push(key);
                (side.keys.len() - 1) as u16
            });
            side.push(Extent { region, offset, len: block.len })?;
        }
        Some(side)
    }

    fn push(&mut self, extent: Extent) -> Option<()> {
        self.total_bytes = self.total_bytes.saturating_add(extent.len);
        self.extents.push(extent);
        let fits = self.keys.len() <= MAX_KEYS && self.extents.len() <= MAX_BLOCKS;
        (fits && self.total_bytes <= MAX_TRANSFER_BYTES && usize::from(extent.region) < self.keys.len()).then_some(())
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.u32(self.keys.len() as u32).u32(self.extents.len() as u32);
        self.keys.iter().for_each(|key| _ = out.raw(&key.0));
        self.extents.iter().for_each(|extent| _ = out.u16(extent.region).u64(extent.offset).u64(extent.len));
        out
    }

    pub fn decode(reader: &mut Reader<'_>) -> Decoded<Side> {
        let (keys, extents) = (reader.u32()?, reader.u32()?);
        let keys = (0..keys).map(|_| reader.array().map(Key)).collect::<Decoded<_>>()?;
        let mut side = Side { keys, ..Side::default() };
        for _ in 0..extents {
            let extent = Extent { region: reader.u16()?, offset: reader.u64()?, len: reader.u64()? };
            side.push(extent).ok_or(Malformed("a list of blocks is over a limit, or lacks a key"))?;
        }
        Ok(side)
    }

    /// The stretches that hold the next `len` bytes from `cursor`, which moves past them. The list has been checked.
    pub fn stretches(&self, cursor: &mut Cursor, mut len: u64) -> Vec<(Key, Range<usize>)> {
        let mut stretches = Vec::new();
        while let Some(extent) = self.extents.get(cursor.0).filter(|_| len > 0) {
            let (start, taken) = (extent.offset + cursor.1, len.min(extent.len - cursor.1));
            if taken > 0 {
                stretches.push((self.keys[usize::from(extent.region)], start as usize..(start + taken) as usize));
            }
            len -= taken;
            *cursor = if cursor.1 + taken == extent.len {
                Cursor(cursor.0 + 1, 0)
            } else {
                Cursor(cursor.0, cursor.1 + taken)
            };
        }
        stretches
    }
}

/// A transfer that can be posted any number of times.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) direction: Direction,
    pub(crate) local: Arc<Side>,
    /// As the target is told it.
    pub(crate) remote: Payload,
}

impl Plan {
    /// It is an error if the list is over a limit.
    pub fn new(direction: Direction, blocks: impl IntoIterator<Item = Block>) -> Result<Plan, Error> {
        let blocks: Vec<Block> = blocks.into_iter().take(MAX_BLOCKS + 1).collect();
        let (local, remote) =
            Side::of(&blocks, |it| it.local).zip(Side::of(&blocks, |it| it.remote)).ok_or_else(|| {
                let problem = format!(
                    "a transfer may have {MAX_BLOCKS} blocks, {MAX_KEYS} regions at each end and {} GiB at most",
                    MAX_TRANSFER_BYTES >> 30
                );
                Error::new(ErrorKind::TooLarge, Phase::Transfer, problem)
            })?;
        // The answer to a read is its bytes, and one without any would have none.
        let direction = if local.total_bytes == 0 { Direction::Write } else { direction };
        Ok(Plan { direction, local: local.into(), remote: remote.encode().into() })
    }
}

#[test]
fn segments_cover_every_byte_once_and_in_order_however_they_are_cut() {
    let key = Key([1; 16]);
    let extents = [(10, 3), (0, 0), (20, 5), (0, 1)].map(|(offset, len)| Extent { region: 0, offset, len });
    let side = Side { keys: vec![key], extents: extents.into(), total_bytes: 9 };
    for len in 1..=9 {
        let mut cursor = Cursor::default();
        let segments: Vec<_> = (0..9u64.div_ceil(len)).map(|_| side.stretches(&mut cursor, len)).collect();
        let bytes: Vec<usize> = segments.into_iter().flatten().flat_map(|stretch| stretch.1).collect();
        assert_eq!(bytes, [10, 11, 12, 20, 21, 22, 23, 24, 0]);
    }
}
