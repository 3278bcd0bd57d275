//! The pure protocol of wireup.

#![forbid(unsafe_code)]

mod error;
mod ids;
mod interfaces;
mod rank_set;
mod region;
mod text;
mod time;
pub mod transport;

pub use error::{Error, ErrorKind, Phase};
pub use ids::{Epoch, Rail, Rank, Tag};
pub use interfaces::{InterfaceFilter, PortRange};
pub use rank_set::RankSet;
pub use region::{Buffer, Payload};
pub use text::printable;
pub use time::Time;
pub use transport::Transport;
