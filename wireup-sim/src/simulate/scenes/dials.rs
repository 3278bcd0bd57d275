//! Whom a rank dials or calls when a peer does not answer, and how often.

use std::time::Duration;

use wireup_core::{FailurePolicy, Rank};

use super::{MOMENT, TOPIC, traffic};
use crate::simulate::stage::{run, start};

#[test]
fn a_silent_peer_whose_host_answers_is_sounded_early_only_if_it_promised_heartbeats() {
    for heartbeats in [true, false] {
        let (network, mut jobs) = start::<2>(|config| config.endpoint.heartbeats = heartbeats);
        run(&network, &mut jobs, MOMENT * 10);
        let links = network.borrow().open_links(0);
        jobs[0].post_send(TOPIC, Rank(1), &[], vec![0].into());
        run(&network, &mut jobs[..1], MOMENT * 20);
        assert_eq!(network.borrow().open_links(0) != links, heartbeats);
    }
}

#[test]
fn calls_to_a_rank_that_answers_no_dial_come_ever_more_rarely() {
    let (network, mut jobs) = start::<8>(|config| config.endpoint.heartbeats = false);
    run(&network, &mut jobs, MOMENT * 10);
    network.borrow_mut().cut(3, None, false);
    jobs[0].post_send(TOPIC, Rank(3), &[], vec![0].into());
    let mut is_passed_on = || {
        let before = traffic(&jobs[4]).received;
        run(&network, &mut jobs, MOMENT * 5);
        traffic(&jobs[4]).received > before
    };
    let calls: Vec<_> = (0..20).filter(|_| is_passed_on()).collect();
    assert!((3..=6).contains(&calls.len()), "in these half seconds: {calls:?}");
}

#[test]
fn a_call_goes_no_further_than_a_rank_that_has_a_link_to_the_called() {
    let (network, mut jobs) = start::<8>(|config| config.endpoint.heartbeats = false);
    run(&network, &mut jobs, MOMENT * 10);
    let before = traffic(&jobs[5]);
    // Ranks 1, 2 and 7 are neighbours of both. Rank 5 is next to 1 and 7, and to 4, which is kept out of it.
    [3, 4].into_iter().for_each(|host| network.borrow_mut().cut(host, None, false));
    jobs[0].post_send(TOPIC, Rank(3), &[], vec![0].into());
    let passed_on = traffic(&jobs[1]).sent;
    run(&network, &mut jobs, MOMENT * 7);
    assert!(traffic(&jobs[1]).sent > passed_on);
    assert_eq!(traffic(&jobs[5]), before);
}

#[test]
fn a_stand_in_that_refuses_its_dial_is_passed_over_at_once() {
    let (network, mut jobs) = start::<16>(|config| config.policy = FailurePolicy::Isolate);
    run(&network, &mut jobs, MOMENT * 50);
    // Rank 0 has no link to 9 to 14, and nobody is left to tell it of their deaths. It tries one after another.
    (1..16).for_each(|host| network.borrow_mut().exit(host));
    let receive = jobs[0].post_recv(TOPIC, None, None, None);
    let waited = (1..100).find(|_| {
        run(&network, &mut jobs[..1], MOMENT);
        jobs[0].has_failed(receive)
    });
    assert!(waited.is_some_and(|moments| MOMENT * moments < Duration::from_secs(2)), "{waited:?}");
}

#[test]
fn calls_that_are_not_urgent_keep_a_tenth_of_a_second_apart() {
    let (network, mut jobs) = start::<8>(|config| config.endpoint.heartbeats = false);
    run(&network, &mut jobs, MOMENT * 10);
    for rank in [3, 5] {
        network.borrow_mut().cut(rank, None, false);
        jobs[0].post_send(TOPIC, Rank(rank as u32), &[], vec![0].into());
        run(&network, &mut jobs, MOMENT / 5);
    }
    let mut has_called = || {
        let before = traffic(&jobs[0]).sent;
        run(&network, &mut jobs, MOMENT / 10);
        traffic(&jobs[0]).sent > before
    };
    let calls: Vec<_> = (0..70).filter(|_| has_called()).collect();
    assert!(matches!(calls[..], [first, second, ..] if second - first >= 10), "in these hundredths: {calls:?}");
}
