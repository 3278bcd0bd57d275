//! Cases that run the whole protocol over the transport.

use std::time::{Duration, Instant};

use wireup_core::{
    Buffer, Completion, Config, ConnectionId, EAGER_BYTES, Endpoint, ErrorKind, Event, Message, OpId, Tag, Transport,
};

use super::harness::{DEADLINE, pattern};

pub(super) fn endpoint<T: Transport>(factory: &mut dyn FnMut() -> T) -> Endpoint<T> {
    Endpoint::new(factory(), Config::default()).unwrap()
}

/// Drives `ends` until `done` yields something.
pub(super) fn until<T: Transport, R, const N: usize>(
    what: &str,
    mut ends: [&mut Endpoint<T>; N],
    mut done: impl FnMut(&mut [&mut Endpoint<T>; N]) -> Option<R>,
) -> R {
    let start = Instant::now();
    loop {
        if let Some(result) = done(&mut ends) {
            return result;
        }
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        ends[1..].iter_mut().for_each(|end| end.poll());
        ends[0].wait(Some(Duration::from_millis(1)));
    }
}

/// The message for `op`, which belongs to the first of `ends`.
pub(super) fn received<T: Transport, const N: usize>(ends: [&mut Endpoint<T>; N], op: OpId) -> Message {
    match until("a message", ends, |ends| ends[0].take(op)) {
        Completion::Received(message) => message,
        other => panic!("a receive ended as {other:?}"),
    }
}

pub(super) fn connect<T: Transport>(a: &mut Endpoint<T>, b: &mut Endpoint<T>) -> (ConnectionId, ConnectionId) {
    let (listener, address) = b.listen().unwrap();
    let ab = a.connect(&address).unwrap();
    until("`connect`", [a, b], |[a, _]| a.is_connected(ab).unwrap().then_some(()));
    // The connector is not polled from here on (I2).
    (ab, until("`accept`, with the connector asleep", [b], |[b]| b.accept(listener).unwrap()))
}

/// Messages of every kind cross both ways, intact and in order.
pub fn endpoints_exchange_messages_of_every_size<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut a, mut b) = (endpoint(factory), endpoint(factory));
    let (ab, ba) = connect(&mut a, &mut b);
    let sizes = [0, 1, 3_000_001, 8, EAGER_BYTES, EAGER_BYTES + 1, 5000, 300_000];
    for (len, seed) in sizes.into_iter().zip(0..) {
        a.post_send_with_header(ab, Tag(1), &[seed], pattern(seed.into(), len));
        b.post_send_with_header(ba, Tag(1), &[seed], pattern(seed.into(), len));
    }
    for (len, seed) in sizes.into_iter().zip(0..) {
        let (at_a, at_b) = (a.post_recv(ab, Tag(1), None), b.post_recv(ba, Tag(1), Some(Buffer::zeroed(len + 9))));
        for message in [received([&mut a, &mut b], at_a), received([&mut b, &mut a], at_b)] {
            assert!(message.header() == [seed] && **message.payload() == pattern(seed.into(), len), "{len} bytes");
        }
    }
}

/// Sends posted before any link exists wait, and their headers outlive the caller's copy (I5, I6).
pub fn early_sends_wait_with_their_headers<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut a, mut b) = (endpoint(factory), endpoint(factory));
    let (listener, address) = b.listen().unwrap();
    let ab = a.connect(&address).unwrap();
    let mut header = [0; 64];
    for seed in 0..16 {
        header.fill(seed);
        a.post_send_with_header(ab, Tag(0), &header, pattern(seed.into(), 1 << seed << 1));
        header.fill(0xff);
    }
    let ba = until("`accept`", [&mut b, &mut a], |[b, _]| b.accept(listener).unwrap());
    for seed in 0..16 {
        let op = b.post_recv(ba, Tag(0), None);
        let message = received([&mut b, &mut a], op);
        assert!(message.header() == [seed; 64] && **message.payload() == pattern(seed.into(), 1 << seed << 1));
    }
}

/// `close` delivers what was sent, and the peer sees a departure, not a failure (I10).
pub fn a_closing_endpoint_delivers_and_leaves<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut a, mut b) = (endpoint(factory), endpoint(factory));
    let (ab, ba) = connect(&mut a, &mut b);
    let op = b.post_recv(ba, Tag(0), None);
    a.post_send(ab, Tag(0), pattern(0, 200_000));
    a.close();
    until("the close", [&mut a, &mut b], |[a, _]| a.is_closed().then_some(()));
    drop(a);
    assert!(**received([&mut b], op).payload() == pattern(0, 200_000));
    until("the departure", [&mut b], |[b]| match b.next_event()? {
        Event::Failed { error, .. } => panic!("leaving was taken for a failure: {error}"),
        event => matches!(event, Event::Left { .. }).then_some(()),
    });
}

/// A peer that goes without closing fails the receive, which gives its buffer back.
pub fn a_vanished_endpoint_fails_its_peers_receives<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut a, mut b) = (endpoint(factory), endpoint(factory));
    let (_, ba) = connect(&mut a, &mut b);
    let op = b.post_recv(ba, Tag(0), Some(Buffer::zeroed(77)));
    drop(a);
    match until("the failure", [&mut b], |[b]| b.take(op)) {
        Completion::RecvFailed(error, Some(buffer)) => {
            assert_eq!((error.kind(), buffer.capacity()), (ErrorKind::PeerFailed, 77), "{error}");
        }
        other => panic!("the receive ended as {other:?}"),
    }
}
