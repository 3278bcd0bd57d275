//! One transfer at one of its ends: which of its segments are still to be posted, and what has become of the others.

use std::ops::Range;
use std::sync::Arc;

use wireup_core::{Buffer, Error, Payload};

use crate::denial::Denial;
use crate::list::{Cursor, SEGMENT_BYTES, Side};
use crate::place::Key;
use crate::regions::{Memory, Regions};

/// A segment whose stretches are shorter than this on average is copied, which costs less than a piece for each.
const MIN_DIRECT_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Failure {
    Ours(Denial),
    Theirs(Denial),
    Broken(Error),
}

/// A segment that has been posted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Segment {
    pub len: usize,
    /// There are none if the transfer had failed by then.
    stretches: Vec<(Key, Range<usize>)>,
    /// Whether the operation has the regions' own memory.
    is_lent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Move {
    side: Arc<Side>,
    /// Whether its bytes leave this end.
    pub sends: bool,
    cursor: Cursor,
    pub unposted_bytes: u64,
    /// Its operations that have not ended, and the segments among them that have the regions' memory.
    pub open: usize,
    lent: usize,
    /// From then on its segments are empty, or are thrown away, so that later transfers' stay in step.
    pub failure: Option<Failure>,
}

impl Move {
    pub fn new(side: Arc<Side>, sends: bool, denial: Option<Denial>) -> Move {
        let (unposted_bytes, failure) = (side.total_bytes, denial.map(Failure::Ours));
        Move { side, sends, cursor: Cursor::default(), unposted_bytes, open: 0, lent: 0, failure }
    }

    pub fn blocks(&self) -> usize {
        self.side.extents.len()
    }

    pub fn is_over(&self) -> bool {
        self.unposted_bytes == 0 && self.open == 0
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    pub fn uses(&self, key: Key) -> bool {
        self.side.keys.contains(&key)
    }

    /// Whether an operation may have memory of that region.
    pub fn lends(&self, key: Key) -> bool {
        self.lent > 0 && self.uses(key)
    }

    /// What this end has to tell the other.
    pub fn denial(&self) -> Vec<u8> {
        match &self.failure {
            Some(Failure::Ours(denial) | Failure::Theirs(denial)) => denial.encode(),
            Some(Failure::Broken(_)) | None => Vec::new(),
        }
    }

    pub fn next_segment(&mut self) -> Segment {
        let len = self.unposted_bytes.min(SEGMENT_BYTES);
        let stretches = if self.failure.is_none() { self.side.stretches(&mut self.cursor, len) } else { Vec::new() };
        let is_lent =
            stretches.len() == 1 || (!stretches.is_empty() && len as usize / stretches.len() >= MIN_DIRECT_BYTES);
        (self.unposted_bytes, self.open, self.lent) =
            (self.unposted_bytes - len, self.open + 1, self.lent + usize::from(is_lent));
        Segment { len: len as usize, stretches, is_lent }
    }

    /// A segment's operation has ended, with the bytes that have `arrived` if it was a receive that got them.
    pub fn end_segment<M: Memory>(&mut self, segment: Segment, arrived: Option<Buffer>, regions: &mut Regions<M>) {
        self.lent -= usize::from(segment.is_lent);
        match arrived {
            Some(buffer) if segment.is_lent => {
                for ((key, range), part) in segment.stretches.into_iter().zip(buffer.into_parts()) {
                    regions.memory(key).take_back(range.start, part);
                }
            }
            Some(buffer) if self.failure.is_none() => {
                let mut rest = &buffer[..];
                for (key, range) in segment.stretches {
                    let (memory, start, (bytes, after)) =
                        (regions.memory(key), range.start, rest.split_at(range.len()));
                    let mut part = memory.lend_mut(range);
                    part.copy_from_slice(bytes);
                    memory.take_back(start, part);
                    rest = after;
                }
            }
            _ => {}
        }
    }
}

impl Segment {
    pub fn payload<M: Memory>(&self, regions: &mut Regions<M>) -> Payload {
        let parts = self.stretches.iter().map(|(key, range)| regions.memory(*key).lend(range.clone()));
        if self.is_lent {
            return Payload::vectored(parts);
        }
        let mut gathered = Vec::with_capacity(if self.stretches.is_empty() { 0 } else { self.len });
        parts.for_each(|part| gathered.extend_from_slice(&part));
        gathered.into()
    }

    pub fn buffer<M: Memory>(&self, regions: &mut Regions<M>) -> Buffer {
        match self.is_lent {
            true => {
                Buffer::vectored(self.stretches.iter().map(|(key, range)| regions.memory(*key).lend_mut(range.clone())))
            }
            false => Buffer::zeroed(self.len),
        }
    }
}
