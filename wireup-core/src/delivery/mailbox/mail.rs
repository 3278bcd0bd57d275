//! Messages on their way to a receive.

use smallvec::SmallVec;

use super::flows::Flow;
use crate::types::ids::Source;
use crate::types::message::Header;
use crate::{Buffer, ConnectionId, OpId, Rail};

/// All of a message but its payload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub flow: Flow,
    /// Its place among all arrivals.
    pub order: u64,
    pub header: Header,
    pub len: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Body {
    Eager(SmallVec<[u8; 64]>),
    /// Still with the sender, under this number.
    Offer(u64),
    /// Arrived for a receive that was then abandoned.
    Held(Buffer),
    /// Still arriving for a receive that was abandoned.
    Moving(OpId),
}

/// A message that no receive has taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mail {
    pub envelope: Envelope,
    pub body: Body,
    /// The connection whose credit it uses, and how much.
    pub charge: Option<(ConnectionId, u64)>,
}

/// A receive that has been matched. One that has matched an offer always has a buffer.
pub(crate) struct Claim {
    pub op: OpId,
    pub buffer: Option<Buffer>,
    pub rail: Option<Rail>,
    pub origin: Origin,
    /// False if the buffer was allocated for it.
    pub was_given: bool,
}

/// How a receive was posted, in case it has to wait again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub source: Source,
    pub order: u64,
}

/// A message whose payload is arriving.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Moving {
    pub connection: ConnectionId,
    pub offer: u64,
    /// These two are those of its [`Claim`].
    pub origin: Origin,
    pub was_given: bool,
}
