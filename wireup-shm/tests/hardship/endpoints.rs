//! Which rail two endpoints of one host use.

use std::time::Duration;

use wireup_core::{Completion, Config, Endpoint, Event, RailState, Secret, Tag, Transport};
use wireup_shm::WithSharedMemory;
use wireup_tcp::TcpTransport;

use crate::support::*;

fn tcp() -> TcpTransport {
    TcpTransport::loopback().unwrap()
}

fn both() -> WithSharedMemory<TcpTransport> {
    WithSharedMemory::new(tcp())
}

/// Connects while `b` is `late` to poll, passes a large message, and gives the devices of each end's rails.
fn devices(a: impl Transport, b: impl Transport, late: Duration) -> [Vec<String>; 2] {
    let (mut a, mut b) = (Endpoint::new(a, Config::default()).unwrap(), Endpoint::new(b, Config::default()).unwrap());
    let (listener, address) = b.listen().unwrap();
    let (ab, start, mut ba) = (a.connect(&address).unwrap(), std::time::Instant::now(), None);
    a.post_send(ab, Tag(0), pattern(300_000));
    until(|| {
        a.wait(Some(Duration::from_millis(1)));
        if start.elapsed() >= late {
            b.poll();
            ba = b.accept(listener).unwrap();
        }
        ba.is_some()
    });
    let op = b.post_recv(ba.unwrap(), Tag(0), None);
    until(|| {
        a.poll();
        b.poll();
        b.take(op).is_some_and(|done| matches!(done, Completion::Received(it) if **it.payload() == pattern(300_000)))
    });
    assert!(!std::iter::from_fn(|| a.next_event()).any(|event| matches!(event, Event::RailDown { .. })));
    [a.rails(ab), b.rails(ba.unwrap())].map(|rails| {
        assert!(rails.iter().all(|rail| rail.state == RailState::Ready), "{rails:?}");
        rails.into_iter().map(|rail| rail.device).collect()
    })
}

#[test]
fn neighbours_have_shared_memory_alone_however_late_one_is() {
    let _turn = take_turn();
    assert_eq!(devices(both(), both(), Duration::from_millis(2200)), [["shm"]; 2]);
}

#[test]
fn the_network_serves_if_either_end_has_none() {
    let _turn = take_turn();
    assert_eq!(devices(both(), tcp(), Duration::ZERO), [["lo"]; 2]);
    assert_eq!(devices(tcp(), both(), Duration::ZERO), [["lo"]; 2]);
}

#[test]
fn the_network_serves_where_shared_memory_cannot_be_set_up() {
    let _turn = take_turn();
    let barred = without(&[libc::SYS_memfd_create], REFUSE, both);
    assert!(barred.unavailable().unwrap().message().contains("memfd_create: Operation not permitted"));
    assert_eq!(devices(barred, both(), Duration::ZERO), [["lo"]; 2]);
}

#[test]
fn a_process_with_another_secret_is_given_no_memory() {
    let _turn = take_turn();
    let [mut a, mut b] = ["one", "another"].map(|secret| {
        let mut config = Config::default();
        config.secret = Some(Secret::new(secret));
        Endpoint::new(both(), config).unwrap()
    });
    let ab = a.connect(&b.listen().unwrap().1).unwrap();
    (0..100).for_each(|_| _ = a.post_send(ab, Tag(0), pattern(30_000)));
    until(|| {
        a.poll();
        b.poll();
        assert_eq!(segments(), []);
        a.is_connected(ab).is_err()
    });
}
