//! The five races that wireup exists to end, each on real sockets. One thread drives every end, so each test chooses
//! exactly who runs when.

mod common;

use std::net::TcpListener;

use common::endpoints::{Tcp, connect, endpoint, receive, wait_for};
use common::tap::Tap;
use common::until;
use wireup_core::internal::{Lane, Topic};
use wireup_core::{Completion, Config, Endpoint, InterfaceFilter, MAX_HEADER_BYTES, Rank, Tag};
use wireup_job::{Job, JobConfig, JobEvent};
use wireup_tcp::TcpTransport;

const TAG: Tag = Tag(1);

/// Polls one end often enough that it would have done all that it can do alone.
fn run_alone(end: &mut Tcp) {
    (0..10).for_each(|_| end.wait(Some(std::time::Duration::from_millis(1))));
}

/// aws-ofi-nccl: `accept` yielded while `connect` still needed the acceptor; then the reverse.
#[test]
fn an_end_that_stops_polling_once_it_has_its_connection_strands_nobody() {
    // Each end stops for good the moment it has a connection, under every schedule of the first steps.
    for schedule in 0..256u32 {
        let (mut a, mut b) = (Endpoint::new(Tap::new(|_| ()), Config::default()).unwrap(), endpoint());
        let (listener, address) = b.listen().unwrap();
        let ab = a.connect(&address).unwrap();
        let (mut connected, mut accepted, mut step) = (false, false, 0u32);
        until("both ends to finish", || {
            let connector_runs = if step < 8 { schedule >> step & 1 == 1 } else { step % 2 == 0 };
            step += 1;
            if connector_runs && !connected {
                a.poll();
                connected = a.is_connected(ab).unwrap();
            } else if !connector_runs && !accepted {
                b.poll();
                accepted = b.accept(listener).unwrap().is_some();
            }
            connected && accepted
        });
    }
}

fn job(size: u32) -> Vec<Job<TcpTransport>> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = wireup_tcp::locator(listener.local_addr().unwrap());
    let mut listener = Some(listener);
    let rank = |rank| {
        let builder = TcpTransport::builder().interfaces(InterfaceFilter::loopback());
        let transport = listener.take().into_iter().fold(builder, |builder, root| builder.also_listen(root)).build();
        let mut config = JobConfig::new(Some(Rank(rank)), size);
        // Later joiners are then sent on to a parent, so their joining takes two steps.
        config.fanout = 2;
        let mut job = Job::new(transport.unwrap(), None, config).unwrap();
        job.set_root(vec![root.clone()]);
        job
    };
    (0..size).map(rank).collect()
}

fn deliver(jobs: &mut [Job<TcpTransport>], from: usize, to: usize, first_rank: usize) {
    let rank = |index| Rank((first_rank + index) as u32);
    let op = jobs[to].post_recv(Topic::new(Lane::User, TAG), Some(rank(from)), None, None);
    let completion = wait_for("a message", || {
        jobs.iter_mut().for_each(Job::poll);
        jobs[to].take(op)
    });
    assert!(matches!(&completion, Completion::Received(message) if **message.payload() == *b"hello"), "{completion:?}");
}

/// rapidsmpf: the root counted a rank before it had its address, and sent out a table with a hole.
#[test]
fn a_rank_that_stalls_part_way_through_joining_is_in_no_roster_or_wholly_in_it() {
    for steps in 0..8 {
        let mut jobs = job(6);
        for step in 0..steps + 100 {
            let running = if step < steps { 6 } else { 5 };
            jobs[..running].iter_mut().for_each(Job::poll);
        }
        for job in &mut jobs[..5] {
            if job.poll_join().unwrap() {
                assert!(steps > 1, "a roster was sealed before rank 5 could have joined");
                assert!((0..6).all(|rank| job.member(Rank(rank)).is_some()));
            }
        }
        until("the roster", || {
            jobs.iter_mut().for_each(Job::poll);
            jobs.iter_mut().all(|job| job.poll_join().unwrap())
        });
        assert!(jobs.iter().all(|job| job.epoch() == jobs[0].epoch()));
        // The root is not polled from here on, and ranks 2 and 3 have only the roster to lead them to the slow rank.
        for from in 0..4 {
            jobs[1 + from].post_send(Topic::new(Lane::User, TAG), Rank(5), &[], b"hello"[..].into());
            deliver(&mut jobs[1..], from, 4, 1);
        }
    }
}

/// Open MPI: a connection arrived before the record of its peer was complete, matched nothing and was dropped.
#[test]
fn a_dial_that_beats_the_roster_waits_for_it() {
    let mut jobs = job(3);
    // Rank 2 joins first. It then sleeps while the roster is sealed and rank 1 dials it.
    until("the root to report progress to rank 2", || {
        jobs.iter_mut().step_by(2).for_each(Job::poll);
        matches!(jobs[2].poll_event(), Some(JobEvent::Progress { .. }))
    });
    until("rank 1 to have the roster", || {
        jobs[..2].iter_mut().for_each(Job::poll);
        jobs[1].epoch().is_some()
    });
    jobs[1].post_send(Topic::new(Lane::User, TAG), Rank(2), &[], b"hello"[..].into());
    (0..20).for_each(|_| jobs[1].poll());
    assert!(jobs[2].epoch().is_none());
    until("rank 2 to have the roster", || {
        jobs[2].poll();
        jobs[2].epoch().is_some()
    });
    deliver(&mut jobs, 1, 2, 0);
    assert!(jobs[1].rails(Rank(2)).iter().all(|rail| rail.failures == 0), "the early dial was dropped");
}

/// NIXL: transfers on a new endpoint failed as "not connected", and the cure of flushing each in turn could deadlock.
#[test]
fn sends_on_unconnected_endpoints_wait_and_a_sleeping_peer_holds_up_no_other() {
    let mut a = endpoint();
    let mut peers: Vec<_> = (0..4).map(|_| endpoint()).collect();
    let mut listeners = Vec::new();
    for peer in &mut peers {
        let (listener, address) = peer.listen().unwrap();
        let connection = a.connect(&address).unwrap();
        for (len, number) in [8, 100_000, 0].into_iter().zip(0..) {
            a.post_send_with_header(connection, TAG, &[number], vec![number; len]);
        }
        listeners.push(listener);
    }
    run_alone(&mut a);
    while let Some((_, completion)) = a.next_completion() {
        assert!(matches!(completion, Completion::Sent(_)), "{completion:?}");
    }
    // The peers wake in the opposite order to that in which they were dialled.
    for (peer, listener) in peers.iter_mut().zip(listeners).rev() {
        let connection = wait_for("the connection", || {
            a.poll();
            peer.poll();
            peer.accept(listener).unwrap()
        });
        for (len, number) in [8, 100_000, 0].into_iter().zip(0..) {
            let message = receive(peer, connection, TAG, &mut a);
            assert!(message.header() == [number] && **message.payload() == vec![number; len]);
        }
    }
}

/// UCX: headers sent during wire-up arrived corrupted, because they were read after the call had returned.
#[test]
fn a_header_overwritten_after_a_send_during_wire_up_arrives_intact() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let listener = b.listen().unwrap();
    connect(&mut a, &mut b, &listener);
    let ab = a.connect(&listener.1).unwrap();
    let mut header = [0; MAX_HEADER_BYTES];
    // One send at each step of the handshake, and some after it.
    for number in 0..16 {
        header.fill(number);
        a.post_send_with_header(ab, TAG, &header, vec![number; if number % 3 == 0 { 50_000 } else { 5 }]);
        header.fill(0xff);
        if number % 2 == 0 { a.poll() } else { b.poll() }
    }
    let ba = wait_for("the connection", || {
        a.poll();
        b.poll();
        b.accept(listener.0).unwrap()
    });
    for number in 0..16 {
        assert_eq!(receive(&mut b, ba, TAG, &mut a).header(), [number; MAX_HEADER_BYTES]);
    }
}
