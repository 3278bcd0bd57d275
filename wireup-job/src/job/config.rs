//! What a job is told.

use std::time::Duration;

use wireup_core::{Config, FailurePolicy, Rank};

use crate::rendezvous::{RootRole, Voice};
use crate::roster::PAGE_BITS;

/// The settings of a [`Job`](crate::Job).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobConfig {
    /// The settings of its connections. Its timeout is the deadline for closing.
    pub endpoint: Config,
    /// This rank, or `None` to be given one by the root.
    pub rank: Option<Rank>,
    /// The size of the group.
    pub size: u32,
    /// Where the size came from, for people.
    pub size_origin: String,
    /// Where the choice of transport came from, for people.
    pub transport_origin: String,
    /// The root's address as the user wrote it.
    pub root_label: String,
    /// The deadline for joining, if that is not the same.
    pub join_timeout: Option<Duration>,
    /// The deadline for one connection.
    pub connect_timeout: Duration,
    /// What one rank's failure means for the others.
    pub policy: FailurePolicy,
    /// So many members are a quorum in any case.
    pub quorum: Option<u32>,
    /// Where members of a running group may be, as locators of the control transport.
    pub join_at: Vec<Vec<u8>>,
    /// Where each rank should be, or nothing.
    pub expected_hosts: Vec<String>,
    /// How many children a node of the start-up tree has.
    pub fanout: u32,
    /// From this size on, a rank that closes waits a moment to see whether all are closing.
    pub together_from: u32,
    /// Who takes its claim to the root.
    pub voice: Voice,
    /// A page of the roster lists two to the power of this many ranks.
    pub page_bits: u8,
    /// For rank 0 alone.
    pub root_role: RootRole,
}

impl JobConfig {
    /// The defaults for `rank` of `size`.
    pub fn new(rank: Option<Rank>, size: u32) -> JobConfig {
        let endpoint = Config::default();
        JobConfig {
            connect_timeout: endpoint.timeout,
            endpoint,
            join_timeout: None,
            rank,
            size,
            size_origin: "the program".into(),
            transport_origin: "the default".into(),
            root_label: "the root".into(),
            policy: FailurePolicy::default(),
            quorum: None,
            join_at: Vec::new(),
            expected_hosts: Vec::new(),
            fanout: 32,
            voice: Voice::Own,
            page_bits: PAGE_BITS,
            together_from: 8,
            root_role: RootRole::default(),
        }
    }
}
