//! What is particular to UCX about links: shared endpoints, order, flushing, back-pressure and strangers.

mod common;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use common::{End, PATHS, both_until, link, loopback, open};
use wireup_core::transport::{LinkErrorKind, LinkId};
use wireup_core::{ErrorKind, Payload, Transport};

fn pair(path: &str) -> (End, End) {
    (End::new(open(path)), End::new(open(path)))
}

/// Sends a packet in several fragments and a rendezvous, both of which need UCX to know the remote endpoint.
#[track_caller]
fn assert_carries(from: &mut End, to: &mut End, link: LinkId) {
    let (packets, filled) = (to.log.packets.len(), to.log.filled);
    from.transport.send(link, &[&[7; 60_000]]).unwrap();
    from.transport.send_bulk(link, 1, &vec![7; 200_000].into()).unwrap();
    from.transport.flush(link);
    both_until(from, to, "traffic", |from, to| {
        assert_eq!(from.log.closed.get(&link), None);
        to.log.packets.len() > packets && to.log.filled > filled
    });
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn the_version_and_the_chosen_transports_are_visible() {
    for path in PATHS.into_iter().chain(["all"]) {
        let (mut a, mut b) = pair(path);
        let (ab, ba) = link(&mut a, &mut b);
        let version = format!("UCX {}", wireup_ucx::version());
        assert!(a.transport.info().detail.starts_with(&version));
        for detail in [a.transport.link_detail(ab).unwrap(), b.transport.link_detail(ba).unwrap()] {
            let shares_memory = detail.contains("posix/memory") || detail.contains("sysv/memory");
            assert!(detail.starts_with(&version), "{detail}");
            assert_eq!(shares_memory, !matches!(path, "tcp" | "listener tcp"), "{path}: {detail}");
            assert_eq!(detail.contains("cma/memory"), matches!(path, "sm" | "all"), "{path}: {detail}");
            assert!(shares_memory || detail.ends_with(": tcp/lo"), "{path}: {detail}");
        }
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn with_no_usable_transport_the_error_quotes_the_settings() {
    let nothing_allowed = loopback().option("TLS", "tcp").interfaces("=nonesuch".parse().unwrap());
    let cases = [
        (loopback().option("TLS", "self"), ["TLS=\"self\"", "cannot report a failed peer"]),
        (loopback().option("TLS", "sm").option("MM_ERROR_HANDLING", "n"), ["TLS=\"sm\"", "MM_ERROR_HANDLING is off"]),
        (nothing_allowed, ["interfaces \"=nonesuch\"", "tcp/lo (not allowed"]),
    ];
    for (builder, quotes) in cases {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().contains("no usable transport"), "{error}");
        assert!(quotes.iter().all(|quote| error.message().contains(quote)), "{error}");
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_dial_with_no_path_in_common_says_so() {
    let (mut a, mut b) = (End::new(open("tcp")), End::new(open("sm")));
    let ab = a.dial(&b.locator());
    both_until(&mut a, &mut b, "the failure", |a, _| a.log.closed.contains_key(&ab));
    let error = &a.log.closed[&ab];
    assert!(error.kind == LinkErrorKind::Unreachable && error.detail.contains("UCX_TLS"), "{error}");
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn the_environment_is_left_as_it_was() {
    let before: Vec<_> = std::env::vars_os().collect();
    let _transport = loopback().listen_ports("41000-41020".parse().unwrap()).build().unwrap();
    assert_eq!(std::env::vars_os().collect::<Vec<_>>(), before);
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn ending_one_of_two_crossed_dials_leaves_the_other() {
    for path in PATHS {
        let (mut a, mut b) = pair(path);
        let (ab, ba) = (a.dial(&b.locator()), b.dial(&a.locator()));
        both_until(&mut a, &mut b, "both links", |a, b| a.log.connected.contains(&ab) && b.log.connected.contains(&ba));
        a.transport.abort(ab);
        both_until(&mut a, &mut b, "the abort", |_, b| !b.log.closed.is_empty());
        assert_carries(&mut b, &mut a, ba);
        let accepted = a.log.accepted[0];
        assert_carries(&mut a, &mut b, accepted);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_transport_can_dial_itself() {
    for path in PATHS {
        let mut a = End::new(open(path));
        let dialled = a.dial(&a.locator());
        a.until("the link", |log| log.connected.contains(&dialled));
        a.transport.send_bulk(dialled, 1, &vec![7; 200_000].into()).unwrap();
        a.until("the bulk", |log| log.filled == 1);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn links_work_again_after_one_end_alone_has_closed_the_shared_endpoint() {
    for path in ["tcp", "sm"] {
        let (mut a, mut b) = pair(path);
        for round in 0..4 {
            let (ab, ba) = if round % 2 == 0 {
                link(&mut a, &mut b)
            } else {
                let (ba, ab) = link(&mut b, &mut a);
                (ab, ba)
            };
            assert_carries(&mut a, &mut b, ab);
            assert_carries(&mut b, &mut a, ba);
            // Only closing the endpoint takes this back from UCX.
            let payload = Payload::from(vec![0; 1 << 20]);
            a.transport.send_bulk(ab, 1, &payload).unwrap();
            a.transport.abort(ab);
            a.run_for(Duration::from_millis(150));
            (0..8).for_each(|_| a.poll());
            let place = payload.as_ptr();
            let payload = Vec::from(payload);
            assert_eq!(payload.as_ptr(), place, "{path}: the transport still shares the payload");
            b.until("the abort", |log| log.closed.contains_key(&ba) && log.placed == log.filled + log.unfilled);
        }
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_bulk_is_not_read_from_memory_that_its_sender_has_taken_back() {
    let (mut a, mut b) = pair("sm");
    let (ab, ba) = link(&mut a, &mut b);
    assert_carries(&mut a, &mut b, ab);
    let payload = Payload::from(vec![1; 1 << 20]);
    a.transport.send_bulk(ab, 1, &payload).unwrap();
    drop(a);
    // This poll does not look at the side channel, and so finds the bulk first.
    b.transport.poll_link(ba, &mut b.log);
    b.until("the end", |log| log.closed.contains_key(&ba) && log.placed == log.filled + log.unfilled);
    assert_eq!((b.log.filled, b.log.unfilled), (1, 1));
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_bulk_is_not_written_to_memory_that_its_receiver_has_taken_back() {
    // As a configuration file could have it, unknown to wireup.
    let invalidate =
        if wireup_ucx::version().as_str() < "1.17" { "MEMORY_INVALIDATE" } else { "CMA_MEMORY_INVALIDATE" };
    let builder = loopback().option("TLS", "sm").option("RNDV_SCHEME", "put_zcopy").option(invalidate, "y");
    let (mut a, mut b) = (End::new(builder.clone().build().unwrap()), End::new(builder.build().unwrap()));
    let (ab, ba) = link(&mut a, &mut b);
    assert_carries(&mut a, &mut b, ab);
    a.transport.send_bulk(ab, 1, &vec![1; 1 << 20].into()).unwrap();
    b.until("the place", |log| log.placed == 2);
    b.transport.abort(ba);
    b.until("the buffer", |log| log.unfilled == 1);
    (0..1000).for_each(|_| a.transport.poll_link(ab, &mut a.log));
    assert!(b.log.last_unfilled.iter().all(|&byte| byte == 0), "the sender wrote to it");
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn links_work_after_dials_that_only_the_listener_made_an_endpoint_for() {
    for path in ["tcp", "sm"] {
        let (mut a, mut b) = pair(path);
        for _ in 0..3 {
            let ab = a.dial(&b.locator());
            a.run_for(Duration::from_millis(20));
            a.transport.abort(ab);
            b.run_for(Duration::from_millis(200));
        }
        let (ab, ba) = link(&mut a, &mut b);
        assert_carries(&mut a, &mut b, ab);
        assert_carries(&mut b, &mut a, ba);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn packets_keep_their_order_over_two_eager_lanes() {
    let end =
        || End::new(loopback().option("MAX_EAGER_RAILS", "3").option("MULTI_LANE_MAX_RATIO", "1000").build().unwrap());
    let (mut a, mut b) = (end(), end());
    let (ab, _) = link(&mut a, &mut b);
    let packet = |i: usize| vec![i as u8; if i.is_multiple_of(2) { 60_000 } else { 8 }];
    let mut sent = 0;
    both_until(&mut a, &mut b, "the packets", |a, b| {
        while sent < 400 && a.transport.send(ab, &[&packet(sent)]).is_ok() {
            sent += 1;
        }
        b.log.packets.len() == 400
    });
    assert!(b.log.packets.iter().enumerate().all(|(i, (_, bytes))| *bytes == packet(i)));
}

/// I2, at the moment when the socket takes only a part of a message and UCX calls it sent.
#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_packet_that_fills_the_socket_is_not_called_flushed() {
    for len in [1000, 1777] {
        let (mut a, mut b) = pair("tcp");
        let (ab, _) = link(&mut a, &mut b);
        let mut flushed = 0;
        while a.transport.send(ab, &[&vec![1; len]]).is_ok() && a.transport.flush(ab) {
            flushed += 1;
        }
        assert!(flushed > 0);
        b.until("every flushed packet", |log| log.packets.len() >= flushed);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_sender_under_back_pressure_does_not_spin() {
    for path in PATHS {
        let (mut a, mut b) = pair(path);
        let (ab, _) = link(&mut a, &mut b);
        let mut sent = 0;
        for _ in 0..5 {
            while a.transport.send(ab, &[&[1; 4000]]).is_ok() {
                sent += 1;
            }
            a.run_for(Duration::from_millis(10));
        }
        let wakes = a.run_for(Duration::from_millis(300));
        assert!(wakes < 400, "{path}: woke {wakes} times in 300 ms");
        both_until(&mut a, &mut b, "the packets", |_, b| b.log.packets.len() == sent);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn strangers_on_the_side_channel_are_bounded_and_never_reported() {
    let (mut a, mut b) = pair("sm");
    let address = b.transport.describe(&b.locator());
    let without_proof = [&b"WUCX\x01"[..], &[0xab; 32], &[64, 0], &[0xff; 64]].concat();
    let mut strangers = Vec::new();
    for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"WUCX\x09", &without_proof].into_iter().chain([&b"WUCX"[..]; 200]) {
        let mut stranger = TcpStream::connect(&address).unwrap();
        stranger.write_all(words).unwrap();
        stranger.set_nonblocking(true).unwrap();
        strangers.push(stranger);
    }
    let (ab, _) = link(&mut a, &mut b);
    assert_carries(&mut a, &mut b, ab);
    assert_eq!((b.log.accepted.len(), b.log.closed.len()), (1, 0));
    strangers
        .retain_mut(|it| it.read_to_end(&mut Vec::new()).is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock));
    assert!((1..=64).contains(&strangers.len()), "{} strangers are still connected", strangers.len());
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_new_owner_of_the_port_refuses_dials_meant_for_the_old_one() {
    for (port, addressing) in
        [("41100", wireup_ucx::Addressing::WorkerAddress), ("41101", wireup_ucx::Addressing::HostAndPort)]
    {
        // UCX's `tcp` would want a port of the range too.
        let any_port = if wireup_ucx::version().as_str() < "1.17" { "PORT_RANGE" } else { "TCP_PORT_RANGE" };
        let open =
            || loopback().option(any_port, "0").listen_ports(port.parse().unwrap()).addressing(addressing).build();
        let stale = End::new(open().unwrap()).locator();
        let (mut a, mut b) = (End::new(loopback().addressing(addressing).build().unwrap()), End::new(open().unwrap()));
        let ab = a.dial(&stale);
        both_until(&mut a, &mut b, "the refusal", |a, _| a.log.closed.contains_key(&ab));
        assert_eq!(a.log.closed[&ab].kind, LinkErrorKind::Refused, "{}", a.log.closed[&ab]);
        assert!(b.log.accepted.is_empty());
        assert!(open().unwrap_err().message().contains("no free port"));
    }
}

#[test]
#[ignore = "needs UCX and nftables, in a network namespace"]
fn a_dial_tells_a_host_that_is_gone_from_a_process_that_does_not_poll() {
    let interfaces = wireup_os::interfaces::list().unwrap();
    assert!(interfaces.iter().all(|it| it.name == "lo"), "this changes the firewall: run it in a network namespace");
    let nft = |rule: &str| assert!(std::process::Command::new("nft").arg(rule).status().unwrap().success());
    let (mut a, mut b) = pair("tcp");
    let address: std::net::SocketAddr = b.transport.describe(&b.locator()).parse().unwrap();
    let port = address.port();
    nft(&format!("table inet wireup {{ chain c {{ type filter hook input priority 0; tcp dport {port} drop; }}; }}"));
    let ab = a.dial(&b.locator());
    a.run_for(Duration::from_millis(300));
    let unanswered = a.transport.host_answers(ab);
    nft("delete table inet wireup");
    assert_eq!(unanswered, Some(false));

    let start = std::time::Instant::now();
    while a.transport.host_answers(ab) != Some(true) {
        assert!(start.elapsed() < common::PATIENCE, "the host never answered");
        a.run_for(Duration::from_millis(50));
    }
    both_until(&mut a, &mut b, "the link", |a, _| a.log.connected.contains(&ab));
    assert_eq!(a.transport.host_answers(ab), None);
}
