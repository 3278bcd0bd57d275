//! Processes that die, lack something or do not run, and who is blamed for it.

use wireup_core::ErrorKind::{Exhausted, PeerFailed};

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;

pub fn deaths() -> Vec<Scenario> {
    let talk =
        |peer| [Lend(peer, SMALL), Idle(1000), Lend(peer, PULLED), Recv(peer, SMALL), Recv(peer, PULLED), Wait, Close];
    let three = [Lend(1, SMALL), Lend(1, PULLED), Lend(1, SMALL), Close];
    let takes_three = [Recv(0, PULLED), Recv(0, PULLED), Recv(0, PULLED), Wait, Close];
    let late = [Idle(1000), Recv(0, PULLED), Wait, Recv(0, PULLED), Wait, Recv(0, PULLED), Wait, Close];
    let large = [Send(1, PULLED), Wait, Close];
    let held_up = [Send(1, PULLED), Idle(1), Doze(1000), Wait, Close];
    let meets = [BARRIER, Close];
    let waits = [Recv(1, SMALL), Wait, Close];
    let death = |name, about, cast, fault| {
        Scenario::new(name, about, cast).warm().faults(1, &[fault]).reaches(PeerFailed).within_ms(3000)
    };
    vec![
        death("isolate/bystanders", I9, ranks(isolating(TWO), &[&talk(1), &talk(0), &[]]), Kill(2)).detours(2),
        death("isolate/killed-sender", I11, ranks(isolating(TWO), &[&three, &takes_three]), Kill(0)),
        death("isolate/late-receiver", I11, ranks(isolating(TWO), &[&three, &late]), Kill(0)),
        death("isolate/killed-receiver", I11, ranks(isolating(TWO), &[&three, &takes_three]), Kill(1)),
        death("isolate/in-a-barrier", I12, ranks(isolating(TWO), &[&meets, &meets, &meets]), Kill(2)).detours(1),
        death("death/of-a-third", I11, ranks(TWO, &[&held_up, &[Idle(5), Recv(0, PULLED), Wait, Close], &[]]), Kill(2))
            .detours(2),
        Scenario::new("death/abort-of-a-third", I11, ranks(TWO, &[&large, &[Recv(0, PULLED), Wait, Close], &[Abort]]))
            .warm()
            .within_ms(3000),
        Scenario::new(
            "death/behind-a-silent-rail",
            I9,
            ranks(Setup { rails: 2, ..TWO }, &[&waits, &[Lend(0, SMALL), Close]]),
        )
        .warm()
        .faults(2, &[Cut, Kill(1)])
        .detours(1)
        .within_ms(12_000),
        death(
            "death/host-of-an-endpoint",
            I9,
            pair(ONE_RAIL, &[Connected(1), Pause, Recv(1, SMALL), Wait, Close], &[Pause, Send(0, SMALL), Wait]),
            PowerOff(1),
        )
        .within_ms(21_000),
        death("death/host-of-a-manual-rank", I9, ranks(ONE_RAIL, &[&waits, &[Lend(0, SMALL), Close]]), PowerOff(1))
            .within_ms(21_000),
    ]
}

pub fn shortages() -> Vec<Scenario> {
    let (takes_all, more) = ([Drain(0), Wait, Close], Lend(1, SMALL));
    let briefly = [more, Starve(true), Pause, more, Idle(3000), Starve(false), more, more, more, Close];
    let outlasting = [more, Starve(true), Pause, more, Idle(12_000), Starve(false), more, more, more, Close];
    let for_good = [more, Starve(true), Pause, more, Close];
    let deaf = [Starve(true), Idle(3000), Starve(false), Drain(0), Wait, Close];
    let two = [Lend(1, PULLED), Lend(1, SMALL), Close];
    let starts_short = |me: u8| match me {
        2 => vec![Starve(true), Idle(3000), Close],
        _ => vec![Idle(2000), Lend(1 - me, SMALL), Recv(1 - me, SMALL), Wait, Close],
    };
    let lost_link = |name, cast| Scenario::new(name, I12, cast).warm().faults(1, &[Reset]).detours(2).within_ms(8000);
    vec![
        lost_link("shortage/sender", ranks(TWO, &[&briefly, &takes_all])),
        lost_link("shortage/sender-isolated", ranks(isolating(TWO), &[&briefly, &takes_all])),
        lost_link("shortage/for-good", ranks(TWO, &[&for_good, &takes_all])).reaches(Exhausted).within_ms(45_000),
        lost_link("shortage/for-good-isolated", ranks(isolating(TWO), &[&for_good, &takes_all]))
            .reaches(Exhausted)
            .within_ms(45_000),
        Scenario::new("shortage/as-the-group-forms", I12, group(isolating(THREE), starts_short))
            .detours(1)
            .reaches(Exhausted)
            .within_ms(45_000),
        lost_link("shortage/outlasting", ranks(isolating(ONE_RAIL), &[&outlasting, &takes_all]))
            .reaches(Exhausted)
            .within_ms(45_000),
        lost_link("shortage/receiver", ranks(TWO, &[&[more, Pause, more, Close], &deaf])),
        Scenario::new(
            "shortage/memory",
            I11,
            ranks(TWO, &[&two, &[UseUpMemory, RecvBare(0), RecvBare(0), Wait, Close]]),
        )
        .warm()
        .shows(|view| view.was_turned_back)
        .within_ms(3000),
    ]
}

pub fn pauses() -> Vec<Scenario> {
    let talk = |peer| [Lend(peer, SMALL), Recv(peer, SMALL), Wait, Close];
    let waits = |peer| [Idle(2500), Lend(peer, SMALL), Recv(peer, SMALL), Wait, Close];
    let rarely = [Doze(12_000), Lend(1, SMALL), Doze(12_000), Doze(12_000), Recv(1, SMALL), Wait, Close];
    let sleeper = [Pause, Doze(15_000), Recv(0, PULLED), Wait, Close];
    let pause = |name, cast| Scenario::new(name, I12, cast).warm().within_ms(40_000);
    vec![
        pause("pause/short", ranks(TWO, &[&waits(1), &waits(0)])).faults(1, &[Stall(Some(0), 6000)]),
        pause("pause/long", ranks(TWO, &[&waits(1), &waits(0)]))
            .faults(1, &[Stall(Some(0), 15_000)])
            .reaches(PeerFailed),
        pause("pause/whole-job", ranks(Setup { rails: 2, ..TWO }, &[&waits(1), &waits(0)]))
            .faults(1, &[Stall(None, 15_000)])
            .detours(2),
        pause("pause/whole-job-lost-link", ranks(TWO, &[&talk(1), &talk(0)]))
            .faults(2, &[Stall(None, 15_000), Reset])
            .detours(1),
        Scenario::new("pause/whole-job-at-start", I12, group(TWO, |_| vec![BARRIER, Close]))
            .faults(1, &[Stall(None, 15_000)])
            .detours(1)
            .within_ms(20_000),
        pause("pause/rare-polls", {
            let mut cast = ranks(TWO, &[&[], &[Lend(0, SMALL), Recv(0, SMALL), Wait, Drain(0), Wait, Close]]);
            cast[0] = ranks(ONE_RAIL, &[&rarely, &[]]).remove(0);
            cast
        })
        .faults(1, &[Reset])
        .detours(1)
        .within_ms(60_000),
        pause("pause/endpoint", pair(ONE_RAIL, &[Connected(1), Pause, Send(1, PULLED), Wait, Close], &sleeper)),
    ]
}
