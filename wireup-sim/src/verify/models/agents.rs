//! One-sided transfers: the production service at both ends.

use crate::oracle::invariant::Invariant::*;
use crate::verify::agent::Step::*;
use crate::verify::agent::{LARGE, TINY, agents};
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;

pub fn transfers() -> Vec<Scenario> {
    let twice = || agents(2, &[Rails, Pause, Write(LARGE), Wait, Write(LARGE), Wait], &[]);
    let revoking = |step| agents(1, &[Rails, Pause, step, Wait], &[Pause, Revoke]);
    let is_denied = |view: &crate::verify::view::View| view.was_turned_back;
    vec![
        Scenario::new("agent/early", I6, agents(1, &[Write(TINY), Wait, Read(TINY), Wait], &[]))
            .faults(1, &[Reset])
            .detours(2)
            .within_ms(3000),
        Scenario::new("agent/write-reset", I15, twice()).warm().faults(1, &[Reset]).detours(1).within_ms(3000),
        Scenario::new("agent/write-cut", I15, twice()).warm().faults(1, &[Cut]).detours(1).within_ms(6000),
        Scenario::new("agent/read", I15, agents(2, &[Rails, Pause, Read(LARGE), Wait], &[]))
            .warm()
            .faults(1, &[Reset, Cut, Kill(1)])
            .detours(1)
            .within_ms(6000),
        Scenario::new("agent/denied", I15, agents(1, &[Rails, Pause, Trespass, Write(TINY), Wait], &[]))
            .warm()
            .faults(1, &[Reset])
            .detours(1)
            .shows(is_denied)
            .within_ms(3000),
        Scenario::new("agent/revoked-write", I15, revoking(Write(LARGE))).warm().shows(is_denied),
        Scenario::new("agent/revoked-read", I15, revoking(Read(LARGE))).warm().shows(is_denied),
        Scenario::new("agent/frozen-writer", I15, revoking(Write(LARGE)))
            .warm()
            .faults(1, &[Freeze(0), Kill(0)])
            .detours(2)
            .within_ms(3000),
    ]
}
