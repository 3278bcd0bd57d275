//! What callers are told about a connection's rails.

use std::time::Duration;

use super::link::LinkState;
use super::rails::{Path, Problem};
use super::{Connection, Shared};
use crate::matching::Tier;
use crate::{Rail, Transport};

/// What has become of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RailState {
    /// It has not been proven, and has not failed yet.
    Trying,
    /// It is proven, and carries traffic.
    Ready,
    /// It has failed. It is tried again.
    Down,
}

/// One rail of a connection, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailInfo {
    /// Its number.
    pub rail: Rail,
    /// The local interface or RDMA device.
    pub device: String,
    /// The peer's.
    pub peer_device: String,
    /// Where the peer listens on it.
    pub peer_address: String,
    /// What has become of it.
    pub state: RailState,
    /// Whether it should work: its ends share a subnet, or it has worked before. Other rails are only guesses.
    pub expected: bool,
    /// Why it is not ready.
    pub problem: Option<String>,
    /// What the transport says of the link.
    pub detail: Option<String>,
    /// The round trip of the last ping that was answered.
    pub rtt: Option<Duration>,
    /// How many pings have been answered.
    pub pongs: u64,
    /// Bytes given to the transport, framing included.
    pub bytes_sent: u64,
    /// Bytes that have arrived, framing included.
    pub bytes_received: u64,
    /// How often a proven link on it has been lost.
    pub failures: u32,
}

impl Connection {
    /// The rails that have been tried or are about to be.
    pub fn rails(&self, shared: &Shared, transport: &dyn Transport) -> Vec<RailInfo> {
        let describe = |(index, path): (usize, &Path)| {
            let on_rail = || self.links.iter().filter(move |link| link.rail.index() == index);
            let ready = on_rail().find(|link| link.carries());
            let waiting = on_rail().next().map(|link| match link.state {
                LinkState::Dialling => Problem::Unanswered,
                _ => Problem::Ungreeted,
            });
            let problem = path.problem.clone().or(waiting).filter(|_| ready.is_none());
            if path.ends.tier >= Tier::Fallback && ready.is_none() && (problem.is_none() || self.has_link()) {
                return None;
            }
            let remote = self.peer.advert.nics.get(usize::from(path.ends.remote));
            Some(RailInfo {
                rail: Rail(index as u8),
                device: shared
                    .me
                    .advert
                    .nics
                    .get(usize::from(path.ends.local))
                    .map(|nic| nic.name.clone())
                    .unwrap_or_default(),
                peer_device: remote.map(|nic| nic.name.clone()).unwrap_or_default(),
                peer_address: remote.map(|nic| crate::printable(&transport.describe(&nic.locator))).unwrap_or_default(),
                state: match (ready, &path.problem) {
                    (Some(_), _) => RailState::Ready,
                    (None, Some(_)) => RailState::Down,
                    (None, None) => RailState::Trying,
                },
                expected: path.is_expected(),
                problem: problem.map(|problem| crate::printable(&problem.to_string())),
                detail: ready.and_then(|link| transport.link_detail(link.id)),
                rtt: path.rtt,
                pongs: path.pongs,
                bytes_sent: path.bytes_sent,
                bytes_received: path.bytes_received,
                failures: path.failures,
            })
        };
        self.paths.iter().enumerate().filter_map(describe).collect()
    }
}
