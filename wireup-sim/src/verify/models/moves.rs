//! An address that is replaced at any step. Only its owner is told, and the old one answers nobody.
//!
//! Each process ends by waiting for the other's last message and stays, so that none is gone when the other moves.

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;

pub fn moves() -> Vec<Scenario> {
    let trade = |setup: Setup, len| {
        let ready = Rails(setup.rails.into());
        let (first, second) = (
            [ready, Pause, Send(1, len), Recv(1, SMALL), Wait],
            [ready, Pause, Recv(0, len), Wait, Send(0, SMALL), Wait],
        );
        pair(setup, &first, &second)
    };
    let connecting = pair(ONE_RAIL, &[Send(1, SMALL), Recv(1, SMALL), Wait], &[Recv(0, SMALL), Send(0, SMALL), Wait]);
    let either = [Move(0), Move(1)];
    vec![
        Scenario::new("move/only-rail", I6, trade(ONE_RAIL, PULLED)).warm().faults(1, &either).within_ms(3000),
        Scenario::new("move/one-of-two-rails", I7, trade(TWO_RAILS, SMALL))
            .warm()
            .faults(1, &either)
            .detours(2)
            .within_ms(3000),
        Scenario::new("move/connector", I3, connecting).faults(1, &[Move(0)]).within_ms(3000),
        Scenario::new("move/in-a-barrier", I8, group(THREE, |_| vec![Pause, BARRIER, BARRIER]))
            .warm()
            .faults(1, &[Move(0), Move(2)])
            .detours(1)
            .within_ms(3000),
    ]
}
