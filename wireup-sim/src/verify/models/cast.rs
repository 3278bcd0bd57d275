//! The settings and casts that models share.

use wireup_core::FailurePolicy;

use crate::oracle::collective::Collective;
use crate::verify::call::Call::{self, *};
use crate::verify::program::{endpoint, rank};
use crate::verify::scenario::{Role, Start};
use crate::verify::stack::Setup;
use crate::verify::wire::{Memory, Pace};

pub const ONE_RAIL: Setup = Setup {
    rails: 1,
    pace: Pace::Eager,
    memory: Memory::Apart,
    heartbeats: false,
    tight: false,
    foreign: None,
    size: 2,
    fanout: 2,
    policy: FailurePolicy::FailGroup,
    spins: false,
    two_transports: false,
    together: false,
    impatient: false,
    speaker: None,
};
pub const TWO_RAILS: Setup = Setup { rails: 2, ..ONE_RAIL };
pub const LAZY: Setup = Setup { pace: Pace::Lazy, ..ONE_RAIL };
pub const TWO: Setup = Setup { heartbeats: true, ..ONE_RAIL };
pub const THREE: Setup = Setup { size: 3, ..TWO };
pub const BARRIER: Call = Together(Collective::Barrier);

pub fn pair(setup: Setup, connector: &[Call], acceptor: &[Call]) -> Vec<Role> {
    vec![endpoint(0, setup, &[&[Connect(1)], connector].concat()), endpoint(1, setup, &[&[Accept], acceptor].concat())]
}

pub fn group(setup: Setup, calls: impl Fn(u8) -> Vec<Call>) -> Vec<Role> {
    (0..setup.size as u8).map(|me| rank(me, setup, &[vec![Join], calls(me)].concat())).collect()
}

pub fn with(mut cast: Vec<Role>, start: Start, extra: Role) -> Vec<Role> {
    cast.push(Role { start, ..extra });
    cast
}

/// Ranks that join, pause, and then make these calls.
pub fn ranks(setup: Setup, calls: &[&[Call]]) -> Vec<Role> {
    group(Setup { size: calls.len() as u32, ..setup }, |me| [&[Pause], calls[usize::from(me)]].concat())
}

pub fn isolating(setup: Setup) -> Setup {
    Setup { policy: FailurePolicy::Isolate, ..setup }
}
