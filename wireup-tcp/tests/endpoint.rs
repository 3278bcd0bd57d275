//! Endpoints over real sockets: many connections, and who is turned away.

mod common;

use std::cell::RefCell;

use common::endpoints::{Tcp, config, connect, endpoint, endpoint_with, receive, wait_for};
use common::tap::Tap;
use common::{Raw, until};
use wireup_core::{Address, Completion, Endpoint, Error, ErrorKind, Event, MAX_ADDRESS_BYTES, Secret, Tag, Transport};

const TAG: Tag = Tag(1);

#[test]
fn two_endpoints_hold_64_independent_connections() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let (listener, address) = b.listen().unwrap();
    let dialled: Vec<_> = (0..64).map(|_| a.connect(&address).unwrap()).collect();
    for (&ab, number) in dialled.iter().zip(0u8..) {
        a.post_send(ab, TAG, vec![number]);
    }
    let mut accepted = [None; 64];
    for _ in 0..64 {
        let ba = wait_for("a connection", || {
            a.poll();
            b.poll();
            b.accept(listener).unwrap()
        });
        let number = receive(&mut b, ba, TAG, &mut a).payload()[0];
        assert!(accepted[usize::from(number)].replace(ba).is_none());
    }
    // A quarter end, and a quarter are clogged with messages that nobody takes. The rest must not notice.
    dialled[..16].iter().for_each(|&ab| a.disconnect(ab));
    for &ab in &dialled[16..32] {
        (0..100).for_each(|_| _ = a.post_send(ab, TAG, vec![0; 20_000]));
    }
    for number in 32..64 {
        let (ab, ba) = (dialled[number], accepted[number].unwrap());
        a.post_send(ab, TAG, vec![number as u8; 100_000]);
        let message = receive(&mut b, ba, TAG, &mut a);
        b.post_send(ba, TAG, message.into_payload());
        assert!(**receive(&mut a, ab, TAG, &mut b).payload() == [number as u8; 100_000]);
    }
}

#[test]
fn an_address_survives_a_handle_of_fixed_size() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let (listener, address) = b.listen().unwrap();
    let mut handle = [0; MAX_ADDRESS_BYTES];
    handle[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
    let (ab, _) = connect(&mut a, &mut b, &(listener, Address::from_bytes(&handle).unwrap()));
    assert_eq!(a.rails(ab)[0].device, "lo");
}

/// Why `dialler` cannot connect to `listening`, which must accept nothing.
fn refusal(mut dialler: Endpoint<impl Transport>, listening: &mut Tcp) -> Error {
    let (listener, address) = listening.listen().unwrap();
    let connection = dialler.connect(&address).unwrap();
    let error = wait_for("the refusal", || {
        dialler.poll();
        listening.poll();
        dialler.is_connected(connection).inspect(|ready| assert!(!ready)).err()
    });
    assert_eq!((error.kind(), listening.accept(listener).unwrap()), (ErrorKind::Refused, None), "{error}");
    error
}

#[test]
fn another_secret_job_or_attempt_is_refused_with_the_reason() {
    let member = |secret: Option<&str>, job: &str, attempt: &str| {
        endpoint_with(|c| (c.secret, c.job, c.attempt) = (secret.map(Secret::new), job.into(), attempt.into()))
    };
    let mut b = member(Some("sesame"), "ours", "2");
    for (dialler, reason) in [
        (member(Some("barley"), "ours", "2"), "secret"),
        (member(None, "ours", "2"), "secret"),
        (member(Some("sesame"), "theirs", "2"), "job \"theirs\""),
        (member(Some("sesame"), "ours", "1"), "attempt \"1\""),
    ] {
        let error = refusal(dialler, &mut b);
        assert!(error.message().contains(reason) && !error.message().contains("sesame"), "{error}");
    }
    assert!(refusal(member(Some("sesame"), "wireup", ""), &mut endpoint()).message().contains("secret"));
    let listener = b.listen().unwrap();
    connect(&mut member(Some("sesame"), "ours", "2"), &mut b, &listener);
}

#[test]
fn a_version_out_of_range_is_refused_with_both_ranges() {
    let from_the_future = |packet: &mut Vec<u8>| {
        if packet.starts_with(b"wireup") {
            packet[6..10].copy_from_slice(&[7, 0, 9, 0]);
        }
    };
    let dialler = Endpoint::new(Tap::new(from_the_future), config(|_| ())).unwrap();
    let error = refusal(dialler, &mut endpoint());
    assert!(error.message().contains("7 to 9") && error.message().contains("2 to 2"), "{error}");
}

#[test]
fn a_recorded_handshake_holds_no_secret_and_cannot_be_replayed() {
    const SECRET: &[u8] = b"correct horse battery staple";
    let recorded = RefCell::new(Vec::new());
    let tap = Tap::new(|packet: &mut Vec<u8>| recorded.borrow_mut().push(packet.clone()));
    let mut a = Endpoint::new(tap, config(|c| c.secret = Some(Secret::new(SECRET)))).unwrap();
    let mut b = endpoint_with(|c| c.secret = Some(Secret::new(SECRET)));
    let listener = b.listen().unwrap();
    let (ab, ba) = connect(&mut a, &mut b, &listener);
    a.post_send(ab, TAG, &b"pay once"[..]);
    receive(&mut b, ba, TAG, &mut a);
    let packets = recorded.borrow().clone();
    assert!(!packets.concat().windows(SECRET.len()).any(|window| window == SECRET));

    let mut replayer = Raw::new();
    let link = replayer.transport.dial(None, &b.transport().info().nics[0].locator).unwrap();
    replayer.until("the link", |log| !log.links.is_empty());
    packets.iter().for_each(|packet| replayer.transport.send(link, &[packet]).unwrap());
    replayer.transport.flush(link);
    until("the replay to be thrown out", || {
        b.poll();
        replayer.step();
        !replayer.log.closed.is_empty()
    });
    assert_eq!(b.accept(listener.0).unwrap(), None);
    a.post_send(ab, TAG, &b"next"[..]);
    assert_eq!(**receive(&mut b, ba, TAG, &mut a).payload(), *b"next");
    assert_eq!(b.rails(ba)[0].failures, 0, "the replay displaced the real link");
}

#[test]
fn an_abort_gives_memory_back_without_the_peer_and_tells_it_why() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let listening = b.listen().unwrap();
    let ((ab, ba), (other, other_end)) = (connect(&mut a, &mut b, &listening), connect(&mut a, &mut b, &listening));
    let (send, recv) = (a.post_send(ab, TAG, vec![7; 1 << 20]), a.post_recv(ab, TAG, None));
    a.flush();
    a.abort(ab, "no longer wanted");
    let Some(Completion::SendFailed(error, payload)) = a.take(send) else { panic!("the send goes on") };
    assert_eq!((error.kind(), payload.len()), (ErrorKind::Aborted, 1 << 20));
    assert!(matches!(a.take(recv), Some(Completion::RecvFailed(..))));
    let error = wait_for("the failure", || {
        b.poll();
        match b.next_event()? {
            Event::Failed { connection, error, .. } if connection == ba => Some(error),
            _ => None,
        }
    });
    assert!(error.message().contains("no longer wanted"), "{error}");
    a.post_send(other, TAG, vec![1]);
    assert_eq!(**receive(&mut b, other_end, TAG, &mut a).payload(), [1]);
}

#[test]
fn a_completion_that_no_poll_has_yielded_prevents_sleep() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let listening = b.listen().unwrap();
    let (ab, _) = connect(&mut a, &mut b, &listening);
    a.abort(ab, "done");
    a.poll();
    assert_eq!(a.prepare_wait(), None);
    a.post_send(ab, TAG, vec![1]);
    assert_eq!(a.prepare_wait(), Some(std::time::Duration::ZERO));
    a.poll();
    assert_eq!(a.prepare_wait(), None);
}

#[test]
fn only_an_inbound_connection_names_its_listener() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let (_other, listening) = (b.listen().unwrap(), b.listen().unwrap());
    connect(&mut a, &mut b, &listening);
    let named = |end: &mut Tcp| {
        std::iter::from_fn(|| end.next_event())
            .find_map(|event| if let Event::Connected { listener, .. } = event { Some(listener) } else { None })
    };
    assert_eq!((named(&mut a), named(&mut b)), (Some(None), Some(Some(listening.0))));
}

#[test]
fn the_ids_of_another_endpoint_are_errors_and_touch_nothing() {
    let (mut a, mut b) = (endpoint(), endpoint());
    let (own_listener, listening) = (a.listen().unwrap().0, b.listen().unwrap());
    let (ab, ba) = connect(&mut a, &mut b, &listening);
    let (at_a, at_b) = (a.post_recv(ab, TAG, None), b.post_recv(ba, TAG, None));
    assert!(at_a != at_b && ab != ba && own_listener != listening.0);
    b.post_send(ba, TAG, vec![1]);
    b.flush();
    until("the message", || {
        a.poll();
        a.rails(ab)[0].bytes_received > 0
    });

    let kind = |completion| match completion {
        Some(Completion::RecvFailed(error, _) | Completion::SendFailed(error, _)) => error.kind(),
        other => panic!("{other:?}"),
    };
    for op in [at_b, a.post_send(ba, TAG, vec![2]), a.post_recv(ba, TAG, None)] {
        assert_eq!(kind(a.take(op)), ErrorKind::Usage);
    }
    assert_eq!(a.is_connected(ba).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(a.accept(listening.0).unwrap_err().kind(), ErrorKind::Usage);
    a.close_listener(listening.0);
    a.abort(ba, "a mix-up");
    assert!(!b.cancel(at_a) && a.accept(own_listener).is_ok() && a.is_connected(ab).unwrap());
    assert!(matches!(a.take(at_a), Some(Completion::Received(_))) && b.cancel(at_b));
}
