//! The small numbers that name things.

use std::fmt;

use super::arena::Key;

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

/// Tells one life of a process from every other. It is random, and never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Incarnation(pub u64);

impl Incarnation {
    /// Stands for whoever answers at an address.
    pub const ANY: Incarnation = Incarnation(0);
}

/// Tells the ids that one endpoint gives out from those of every other. It is random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Issuer(pub u32);

/// Names a connection of one endpoint. It is never given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) Key, pub(crate) Issuer);

/// Names a listener of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(pub(crate) u32, pub(crate) Issuer);

/// Names a posted send or receive of one endpoint, until its completion has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub(crate) Key, pub(crate) Issuer);

/// Kinds of traffic that never wait behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// The application's messages.
    User,
    /// The steps of collectives.
    Collective,
}

impl Lane {
    pub(crate) const ALL: [Lane; 2] = [Lane::User, Lane::Collective];
}

/// Keeps apart the views that share a connection, such as sub-groups and generations. A whole job has context 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(pub u64);

/// All that a message and a receive must agree on, apart from the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic {
    /// Whose credit it uses.
    pub lane: Lane,
    /// The view that it belongs to.
    pub context: Context,
    /// All 64 bits are the caller's.
    pub tag: Tag,
}

impl Topic {
    /// A topic of context 0.
    #[inline]
    pub const fn new(lane: Lane, tag: Tag) -> Topic {
        Topic { lane, context: Context(0), tag }
    }
}

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    /// A member of a group, to which there is one connection at most.
    Member(Incarnation),
    /// One connection of an endpoint.
    Connection(ConnectionId),
    /// In a receive: whichever has a message. It sorts last, so that it bounds a search over all sources.
    Any,
}

impl Source {
    pub(crate) fn connection(self) -> Option<ConnectionId> {
        if let Source::Connection(connection) = self { Some(connection) } else { None }
    }
}

impl From<u32> for Rank {
    fn from(rank: u32) -> Rank {
        Rank(rank)
    }
}

impl From<Rank> for u32 {
    fn from(rank: Rank) -> u32 {
        rank.0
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
