//! A rank's counters.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::{RailState, Traffic};

use super::Group;

/// What one rank has done, and how its rails are. It covers the whole job: all sub-groups and generations.
///
/// Counts of messages and bytes never go down, and include those of collectives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages that have been accepted for sending.
    pub messages_sent: u64,
    /// Messages that a receive has taken.
    pub messages_received: u64,
    /// The sum over `devices`.
    pub bytes_sent: u64,
    /// The sum over `devices`.
    pub bytes_received: u64,
    /// Messages that wait for a receive, as in [`Group::unmatched_bytes`].
    pub unmatched_bytes: usize,
    /// Ranks that are known to have failed.
    pub failed_ranks: usize,
    /// By the name of each local device that has been used.
    pub devices: BTreeMap<String, DeviceStats>,
}

/// One local device, with the rails that it has to all peers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// With wireup's own framing and heartbeats, and without the network's.
    pub bytes: Traffic,
    /// Rails that are ready.
    pub rails_up: usize,
    /// Rails that should work, and do not.
    pub rails_down: usize,
    /// The longest of their latest round trips.
    pub longest_rtt: Option<Duration>,
}

impl Group {
    /// This rank's counters. The call takes time in proportion to its links.
    ///
    /// ```
    /// # use wireup_group::{Rank, Tag};
    /// # wireup_group::doctest_ranks(2, |group| {
    /// let (peer, before) = (Rank(1 - group.rank().0), group.stats());
    /// group.send(peer, Tag(0), &[0; 1000])?;
    /// group.recv(peer, Tag(0))?;
    /// let after = group.stats();
    /// assert_eq!((after.messages_sent - before.messages_sent, after.messages_received), (1, 1));
    /// assert!(after.bytes_received >= 1000);
    /// # group.barrier() });
    /// ```
    pub fn stats(&self) -> Stats {
        self.shared.handover.read(|engine| {
            let job = &engine.job;
            let (messages_sent, messages_received) = job.message_counts();
            let (unmatched_bytes, failed_ranks) = (job.unmatched_bytes(), job.failed().len());
            let mut stats =
                Stats { messages_sent, messages_received, unmatched_bytes, failed_ranks, ..Stats::default() };
            for (device, bytes) in job.traffic() {
                stats.bytes_sent += bytes.sent;
                stats.bytes_received += bytes.received;
                stats.devices.entry(device).or_default().bytes = bytes;
            }
            for (_, rail) in job.all_rails().filter(|(_, rail)| rail.state == RailState::Ready) {
                let device = stats.devices.entry(rail.device).or_default();
                (device.rails_up, device.longest_rtt) = (device.rails_up + 1, device.longest_rtt.max(rail.rtt));
            }
            for down in job.rails_down() {
                stats.devices.entry(down.device).or_default().rails_down = down.peers.len();
            }
            stats
        })
    }
}
