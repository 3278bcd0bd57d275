#![doc = include_str!("../README.md")]

mod builder;
mod deferred;
mod doubts;
mod engine;
mod events;
mod group;
mod job;
mod join;
mod loans;
mod message;
mod notice;
#[cfg(feature = "async")]
mod offload;
mod options;
mod request;
mod root;
mod shared;
mod status;
mod wakers;
mod watch;

pub use builder::Builder;
pub use group::{ANY_RANK, ANY_TAG, CompletionSet, DeviceStats, Group, Ready, Stats, Timed};
pub use message::{Envelope, Message};
pub use notice::{Event, Notice};
pub use options::Plan;
pub use request::Request;
pub use request::operands::Operands;
pub use status::{status, status_encrypted};
pub use wireup_collective::{Element, ElementType, Operation, Reduction, bf16, f16};
pub use wireup_core::{
    Buffer, DownRail, EAGER_BYTES, Epoch, Error, ErrorKind, FailurePolicy, InterfaceFilter, MAX_HEADER_BYTES, Member,
    Payload, Phase, Pod, PortRange, Rail, RailInfo, RailState, Rank, RankSet, RawMemory, Secret, Status, Tag, Traffic,
    Wait,
};
#[doc(inline)]
pub use wireup_launch::TransportKind;
#[doc(hidden)]
pub use wireup_launch::fuzz;
use wireup_runtime::{eventfd, handover, transports};

/// What the `wireup` command is built on. It is no part of the public API, and changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use wireup_core::printable;
    pub use wireup_launch::internal::{
        LocalJob, LocalRank, Settings, local_jobs, parse_duration, rdma_tuning, variable,
    };
}

/// Runs an example of the documentation on each of `size` threads.
#[doc(hidden)]
pub fn doctest_ranks(size: u32, example: fn(Group) -> Result<(), Error>) {
    doctest_ranks_with(size, |builder| builder, example);
}

/// The same, with other settings.
#[doc(hidden)]
pub fn doctest_ranks_with(size: u32, adjust: fn(Builder) -> Builder, example: fn(Group) -> Result<(), Error>) {
    let mut root = Builder::new().size(size);
    let address = root.bind_root("127.0.0.1:0").expect("loopback is up").to_string();
    let others = (1..size).map(|rank| Builder::new().size(size).rank(Rank(rank)).root(&address));
    std::thread::scope(|scope| {
        for builder in others.chain([root]) {
            scope.spawn(move || adjust(builder).join().and_then(example).expect("the example works"));
        }
    });
}
