//! The models. `docs/protocol.md` says what each covers.

use std::time::Duration;

use wireup_core::FailurePolicy;

use super::invariant::Invariant::*;
use super::joiner;
use super::program::Call::{self, *};
use super::program::{PULLED, SMALL, endpoint, rank};
use super::scenario::Fault::*;
use super::scenario::{Role, Scenario, Start};
use super::stack::Setup;
use super::wire::Pace;

pub const ONE_RAIL: Setup =
    Setup { rails: 1, pace: Pace::Eager, heartbeats: false, size: 2, fanout: 2, policy: FailurePolicy::FailGroup };
const TWO_RAILS: Setup = Setup { rails: 2, ..ONE_RAIL };
const LAZY: Setup = Setup { pace: Pace::Lazy, ..ONE_RAIL };
const THREE: Setup = Setup { size: 3, heartbeats: true, ..ONE_RAIL };

pub fn all() -> Vec<Scenario> {
    [handshake(), delivery(), closing(), rendezvous(), groups()].into_iter().flatten().collect()
}

fn pair(setup: Setup, connector: &[Call], acceptor: &[Call]) -> Vec<Role> {
    vec![endpoint(0, setup, &[&[Connect(1)], connector].concat()), endpoint(1, setup, &[&[Accept], acceptor].concat())]
}

fn group(setup: Setup, calls: impl Fn(u8) -> Vec<Call>) -> Vec<Role> {
    (0..setup.size as u8).map(|me| rank(me, setup, &[vec![Join], calls(me)].concat())).collect()
}

fn with(mut cast: Vec<Role>, start: Start, extra: Role) -> Vec<Role> {
    cast.push(Role { start, ..extra });
    cast
}

fn handshake() -> Vec<Scenario> {
    let both_rails = || pair(TWO_RAILS, &[Connected(1), Rails(2)], &[Rails(2)]);
    let exchange =
        |setup| pair(setup, &[Send(1, SMALL), Recv(1, SMALL), Wait], &[Send(0, SMALL), Recv(0, SMALL), Wait]);
    let early = [Send(1, SMALL), Send(1, SMALL), Pause, Send(1, SMALL), Wait, Stop];
    let three = [Recv(0, SMALL), Recv(0, SMALL), Recv(0, SMALL), Wait];
    let successor = Role { name: "its successor".into(), ..endpoint(1, TWO_RAILS, &[]) };
    let lazy_rails = Setup { rails: 2, ..LAZY };
    let greet = |me: u8| vec![Connect(1 - me), Send(1 - me, SMALL), Recv(1 - me, SMALL), Wait];
    vec![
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

fn delivery() -> Vec<Scenario> {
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

fn closing() -> Vec<Scenario> {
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
        Scenario::new("close/dead-peer", I10, doomed).faults(1, &[Kill(1), Freeze(1)]).within_ms(21_000),
    ]
}

fn rendezvous() -> Vec<Scenario> {
    let tree = |size: u8, fanout| -> Vec<Role> {
        (0..size).map(|rank| joiner::role(rank, Some(rank.into()), size.into(), fanout)).collect()
    };
    let late = |mut cast: Vec<Role>, who: usize, ms| {
        cast[who].start = Start::After(Duration::from_millis(ms));
        cast
    };
    let twin = |rank, size, fanout| Role { culprit: true, ..joiner::role(4, Some(rank), size, fanout) };
    let unranked = (0..4).map(|host| joiner::role(host, (host == 0).then_some(0), 4, 2)).collect();
    let at_any_step = Start::After(Duration::ZERO);
    let mut absent = tree(4, 1);
    (absent[3].start, absent[3].culprit) = (Start::Replacing(3), true);
    vec![
        Scenario::new("rendezvous/chain", I4, tree(4, 1)).delays(1, 200).within_ms(1000),
        Scenario::new("rendezvous/unranked", I4, unranked).delays(1, 200).within_ms(1000),
        Scenario::new("rendezvous/late-root", I4, late(tree(4, 2), 0, 0)).delays(2, 200).within_ms(1000),
        Scenario::new("rendezvous/late-rank", I4, late(tree(4, 1), 2, 500)).delays(1, 500).within_ms(1000),
        Scenario::new("rendezvous/absent", I9, absent).within_ms(2000),
        Scenario::new("rendezvous/lost-link", I4, tree(4, 1)).faults(1, &[Reset]).within_ms(1000),
        Scenario::new("rendezvous/duplicate", I4, with(tree(4, 1), at_any_step, twin(1, 4, 1))).within_ms(2000),
        Scenario::new("rendezvous/duplicate-root", I4, with(tree(3, 2), at_any_step, twin(0, 3, 2))).within_ms(2000),
        Scenario::new("rendezvous/dead-chain", I9, tree(4, 1)).faults(1, &[Kill(1)]).within_ms(2000),
        Scenario::new("rendezvous/dead-tree", I9, tree(4, 2)).faults(1, &[Kill(1)]).within_ms(2000),
        Scenario::new("rendezvous/dead-middle", I9, tree(4, 1)).faults(2, &[Kill(1), Kill(2)]).within_ms(2000),
        Scenario::new("rendezvous/dead-root", I9, tree(4, 2)).faults(1, &[Kill(0)]).within_ms(2000),
        Scenario::new(
            "rendezvous/restarted",
            I4,
            with(tree(3, 1), Start::Replacing(1), joiner::role(3, Some(1), 3, 1)),
        )
        .faults(1, &[Kill(1)])
        .within_ms(2000),
    ]
}

fn groups() -> Vec<Scenario> {
    let two = Setup { size: 2, ..THREE };
    let (chain, four) = (Setup { fanout: 1, ..THREE }, Setup { size: 4, ..THREE });
    let ring = |me: u8| vec![Lend((me + 1) % 3, SMALL), Recv((me + 2) % 3, SMALL), Wait, Close];
    let root_first = |me: u8| match me {
        0 => vec![Close],
        _ => vec![Pause, Lend(3 - me, SMALL), Recv(3 - me, SMALL), RecvNothing(0), Wait, Close],
    };
    let isolated = |me: u8| match me {
        2 => vec![Pause],
        _ => vec![Pause, Lend(1 - me, SMALL), Recv(1 - me, SMALL), Wait, Close],
    };
    let aborts = |me: u8| if me == 2 { vec![Abort] } else { vec![Barrier, Close] };
    let barriers = |_| vec![Pause, Barrier, Barrier, Close];
    let parting = |me: u8| {
        if me == 1 { vec![Lend(0, PULLED), Close] } else { vec![Pause, Recv(1, PULLED), RecvNothing(1), Wait, Close] }
    };
    let anyone = [Kill(0), Kill(1), Kill(2)];
    vec![
        Scenario::new("group/two-ranks", I10, group(two, |_| vec![Barrier, Close]))
            .batches()
            .delays(1, 200)
            .within_ms(3000),
        Scenario::new("group/two-ranks-lost-link", I10, group(two, |_| vec![Barrier, Close]))
            .faults(1, &[Reset])
            .within_ms(5000),
        Scenario::new("group/two-ranks-death", I9, group(two, |_| vec![Barrier, Close]))
            .faults(1, &[Kill(0), Kill(1)])
            .within_ms(22_000),
        Scenario::new("group/ring", I6, group(chain, ring)).keeps_rails().detours(3).within_ms(3000),
        Scenario::new("group/ring-lost-link", I6, group(chain, ring)).faults(1, &[Reset]).detours(1).within_ms(5000),
        Scenario::new("group/root-leaves-first", I10, group(chain, root_first)).detours(3).within_ms(3000),
        Scenario::new("group/joined-ranks-stop", I2, group(Setup { size: 3, ..LAZY }, |_| vec![Stop]))
            .detours(3)
            .within_ms(3000),
        Scenario::new("group/barriers", I8, group(THREE, barriers)).warm().within_ms(3000),
        Scenario::new("group/barriers-of-four", I8, group(four, barriers)).warm().detours(3).within_ms(3000),
        Scenario::new("group/death-at-start", I9, group(chain, |_| vec![Barrier, Close]))
            .faults(1, &anyone)
            .detours(1)
            .within_ms(22_000),
        Scenario::new("group/death-in-barrier", I9, group(THREE, barriers))
            .warm()
            .faults(1, &anyone)
            .detours(2)
            .within_ms(3000),
        Scenario::new("group/silence", I9, group(THREE, barriers))
            .warm()
            .faults(1, &[Freeze(1)])
            .detours(1)
            .within_ms(22_000),
        Scenario::new("group/cut-rail", I6, group(Setup { rails: 2, ..THREE }, barriers))
            .warm()
            .faults(1, &[Cut])
            .detours(1)
            .within_ms(22_000),
        Scenario::new("group/late-news", I10, group(chain, ring)).delays(1, 2000).detours(1).within_ms(8000),
        Scenario::new("group/lone-sender", I10, group(Setup { heartbeats: false, pace: Pace::Lazy, ..two }, parting))
            .faults(1, &[Reset])
            .detours(2)
            .within_ms(8000),
        Scenario::new("group/abort", I9, group(chain, aborts)).detours(3).within_ms(3000),
        Scenario::new("group/isolate", I9, group(Setup { policy: FailurePolicy::Isolate, ..THREE }, isolated))
            .warm()
            .faults(1, &[Kill(2)])
            .detours(2)
            .within_ms(3000),
    ]
}
