//! Cases about sleeping, and about dials that are left waiting.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use wireup_core::Transport;

use super::harness::{DEADLINE, End, Log, Pair, QUIET};

/// Whether a caller with its own event loop would wake at once, or within `patience`.
fn would_wake<T: Transport>(transport: &T, allowed: Option<Duration>, patience: Duration) -> bool {
    let Some(descriptor) = transport.descriptor() else { return true };
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(1));
    poll.registry().register(&mut SourceFd(&descriptor.as_raw_fd()), Token(0), Interest::READABLE).unwrap();
    allowed == Some(Duration::ZERO) || poll.poll(&mut events, Some(patience)).is_err() || !events.is_empty()
}

/// Polls `sleeper` only when its descriptor or its own deadline says so, while `other` runs freely.
fn sleep_until<T: Transport>(
    sleeper: &mut End<T>,
    other: &mut End<T>,
    what: &str,
    cause: impl FnOnce(&mut End<T>),
    done: impl Fn(&Log) -> bool,
) {
    let start = Instant::now();
    let mut cause = Some(cause);
    while !done(&sleeper.log) {
        let (allowed, asleep) = (sleeper.transport.prepare_wait(), Instant::now());
        if let Some(cause) = cause.take() {
            cause(other);
        }
        loop {
            assert!(start.elapsed() < DEADLINE, "the sleeper was not woken by {what}");
            other.poll();
            let due = allowed.is_some_and(|allowed| asleep.elapsed() >= allowed);
            if due || would_wake(&sleeper.transport, allowed, Duration::from_millis(1)) {
                break;
            }
        }
        sleeper.poll();
    }
}

/// For a dial, a packet, a bulk and a close.
pub fn the_descriptor_wakes_a_sleeper<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let Pair { mut a, mut b } = Pair::new(factory);
    let descriptor = |end: &End<T>| end.transport.descriptor().map(|descriptor| descriptor.as_raw_fd());
    let (first, locator) = (descriptor(&b), b.locator());
    let ab = a.dial(None, &locator).unwrap();
    sleep_until(&mut b, &mut a, "a dial", |_| (), |log| !log.accepted.is_empty());
    sleep_until(&mut a, &mut b, "its dial's success", |_| (), |log| log.connected.contains(&ab));
    let ba = b.log.accepted[0];
    for count in 1..=3 {
        sleep_until(&mut b, &mut a, "a packet", |a| a.say(ab, b"wake"), |log| log.packets(ba).len() == count);
    }
    let len = a.transport.info().capabilities.max_bulk_bytes.min(300_000);
    b.expect(1, len);
    let send_bulk = |a: &mut End<T>| {
        a.transport.send_bulk(ab, 1, &vec![1; len].into()).unwrap();
        a.transport.flush(ab);
    };
    sleep_until(&mut b, &mut a, "a bulk", send_bulk, |log| log.filled.len() == 1);
    sleep_until(&mut b, &mut a, "a close", |a| a.close(ab), |log| log.closed.contains_key(&ba));
    assert_eq!(descriptor(&b), first);
}

/// With links up and nothing to do, `wait` and `poll` do not spin.
pub fn an_idle_transport_sleeps<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    pair.a.say(ab, b"once");
    pair.until("a packet", |p| !p.b.log.packets(ba).is_empty());
    pair.idle();
    for end in [&mut pair.a, &mut pair.b] {
        let (start, mut wakes) = (Instant::now(), 0);
        while start.elapsed() < 2 * QUIET {
            end.transport.wait(Some(QUIET));
            end.poll();
            wakes += 1;
        }
        assert!(wakes < 50, "an idle transport woke {wakes} times in {:?}", start.elapsed());
    }
}

/// They are not refused, and are accepted afterwards with no further event.
pub fn dials_wait_while_accepting_is_off<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    pair.b.transport.set_accepting(false);
    let ab = pair.a.dial(None, &pair.b.locator()).unwrap();
    pair.idle();
    assert!(pair.a.log.closed.is_empty(), "{:?}", pair.a.log.closed);
    pair.b.transport.set_accepting(true);
    sleep_until(&mut pair.b, &mut pair.a, "a waiting dial", |_| (), |log| log.accepted.len() == 1);
    pair.until("the link", |p| p.a.log.connected.contains(&ab));
}
