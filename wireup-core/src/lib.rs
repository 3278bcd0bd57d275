//! The protocol of wireup, with no sockets, threads, clocks, randomness or `unsafe`.
//!
//! With one transport crate, such as `wireup-tcp`, it gives the [`Endpoint`]: listeners with compact addresses,
//! non-blocking connect and accept, and posted sends and receives that stripe over every rail and survive the loss of
//! one. For ranks, a rendezvous and barriers, use `wireup-group`. To write a transport, see [`transport`].
//!
//! # Invariants
//!
//! | | |
//! | --- | --- |
//! | I1 | A link is ready only after a round trip over it has shown both ends the version, job, epoch, peer and rail |
//! | I2 | Once `connect` or `accept` has yielded, the other end finishes even if this one never polls again |
//! | I3 | A peer is known with all of its addresses or not at all; a link that arrives early waits |
//! | I4 | A roster can only be built whole, and every rank gets the same one for an epoch |
//! | I5 | A borrowed send copies or waits; an owned buffer comes back on completion, failure or cancellation |
//! | I6 | Early sends wait, and arrive once and in order for each connection and tag, or the peer is reported failed |
//! | I7 | A connection has one link on each rail, also when both ends dial at once |
//! | I8 | No rank leaves a barrier before every rank has entered it |
//! | I9 | No wait is silent: it has a deadline or warns, and an error names ranks, hosts, phase and reason |
//! | I10 | `close` delivers what was sent, leaving is no failure, and a dead peer does not hold it up |

#![forbid(unsafe_code)]

mod advert;
mod arena;
mod budget;
mod config;
mod connection;
mod deaf;
mod endpoint;
mod error;
mod event;
#[cfg(wireup_faults)]
mod faults;
mod frame;
mod handshake;
mod hub;
mod ids;
mod interfaces;
mod job;
mod mailbox;
mod matching;
mod message;
mod overlay;
mod probing;
mod rank_set;
mod region;
mod rendezvous;
mod roster;
mod status;
mod stream;
mod text;
mod time;
pub mod transport;
mod wire;

pub use advert::{Address, MAX_ADDRESS_BYTES};
pub use config::{Config, Secret};
pub use connection::{ConnectionId, RailInfo, RailState};
pub use endpoint::{Endpoint, ListenerId};
pub use error::{Error, ErrorKind, Phase};
pub use event::Event;
pub use frame::{EAGER_BYTES, MAX_HEADER_BYTES};
pub use ids::{Epoch, Rail, Rank, Tag};
pub use interfaces::{InterfaceFilter, PortRange};
pub use job::Member;
pub use message::{Completion, Message, OpId};
pub use overlay::FailurePolicy;
pub use rank_set::RankSet;
pub use region::{Buffer, Payload};
pub use status::Status;
pub use text::printable;
pub use time::Time;
pub use transport::Transport;

/// What wireup's other crates are built on. It is no part of the public API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::advert::{Advert, Identity, Incarnation};
    pub use crate::deaf::Deaf;
    #[cfg(wireup_faults)]
    pub use crate::faults::Race;
    pub use crate::frame::Lane;
    pub use crate::job::{Job, JobConfig, JobEvent};
    pub use crate::matching::{Candidate, Tier, match_rails};
    pub use crate::overlay::{Overlay, OverlayAction};
    pub use crate::probing::probe_decoder;
    pub use crate::rendezvous::{Channel, ChannelEnd, Claim, JoinAction, Rendezvous, RendezvousConfig, RootRole};
    pub use crate::roster::{Entry, MAX_RANKS, Roster};
    pub use crate::status::StatusQuery;
    pub use crate::wire::Malformed;

    /// An epoch that no root has minted, for building a roster by hand.
    pub fn epoch(number: u64) -> crate::Epoch {
        crate::Epoch(number)
    }

    /// The bytes of a secret, for the file that lets an operator ask for a job's status.
    pub fn secret_bytes(secret: &crate::Secret) -> &[u8] {
        &secret.0
    }
}
