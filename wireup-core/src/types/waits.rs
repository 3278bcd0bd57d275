//! What the ranks of a running job say of themselves when they are asked.

use std::time::Duration;

use crate::{Rank, RankSet, Tag};

/// Ranks that have been in one kind of call for a second or more, and for whom.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Wait {
    /// Who waits.
    pub ranks: RankSet,
    /// For whom. It is empty if any rank would do, or none is known to be late.
    pub awaited: RankSet,
    /// The call, for people: `recv`, `send`, `collective 3, a barrier`.
    pub call: String,
    /// The tag of a message.
    pub tag: Option<Tag>,
    /// The longest that one of them has waited.
    pub time: Duration,
}

impl Wait {
    #[doc(hidden)]
    pub fn new(ranks: RankSet, awaited: RankSet, call: String, tag: Option<Tag>, time: Duration) -> Wait {
        Wait { ranks, awaited, call, tag, time }
    }
}

/// The rails of one rank's device that should work, and do not.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DownRail {
    /// The rank at this end.
    pub rank: Rank,
    /// Its device.
    pub device: String,
    /// The ranks at the other ends.
    pub peers: RankSet,
    /// What is wrong with one of them, for people.
    pub problem: String,
}

impl DownRail {
    #[doc(hidden)]
    pub fn new(rank: Rank, device: String, peers: RankSet, problem: String) -> DownRail {
        DownRail { rank, device, peers, problem }
    }
}

/// Bytes over the devices of one name: in all, or each second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Traffic {
    /// Outwards.
    pub sent: u64,
    /// Inwards.
    pub received: u64,
}

impl Traffic {
    #[doc(hidden)]
    pub fn add(&mut self, sent: u64, received: u64) {
        (self.sent, self.received) = (self.sent.saturating_add(sent), self.received.saturating_add(received));
    }
}
