#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod fuzz;
mod handshake;
mod inbox;
mod link;
mod outbox;
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "no_primitives.rs")]
mod primitives;
mod record;
mod transport;

pub use transport::{MIN_SECRET_BYTES, Secure};
