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
//! | I11 | For each sender and tag a receiver gets a prefix of what was sent, and then the first cause |
//! | I12 | Blame needs evidence: time in which this process did not run, or lacked a resource, counts against no peer |
//! | I13 | Ranks that call different collectives get a conflict that names both calls, never wrong data or a hang |
//! | I14 | Among living processes a generation has at most one successor, and no message crosses generations |
//! | I15 | Once an operation on the caller's memory has ended, nothing more is written there, and nothing read from there is delivered |

#![forbid(unsafe_code)]

mod connection;
mod delivery;
mod endpoint;
#[cfg(wireup_faults)]
mod faults;
mod hub;
mod link;
mod probing;
#[cfg(test)]
mod testing;
pub mod transport;
mod types;
mod wire;

pub use bytemuck::Pod;
pub use endpoint::Endpoint;
pub use link::rails::info::{RailInfo, RailState};
pub use transport::Transport;
pub use types::config::{Config, Secret};
pub use types::error::{Error, ErrorKind, Phase};
pub use types::event::Event;
pub use types::group::{FailurePolicy, Member, Status};
pub use types::ids::{ConnectionId, Epoch, ListenerId, OpId, Rail, Rank, Tag};
pub use types::interfaces::{InterfaceFilter, PortRange};
pub use types::message::{Completion, Envelope, Message};
pub use types::rank_set::RankSet;
pub use types::region::{Buffer, Payload};
pub use types::text::printable;
pub use types::time::Time;
pub use types::waits::{DownRail, Traffic, Wait};
pub use wire::advert::{Address, MAX_ADDRESS_BYTES};
pub use wire::frame::{EAGER_BYTES, MAX_HEADER_BYTES};
pub use wireup_memory::RawMemory;

/// What wireup's other crates are built on. It is no part of the public API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::connection::ending::{Cause, Ending};
    pub use crate::connection::live::Live;
    pub use crate::connection::shared::{Notice, Terms};
    pub use crate::delivery::mailbox::tray::{TRAY_BYTES, Taking};
    #[cfg(wireup_faults)]
    pub use crate::faults::Race;
    pub use crate::hub::gate::Gate;
    pub use crate::hub::{Hub, HubRole, sleep_time};
    pub use crate::link::lobby::Admission;
    pub use crate::link::matching::{Candidate, Tier, match_rails};
    pub use crate::link::outside::candidates;
    pub use crate::probing::probe_decoder;
    pub use crate::transport::deaf::Deaf;
    pub use crate::types::countdown::Countdown;
    pub use crate::types::ids::{Context, Incarnation, Lane, Source, Topic};
    pub use crate::types::text::MAX_NAME_BYTES;
    pub use crate::wire::advert::{Advert, Identity};
    pub use crate::wire::codec::{Decoded, MAX_REASON_BYTES, Malformed, Put, Reader};
    pub use crate::wire::handshake::{
        Grounds, Hello, Purpose, REFUSAL, Refusal, is_demand, refuse_unsealed, sealed_opening,
    };
    pub use wireup_memory::{Scope, scope};

    /// The epoch with this number.
    pub fn epoch(number: u64) -> crate::Epoch {
        crate::Epoch(number)
    }

    /// The bytes of a secret, for encryption, and for the file that lets an operator ask for a job's status.
    pub fn secret_bytes(secret: &crate::Secret) -> &[u8] {
        &secret.0
    }
}
