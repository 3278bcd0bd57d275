//! What makes a short job cheap: speakers, messages that ride on the handshake, and a close of all ranks together.

use std::time::Duration;

use wireup_core::ErrorKind::{Conflict, Missing, PeerFailed};

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::joiner::with_speaker;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::{Role, Scenario, Start};
use crate::verify::stack::Setup;
use crate::verify::wire::Pace;

pub fn speakers() -> Vec<Scenario> {
    // Rank 1 speaks for all but the root.
    let host = |size: u8| -> Vec<Role> {
        (0..size).map(|rank| with_speaker(rank, Some(rank.into()), size.into(), 1)).collect()
    };
    let late = |mut cast: Vec<Role>, who: usize, ms| {
        cast[who].start = Start::After(Duration::from_millis(ms));
        cast
    };
    let rival = |rank, size| {
        let mut role = with_speaker(4, Some(rank), size, 1);
        role.conduct.at_odds = true;
        role
    };
    let unranked = (0..4).map(|host| with_speaker(host, (host == 0).then_some(0), 4, 1)).collect();
    let absent = |who: u8| {
        let mut cast = host(4);
        (cast[usize::from(who)].start, cast[usize::from(who)].conduct.dead) = (Start::Replacing(who), true);
        cast
    };
    let mut disputed = host(3);
    disputed[0].conduct.at_odds = true;
    let model = |name, about, cast| Scenario::new(name, about, cast).within_ms(2000);
    let spoken = |name, about, cast| model(name, about, cast).shows(|view| view.was_spoken_for);
    vec![
        spoken("speaker/two-wards", I4, host(4)).delays(1, 600),
        spoken("speaker/unranked", I4, unranked).delays(1, 600),
        spoken("speaker/late-ward", I4, late(host(4), 3, 200)).delays(1, 600),
        spoken("speaker/late-root", I4, late(host(3), 0, 100)).delays(1, 600),
        spoken("speaker/lost-link", I4, late(host(4), 3, 0)).faults(1, &[Reset]),
        model("speaker/absent-ward", I9, absent(3)).reaches(Missing),
        model("speaker/absent-root", I9, absent(0)).reaches(Missing).detours(1),
        spoken("speaker/dead", I9, host(4)).faults(1, &[Kill(1), Kill(2)]),
        // Only whole ranks can find a parent silent.
        model("speaker/stopped", I12, group(Setup { speaker: Some(1), ..THREE }, |_| vec![BARRIER, Close]))
            .faults(1, &[Freeze(1)])
            .detours(1)
            .reaches(Missing)
            .within_ms(45_000),
        model("speaker/duplicate", I4, with(host(3), Start::After(Duration::ZERO), rival(2, 3))).reaches(Conflict),
        model("speaker/other-size", I4, with(disputed, Start::First, rival(2, 4))).reaches(Conflict),
        spoken("speaker/restarted", I4, with(host(3), Start::Replacing(1), rival(1, 3))).faults(1, &[Kill(1)]),
        spoken("speaker/restarted-ward", I4, with(host(3), Start::Replacing(2), rival(2, 3))).faults(1, &[Kill(2)]),
    ]
}

pub fn first_messages() -> Vec<Scenario> {
    let swap = |len| move |me: u8| vec![Send(1 - me, len), Recv(1 - me, len), Wait, Close];
    let rides = |name, about, cast| Scenario::new(name, about, cast).shows(|view| view.was_spared[0]).within_ms(5000);
    let receiver_stops = |me: u8| match me {
        0 => vec![Send(1, SMALL), Wait, Stop],
        _ => vec![Recv(0, SMALL), Wait, Stop],
    };
    let sender_stops = |me: u8| match me {
        1 => vec![Send(0, SMALL), Wait, Stop],
        _ => vec![Recv(1, SMALL), Wait, Stop],
    };
    let lazy = Setup { pace: Pace::Lazy, ..TWO };
    // Rank 3 gets its roster from rank 1, and rank 2 from the root.
    let to_the_last = |me: u8| match me {
        2 => vec![Lend(3, SMALL), BARRIER, Close],
        3 => vec![Recv(2, SMALL), Wait, BARRIER, Close],
        _ => vec![BARRIER, Close],
    };
    vec![
        rides("first/small", I6, group(TWO, swap(SMALL))).batches(),
        rides("first/lost-link", I11, group(TWO, swap(SMALL))).faults(1, &[Reset]).detours(2),
        rides("first/large-on-two-rails", I6, group(Setup { rails: 2, ..lazy }, swap(PULLED))).detours(2),
        rides("first/death", I11, group(TWO, swap(SMALL))).faults(1, &[Kill(0), Kill(1)]).detours(2).within_ms(22_000),
        Scenario::new("first/rank-0-sends-and-stops", I2, group(lazy, receiver_stops)).within_ms(3000),
        Scenario::new("first/rank-1-sends-and-stops", I2, group(lazy, sender_stops)).within_ms(3000),
        Scenario::new("first/held-for-the-roster", I12, group(Setup { size: 4, impatient: true, ..TWO }, to_the_last))
            .faults(1, &[Freeze(1)])
            .detours(0)
            .reaches(PeerFailed)
            .within_ms(45_000),
    ]
}

pub fn closing_together() -> Vec<Scenario> {
    let two = Setup { together: true, ..TWO };
    // Nothing waits for these, so they are still on their way as the ranks close, or find their receiver gone.
    let ring = |setup, size: u8, len| {
        let calls: Vec<_> = (0..size).map(|me| vec![Lend((me + 1) % size, len), Close]).collect();
        let mut cast = ranks(setup, &calls.iter().map(Vec::as_slice).collect::<Vec<_>>());
        cast.iter_mut().for_each(|role| role.conduct.left = true);
        cast
    };
    let goes = |name, cast| Scenario::new(name, I11, cast).warm().shows(|view| view.was_spared[1]).within_ms(5000);
    let late = [Idle(1000), Recv(2, SMALL), Wait, RecvNothing(2), Wait, Close];
    vec![
        goes("together/two", ring(two, 2, SMALL)).delays(2, 200),
        goes("together/large", ring(Setup { pace: Pace::Lazy, ..two }, 2, PULLED)).delays(1, 200).detours(2),
        goes("together/two-transports", ring(Setup { two_transports: true, ..two }, 2, SMALL))
            .delays(1, 200)
            .detours(2),
        goes("together/three-late", ring(two, 3, SMALL)).delays(1, 200).detours(2),
        goes("together/three-lost-link", ring(two, 3, SMALL)).faults(1, &[Reset]).detours(1),
        goes("together/three-death", ring(two, 3, SMALL)).faults(1, &[Kill(0), Kill(2)]).detours(1),
        goes("together/four", ring(two, 4, SMALL)).delays(1, 200).detours(1),
        Scenario::new("together/one-goes-on", I10, ranks(two, &[&[Close], &late, &[Lend(1, SMALL), Close]]))
            .warm()
            .detours(2)
            .within_ms(3000),
    ]
}
