//! Known races and faults, put back so that the model checker can show that it catches them.
//!
//! This module exists only under `--cfg wireup_faults`. That is no Cargo feature, so no dependency can turn it on.

use std::sync::atomic::{AtomicU8, Ordering};

static PUT_BACK: AtomicU8 = AtomicU8::new(0);

/// A mistake that has been shipped somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Race {
    /// `connect` yields while its confirmation is still queued.
    ConnectYieldsEarly = 1,
    /// The root learns of a rank and of its addresses in two events, and counts the first.
    PartialRoster,
    /// A peer's record is filled in one NIC at a time, and a link that matches none is dropped.
    PeerByHalves,
    /// A send on a connection that is not ready fails.
    NotConnected,
    /// Messages that wait for the connection point at one header, which the next send overwrites.
    BorrowedHeader,
    /// A connection that ends for want of descriptors is forgotten, and the next send starts a new stream.
    SilentLoss,
    /// The messages that follow a lost one are still received.
    SkippedMessage,
}

impl Race {
    /// Puts one race back, or none, for the whole process.
    pub fn put_back(race: Option<Race>) {
        PUT_BACK.store(race.map_or(0, |race| race as u8), Ordering::Relaxed);
    }

    /// Whether this is the race that has been put back.
    pub fn is_back(self) -> bool {
        PUT_BACK.load(Ordering::Relaxed) == self as u8
    }
}
