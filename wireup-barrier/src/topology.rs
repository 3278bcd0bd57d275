//! Who talks to whom. Every edge joins two ranks that differ in one bit, so a set of neighbours is a bit mask.

use std::ops::Range;

use crate::Error;

/// The ranks from which a message is awaited. A caller that can wait for only one at a time should take the first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Neighbours {
    rank: u32,
    bits: u32,
}

impl Neighbours {
    pub(crate) fn new(rank: u32, bits: u32) -> Neighbours {
        Neighbours { rank, bits }
    }
}

impl Iterator for Neighbours {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        // Children have the lower bits, and speak before the parent can.
        let bit = lowest(self.bits);
        self.bits ^= bit;
        (bit != 0).then_some(self.rank ^ bit)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.bits.count_ones() as usize;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Neighbours {}

/// The highest bit leads to the largest subtree, which has the longest way still to go, so it is served first.
pub(crate) fn take_highest(bits: &mut u32) -> Option<u32> {
    let bit = 1 << bits.checked_ilog2()?;
    *bits ^= bit;
    Some(bit)
}

pub(crate) fn lowest(bits: u32) -> u32 {
    bits & bits.wrapping_neg()
}

pub(crate) fn check(rank: u32, size: u32) -> Result<(), Error> {
    if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
}

/// The bits that lead from `rank` to another rank of the group.
pub(crate) fn edges(rank: u32, size: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS - (size - 1).leading_zeros()).map(|shift| 1 << shift).filter(move |bit| rank ^ bit < size)
}

/// The bit that leads from `rank` to `from`, if it is one of `allowed`.
pub(crate) fn edge(rank: u32, from: u32, allowed: u32) -> Result<u32, Error> {
    let bit = rank ^ from;
    if bit.is_power_of_two() && bit & allowed != 0 { Ok(bit) } else { Err(Error::Unexpected { from }) }
}

/// One rank's place in two binomial trees whose tops are each other's parent.
///
/// A subtree is a run of consecutive ranks. Launchers put those on one host, so few edges cross between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tree {
    pub rank: u32,
    pub size: u32,
    pub children: u32,
    /// Zero in a group of one.
    pub parent: u32,
    /// A top's parent speaks without having been spoken to.
    pub is_top: bool,
}

impl Tree {
    pub fn new(rank: u32, size: u32) -> Result<Tree, Error> {
        check(rank, size)?;
        let other_top = take_highest(&mut (size - 1)).unwrap_or(0);
        let parent = if rank == 0 { other_top } else { lowest(rank) };
        let children = edges(rank, size).filter(|&bit| bit < parent).sum();
        Ok(Tree { rank, size, children, parent, is_top: rank == 0 || rank == other_top })
    }

    /// The ranks of the subtree that `bit` leads to, which is a child's or the other top's.
    pub fn span(&self, bit: u32) -> Range<u32> {
        let first = self.rank ^ bit;
        first..first.saturating_add(bit).min(self.size)
    }

    /// The edges on which a message is possible, given whether this rank has spoken to its parent.
    pub fn may_speak(&self, reported: bool) -> u32 {
        self.children | if self.is_top || reported { self.parent } else { 0 }
    }
}
