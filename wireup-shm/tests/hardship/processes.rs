//! Peers that are processes of their own: this binary again, running the same test.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use wireup_core::transport::LinkErrorKind;
use wireup_core::{Payload, Transport};

use crate::support::*;

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts a peer, and gives this end of its link.
fn start(adjust: impl FnOnce(&mut Command)) -> (End, Peer) {
    let (mut end, mut command) = (End::new(), Command::new("/proc/self/exe"));
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored"]).stdout(Stdio::null());
    adjust(command.env("TEST_PEER", u64::from_be_bytes(end.locator()[3..].try_into().unwrap()).to_string()));
    let peer = Peer(command.spawn().unwrap());
    until(|| {
        end.transport.wait(Some(Duration::from_millis(10)));
        !end.poll().links.is_empty()
    });
    end.transport.proven(end.link());
    (end, peer)
}

/// If this is the peer, sends packets and bulks until its link ends, and says so.
fn plays_peer() -> bool {
    let Ok(name) = std::env::var("TEST_PEER") else { return false };
    let (mut end, payload) = (End::new(), Payload::from(pattern(300_000)));
    let link = end.transport.dial(None, &[&b"shm"[..], &name.parse::<u64>().unwrap().to_be_bytes()].concat()).unwrap();
    end.transport.proven(link);
    until(|| !end.poll().links.is_empty());
    until(|| {
        let _ = end.transport.send_bulk(link, 0, &payload.slice(..fastrand::usize(1..=payload.len())));
        end.say(&payload[..fastrand::usize(1..60_000)]);
        end.poll().closed.is_some()
    });
    true
}

/// Polls, and checks the bulks that have come. Gives their number.
fn take(end: &mut End, expected: &[u8]) -> usize {
    end.transport.wait(Some(Duration::from_millis(1)));
    end.poll();
    end.log.filled.drain(..).inspect(|bulk| assert!(**bulk == expected[..bulk.len()])).count()
}

#[test]
fn a_peer_that_is_killed_at_any_moment_is_seen_to_exit() {
    if plays_peer() {
        return;
    }
    let (_turn, expected) = (take_turn(), pattern(300_000));
    for round in 0..30 {
        let ((mut end, mut peer), start) = (start(|_| ()), Instant::now());
        until(|| take(&mut end, &expected) < usize::MAX && start.elapsed() > Duration::from_micros(round * 300));
        peer.0.kill().unwrap();
        // It may be a zombie, or gone altogether.
        if round % 2 == 0 {
            peer.0.wait().unwrap();
        }
        while end.log.closed.is_none() {
            assert!(start.elapsed() < PATIENCE);
            take(&mut end, &expected);
        }
        assert_eq!((end.log.closed.unwrap().kind, segments()), (LinkErrorKind::Exited, vec![]));
    }
}

#[test]
fn a_socket_that_closes_is_no_proof_of_an_exit() {
    let (_turn, [mut a, b]) = (take_turn(), friends());
    // With this, the link ends without its word of farewell.
    without(&[libc::SYS_sendto], REFUSE, || drop(b));
    until(|| a.poll().closed.is_some());
    assert_eq!(a.log.closed.unwrap().kind, LinkErrorKind::Reset);
}

#[test]
#[ignore = "needs root"]
fn another_users_memory_is_never_read() {
    if plays_peer() {
        return;
    }
    let (_turn, expected) = (take_turn(), pattern(300_000));
    let ((mut end, _peer), mut bulks) = (start(|command| _ = command.uid(65534).gid(65534)), 0);
    until(|| {
        bulks += take(&mut end, &expected);
        bulks > 100
    });
    assert!(end.detail().contains("in by a ring") && end.detail().ends_with("another user's"), "{}", end.detail());
}

#[test]
fn a_forked_child_holds_nothing_and_harms_nothing() {
    let (_turn, mut ends) = (take_turn(), friends());
    chat(&mut ends, 8);
    let descriptors = || {
        let targets = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry.unwrap().path().read_link());
        let is_ours = |target: &str| ["socket:", "eventpoll", "memfd"].iter().any(|kind| target.contains(kind));
        targets.filter(|target| is_ours(&target.to_string_lossy())).count()
    };
    let (before, mut status) = (descriptors(), 0);
    // SAFETY: the other tests wait for their turn, so they hold no lock that the child needs. `status` is a valid place.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // Each end has a listener, a link and an epoll set.
            let holds_nothing = segments().is_empty() && descriptors() == before - 6;
            ends.iter_mut().for_each(|end| end.say(b"from the child"));
            ends[0].poll();
            drop(ends);
            libc::_exit(i32::from(!holds_nothing));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    chat(&mut ends, 8);
    assert!(ends.iter().all(|end| end.log.packets == 80 && end.log.closed.is_none()));
}
