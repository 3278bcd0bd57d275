//! What passes between a rendezvous and its driver.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::Identity;
use wireup_core::{Error, Rank, RankSet};

use super::messages::Claim;
use crate::roster::Roster;

/// What rank 0 found when it tried to listen at the root's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum RootRole {
    /// It listens there.
    #[default]
    Bound,
    /// It listens, but the address is not this host's. It also dials it, to find a second rank 0.
    BoundElsewhere,
    /// The address is in use. It only dials it, to find a second rank 0.
    Taken,
}

/// Who takes a process's claim to the root. With one speaker on each host, the root sees hosts and not ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Voice {
    /// It does so itself.
    #[default]
    Own,
    /// It does so itself, and also for those that ask it.
    Speaker,
    /// This process is asked first.
    Through(Identity),
}

/// What is odd about the root's address, in words. Only the process that has been given it can tell.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RootDoubt {
    /// It would explain why nobody meets anybody there, so the first meeting ends it.
    Astray(String),
    /// It would explain why some ranks do not come, even if others do.
    Confined(String),
}

/// What a [`Rendezvous`](crate::Rendezvous) is told.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RendezvousConfig {
    /// What this process claims.
    pub claim: Claim,
    /// For rank 0 alone.
    pub root_role: RootRole,
    /// The root's address as the user wrote it.
    pub root_label: String,
    /// Where each rank should be, or nothing.
    pub expected_hosts: Arc<[String]>,
    /// How many children a node of the tree has.
    pub fanout: u32,
    /// Who takes its claim to the root. Rank 0 ignores it.
    pub voice: Voice,
    /// A page of the roster lists two to the power of this many ranks.
    pub page_bits: u8,
    /// The deadline for the roster.
    pub timeout: Duration,
    /// How long a root that has died is waited for.
    pub peer_timeout: Duration,
    /// Random: the epoch at the root, and the jitter of retries.
    pub seed: u64,
}

/// Names one connection of the rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel(pub u32);

/// How a channel ended, other than by [`JoinAction::Close`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ChannelEnd {
    /// The other end closed it.
    Goodbye,
    /// It could not be made, or broke, for this reason.
    Broken(String),
    /// The other end is of another job, attempt, secret or version.
    Refused(String),
}

/// What a [`Rendezvous`](crate::Rendezvous) asks its driver to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum JoinAction {
    /// Connect to the root's address. Messages may be sent at once, and wait.
    DialRoot(Channel),
    /// Connect to this very process.
    Dial(Channel, Identity),
    /// Send a control message.
    Send(Channel, Bytes),
    /// Close, once what was sent has been delivered. Nothing more is to be reported of the channel.
    Close(Channel),
    /// These ranks are still missing.
    Progress(RankSet),
    /// This process is this rank of this roster.
    Joined(Roster, Rank),
    /// Start-up has failed, or, after `Joined`, the group has.
    Failed(Error),
    /// After `Joined`: a tree link to this rank broke, so it may be dead.
    Suspect(Rank),
}
