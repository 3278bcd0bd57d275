//! What one rank has found, in the form in which it travels to rank 0.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The device names that `links` refer to by index, which keeps the reports of a large job small.
    pub devices: Vec<String>,
    pub links: Vec<Link>,
    pub bad_rails: Vec<BadRail>,
    pub bad_peers: Vec<BadPeer>,
    /// Peers that time ran out for, through no fault of theirs.
    pub untested: u32,
    /// Whether this rank had to queue for a processor, so that its timings say little about the links.
    pub is_starved: bool,
    pub timing: Timing,
    /// Whether it queued for a processor in its latest timing.
    pub was_just_starved: bool,
    /// Whom it has tested, if not all.
    pub sample: Option<Vec<u32>>,
    /// An IP address of its host.
    pub address: Option<String>,
    /// Active RDMA ports that the transport does not use.
    pub idle_rdma: Vec<String>,
    /// In a job on several hosts.
    pub nics: Vec<Nic>,
}

/// The best conditions in which a rank has timed links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Timing {
    #[default]
    None,
    /// It had to queue for a processor.
    Starved,
    Quiet,
}

/// An interface or an RDMA port that could be a rail's end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    /// Its addresses, with their prefixes.
    pub subnets: Vec<(IpAddr, u8)>,
    pub state: NicState,
}

/// Where the ranks of a host differ, the first of these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NicState {
    Up,
    NoAddress,
    NoCarrier,
    Down,
    /// The settings leave it out.
    Excluded,
}

/// A rail over which a verified message has come from the peer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Link {
    pub peer: u32,
    pub device: u32,
    pub peer_device: u32,
    /// The shortest round trip.
    pub rtt_us: Option<f32>,
    /// Bytes a second from the peer to here, if measured.
    pub rate: Option<f32>,
}

/// A rail that should work and does not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BadRail {
    pub peer: u32,
    pub device: String,
    pub peer_device: String,
    pub peer_address: String,
    pub problem: String,
}

/// A peer with which this rank cannot work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BadPeer {
    pub peer: u32,
    pub trouble: Trouble,
    pub reason: String,
}

/// In order of how much each explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trouble {
    /// A message arrived with wrong bytes.
    Damaged,
    /// Its process has gone, or fallen silent.
    Dead,
    /// No rail carries a message.
    NoPath,
    /// It closed before the end, as a rank does whose own deadline has passed.
    Left,
}

impl Report {
    /// The index of `name` in `devices`.
    pub fn intern(&mut self, name: &str) -> u32 {
        let index = self.devices.iter().position(|known| known == name).unwrap_or_else(|| {
            self.devices.push(name.to_owned());
            self.devices.len() - 1
        });
        index as u32
    }

    pub fn device(&self, index: u32) -> &str {
        &self.devices[index as usize]
    }

    /// Whether every rank and index is in range. A report from the network is dropped unless they are.
    pub fn is_sound(&self, size: u32) -> bool {
        let is_device = |index: u32| (index as usize) < self.devices.len();
        self.links.iter().all(|link| link.peer < size && is_device(link.device) && is_device(link.peer_device))
            && self.bad_rails.iter().all(|bad| bad.peer < size)
            && self.sample.iter().flatten().all(|&peer| peer < size)
            && self.bad_peers.iter().all(|bad| bad.peer < size)
    }
}
