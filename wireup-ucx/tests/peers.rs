//! Peers in processes of their own, which are stopped and killed.

mod common;

use std::time::{Duration, Instant};

use common::{ENVIRONMENT, End, PATHS, Peer, from_hex, open, role, tell, to_hex};
use wireup_core::transport::{LinkErrorKind, LinkId};
use wireup_core::{Payload, Transport};

/// Far below the 20 s that UCX takes by itself, and enough for a loaded machine.
const SOON: Duration = Duration::from_secs(5);
const BULKS: usize = 16;

/// In a peer: does as it is told, and nothing in between. True in a peer.
fn obey() -> bool {
    let Some(path) = role() else { return false };
    let mut end = End::new(open(&path));
    tell(&to_hex(&end.locator()));
    for order in std::io::stdin().lines().map(Result::unwrap) {
        match order.split_once(' ').unwrap_or((&order, "")) {
            ("poll", _) => end.poll(),
            ("dial", locator) => drop(end.dial(&from_hex(locator))),
            ("bulks", _) => send_bulks(&mut end.transport, end.log.accepted[0]),
            _ => panic!("{order}"),
        }
        tell("done");
    }
    true
}

fn send_bulks(transport: &mut impl Transport, link: LinkId) {
    let payload = Payload::from(vec![1; 1 << 20]);
    (0..BULKS).for_each(|label| transport.send_bulk(link, label as u64, &payload).unwrap());
}

struct Pair {
    end: End,
    peer: Peer,
    locator: Vec<u8>,
}

impl Pair {
    fn new(path: &str) -> Pair {
        let end = End::new(open(path));
        let mut peer = Peer::start(path);
        Pair { end, locator: from_hex(&peer.hear()), peer }
    }

    fn linked(path: &str) -> (Pair, LinkId) {
        let mut pair = Pair::new(path);
        let link = pair.end.dial(&pair.locator);
        pair.until_connected(link);
        (pair, link)
    }

    fn order(&mut self, order: &str) {
        self.peer.order(order);
        self.peer.hear();
    }

    fn step(&mut self) {
        self.end.run_for(Duration::from_millis(2));
        self.order("poll");
    }

    fn until_connected(&mut self, link: LinkId) {
        let start = Instant::now();
        while !self.end.log.connected.contains(&link) {
            assert!(start.elapsed() < common::PATIENCE, "{:?}", self.end.log.closed);
            self.step();
        }
    }

    /// Kills the peer, and looks for the two signs by which the protocol knows.
    #[track_caller]
    fn kill(mut self, links: &[LinkId], case: &str) {
        eprintln!("killing the peer: {case}");
        self.peer.kill();
        let start = Instant::now();
        self.end.until(case, |log| links.iter().all(|link| log.closed.contains_key(link)));
        let redial = self.end.dial(&self.locator);
        self.end.until(case, |log| log.closed.contains_key(&redial) && log.placed == log.filled + log.unfilled);
        assert_eq!(self.end.log.closed[&redial].kind, LinkErrorKind::Refused, "{case}: {:?}", self.end.log.closed);
        drop(self.end);
        assert!(start.elapsed() < SOON, "{case}: took {:?}", start.elapsed());
    }
}

/// I1. The second dial has an endpoint that is wired up already, on which a flush succeeds.
#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_link_to_a_stopped_peer_is_not_connected() {
    if obey() {
        return;
    }
    for path in PATHS {
        let mut pair = Pair::new(path);
        for steps in [0, 0, 1] {
            let link = pair.end.dial(&pair.locator);
            // After one step the peer has answered on the side channel, and only the round trip through UCX is missing.
            (0..steps * usize::from(!path.starts_with("listener"))).for_each(|_| pair.step());
            pair.peer.stop();
            pair.end.run_for(Duration::from_millis(100));
            assert!(!pair.end.log.connected.contains(&link), "{path}");
            pair.peer.resume();
            pair.until_connected(link);
        }
        pair.peer.finish();
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_peer_killed_at_any_step_of_wire_up_is_noticed() {
    if obey() {
        return;
    }
    for path in PATHS {
        for steps in 0..8 {
            let mut pair = Pair::new(path);
            let link = pair.end.dial(&pair.locator);
            pair.order(&format!("dial {}", to_hex(&pair.end.locator())));
            (0..steps).for_each(|_| pair.step());
            let links = [&pair.end.log.accepted[..], &[link]].concat();
            pair.kill(&links, &format!("{path}, after {steps} steps"));
        }
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_peer_killed_when_idle_is_noticed() {
    if obey() {
        return;
    }
    for path in PATHS {
        let (mut pair, link) = Pair::linked(path);
        (0..5).for_each(|_| pair.step());
        pair.kill(&[link], path);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_peer_killed_in_mid_rendezvous_is_noticed_and_buffers_come_back() {
    if obey() {
        return;
    }
    for path in PATHS {
        for rounds in [0, 1, 3] {
            let (mut pair, link) = Pair::linked(path);
            (0..3).for_each(|_| pair.step());
            send_bulks(&mut pair.end.transport, link);
            pair.order("bulks");
            (0..rounds).for_each(|_| pair.end.transport.poll_link(link, &mut pair.end.log));
            assert!(pair.end.log.filled < BULKS, "{path}: nothing was under way");
            pair.kill(&[link], &format!("{path}, after {rounds} rounds"));
        }
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn closing_ends_although_the_peer_is_stopped() {
    if obey() {
        return;
    }
    // Over shared memory, bulks behind a full queue are the one thing that UCX cannot cancel: see docs/ucx.md.
    for (path, bulks, packets) in [("tcp", true, true), ("sm", true, false), ("sm", false, true)] {
        let (mut pair, link) = Pair::linked(path);
        pair.peer.stop();
        if bulks {
            send_bulks(&mut pair.end.transport, link);
        }
        while packets && pair.end.transport.send(link, &[&[1; 50_000]]).is_ok() {}
        let start = Instant::now();
        pair.end.transport.close(link);
        drop(pair.end);
        assert!(start.elapsed() < 2 * SOON, "{path}: took {:?}", start.elapsed());
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
#[allow(unsafe_code)]
fn a_forked_child_that_drops_its_copy_leaves_the_links_alone() {
    if obey() {
        return;
    }
    for path in PATHS {
        let (mut pair, link) = Pair::linked(path);
        let mut status = -1;
        // SAFETY: the child only frees memory and closes descriptors, and glibc keeps its allocator usable after a fork.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                drop(pair.end);
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        pair.order("bulks");
        let start = Instant::now();
        while pair.end.log.filled < BULKS {
            assert!(!pair.end.log.closed.contains_key(&link) && start.elapsed() < common::PATIENCE, "{path}");
            pair.step();
        }
    }
}

/// `cargo xtask hw-test` runs these over RDMA, where an endpoint of UCX 1.13 may not be closed while it connects.
mod environment {
    use super::*;

    /// A peer that has offered a link and then stopped, so that this end's endpoint to it cannot connect.
    fn half_connected() -> Pair {
        let mut pair = Pair::new(ENVIRONMENT);
        pair.order(&format!("dial {}", to_hex(&pair.end.locator())));
        pair.order("poll");
        pair.peer.stop();
        pair.end.run_for(Duration::from_millis(100));
        assert!(pair.end.log.accepted.is_empty());
        pair
    }

    #[test]
    #[ignore = "needs UCX, in a network namespace"]
    fn a_peer_killed_while_ucx_connects_is_noticed() {
        if !obey() {
            half_connected().kill(&[], "while UCX connects");
        }
    }

    #[test]
    #[ignore = "needs UCX, in a network namespace"]
    fn links_work_after_dials_that_were_given_up() {
        if obey() {
            return;
        }
        let mut pair = Pair::new(ENVIRONMENT);
        // The peer makes and closes an endpoint for each of these, which this end has to make up for.
        for _ in 0..2 {
            let link = pair.end.dial(&pair.locator);
            pair.end.run_for(Duration::from_millis(20));
            pair.order("poll");
            pair.end.transport.abort(link);
            pair.order("poll");
            pair.end.run_for(Duration::from_millis(100));
            pair.order("poll");
        }
        let link = pair.end.dial(&pair.locator);
        pair.until_connected(link);
        pair.peer.finish();
    }
}
