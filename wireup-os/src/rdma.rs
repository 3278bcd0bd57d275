//! How a site wants its RDMA fabric used. `wireup-launch` reads it, and the verbs and UCX transports obey it.

use std::net::IpAddr;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase};

/// The highest service level. Ethernet has only the first eight, as its priorities.
pub const MAX_SERVICE_LEVEL: u8 = 15;
/// The highest priority of Ethernet.
pub const MAX_PRIORITY: u8 = 7;
/// The bits of a P_Key that name its partition. The top bit says that a port is a full member.
pub const PARTITION_BITS: u16 = 0x7fff;

/// Which of a RoCE port's GIDs is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gid {
    /// The one at this place in the port's table.
    Index(u8),
    /// One within this subnet.
    Within(IpAddr, u8),
}

/// Each setting, or `None` where a hint or the default holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The whole byte: the DSCP times four, plus the ECN bits.
    pub traffic_class: Option<u8>,
    /// InfiniBand's service level, or Ethernet's priority.
    pub service_level: Option<u8>,
    /// A P_Key, with or without its membership bit.
    pub partition_key: Option<u16>,
    /// The GID of RoCE ports.
    pub gid: Option<Gid>,
    /// How long a device resends a packet before it gives a link up.
    pub retry_time: Option<Duration>,
    /// Whether a device may reorder its writes to memory.
    pub relaxed_ordering: Option<bool>,
    /// What NCCL has been told.
    pub hints: Hints,
}

/// NCCL's settings. They were not written for wireup, so they only choose among what would work anyway.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// `NCCL_IB_TC`, for RoCE alone.
    pub traffic_class: Option<u8>,
    /// `NCCL_IB_SL`.
    pub service_level: Option<u8>,
    /// `NCCL_IB_PKEY`, which is a place in the port's table and not a key.
    pub partition_index: Option<u16>,
    /// `NCCL_IB_GID_INDEX`, or else `NCCL_IB_ADDR_RANGE` and `NCCL_IB_ADDR_FAMILY`.
    pub gid: Option<Gid>,
    /// What `NCCL_IB_TIMEOUT` and `NCCL_IB_RETRY_CNT` come to.
    pub retry_time: Option<Duration>,
    /// `NCCL_IB_PCI_RELAXED_ORDERING`.
    pub relaxed_ordering: Option<bool>,
    /// A sentence for each variable that made no sense.
    pub ignored: Vec<String>,
}

impl Tuning {
    /// Refuses what the setters' types let through.
    pub fn check(&self) -> Result<(), Error> {
        let problem = match *self {
            Tuning { service_level: Some(level), .. } if level > MAX_SERVICE_LEVEL => {
                format!("the RDMA service level is {level}, and the highest is {MAX_SERVICE_LEVEL}")
            }
            Tuning { partition_key: Some(key), .. } if key & PARTITION_BITS == 0 => {
                format!("the RDMA partition key {key:#06x} names no partition; the default one is 0xffff")
            }
            Tuning { gid: Some(Gid::Within(ip, prefix)), .. } if prefix > if ip.is_ipv4() { 32 } else { 128 } => {
                format!("the subnet of the RDMA GID, {ip}/{prefix}, has a prefix longer than its address")
            }
            Tuning { retry_time: Some(Duration::ZERO), .. } => "the RDMA retry time is no time at all".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Settings, Phase::Setup, problem))
    }
}
