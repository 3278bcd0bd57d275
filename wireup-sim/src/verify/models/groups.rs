//! Groups: how they form, work together and end.

use std::time::Duration;

use wireup_core::ErrorKind::{Aborted, Conflict, PeerFailed};

use super::cast::*;
use crate::oracle::blame::Conduct;
use crate::oracle::collective::Collective::{Allgather, Broadcast};
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::joiner;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::{Role, Scenario, Start};
use crate::verify::stack::Setup;
use crate::verify::view::View;
use crate::verify::wire::Pace;

pub fn rendezvous() -> Vec<Scenario> {
    let tree = |size: u8, fanout| -> Vec<Role> {
        (0..size).map(|rank| joiner::role(rank, Some(rank.into()), size.into(), fanout)).collect()
    };
    let late = |mut cast: Vec<Role>, who: usize, ms| {
        cast[who].start = Start::After(Duration::from_millis(ms));
        cast
    };
    let twin = |rank, size, fanout| Role {
        conduct: Conduct { at_odds: true, ..Conduct::default() },
        ..joiner::role(4, Some(rank), size, fanout)
    };
    let unranked = (0..4).map(|host| joiner::role(host, (host == 0).then_some(0), 4, 2)).collect();
    let at_any_step = Start::After(Duration::ZERO);
    let mut absent = tree(4, 1);
    (absent[3].start, absent[3].conduct.dead) = (Start::Replacing(3), true);
    // Rank 2 never comes, and rank 3, at the end of the chain, may be out of time first.
    let partial = |last_timeout_ms| -> Vec<Role> {
        let timeout_ms = |rank| if rank == 3 { last_timeout_ms } else { 2000 };
        let mut cast: Vec<_> = (0..4).map(|rank| joiner::content_with_less(rank, 4, 1, timeout_ms(rank))).collect();
        (cast[2].start, cast[2].conduct.dead) = (Start::Replacing(2), true);
        cast
    };
    let mut mixed = partial(2000);
    mixed[3] = joiner::role(3, Some(3), 4, 1);
    let last_joins = |view: &View| view.joined.is_some_and(|(rank, _)| rank == 3);
    vec![
        Scenario::new("rendezvous/partial", I4, partial(2000)).shows(last_joins).within_ms(2000),
        Scenario::new("rendezvous/partial-hurried", I4, partial(1200)).shows(last_joins).within_ms(1200),
        Scenario::new("rendezvous/partial-unwanted", I4, mixed).within_ms(3000),
        Scenario::new("rendezvous/partial-death", I9, partial(1200)).faults(1, &[Kill(0), Kill(1)]).within_ms(3000),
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
        // The dead process's claim may arrive after its successor's, and before the news of its death. That is a conflict.
        Scenario::new("rendezvous/restarted", I4, with(tree(3, 1), Start::Replacing(1), twin(1, 3, 1)))
            .faults(1, &[Kill(1)])
            .within_ms(2000),
    ]
}

pub fn groups() -> Vec<Scenario> {
    let two = Setup { size: 2, ..THREE };
    let (chain, four) = (Setup { fanout: 1, ..THREE }, Setup { size: 4, ..THREE });
    let ring = |me: u8| vec![Lend((me + 1) % 3, SMALL), Recv((me + 2) % 3, SMALL), Wait, Close];
    let root_first = |me: u8| match me {
        0 => vec![Close],
        _ => vec![Pause, Lend(3 - me, SMALL), Recv(3 - me, SMALL), RecvNothing(0), Wait, Close],
    };
    let aborts = |me: u8| if me == 2 { vec![Abort] } else { vec![BARRIER, Close] };
    let barriers = |_| vec![Pause, BARRIER, BARRIER, Close];
    let parting = |me: u8| {
        if me == 1 { vec![Lend(0, PULLED), Close] } else { vec![Pause, Recv(1, PULLED), RecvNothing(1), Wait, Close] }
    };
    let anyone = [Kill(0), Kill(1), Kill(2)];
    vec![
        Scenario::new("group/two-ranks", I10, group(two, |_| vec![BARRIER, Close]))
            .batches()
            .delays(1, 200)
            .within_ms(3000),
        Scenario::new("group/two-ranks-lost-link", I10, group(two, |_| vec![BARRIER, Close]))
            .faults(1, &[Reset])
            .within_ms(5000),
        Scenario::new("group/two-ranks-death", I9, group(two, |_| vec![BARRIER, Close]))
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
        Scenario::new("group/death-at-start", I9, group(chain, |_| vec![BARRIER, Close]))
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
        Scenario::new("group/abort", I9, group(chain, aborts)).detours(3).reaches(Aborted).within_ms(3000),
    ]
}

pub fn collectives() -> Vec<Scenario> {
    let (from, gather) = (|root| Together(Broadcast(root, SMALL)), Together(Allgather(SMALL)));
    let all = |setup, size, calls: &[_]| ranks(setup, &vec![calls; size]);
    let mismatch =
        |name, calls: &[&[_]]| Scenario::new(name, I13, ranks(TWO, calls)).warm().reaches(Conflict).within_ms(3000);
    vec![
        Scenario::new("collective/each-kind", I13, all(TWO, 3, &[from(1), gather, Close])).warm().within_ms(3000),
        Scenario::new("collective/large-lost-link", I13, all(TWO, 2, &[Together(Broadcast(1, PULLED)), gather, Close]))
            .warm()
            .faults(1, &[Reset])
            .detours(1)
            .within_ms(5000),
        Scenario::new("collective/death", I11, all(TWO, 3, &[from(0), gather, Close]))
            .warm()
            .faults(1, &[Kill(0), Kill(2)])
            .detours(1)
            .reaches(PeerFailed)
            .within_ms(3000),
        mismatch("collective/two-roots", &[&[from(0), Close], &[from(1), Close]]),
        mismatch("collective/no-root", &[&[from(1), Close], &[from(0), Close]]),
        mismatch("collective/barrier-and-bcast", &[&[from(0), BARRIER, Close], &[BARRIER, from(0), Close]]),
        mismatch("collective/one-root-of-three", &[&[from(0), BARRIER, Close], &[from(0), Close], &[from(1), Close]]),
        mismatch(
            "collective/one-kind-of-four",
            &[&[gather, Close], &[gather, Close], &[gather, Close], &[BARRIER, Close]],
        )
        .detours(3),
    ]
}
