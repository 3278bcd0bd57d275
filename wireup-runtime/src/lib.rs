#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod eventfd;
#[doc(hidden)]
pub mod handover;
#[doc(hidden)]
pub mod resolver;
#[doc(hidden)]
pub mod transports;

/// What `handover` is built from. Its test puts a model checker's versions here.
mod sync {
    pub use std::sync::{Condvar, Mutex, MutexGuard, atomic};
    pub use std::thread::yield_now;
}
