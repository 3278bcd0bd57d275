//! Messages between ranks by every way that they can take, and those that are withdrawn or have to wait.

use wireup_core::ErrorKind::{Conflict, PeerFailed, PeerLeft};

use super::cast::*;
use super::vectors::tiny;
use crate::oracle::invariant::Invariant::*;
use crate::oracle::vector::Shape::Allreduce;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;
use crate::verify::wire::Pace;

pub fn fast_paths() -> Vec<Scenario> {
    let spinning = Setup { spins: true, ..TWO };
    let ping_pong = |setup| {
        let ping = [Lend(1, SMALL), Lend(1, SMALL), Recv(1, SMALL), Wait, Lend(1, SMALL), Close];
        ranks(setup, &[&ping, &[Recv(0, SMALL), Wait, Lend(0, SMALL), Drain(0), Wait, Close]])
    };
    let behind_large =
        ranks(spinning, &[&[Send(1, PULLED), Lend(1, SMALL), Pause, Lend(1, SMALL), Close], &[Drain(0), Wait, Close]]);
    let ring = |me: u8| vec![Pause, Lend((me + 1) % 3, SMALL), Recv((me + 2) % 3, SMALL), Wait, BARRIER, Close];
    let mixed = [Lend(1, SMALL), Pause, Lend(1, SMALL), Lend(1, PULLED), Lend(1, SMALL), Close];
    let takes = [Take(0), Pause, Take(0), Pause, Take(0), Take(0), Drain(0), Wait, Close];
    let sum = tiny(Allreduce, 2);
    let (barriers, sums) = ([BARRIER, BARRIER, BARRIER, Close], [sum, sum, BARRIER, Close]);
    let dashing =
        |name, cast| Scenario::new(name, I13, cast).warm().detours(2).shows(|view| view.has_dashed).within_ms(5000);
    let fast =
        |name, cast| Scenario::new(name, I6, cast).warm().shows(|view| view.was_fast == [true; 2]).within_ms(5000);
    vec![
        fast("fast/lost-link", ping_pong(spinning)).faults(1, &[Reset]),
        Scenario::new("fast/two-rails", I6, ping_pong(Setup { rails: 2, ..spinning }))
            .warm()
            .faults(1, &[Reset, Cut])
            .detours(2)
            .shows(|view| view.was_fast[1])
            .within_ms(5000),
        Scenario::new("fast/full-link", I6, ping_pong(Setup { pace: Pace::Narrow, ..spinning })).warm().within_ms(3000),
        Scenario::new("fast/taking", I11, ranks(isolating(TWO), &[&mixed, &takes]))
            .warm()
            .faults(1, &[Reset, Kill(0)])
            .detours(2)
            .shows(|view| view.has_dashed)
            .within_ms(5000),
        dashing("fast/barriers", ranks(spinning, &[&barriers, &barriers])).faults(1, &[Reset, Kill(1)]),
        dashing("fast/vectors", ranks(spinning, &[&sums, &sums, &sums])).faults(1, &[Kill(2)]),
        dashing("fast/mismatch", ranks(spinning, &[&barriers, &[BARRIER, BARRIER, sum, Close]])).reaches(Conflict),
        fast("fast/behind-a-large-one", behind_large),
        fast("fast/ring", group(Setup { size: 3, ..spinning }, ring)).faults(1, &[Kill(2)]).detours(2),
    ]
}

pub fn two_transports() -> Vec<Scenario> {
    let setup = Setup { two_transports: true, ..TWO };
    let parting = |setup| ranks(setup, &[&[Lend(1, SMALL), Lend(1, PULLED), Close], &[Drain(0), Wait, Close]]);
    let crossing = |me: u8| vec![Pause, Lend(1 - me, SMALL), BARRIER, Recv(1 - me, SMALL), Wait, Close];
    vec![
        Scenario::new("transports/parting", I10, parting(setup)).warm().within_ms(3000),
        Scenario::new("transports/lost-link", I10, parting(setup))
            .warm()
            .faults(1, &[Reset])
            .detours(2)
            .within_ms(5000),
        Scenario::new("transports/death", I11, parting(isolating(setup)))
            .warm()
            .faults(1, &[Kill(0), Kill(1)])
            .detours(2)
            .reaches(PeerFailed)
            .within_ms(3000),
        Scenario::new("transports/both-spin", I6, group(Setup { spins: true, ..setup }, crossing))
            .warm()
            .detours(4)
            .within_ms(3000),
    ]
}

pub fn cancellation() -> Vec<Scenario> {
    let takes_all = [Drain(0), Wait, Close];
    let sends = [Send(1, MEDIUM), Send(1, SMALL), Pause, Cancel, Send(1, PULLED), Pause, Cancel, Lend(1, SMALL), Close];
    let forgets = [Send(1, SMALL), Abandon, Send(1, PULLED), Pause, Abandon, Close];
    let two = [Lend(1, PULLED), Lend(1, SMALL), Close];
    let hesitates = |then| ranks(TWO, &[&two, &[Recv(0, PULLED), Pause, then, Pause, Drain(0), Wait, Close]]);
    let mut unwanted = ranks(TWO, &[&[Lend(1, SMALL), Send(1, PULLED), Close], &[Close]]);
    unwanted[1].conduct.left = true;
    vec![
        Scenario::new("cancel/sends", I11, ranks(TWO, &[&sends, &takes_all]))
            .warm()
            .shows(|view| view.was_turned_back)
            .within_ms(3000),
        Scenario::new("cancel/receive", I11, hesitates(Cancel))
            .warm()
            .shows(|view| view.was_turned_back)
            .within_ms(3000),
        Scenario::new("cancel/abandoned-sends", I11, ranks(TWO, &[&forgets, &takes_all]))
            .warm()
            .faults(1, &[Reset, Kill(1)])
            .detours(2)
            .within_ms(5000),
        Scenario::new("cancel/abandoned-receive", I11, hesitates(Abandon)).warm().within_ms(3000),
        Scenario::new(
            "cancel/abandoned-and-lost",
            I11,
            ranks(isolating(TWO), &[&two, &[Recv(0, PULLED), Pause, Abandon, Drain(0), Wait, Close]]),
        )
        .warm()
        .faults(1, &[Reset, Kill(0)])
        .detours(2)
        .within_ms(5000),
        Scenario::new("cancel/receiver-leaves", I11, unwanted).warm().reaches(PeerLeft).within_ms(3000),
    ]
}

pub fn recalls() -> Vec<Scenario> {
    let takes_all = [Pause, Drain(0), Wait, Close];
    let regrets = [Send(1, PULLED), Pause, Recall, Lend(1, SMALL), Close];
    let two = [Lend(1, PULLED), Lend(1, SMALL), Close];
    let hesitates = [Recv(0, PULLED), Pause, Recall, Drain(0), Wait, Close];
    let both = [Recv(0, PULLED), Pause, Recall, Pause, Drain(0), Wait, Close];
    let model = |name, setup, calls: &[&[_]]| {
        Scenario::new(name, I15, ranks(setup, calls)).warm().shows(|view| view.was_turned_back).within_ms(5000)
    };
    vec![
        model("recall/send", TWO, &[&regrets, &takes_all]).detours(4),
        model("recall/receive", TWO, &[&two, &hesitates]),
        model("recall/both", TWO, &[&regrets, &both]).detours(3),
        model("recall/send-and-fault", isolating(TWO), &[&regrets, &takes_all]).faults(1, &[Reset, Kill(0)]).detours(2),
        model("recall/receive-and-fault", isolating(TWO), &[&two, &hesitates]).faults(1, &[Reset, Kill(0)]).detours(2),
    ]
}

pub fn budgets() -> Vec<Scenario> {
    let tight = Setup { tight: true, ..TWO };
    let late = [Pause, Drain(0), Wait, Close];
    let spends = [Lend(1, 5 << 10), Lend(1, MEDIUM), Lend(1, 2 << 10), Lend(1, 2 << 10), Close];
    let copies = [Lend(1, PULLED), Lend(1, PULLED), Lend(1, SMALL), Close];
    // Each sends before it receives, and waits for its send.
    let ring = |me: u8| vec![Pause, Send(1 - me, MEDIUM), Wait, Recv(1 - me, MEDIUM), Wait, Close];
    vec![
        Scenario::new("budget/spent", I6, ranks(tight, &[&spends, &late]))
            .warm()
            .faults(1, &[Reset])
            .detours(2)
            .within_ms(5000),
        Scenario::new("budget/copies", I6, ranks(tight, &[&copies, &late]))
            .warm()
            .shows(|view| view.was_turned_back)
            .within_ms(3000),
        Scenario::new(
            "budget/asks-again",
            I6,
            ranks(tight, &[&[Lend(1, MEDIUM), Pause, Send(1, MEDIUM), Close], &late]),
        )
        .warm()
        .within_ms(3000),
        Scenario::new("budget/send-first", I6, group(ONE_RAIL, ring)).warm().within_ms(3000),
    ]
}
