//! What passes between a connection and the hub that holds it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use super::ending::Ending;
use super::tally::Tally;
use crate::delivery::store::Store;
use crate::link::local::Local;
use crate::wire::advert::{Advert, Identity};
use crate::wire::handshake::Purpose;
use crate::{ConnectionId, Rail};

/// What is known of a connection before it has a link.
pub struct Terms {
    /// What it is for.
    pub purpose: Purpose,
    /// The other end.
    pub peer: Identity,
    /// Tells it from the other connections between the same two processes.
    pub serial: u64,
    /// Whether this end is its first.
    pub connector: bool,
    /// The addresses that this end may use, if not all.
    pub pinned: Option<Advert>,
    /// How long to let the other end dial before this one does.
    pub hold_back: Duration,
    /// The deadline for its first link.
    pub timeout: Duration,
}

/// What a connection tells its owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Notice {
    /// It has been proven, and the peer needs no more polling to find so too (I2).
    Ready {
        /// Whether this end is its first.
        connector: bool,
    },
    /// A control message has arrived.
    Control(Bytes),
    /// A rail has been proven.
    RailUp(Rail),
    /// A rail has failed, for this reason.
    RailDown(Rail, String),
    /// A peer that promised no heartbeats has not answered for the peer timeout, and is waited for.
    Unresponsive,
    /// Its dials are refused. A firewall does that too, so the owner has a moment in which to `Hub::reprieve` it.
    Refused,
    /// The peer is there, and the path to it drops full-sized frames, as this text explains.
    Swallowed(String),
    /// The peer is closing, and has declined large messages. The owner answers with `Hub::fail_declined`.
    Declined,
    /// It has ended. The owner answers with `Hub::release`, until which its operations do not.
    Ended(Box<Ending>),
}

/// What all the connections of one hub share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shared {
    pub local: Local,
    pub store: Store,
    pub notices: VecDeque<(ConnectionId, Purpose, Notice)>,
    pub scratch: Vec<u8>,
    pub tally: Tally,
}
