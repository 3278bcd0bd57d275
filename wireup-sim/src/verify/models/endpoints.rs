//! Connections: how they are made, what they deliver and how they end.

use wireup_core::ErrorKind::{PeerFailed, Refused, Undelivered};

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::program::endpoint;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::{Role, Scenario, Start};
use crate::verify::stack::{Foreign, Setup};
use crate::verify::wire::Pace;

pub fn handshake() -> Vec<Scenario> {
    let both_rails = || pair(TWO_RAILS, &[Connected(1), Rails(2)], &[Rails(2)]);
    let exchange =
        |setup| pair(setup, &[Send(1, SMALL), Recv(1, SMALL), Wait], &[Send(0, SMALL), Recv(0, SMALL), Wait]);
    let early = [Send(1, SMALL), Send(1, SMALL), Pause, Send(1, SMALL), Wait, Stop];
    let three = [Recv(0, SMALL), Recv(0, SMALL), Recv(0, SMALL), Wait];
    let successor = Role { name: "its successor".into(), ..endpoint(1, TWO_RAILS, &[]) };
    let lazy_rails = Setup { rails: 2, ..LAZY };
    let greet = |me: u8| vec![Connect(1 - me), Send(1 - me, SMALL), Recv(1 - me, SMALL), Wait];
    let stranger = |name, foreign| {
        let acceptor = endpoint(1, Setup { foreign: Some(foreign), ..TWO_RAILS }, &[]);
        let connector = endpoint(0, TWO_RAILS, &[Connect(1), Send(1, SMALL), Wait]);
        Scenario::new(name, I1, vec![connector, acceptor]).reaches(Refused).within_ms(3000)
    };
    vec![
        stranger("handshake/other-secret", Foreign::Secret),
        stranger("handshake/other-job", Foreign::Job),
        stranger("handshake/other-attempt", Foreign::Attempt),
        Scenario::new("handshake/two-rails", I3, both_rails()).keeps_rails().batches(),
        Scenario::new("handshake/lost-link", I6, both_rails()).faults(1, &[Reset]).batches().within_ms(3000),
        Scenario::new("handshake/both-dial", I7, exchange(ONE_RAIL)).faults(2, &[Reset]).within_ms(3000),
        Scenario::new("handshake/both-dial-late", I7, both_rails()).delays(2, 1000).within_ms(3000),
        Scenario::new("handshake/both-dial-ranks", I7, group(ONE_RAIL, greet)).delays(1, 1100).within_ms(5000),
        Scenario::new("handshake/ranks-lose-links", I7, group(TWO_RAILS, greet))
            .faults(1, &[Reset])
            .delays(1, 1100)
            .detours(1)
            .within_ms(5000),
        Scenario::new("handshake/late-dial", I7, exchange(ONE_RAIL))
            .faults(1, &[Reset])
            .delays(1, 15_000)
            .within_ms(19_000),
        Scenario::new("handshake/restarted-peer", I1, with(exchange(TWO_RAILS), Start::Replacing(1), successor))
            .faults(1, &[Kill(1)])
            .within_ms(3000),
        Scenario::new("handshake/connector-stops", I2, pair(lazy_rails, &[Connected(1), Stop], &[])),
        Scenario::new("handshake/acceptor-stops", I2, pair(lazy_rails, &[Connected(1)], &[Stop])),
        Scenario::new("handshake/frozen-acceptor", I9, pair(LAZY, &[Connected(1), Send(1, SMALL), Close], &[]))
            .faults(2, &[Freeze(1), Reset])
            .detours(2)
            .within_ms(41_000),
        Scenario::new("handshake/early-sends", I6, pair(ONE_RAIL, &early, &three)).batches(),
        Scenario::new("handshake/unflushed-sends", I6, pair(Setup { pace: Pace::Narrow, ..TWO_RAILS }, &early, &three)),
    ]
}

pub fn delivery() -> Vec<Scenario> {
    let stream = |setup: Setup, lens: &[usize]| {
        let start = [Rails(setup.rails.into()), Pause];
        let sends = lens.iter().flat_map(|&len| [Send(1, len), Pause]).chain([Recv(1, SMALL), Wait]);
        let receives = lens.iter().map(|&len| Recv(0, len)).chain([Wait, Send(0, SMALL), Wait]);
        pair(
            setup,
            &start.into_iter().chain(sends).collect::<Vec<_>>(),
            &start.into_iter().chain(receives).collect::<Vec<_>>(),
        )
    };
    let pulled =
        |setup| pair(setup, &[Rails(2), Pause, Send(1, PULLED), Wait], &[Rails(2), Pause, Recv(0, PULLED), Wait]);
    let narrow = Setup { pace: Pace::Narrow, ..ONE_RAIL };
    vec![
        Scenario::new("delivery/small-reset", I6, stream(TWO_RAILS, &[SMALL, SMALL]))
            .warm()
            .faults(1, &[Reset])
            .within_ms(3000),
        Scenario::new("delivery/small-cut", I6, stream(TWO_RAILS, &[SMALL, SMALL]))
            .warm()
            .faults(1, &[Cut])
            .within_ms(3000),
        Scenario::new("delivery/pulled-reset", I6, pulled(TWO_RAILS)).warm().faults(1, &[Reset]).within_ms(3000),
        Scenario::new("delivery/pulled-cut", I6, pulled(TWO_RAILS)).warm().faults(1, &[Cut]).within_ms(4000),
        Scenario::new("delivery/pulled-killed", I5, pulled(TWO_RAILS))
            .warm()
            .faults(1, &[Kill(0), Kill(1)])
            .within_ms(3000),
        Scenario::new("delivery/mixed-narrow", I6, stream(narrow, &[PULLED, SMALL]))
            .warm()
            .faults(1, &[Reset])
            .detours(1)
            .within_ms(3000),
    ]
}

pub fn closing() -> Vec<Scenario> {
    let parting = |setup, len| pair(setup, &[Send(1, len), Close], &[Recv(0, len), RecvNothing(0), Wait, Close]);
    let both = pair(
        TWO_RAILS,
        &[Rails(2), Pause, Send(1, SMALL), Recv(1, SMALL), Wait, Close],
        &[Rails(2), Pause, Send(0, SMALL), Recv(0, SMALL), Wait, Close],
    );
    let doomed = pair(ONE_RAIL, &[Send(1, PULLED), Close], &[Recv(0, PULLED), Wait]);
    vec![
        Scenario::new("close/at-once", I10, parting(TWO_RAILS, SMALL)).batches(),
        Scenario::new("close/lost-link", I10, parting(ONE_RAIL, SMALL)).faults(2, &[Reset]).within_ms(3000),
        Scenario::new("close/pulled", I10, parting(LAZY, PULLED)).faults(1, &[Reset]).within_ms(3000),
        Scenario::new("close/two-rails", I10, parting(TWO_RAILS, SMALL)).faults(1, &[Reset]).within_ms(5000),
        Scenario::new(
            "close/cut-rail",
            I10,
            pair(TWO_RAILS, &[Rails(2), Pause, Send(1, SMALL), Close], &[Recv(0, SMALL), Wait]),
        )
        .warm()
        .faults(1, &[Cut])
        .within_ms(5000),
        Scenario::new("close/cut-goodbye", I10, pair(TWO_RAILS, &[Rails(2), Pause, Close], &[RecvNothing(0), Wait]))
            .warm()
            .faults(1, &[Cut])
            .within_ms(12_000),
        Scenario::new("close/both", I10, both).warm().batches().delays(1, 1000).within_ms(3000),
        Scenario::new("close/dead-peer", I10, doomed)
            .faults(1, &[Kill(1), Freeze(1)])
            .reaches(Undelivered)
            .within_ms(21_000),
        Scenario::new(
            "close/unheard-message",
            I11,
            pair(ONE_RAIL, &[Connected(1), Pause, Send(1, SMALL), Close], &[Recv(0, SMALL), Wait]),
        )
        .warm()
        .faults(1, &[Kill(1)])
        .reaches(PeerFailed)
        .within_ms(3000),
    ]
}
