//! Telling a host that has dropped off the network from a process that does not read.

#![allow(unsafe_code)]

mod common;

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use common::{Raw, until};
use wireup_core::transport::LinkId;
use wireup_core::{Payload, Transport};
use wireup_tcp::locator;

const DROP_ALL: &str = "nft 'table inet t { chain c { type filter hook input priority 0; drop; }; }'";
const PASS_ALL: &str = "nft delete table inet t";

fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Runs `test` on a thread whose network has loopback alone, and is gone afterwards.
fn in_own_network(test: impl FnOnce() + Send + 'static) {
    let thread = thread::spawn(|| {
        // SAFETY: the call takes no pointers, and changes only this thread.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "this needs root");
        sh("ip link set lo up");
        test();
    });
    thread.join().unwrap();
}

/// What the transport says, ten times a second.
fn answers(raw: &mut Raw, link: LinkId, count: usize) -> Vec<bool> {
    let ask = |_| {
        thread::sleep(Duration::from_millis(100));
        raw.step();
        raw.transport.host_answers(link).unwrap()
    };
    (0..count).map(ask).collect()
}

/// An acknowledgement may be delayed by up to 200 ms.
#[track_caller]
fn assert_answering(answers: &[bool]) {
    assert!(answers.windows(4).all(|run| run.contains(&true)), "{answers:?}");
}

#[track_caller]
fn assert_falls_silent(raw: &mut Raw, link: LinkId) {
    until("silence", || answers(raw, link, 10) == [false; 10]);
}

fn ping(raw: &mut Raw, link: LinkId) {
    raw.transport.send(link, &[b"ping"]).unwrap();
    raw.transport.flush(link);
}

/// A link on which more has been sent than its peer has room for.
fn stuffed(raw: &mut Raw) -> (LinkId, TcpStream) {
    let (link, peer) = raw.plain_peer();
    let payload = Payload::from(vec![0; 1 << 20]);
    assert!((0..256).any(|label| raw.transport.send_bulk(link, label, &payload).is_err()));
    (link, peer)
}

#[test]
fn a_host_whose_process_never_reads_answers_although_its_window_is_full() {
    let mut raw = Raw::new();
    let (link, _peer) = stuffed(&mut raw);
    assert_answering(&answers(&mut raw, link, 45));
    assert!(!raw.transport.flush(link), "the window was not full");
    raw.transport.abort(link);
    assert_eq!(raw.transport.host_answers(link), None);
}

#[test]
#[ignore = "needs root and nftables"]
fn a_host_that_drops_off_leaves_a_ping_unanswered_until_it_returns() {
    for (cut, mend) in [(DROP_ALL, PASS_ALL), ("ip link set lo down", "ip link set lo up")] {
        in_own_network(move || {
            let mut raw = Raw::new();
            let (link, _peer) = raw.plain_peer();
            ping(&mut raw, link);
            assert_answering(&answers(&mut raw, link, 5));
            sh(cut);
            assert_eq!(raw.transport.host_answers(link), Some(true), "nothing is owed yet");
            ping(&mut raw, link);
            assert_falls_silent(&mut raw, link);
            sh(mend);
            until("an answer", || answers(&mut raw, link, 1) == [true]);
        });
    }
}

#[test]
#[ignore = "needs root and nftables"]
fn a_host_that_drops_off_with_its_window_full_leaves_probes_unanswered() {
    in_own_network(|| {
        let mut raw = Raw::new();
        let (link, _peer) = stuffed(&mut raw);
        assert_answering(&answers(&mut raw, link, 10));
        sh(DROP_ALL);
        assert_falls_silent(&mut raw, link);
    });
}

#[test]
#[ignore = "needs root and nftables"]
fn a_dial_is_answered_by_the_host_whether_or_not_the_process_accepts() {
    in_own_network(|| {
        let (mut raw, listener) = (Raw::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        sh(DROP_ALL);
        let link = raw.transport.dial(None, &locator(listener.local_addr().unwrap())).unwrap();
        assert_eq!(answers(&mut raw, link, 3), [false; 3]);
        sh(PASS_ALL);
        until("an answer", || answers(&mut raw, link, 1) == [true]);
    });
}

#[test]
#[ignore = "needs root and tc"]
fn a_host_behind_a_slow_link_answers_although_data_is_always_under_way() {
    in_own_network(|| {
        sh("ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 200kbit burst 2kb latency 200ms");
        let mut raw = Raw::new();
        let (link, _peer) = stuffed(&mut raw);
        assert_answering(&answers(&mut raw, link, 20));
        raw.transport.abort(link);
    });
}
