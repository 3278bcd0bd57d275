//! The memory that messages are sent from and received into.
//!
//! Both types own their memory, or a loan of it. That is how I5 and I15 are kept: whoever may still touch the bytes holds
//! the value.

mod buffer;
mod payload;
mod room;

pub use self::buffer::Buffer;
pub use self::payload::Payload;
pub(crate) use self::room::Room;
use crate::{Error, ErrorKind, Phase};

fn no_memory(len: usize) -> Error {
    Error::new(ErrorKind::Exhausted, Phase::Transfer, format!("cannot allocate {len} bytes"))
}
