//! What a joiner knows: where it hangs in the tree, and who hangs below it.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::Countdown;
use wireup_core::{Rank, Time};

use super::driver::Channel;
use super::messages::{Presence, Ticket};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Uplink {
    None,
    /// The root is to be dialled at this time.
    Pausing(Time),
    /// A speaker has the claim, and until this time to get it a seat.
    Entrusting(Channel, Time),
    /// The claim is on its way to the root.
    Asking(Channel),
    /// Attached to this parent, or about to be.
    Below(Channel, Rank),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Joiner {
    pub uplink: Uplink,
    /// How often it has paused since it last had a seat.
    tries: u32,
    jitter: u64,
    pub avoid: Option<Rank>,
    /// Why the root could not be reached.
    pub problem: String,
    pub refused_since: Option<Time>,
    /// Whether the link on which it last asked the root has been proven.
    pub root_has_answered: bool,
    /// How long to wait for a root that was there and has gone.
    pub orphaned: Option<Countdown>,
    /// Whether the root seems to have died, and not merely to have given up as our parent did.
    pub root_lost: bool,
    /// The latest news of every descendant, to tell a new parent.
    pub subtree: BTreeMap<Rank, (Ticket, Presence)>,
    pub unreported: Vec<(Rank, Ticket, Presence)>,
}

impl Joiner {
    pub fn new(dial_at: Option<Time>, seed: u64) -> Joiner {
        Joiner {
            uplink: dial_at.map_or(Uplink::None, Uplink::Pausing),
            tries: 0,
            jitter: seed,
            avoid: None,
            problem: String::new(),
            refused_since: None,
            root_has_answered: false,
            orphaned: None,
            root_lost: false,
            subtree: BTreeMap::new(),
            unreported: Vec::new(),
        }
    }

    pub fn channel(&self) -> Option<Channel> {
        match self.uplink {
            Uplink::Entrusting(channel, _) | Uplink::Asking(channel) | Uplink::Below(channel, _) => Some(channel),
            _ => None,
        }
    }

    /// Has a seat below `parent`. If it loses that it asks again at once: the roster needs all ranks there together,
    /// and as the root has answered, the next try adds to no queue of unanswered ones.
    pub fn settle(&mut self, channel: Channel, parent: Rank) {
        (self.uplink, self.tries) = (Uplink::Below(channel, parent), 0);
        (self.refused_since, self.orphaned, self.root_lost) = (None, None, false);
        self.problem.clear();
        self.unreported = self.subtree.iter().map(|(&rank, &(ticket, presence))| (rank, ticket, presence)).collect();
    }

    /// Wants nothing more from above, and gives the channel to close.
    pub fn stop(&mut self) -> Option<Channel> {
        let channel = self.channel();
        self.uplink = Uplink::None;
        channel
    }

    /// Whether a root that was there has been gone for too long.
    pub fn is_orphaned(&mut self, now: Time) -> bool {
        self.orphaned.as_mut().is_some_and(|orphaned| orphaned.advance(now))
    }

    pub fn next_deadline(&self) -> Time {
        let orphaned = self.orphaned.map_or(Time::NEVER, |orphaned| orphaned.due());
        orphaned.min(if let Uplink::Pausing(at) | Uplink::Entrusting(_, at) = self.uplink { at } else { Time::NEVER })
    }

    pub fn note(&mut self, rank: Rank, ticket: Ticket, presence: Presence) {
        // Old news is passed on too: the root forgets a subtree whose parent it lost, until it is told again.
        if self.subtree.get(&rank).is_none_or(|&known| known <= (ticket, presence)) {
            self.subtree.insert(rank, (ticket, presence));
            if matches!(self.uplink, Uplink::Below(..)) {
                self.unreported.push((rank, ticket, presence));
            }
        }
    }

    /// Pauses for a random time that grows with each try, and with the number of ranks that may be trying.
    pub fn pause(&mut self, size: u32, now: Time) {
        let longest = Duration::from_millis(400) + Duration::from_micros(20) * size;
        let span = (Duration::from_millis(2) * (1 << self.tries.min(16))).min(longest);
        self.tries += 1;
        self.jitter = self.jitter.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.uplink = Uplink::Pausing(now + (span / 2 + span / 2048 * (self.jitter >> 54) as u32));
    }
}
