//! What the transport and the endpoint allocate, counted per thread.

#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};

use common::endpoints::{connect, endpoint, receive, wait_for};
use common::{GREETING, Raw};
use wireup_core::{Completion, Event, Tag, Transport};

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator, and the counters do not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_endpoint_survives_10_000_peers_coming_and_dying() {
    let mut server = endpoint();
    let listener = server.listen().unwrap();
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let mut warm = (0, 0);
    for batch in 0..20 {
        let mut dying = Vec::new();
        for _ in 0..500 {
            let mut peer = endpoint();
            let (to_server, to_peer) = connect(&mut peer, &mut server, &listener);
            peer.post_send(to_server, Tag(0), vec![1; 100]);
            peer.post_send(to_server, Tag(1), vec![1; 1000]);
            receive(&mut server, to_peer, Tag(0), &mut peer);
            dying.push((to_peer, server.post_recv(to_peer, Tag(2), None)));
        }
        for (to_peer, op) in dying {
            let completion = wait_for("a death", || {
                server.poll();
                server.take(op)
            });
            assert!(matches!(completion, Completion::RecvFailed(..)));
            server.disconnect(to_peer);
        }
        let events = std::iter::from_fn(|| server.next_event());
        assert_eq!(events.filter(|event| matches!(event, Event::Failed { .. })).count(), 500);
        if batch == 5 {
            warm = (LIVE_BYTES.get(), descriptors());
        }
    }
    let growth = LIVE_BYTES.get() - warm.0;
    assert!(growth < 64 << 10, "7,000 more peers left {growth} bytes behind");
    // The other tests of this process hold a few.
    assert!(descriptors() < warm.1 + 300);
}

#[test]
fn an_idle_link_holds_under_a_kilobyte_whatever_it_has_carried() {
    let mut raw = Raw::new();
    let packet = [GREETING, b"\x01\0\0\x01", &[0; 1 << 16]].concat();
    let mut busy_then_idle = || {
        let (link, mut peer) = raw.plain_peer();
        for half in packet.chunks(40_000) {
            peer.write_all(half).unwrap();
            raw.transport.poll_link(link, &mut raw.log);
        }
        raw.until("the packet", |log| !log.packets.is_empty());
        raw.transport.send(link, &[&raw.log.packets.pop().unwrap()[..20_000]]).unwrap();
        assert!(raw.transport.flush(link));
        peer
    };
    let _warm = [busy_then_idle(), busy_then_idle()];
    let before = LIVE_BYTES.get();
    let _peers: Vec<_> = (0..62).map(|_| busy_then_idle()).collect();
    let each = (LIVE_BYTES.get() - before) / 62;
    assert!(each < 1024, "an idle link holds {each} bytes");
}

#[test]
fn steady_sending_allocates_nothing() {
    let mut raw = Raw::new();
    let (link, mut peer) = raw.plain_peer();
    let payload = vec![0; 9000].into();
    let mut round = || {
        raw.transport.send(link, &[&[1; 8], &[2; 9000]]).unwrap();
        raw.transport.send_bulk(link, 0, &payload).unwrap();
        assert!(raw.transport.flush(link));
        raw.transport.poll(&mut raw.log);
        peer.read_exact(&mut [0; 4 + 9008 + 12 + 9000]).unwrap();
    };
    (0..3).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..100).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get(), before);
}
