#![doc = include_str!("../README.md")]

mod address;
mod by_host;
mod channel;
mod detect;
mod environment;
mod errors;
#[doc(hidden)]
pub mod fuzz;
mod hostfile;
mod inherited;
mod launcher;
mod listen;
mod nesting;
mod nodelist;
mod rdma;
mod read;
mod registry;
mod settings;
mod slurm;
mod spelling;
#[cfg(test)]
mod tests;
mod transport_kind;
mod values;

pub use transport_kind::TransportKind;

/// What `wireup-group` is built on. It is no part of the public API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::address::{Advertised, RootAddress, parse_advertised, parse_members};
    pub use crate::channel::exchange::Exchange;
    pub use crate::channel::offer::RootOffer;
    pub use crate::environment::variable;
    pub use crate::errors::invalid;
    pub use crate::inherited::take_root_listener;
    pub use crate::launcher::{Launcher, Rendezvous};
    pub use crate::listen::{listen, listen_everywhere};
    pub use crate::rdma::rdma_tuning;
    pub use crate::registry::{Election, Entry, LocalJob, LocalRank, Registration, RuntimeDir, local_jobs, register};
    pub use crate::settings::Settings;
    pub use crate::values::parse_duration;
}
