//! That the checker does not pass what it has not shown, and runs too wide for a model.

use std::time::Duration;

use wireup_core::{Config, Endpoint, Secret, Time};

use super::invariant::Invariant;
use super::program::Call::{self, *};
use super::program::{SMALL, endpoint};
use super::scenario::Scenario;
use super::wire::{Arrival, End, Output, Pace, Wire};
use super::{Failure, explore, models};

fn model(connector: &[Call], acceptor: &[Call]) -> Scenario {
    let cast = vec![endpoint(0, models::ONE_RAIL, connector), endpoint(1, models::ONE_RAIL, acceptor)];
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
fn a_search_that_is_cut_short_does_not_pass() {
    let connects = || model(&[Connect(1), Connected(1)], &[Accept]);
    assert!(explore(connects(), 1000).1.is_ok());
    assert!(matches!(explore(connects(), 2).1, Err(Failure::Other(why)) if why.contains("not exhausted")));
}

#[test]
fn replayed_hellos_that_fill_the_lobby_do_not_hold_it_for_the_whole_timeout() {
    let mut config = Config::default();
    (config.secret, config.descriptor_limit) = (Some(Secret::new("s")), 64);
    let open = |host| Endpoint::new(Wire::new(host, host, 1, Pace::Eager, Time::ZERO), config.clone()).unwrap();
    let (mut dialler, mut listener) = (open(0), open(1));
    dialler.connect(&listener.listen().unwrap().1).unwrap();
    let Some(Output::Dial(end, _)) = dialler.transport_mut().outputs.pop() else { panic!("it did not dial") };
    dialler.transport_mut().inbox.push((end, Arrival::Connected));
    dialler.poll();
    let Some(Output::Put(_, hello)) = dialler.transport_mut().outputs.pop() else { panic!("it did not greet") };

    let mut replay_and_wait = |serials: std::ops::Range<u8>| {
        let wire = listener.transport_mut();
        wire.inbox.extend(serials.map(|serial| (End { serial, ..end.other() }, hello.clone())));
        listener.poll();
        listener.transport_mut().now = listener.transport().now + Duration::from_secs(31);
        listener.poll();
        listener.transport_mut().outputs.drain(..).filter(|output| matches!(output, Output::Shut(..))).count()
    };
    assert_eq!(replay_and_wait(0..47), 0, "with room to spare, a slow dialler is not hurried");
    assert_eq!(replay_and_wait(47..48), 48);
}
