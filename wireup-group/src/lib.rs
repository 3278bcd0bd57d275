#![doc = include_str!("../README.md")]

mod builder;
mod collectives;
mod engine;
mod group;
mod handover;
mod join;
mod launch;
mod message;
mod notice;
#[cfg(feature = "async")]
mod offload;
mod registry;
mod request;
mod root;
mod settings;
mod shared;
mod status;
mod sys;
mod transports;
mod watch;

/// What `handover` is built from. Its test puts a model checker's versions here.
mod sync {
    pub use std::sync::{Condvar, Mutex, MutexGuard, atomic};
    pub use std::thread::yield_now;
}

pub use builder::{Builder, Plan};
pub use group::{ANY_RANK, Group, Timed};
#[doc(hidden)]
pub use launch::fuzz;
pub use message::{Envelope, Message};
pub use notice::{Event, Notice};
pub use request::Request;
pub use settings::TransportKind;
pub use status::status;
pub use wireup_core::{
    Buffer, EAGER_BYTES, Epoch, Error, ErrorKind, FailurePolicy, InterfaceFilter, MAX_HEADER_BYTES, Member, Payload,
    Phase, PortRange, Rail, RailInfo, RailState, Rank, RankSet, Secret, Status, Tag,
};

/// What the `wireup` command is built on. It is no part of the public API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use wireup_core::printable;

    pub use crate::registry::{LocalJob, LocalRank, local_jobs};
    pub use crate::settings::{parse_duration, variable};
}

/// Runs an example of the documentation on each of `size` threads.
#[doc(hidden)]
pub fn doctest_ranks(size: u32, example: fn(Group) -> Result<(), Error>) {
    let mut root = Builder::new().size(size);
    let address = root.bind_root("127.0.0.1:0").expect("loopback is up").to_string();
    let others = (1..size).map(|rank| Builder::new().size(size).rank(Rank(rank)).root(&address));
    std::thread::scope(|scope| {
        for builder in others.chain([root]) {
            scope.spawn(move || builder.join().and_then(example).expect("the example works"));
        }
    });
}
