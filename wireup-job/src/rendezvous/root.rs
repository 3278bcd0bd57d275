//! What the root knows beyond its seats: contested ranks, and when to tell the tree who is missing.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::Incarnation;
use wireup_core::{Epoch, Rank, RankSet, Time};

use super::driver::{Channel, RendezvousConfig};
use super::messages::Claim;
use super::seats::Seats;
use crate::roster::Roster;

/// A second claim to a rank, which waits while the root finds out whether the holder is alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Contest {
    pub contender: Channel,
    pub rank: Rank,
    pub claim: Claim,
    pub holder: Incarnation,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Root {
    pub seats: Seats,
    /// By the channel that dials the holder.
    pub contests: BTreeMap<Channel, Contest>,
    pub progress_at: Time,
    pub progress_every: Duration,
    /// While ranks keep arriving, the tree is told who is missing only from this time on.
    pub spread_at: Time,
    /// Whether a seat has changed since the missing ranks were last counted.
    pub has_changed: bool,
    pub lingers_until: Option<Time>,
    /// The ranks that have been told of a conflict.
    pub told: RankSet,
}

/// In a large job, waking every rank would slow down those that are still arriving.
pub(super) fn spread_every(config: &RendezvousConfig, progress_every: Duration) -> Duration {
    if config.claim.size <= 128 { Duration::ZERO } else { (progress_every * 8).min(config.timeout / 8) }
}

impl Root {
    pub fn new(config: &RendezvousConfig, now: Time) -> Root {
        // Each report wakes every rank, so a larger job gets fewer.
        let progress_every = Duration::from_millis(100) + Duration::from_micros(250) * config.claim.size.min(4000);
        Root {
            seats: Seats::new(config.claim.entry.clone(), config.claim.size, config.fanout, config.page_bits),
            contests: BTreeMap::new(),
            progress_at: now + progress_every,
            progress_every,
            spread_at: now + spread_every(config, progress_every),
            has_changed: false,
            lingers_until: None,
            told: RankSet::new(),
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.progress_at.min(self.lingers_until.unwrap_or(Time::NEVER))
    }

    pub fn handle_change(&mut self, now: Time) {
        self.progress_at = self.progress_at.min(now + self.progress_every);
        self.has_changed = self.spread_at > now;
    }

    pub fn contenders(&self) -> impl Iterator<Item = Channel> {
        self.contests.values().map(|contest| contest.contender)
    }

    pub fn end_contests(&mut self) -> impl Iterator<Item = Channel> + use<> {
        std::mem::take(&mut self.contests).into_iter().flat_map(|(dial, contest)| [dial, contest.contender])
    }

    pub fn seal(&mut self, epoch: Epoch) -> Option<Roster> {
        self.seats.seal(epoch).inspect(|_| self.progress_at = Time::NEVER)
    }
}
