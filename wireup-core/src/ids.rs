//! The small numbers that name things.

use std::fmt;

/// A process's place in a group, from 0 to the size less one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank at which the others meet.
    pub const ROOT: Rank = Rank(0);

    /// The rank as an index into a table with one entry for each rank.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Sorts messages into independent, ordered sequences. The meaning is the application's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// One of a connection's paths: a local device paired with one of the peer's.
///
/// The number is local to one end of one connection, and stays the same while the connection lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rail(pub(crate) u8);

impl Rail {
    /// The rail's number on its connection.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names one roster. The root mints it, and links of a group are proven against it. It is random, and has no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epoch(pub(crate) u64);

impl Epoch {
    /// The epoch as a number, the same on every rank.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl From<u32> for Rank {
    fn from(rank: u32) -> Rank {
        Rank(rank)
    }
}

impl From<u64> for Tag {
    fn from(tag: u64) -> Tag {
        Tag(tag)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
