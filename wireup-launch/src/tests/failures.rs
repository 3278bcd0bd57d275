//! Servers that misbehave, and ports that are taken.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Rank};

use crate::channel::beacon::Beacon;
use crate::channel::exchange::{Channel, Exchange};
use crate::channel::failure::Failure;
use crate::channel::offer::RootOffer;
use crate::channel::pmi::{Mode, Session};
use crate::channel::wait::Deadline;
use crate::channel::wire::Wire;

const SHORT: Duration = Duration::from_millis(300);
const LONG: Duration = Duration::from_secs(60);
const OPENING: [&str; 2] = ["cmd=response_to_init rc=0\n", "cmd=my_kvsname kvsname=k\n"];

fn exchange(channel: Channel) -> Exchange {
    Exchange { launcher: "test", channel, fallback: None, root_host: Some("n1".to_owned()), size: 2, group: 0 }
}

/// Fetches from a server that gives `answers` and then hangs up or falls silent. Also returns what it was asked.
fn pmi(answers: &[&str], hangs_up: bool) -> (Result<String, Failure>, String) {
    let (client, server) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        let asked = scope.spawn(move || {
            let (mut reader, mut asked) = (BufReader::new(&server), String::new());
            for answer in answers {
                reader.read_line(&mut asked).unwrap();
                let _ = (&server).write_all(answer.as_bytes());
            }
            if !hangs_up {
                let _ = reader.read_to_string(&mut asked);
            }
            asked
        });
        let mut session = Session::new(Wire::new(client));
        let deadline = Deadline::after(if hangs_up { LONG } else { 4 * SHORT });
        let outcome = session.exchange(Mode::Barrier, 0, None, deadline);
        drop(session);
        (outcome, asked.join().unwrap())
    })
}

#[test]
fn a_pmi_server_that_fails_is_reported() {
    let endless = "x".repeat(9000);
    let [init, name] = OPENING;
    for (answers, hangs_up, expected) in [
        (&[][..], true, "closed the connection at init"),
        (&[], false, "did not answer in time at init"),
        (&[init], true, "closed the connection at get_my_kvsname"),
        (&[init, name], false, "a rank never reached it"),
        (&["cmd=response_to_init rc=-1\n"], true, "refused init"),
        (&["HTTP/1.1 400 Bad Request\n"], true, "answered init with \"HTTP"),
        (&[&endless], true, "a line with no end"),
        (&[init, name, "cmd=barrier_out\n", "cmd=get_result rc=-1 msg=gone value=unknown\n"], true, "get: \"gone\""),
    ] {
        let (outcome, _) = pmi(answers, hangs_up);
        assert!(
            matches!(&outcome, Err(Failure::Launcher(why) | Failure::NoChannel(why)) if why.contains(expected)),
            "{outcome:?}"
        );
    }
}

#[test]
fn an_unknown_pmi_server_is_asked_only_what_every_server_knows() {
    let (outcome, asked) = pmi(&[OPENING[0], OPENING[1], "cmd=barrier_out\n", "cmd=get_result rc=0 value=v\n"], true);
    assert_eq!(outcome.as_deref(), Ok("v"));
    let expected = "cmd=init pmi_version=1 pmi_subversion=1\ncmd=get_my_kvsname\ncmd=barrier_in\n\
                    cmd=get kvsname=k key=wireup-0\n";
    assert_eq!(asked, expected);
}

#[test]
fn a_store_that_fails_is_reported() {
    let fetch = |answer: Option<Vec<u8>>, timeout| -> Error {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let channel = Channel::Store { address: listener.local_addr().unwrap().into(), run: "r".into(), restarts: 0 };
        let server = thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            if let Some(answer) = answer {
                stream.write_all(&answer).unwrap();
                let _ = stream.read_to_end(&mut Vec::new());
            } else {
                stream.read_exact(&mut [0; 6]).unwrap();
            }
        });
        let error = exchange(channel).fetch(timeout).unwrap_err();
        server.join().unwrap();
        error
    };
    let ticket = 1i64.to_ne_bytes();
    for (answer, timeout, expected) in [
        (None, LONG, "closed the connection"),
        (Some(vec![]), 4 * SHORT, "did not answer in time"),
        (Some(b"HTTP/1.1 400 Bad Request".to_vec()), LONG, "does not speak"),
        (Some([&ticket[..], &[0], &(1u64 << 31).to_ne_bytes()].concat()), LONG, "does not speak"),
    ] {
        let error = fetch(answer, timeout);
        assert!(error.kind() == ErrorKind::Launcher && error.message().contains(expected), "{error}");
        assert!(error.blamed().is_empty());
    }
    let error = fetch(Some(ticket.to_vec()), 4 * SHORT);
    assert!(error.message().starts_with("rank 0 (host n1) did not join within 1.2s"), "{error}");
    assert_eq!((error.kind(), error.blamed()), (ErrorKind::Missing, &Rank::ROOT.into()));
}

#[test]
fn the_beacon_moves_past_ports_that_others_hold() {
    // Three ports in a row, all of them this test's.
    let held = (0..1000).find_map(|_| {
        let first = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = first.local_addr().unwrap().port();
        let next = |step| TcpListener::bind(("127.0.0.1", port.checked_add(step)?)).ok();
        Some((port..=port.checked_add(2)?, [first, next(1)?, next(2)?]))
    });
    let (range, listeners) = held.unwrap();
    let beacon = |step: &str| Beacon { step: step.into(), hosts: vec!["127.0.0.1".into()], range: range.clone() };
    let offer = |port| RootOffer::new(vec![([127, 0, 0, 1], port).into()]);
    let error = exchange(Channel::Beacon(beacon("ours"))).publish(offer(1).addresses, LONG).unwrap_err();
    assert!(error.message().contains("can bind none of the ports"), "{error}");

    // The first stays silent, and the second goes to another step.
    let ports = beacon("ours").ports(0);
    let mut listeners = Vec::from(listeners);
    let mut free = |port| listeners.retain(|listener| listener.local_addr().unwrap().port() != port);
    free(ports[1]);
    let _theirs = beacon("theirs").publish(0, &offer(2)).unwrap();
    free(ports[2]);
    let ours = beacon("ours").publish(0, &offer(1)).unwrap();
    let fetched = exchange(Channel::Beacon(beacon("ours"))).fetch(LONG).unwrap();
    assert_eq!((fetched.addresses, fetched.secret), (offer(1).addresses, None));

    drop(ours);
    let error = exchange(Channel::Beacon(beacon("ours"))).fetch(SHORT).unwrap_err();
    assert_eq!(error.blamed(), &Rank::ROOT.into());
}
