//! One engine, one driver at a time.
//!
//! A caller that waits drives the engine itself. It spins briefly, then sleeps on the engine's descriptors without the
//! lock; other waiters queue behind it on a condition variable. While no caller drives, the standby thread does.
//!
//! This module knows nothing of the protocol, so that `tests/handover.rs` can run it under a model checker.

mod contract;
mod dash;
mod lock;
mod spin;
mod standby;
mod waiting;

pub use self::contract::{Deferred, Engine, Sleeper, earlier};
pub use self::dash::Turn;
pub use self::lock::Handover;
