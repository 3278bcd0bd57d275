//! wireup's transport for RDMA verbs: reliable-connected queue pairs on InfiniBand and RoCE.
//!
//! Most programs enable the `verbs` feature of `wireup-group` and set `WIREUP_TRANSPORT=verbs`. Use this crate
//! directly to put a `wireup_core::Endpoint` on RDMA.
//!
//! ```
//! use wireup_core::{ErrorKind, Transport};
//! use wireup_verbs::VerbsTransport;
//!
//! match VerbsTransport::builder().interfaces("lo".parse()?).build() {
//!     Ok(transport) => assert!(!transport.info().nics.is_empty()),
//!     Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable), // No RDMA here; the message says what to check.
//! }
//! # Ok::<(), wireup_core::Error>(())
//! ```

mod allocations;
mod builder;
mod choice;
mod credits;
mod ffi;
mod host;
#[cfg(test)]
mod key_tests;
mod link;
mod locked;
#[cfg(test)]
mod machine_tests;
mod partition;
mod ports;
mod rail;
mod service;
mod side;
mod survey;
mod transport;
mod wire;

pub use builder::VerbsBuilder;
pub use ports::Port;
pub use transport::VerbsTransport;
