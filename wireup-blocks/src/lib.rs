#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod blob;
mod denial;
mod list;
mod moves;
mod place;
mod probing;
mod regions;
mod request;
mod service;
mod session;

pub use blob::{Blob, RemoteRegion};
pub use list::MAX_BLOCKS;
pub use place::{Access, Block, Direction, Place};
pub use request::{MAX_NOTIFICATION_BYTES, Notification};

/// What `wireup-agent` is built on.
#[doc(hidden)]
pub mod internal {
    pub use crate::list::Plan;
    pub use crate::place::{Key, place};
    pub use crate::probing::probe_decoder;
    pub use crate::regions::Memory;
    pub use crate::service::{PeerId, Service, TransferId};
}
