//! The words in which a transfer is described.

use std::fmt;

/// Names one registration. It is random, so whoever has it was told it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 16]);

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// What other agents may do with a region, once they have its blob. Its own agent may do anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    Local,
    /// Read from it.
    Read,
    /// Write to it.
    Write,
    /// Both.
    ReadWrite,
}

impl Access {
    pub(crate) const ALL: [Access; 4] = [Access::Local, Access::Read, Access::Write, Access::ReadWrite];

    /// Whether it lets another agent make such a transfer.
    pub fn allows(self, direction: Direction) -> bool {
        matches!(
            (self, direction),
            (Access::ReadWrite, _) | (Access::Read, Direction::Read) | (Access::Write, Direction::Write)
        )
    }
}

/// Which way the bytes of a transfer go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the remote agent's memory into this one's.
    Read,
    /// From this agent's memory into the remote one's.
    Write,
}

/// A byte of a region, as the `at` of that region gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub(crate) key: Key,
    pub(crate) offset: u64,
}

/// The byte at `offset` of the region that has `key`.
pub fn place(key: Key, offset: usize) -> Place {
    Place { key, offset: offset as u64 }
}

/// One stretch of this agent's memory, and one of a remote agent's that is as long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub(crate) local: Place,
    pub(crate) remote: Place,
    pub(crate) len: u64,
}

impl Block {
    /// The `len` bytes that begin at each of the two places.
    pub fn new(local: Place, remote: Place, len: usize) -> Block {
        Block { local, remote, len: len as u64 }
    }
}
