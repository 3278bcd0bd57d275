//! The models as tests, that the checker does not pass what it has not shown, and runs too wide for a model.

use std::time::Duration;

use wireup_core::{Config, Endpoint, ErrorKind, Secret, Time};

use super::call::Call::{self, *};
use super::message::SMALL;
use super::models::{self, cast::ONE_RAIL};
use super::program::endpoint;
use super::scenario::Scenario;
use super::search::{Failure, explore};
use super::wire::{Arrival, End, Output, Pace, Wire};
use crate::oracle::invariant::Invariant;

/// The largest models. `cargo xtask verify` explores every order of them, and a test only those with few detours.
const LARGE: [&str; 8] = [
    "handshake/lost-link",
    "handshake/both-dial",
    "handshake/both-dial-late",
    "handshake/restarted-peer",
    "delivery/small-reset",
    "close/pulled",
    "rendezvous/dead-middle",
    "fast/lost-link",
];

const CONNECTIONS: &[&str] = &["handshake/", "delivery/", "close/"];
const NEIGHBOURS: &[&str] = &["neighbours/"];
const GROUPS: &[&str] = &["rendezvous/", "group/", "collective/", "vector/"];
const STARTS: &[&str] = &["speaker/", "first/", "together/"];
const MESSAGES: &[&str] = &["fast/", "transports/", "cancel/", "budget/"];
const HARDSHIPS: &[&str] = &["isolate/", "death/", "shortage/", "pause/"];

fn is_in(families: &[&str], scenario: &Scenario) -> bool {
    families.iter().any(|family| scenario.name.starts_with(family))
}

fn hold(families: &[&str]) {
    hold_those(families.len(), |scenario| is_in(families, scenario));
}

/// Explores the `chosen` models, `at_least` so many, each with one detour fewer if it counts them and has faults.
fn hold_those(at_least: usize, chosen: impl Fn(&Scenario) -> bool) {
    let scenarios: Vec<_> = models::all().into_iter().filter(chosen).collect();
    assert!(scenarios.len() >= at_least);
    for mut scenario in scenarios {
        let name = scenario.name;
        scenario.max_detours = match scenario.max_detours {
            None if LARGE.contains(&name) => Some(1),
            Some(detours) if scenario.max_faults > 0 => Some(detours.saturating_sub(1)),
            detours => detours,
        };
        match explore(scenario, 1_000_000).1 {
            Ok(()) => {}
            Err(Failure::Breach(breach, trace)) => panic!("{name}:\n{trace}{breach}"),
            Err(Failure::Other(why)) => panic!("{name}: {why}"),
        }
    }
}

#[test]
fn connections_are_made_deliver_and_end() {
    hold(CONNECTIONS);
}

#[test]
fn neighbours_use_shared_memory_unless_it_is_refused() {
    hold(NEIGHBOURS);
}

#[test]
fn groups_form_work_together_and_end() {
    hold(GROUPS);
}

#[test]
fn speakers_seat_their_wards_first_messages_ride_on_the_handshake_and_ranks_close_together() {
    hold(STARTS);
}

#[test]
fn messages_arrive_by_every_way_or_are_withdrawn() {
    hold(MESSAGES);
}

#[test]
fn deaths_shortages_and_pauses_lose_nothing_and_blame_rightly() {
    hold(HARDSHIPS);
}

/// It takes whatever the others leave, so that no family can be forgotten.
#[test]
fn obstacles_moves_recalls_agents_and_all_other_models_hold() {
    let taken = [CONNECTIONS, NEIGHBOURS, GROUPS, STARTS, MESSAGES, HARDSHIPS].concat();
    hold_those(4, |scenario| !is_in(&taken, scenario));
}

fn model(connector: &[Call], acceptor: &[Call]) -> Scenario {
    let cast = vec![endpoint(0, ONE_RAIL, connector), endpoint(1, ONE_RAIL, acceptor)];
    Scenario::new("test", Invariant::I6, cast).within_ms(10_000)
}

#[test]
fn a_wait_that_heartbeats_keep_busy_for_ever_is_a_breach() {
    let Err(Failure::Breach(breach, trace)) = explore(model(&[Connect(1)], &[Accept, Recv(0, SMALL), Wait]), 100_000).1
    else {
        panic!("nothing was found");
    };
    assert_eq!(breach.invariant, Invariant::I9);
    assert!(trace.contains("acceptor gets ping"), "{trace}");
}

#[test]
fn a_peer_that_leaves_a_receive_unanswered_justifies_no_error() {
    let leaves = model(&[Connect(1), Connected(1), Close], &[Accept, Recv(0, SMALL), Wait]);
    let Err(Failure::Breach(breach, _)) = explore(leaves, 1000).1 else { panic!("nothing was found") };
    assert!(breach.what.contains("nothing justifies peer-left"), "{breach}");
}

#[test]
fn a_model_that_never_comes_to_its_goal_does_not_pass() {
    let connects = model(&[Connect(1), Connected(1)], &[Accept]).reaches(ErrorKind::PeerFailed);
    assert!(matches!(explore(connects, 1000).1, Err(Failure::Other(why)) if why.contains("never happens")));
}

#[test]
fn a_search_that_is_cut_short_does_not_pass() {
    let connects = || model(&[Connect(1), Connected(1)], &[Accept]);
    assert!(explore(connects(), 1000).1.is_ok());
    assert!(matches!(explore(connects(), 2).1, Err(Failure::Other(why)) if why.contains("not exhausted")));
}

/// A listener with room for 48 links in its lobby, and as many different hellos for it.
fn listener_and_hellos() -> (Endpoint<Wire>, Vec<(End, Arrival)>) {
    let mut config = Config::default();
    (config.secret, config.descriptor_limit) = (Some(Secret::new("s")), 64);
    let open = |host| Endpoint::new(Wire::new(host, host, 0..1, Pace::Eager, Time::ZERO), config.clone()).unwrap();
    let (mut dialler, mut listener) = (open(0), open(1));
    let address = listener.listen().unwrap().1;
    let greet = |_| {
        dialler.connect(&address).unwrap();
        let Some(Output::Dial(end, _)) = dialler.transport_mut().outputs.pop() else { panic!("it did not dial") };
        dialler.transport_mut().inbox.push((end, Arrival::Connected));
        dialler.poll();
        let Some(Output::Put(_, hello)) = dialler.transport_mut().outputs.pop() else { panic!("it did not greet") };
        (end.other(), hello)
    };
    (listener, (0..48).map(greet).collect())
}

/// Gives the listener these hellos, and says how many links it has ended 31 s later.
fn ended_after(listener: &mut Endpoint<Wire>, hellos: &[(End, Arrival)]) -> usize {
    listener.transport_mut().inbox.extend_from_slice(hellos);
    listener.poll();
    listener.transport_mut().now = listener.transport().now + Duration::from_secs(31);
    listener.poll();
    listener.transport_mut().outputs.drain(..).filter(|output| matches!(output, Output::Shut(..))).count()
}

#[test]
fn hellos_that_fill_the_lobby_do_not_hold_it_for_the_whole_timeout() {
    let (mut listener, hellos) = listener_and_hellos();
    assert_eq!(ended_after(&mut listener, &hellos[..47]), 0, "with room to spare, a slow dialler is not hurried");
    assert_eq!(ended_after(&mut listener, &hellos[47..]), 48);
}

#[test]
fn the_replays_of_a_hello_hold_one_place_in_the_lobby() {
    let (mut listener, hellos) = listener_and_hellos();
    let replays: Vec<_> = hellos.iter().map(|(end, _)| (*end, hellos[0].1.clone())).collect();
    assert_eq!(ended_after(&mut listener, &replays), 47);
}

#[test]
fn a_generation_has_one_successor_unless_the_quorum_is_weakened() {
    assert!(super::search::find_second_successor(1_000_000).1.is_ok());
    for (name, model) in super::agreements::models() {
        let model = model.with_fewer_detours();
        if let Err(Failure::Other(why)) = super::search::explore_agreement(model, 1_000_000).1 {
            panic!("{name}: {why}");
        }
    }
}
