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
mod endpoint;
mod error;
mod frame;
mod handshake;
mod hub;
mod ids;
mod interfaces;
mod mailbox;
mod matching;
mod message;
mod rank_set;
mod region;
mod roster;
mod stream;
mod text;
mod time;
pub mod transport;
mod wire;

pub use advert::{Address, MAX_ADDRESS_BYTES};
pub use config::{Config, Secret};
pub use connection::{ConnectionId, RailInfo, RailState};
pub use endpoint::{Endpoint, Event, ListenerId};
pub use error::{Error, ErrorKind, Phase};
pub use frame::{EAGER_BYTES, MAX_HEADER_BYTES};
pub use ids::{Epoch, Rail, Rank, Tag};
pub use interfaces::{InterfaceFilter, PortRange};
pub use message::{Completion, Message, OpId};
pub use rank_set::RankSet;
pub use region::{Buffer, Payload};
pub use text::printable;
pub use time::Time;
pub use transport::Transport;
