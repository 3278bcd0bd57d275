//! What a rank says of itself and of the others, in small scenes played in virtual time.

mod collectives;
mod dials;
mod recovery;

use std::time::Duration;

use wireup_core::internal::{Context, Lane, Topic};
use wireup_core::{Completion, Error, ErrorKind, FailurePolicy, OpId, Rank, Tag, Traffic};
use wireup_job::Job;

use crate::simulate::network::SimTransport;
use crate::simulate::stage::{launch, run, start};

const TOPIC: Topic = Topic::new(Lane::User, Tag(0));
const MOMENT: Duration = Duration::from_millis(100);

fn error_of(job: &mut Job<SimTransport>, op: OpId) -> Error {
    match job.take(op) {
        Some(Completion::RecvFailed(error, _) | Completion::SendFailed(error, _)) => error,
        other => panic!("{other:?}"),
    }
}

/// On all devices together.
fn traffic(job: &Job<SimTransport>) -> Traffic {
    let mut all = Traffic::default();
    job.traffic().values().for_each(|device| all.add(device.sent, device.received));
    all
}

#[test]
fn a_receive_from_any_rank_ends_when_the_last_other_has_left() {
    let (network, mut jobs) = start::<2>(|_| ());
    let early = jobs[0].post_recv(TOPIC, None, None, None);
    jobs[1].close();
    run(&network, &mut jobs, MOMENT);
    let late = jobs[0].post_recv(TOPIC, None, None, None);
    for error in [early, late].map(|op| error_of(&mut jobs[0], op)) {
        assert!(error.kind() == ErrorKind::PeerLeft && error.message().contains("rank 1"), "{error:?}");
    }
}

#[test]
fn a_rank_that_has_left_counts_as_connected_only_if_it_was() {
    let (network, mut jobs) = start::<8>(|_| ());
    jobs[3].close();
    run(&network, &mut jobs, MOMENT * 5);
    assert_eq!(jobs[2].poll_connect(Rank(3)), Ok(true));
    assert_eq!(jobs[0].poll_connect(Rank(3)).unwrap_err().kind(), ErrorKind::PeerLeft);
}

#[test]
fn a_wait_is_explained_by_what_holds_it_up_and_by_nothing_else() {
    let (network, mut jobs) = start::<2>(|config| config.endpoint.budget_bytes = 64 << 10);
    let explain = |job: &Job<SimTransport>, peer| job.explain_wait(Lane::User, Some(Rank(peer)));
    assert_eq!(explain(&jobs[0], 1), None);
    jobs[0].post_send(TOPIC, Rank(1), &[], vec![0; 50_000].into());
    run(&network, &mut jobs, MOMENT);
    assert!(explain(&jobs[0], 1).unwrap().contains("has not received 1 of the large messages"));
    (0..200).for_each(|_| _ = jobs[0].post_send(TOPIC, Rank(1), &[], vec![0; 1000].into()));
    run(&network, &mut jobs, MOMENT);
    assert!(explain(&jobs[0], 1).unwrap().contains("has no room"));
    assert!(explain(&jobs[1], 0).unwrap().contains("is held back"));
}

#[test]
fn a_rank_that_was_stopped_hears_who_gave_it_up_and_blames_itself() {
    let (network, mut jobs) = start::<2>(|config| {
        (config.endpoint.heartbeats, config.endpoint.peer_timeout) = (true, Duration::from_secs(1));
        config.policy = FailurePolicy::Isolate;
    });
    let (now, wake) = (network.borrow().now, Duration::from_secs(2));
    // The network would keep waking the stopped rank, so the other is stepped through the time by hand.
    for step in 1..=200 {
        network.borrow_mut().now = now + wake / 200 * step;
        jobs[0].poll();
    }
    run(&network, &mut jobs, MOMENT);
    let error = jobs[1].failure().unwrap();
    assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerFailed, &Rank(1).into()));
    assert!(
        error.message().starts_with("rank 0 (") && error.message().contains("has given this process up"),
        "{error}"
    );
    assert_eq!((jobs[0].failure(), jobs[1].peer_error(Rank(0))), (None, None));
}

#[test]
fn a_mesh_leaves_half_of_the_dials_to_the_others_unless_a_link_is_asked_for_by_name() {
    let (network, mut jobs) = start::<8>(|_| ());
    let whole = jobs[0].first_view().unwrap();
    jobs[0].connect_all(&whole);
    run(&network, &mut jobs, MOMENT);
    let waited_for = jobs[0].unconnected().clone();
    assert_eq!(waited_for.to_string(), "3, 5-6");
    waited_for.iter().for_each(|rank| jobs[0].connect(rank));
    run(&network, &mut jobs, MOMENT);
    assert!(jobs[0].unconnected().is_empty());
}

#[test]
fn a_failed_rank_does_not_wait_to_tell_one_that_is_no_neighbour_and_cannot_be_reached() {
    let (network, mut jobs) = start::<8>(|_| ());
    network.borrow_mut().cut(3, None, false);
    let send = jobs[0].post_send(TOPIC, Rank(3), &[], vec![0].into());
    jobs[0].abort("enough");
    jobs[0].close();
    run(&network, &mut jobs, MOMENT);
    assert_eq!(error_of(&mut jobs[0], send).kind(), ErrorKind::Aborted);
    assert_eq!(jobs[0].poll_close().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn only_a_collective_that_has_not_finished_is_reported_as_stalled() {
    let (network, mut jobs) = start::<2>(|_| ());
    jobs[0].enter_collective(Context(0), 1, None);
    jobs[0].finish_collective(Context(0), 1, true);
    run(&network, &mut jobs, MOMENT * 10);
    assert_eq!(jobs[1].status().collective, None);
    jobs[0].enter_collective(Context(0), 2, None);
    run(&network, &mut jobs, MOMENT * 10);
    assert_eq!((jobs[1].status().collective, jobs[0].not_entered(Context(0), 2)), (Some(2), Some(Rank(1).into())));
}

#[test]
fn a_death_fails_a_later_close_for_an_unacknowledged_message_and_not_for_a_collectives_step() {
    for (lane, fails) in [(Lane::User, true), (Lane::Collective, false)] {
        let (network, mut jobs) = start::<2>(|config| config.policy = FailurePolicy::Isolate);
        jobs[0].post_send(Topic::new(lane, Tag(0)), Rank(1), &[], vec![0].into());
        run(&network, &mut jobs, MOMENT);
        network.borrow_mut().exit(1);
        run(&network, &mut jobs[..1], MOMENT * 20);
        assert!(jobs[0].failed().contains(Rank(1)));
        jobs[0].close();
        run(&network, &mut jobs[..1], MOMENT);
        assert_eq!(jobs[0].poll_close().unwrap().is_err(), fails);
    }
}

#[test]
fn ranks_that_wait_through_a_storm_of_resets_are_all_there_when_the_last_one_comes() {
    let (network, mut jobs) = launch::<8>(|_| ());
    for (present, resets) in [(7, 200), (8, 10)] {
        for _ in 0..resets {
            (0..8).for_each(|host| _ = network.borrow_mut().reset_links(host));
            run(&network, &mut jobs[..present], MOMENT / 10);
        }
    }
    assert_eq!(jobs.each_ref().map(Job::poll_join), [const { Ok(true) }; 8]);
}

#[test]
fn an_operation_has_failed_only_once_it_has_ended_with_an_error() {
    let (network, mut jobs) = start::<2>(|_| ());
    let receives = [(); 2].map(|()| jobs[0].post_recv(TOPIC, Some(Rank(1)), None, None));
    assert_eq!(receives.map(|op| jobs[0].has_failed(op)), [false, false]);
    jobs[1].post_send(TOPIC, Rank(0), &[], vec![0].into());
    jobs[1].close();
    run(&network, &mut jobs, MOMENT);
    assert_eq!(receives.map(|op| (jobs[0].is_done(op), jobs[0].has_failed(op))), [(true, false), (true, true)]);
}

#[test]
fn the_bytes_of_a_message_are_counted_at_both_ends() {
    let (network, mut jobs) = start::<2>(|_| ());
    jobs[0].post_send(TOPIC, Rank(1), &[], vec![0; 100_000].into());
    jobs[1].post_recv(TOPIC, None, None, None);
    run(&network, &mut jobs, MOMENT);
    let [sender, receiver] = jobs.each_ref().map(traffic);
    assert_eq!([sender.sent, receiver.received, sender.received, receiver.sent].map(|it| it / 10_000), [10, 10, 0, 0]);
}

#[test]
fn a_root_that_closes_at_once_waits_for_a_child_that_has_lost_the_roster_but_not_for_ever() {
    for is_relieved in [true, false] {
        let (network, mut jobs) = launch::<3>(|_| ());
        run(&network, &mut jobs[..2], MOMENT);
        jobs.swap(1, 2);
        network.borrow_mut().starve(1, false);
        // Rank 1 does not run while the roster is sealed, and the link that brings it is reset.
        run(&network, &mut jobs[..2], MOMENT / 10);
        (0..8).for_each(|_| _ = network.borrow_mut().reset_links(1));
        run(&network, &mut jobs, MOMENT / 10);
        jobs[0].close();
        run(&network, &mut jobs, MOMENT * 3);
        assert_eq!((jobs[0].poll_close(), jobs[2].poll_join()), (None, Ok(false)));
        if is_relieved {
            network.borrow_mut().starve(1, true);
        }
        run(&network, &mut jobs, MOMENT * if is_relieved { 10 } else { 60 });
        assert_eq!((jobs[0].poll_close(), jobs[2].poll_join()), (Some(Ok(())), Ok(is_relieved)));
    }
}

#[test]
fn a_rank_whose_shortage_loses_a_message_while_it_closes_has_failed_and_not_left() {
    let (network, mut jobs) = start::<8>(|_| ());
    network.borrow_mut().starve(0, false);
    jobs[0].post_send(TOPIC, Rank(3), &[], vec![0].into());
    jobs[0].close();
    run(&network, &mut jobs, MOMENT * 30);
    assert_eq!(jobs[0].poll_close().unwrap().unwrap_err().kind(), ErrorKind::Exhausted);
    let receive = jobs[3].post_recv(TOPIC, Some(Rank(0)), None, None);
    let error = error_of(&mut jobs[3], receive);
    assert_eq!((error.kind(), error.blamed()), (ErrorKind::Exhausted, &Rank(0).into()), "{error}");
}

#[test]
fn ranks_that_close_together_wait_for_a_slow_last_word_and_dial_nobody_again() {
    let (network, mut jobs) = start::<8>(|_| ());
    run(&network, &mut jobs, MOMENT);
    jobs.iter_mut().for_each(Job::close);
    // Rank 4 has 5 to 7 below it. It passes all words on, but from the moment at which the root has gone it is slow.
    let has_gone = (0..1000).any(|_| {
        run(&network, &mut jobs[1..], Duration::from_micros(20));
        jobs[0].poll();
        jobs[0].poll_close().is_some()
    });
    assert!(has_gone);
    let before = traffic(&jobs[5]).sent;
    jobs.swap(4, 7);
    run(&network, &mut jobs[..7], MOMENT * 3 / 4);
    assert_eq!(traffic(&jobs[5]).sent, before);
    run(&network, &mut jobs, MOMENT);
    assert!(jobs.iter().all(|job| job.poll_close() == Some(Ok(()))));
}
