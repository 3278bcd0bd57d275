//! The side channel on loopback.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use wireup_core::transport::LinkErrorKind;
use wireup_os::side::{Dials, Listeners};

const TOKEN: Token = Token(0);

fn listen(listeners: &mut Listeners, last_byte: u8) -> SocketAddr {
    listeners.bind(([127, 0, 0, last_byte], 0).into()).unwrap()
}

#[track_caller]
fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match step() {
            Some(result) => return result,
            None => assert!(start.elapsed() < Duration::from_secs(60), "timed out"),
        }
        std::thread::yield_now();
    }
}

#[test]
fn a_dial_outlives_a_refused_address_and_carries_more_than_a_socket_holds() {
    let (poll, mut listeners, mut dials) = (Poll::new().unwrap(), Listeners::default(), Dials::default());
    let (dead, live) = (listen(&mut Listeners::default(), 2), listen(&mut listeners, 1));
    dials.start(dead, poll.registry(), TOKEN).unwrap();
    dials.start(live, poll.registry(), TOKEN).unwrap();
    let (mut dialler, mut failures) = (None, Vec::new());
    until(|| {
        let (winner, failed) = dials.poll();
        dialler = dialler.take().or(winner);
        failures.extend(failed.into_iter().map(|(address, error)| (address, error.kind)));
        dials.is_empty().then_some(())
    });
    assert_eq!(failures, [(dead, LinkErrorKind::Refused)]);

    let (mut dialler, sent) = (dialler.unwrap(), b"0123456".repeat(2 << 20));
    let (mut acceptor, _) = until(|| {
        listeners.notify();
        listeners.accept(poll.registry(), TOKEN).unwrap()
    });
    dialler.send(&sent).unwrap();
    let (mut received, mut chunk) = (Vec::new(), vec![0; 1 << 20]);
    until(|| {
        dialler.flush().unwrap();
        let len = acceptor.read(&mut chunk).unwrap()?;
        received.extend_from_slice(&chunk[..len]);
        (received.len() >= sent.len()).then_some(())
    });
    assert!(received == sent);
    dialler.hang_up();
    assert_eq!(until(|| acceptor.read(&mut chunk).unwrap()), 0);
}

#[test]
fn one_event_is_enough_for_all_who_wait_even_across_a_pause() {
    let (mut poll, mut listeners) = (Poll::new().unwrap(), Listeners::default());
    let addresses = [listen(&mut listeners, 1), listen(&mut listeners, 2)];
    listeners.register(poll.registry(), TOKEN).unwrap();
    let _callers = [0, 0, 0, 1].map(|listener| TcpStream::connect(addresses[listener]).unwrap());
    poll.poll(&mut Events::with_capacity(1), Some(Duration::from_secs(60))).unwrap();
    listeners.notify();

    listeners.pause_until(Instant::now() + Duration::from_secs(3600));
    assert!(listeners.accept(poll.registry(), TOKEN).unwrap().is_none());
    assert!(listeners.due_in() > Some(Duration::from_secs(60)));
    listeners.pause_until(Instant::now());
    assert_eq!(std::iter::from_fn(|| listeners.accept(poll.registry(), TOKEN).unwrap()).count(), 4);
    assert_eq!(listeners.due_in(), None);
}
