//! Takes the processes of a job from just launched to proven connected.

#![allow(dead_code, unused_imports)]

mod launch;
mod registry;
mod settings;

#[doc(hidden)]
pub use launch::fuzz;
pub use registry::{LocalJob, LocalRank, local_jobs};
pub use settings::TransportKind;
#[doc(hidden)]
pub use settings::parse_duration;
