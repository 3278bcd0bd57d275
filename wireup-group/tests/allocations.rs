//! The steady path of a small message allocates nothing, on any thread.
#![allow(unsafe_code)]

#[path = "group/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use support::*;
use wireup_group::{Buffer, Group, Payload};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on unchanged. The default `realloc` goes through `alloc`, and so is counted.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is the one that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Queues grow to their working size at moments that depend on timing, and heartbeats come now and then. So this asks
/// for one stretch of 200 steps with no allocation, which a path that allocated at all regularly could not give.
fn assert_settles<S>(what: &str, group: &Group, mut state: S, step: impl Fn(&mut S)) {
    let mut counts = Vec::with_capacity(8);
    for _ in 0..8 {
        let before = ALLOCATIONS.load(Relaxed);
        (0..200).for_each(|_| step(&mut state));
        counts.push(ALLOCATIONS.load(Relaxed) - before);
    }
    group.barrier().unwrap();
    assert!(counts.contains(&0), "{what}: {counts:?}");
}

#[test]
fn small_messages_and_barriers_allocate_nothing() {
    for manual in [false, true] {
        run(groups_with(2, |builder| builder.manual(manual)), |group| {
            let peer = other(group);
            assert_settles("blocking", group, Buffer::zeroed(8), |buffer| {
                group.send(peer, TAG, &[1; 8]).unwrap();
                group.recv_into(peer, TAG, buffer).unwrap();
            });
            let payload = Payload::from(vec![1; 8]);
            assert_settles("posted", group, [(); 8].map(|()| Buffer::zeroed(8)), |buffers| {
                let receives = std::mem::take(buffers).map(|buffer| group.post_recv(peer, TAG, buffer));
                let sends = [(); 8].map(|()| group.post_send(peer, TAG, payload.clone()));
                *buffers = receives.map(|mut receive| receive.wait().unwrap().into_payload());
                sends.into_iter().for_each(|mut send| drop(send.wait().unwrap()));
            });
            assert_settles("forgotten", group, Buffer::zeroed(8), |buffer| {
                (0..8).for_each(|_| drop(group.post_send(peer, TAG, payload.clone())));
                (0..8).for_each(|_| drop(group.recv_into(peer, TAG, buffer).unwrap()));
            });
            assert_settles("barrier", group, (), |()| group.barrier().unwrap());
        });
    }
}
