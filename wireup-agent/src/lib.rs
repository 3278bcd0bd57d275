#![doc = include_str!("../README.md")]

mod agent;
mod builder;
mod engine;
mod lent;
mod region;
mod remote;

pub use agent::Agent;
pub use builder::Builder;
pub use region::Region;
pub use remote::{Prepared, Remote, Transfer};
#[doc(inline)]
pub use wireup_blocks::{
    Access, Blob, Block, Direction, MAX_BLOCKS, MAX_NOTIFICATION_BYTES, Notification, Place, RemoteRegion,
};
pub use wireup_core::{
    Buffer, Error, ErrorKind, InterfaceFilter, Phase, Pod, PortRange, RailInfo, RailState, RawMemory, Secret,
};
#[doc(inline)]
pub use wireup_launch::TransportKind;
