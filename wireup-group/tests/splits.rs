//! Sub-groups that have been dropped leave nothing behind. It counts for the whole process, so it is the only test here.
#![allow(unsafe_code)]

#[path = "group/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use support::*;
use wireup_group::{Group, Rank};

struct Counting;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on unchanged. The default `realloc` goes through both, and so is counted.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the one that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Threads, descriptors and bytes, with every rank at rest.
fn usage(group: &Group) -> [usize; 3] {
    group.barrier().unwrap();
    let count = |path| std::fs::read_dir(path).unwrap().count();
    let mut usage = [0; 3];
    if group.rank() == Rank(0) {
        usage = [count("/proc/self/task"), count("/proc/self/fd"), LIVE_BYTES.load(Relaxed)];
    }
    group.barrier().unwrap();
    usage
}

#[test]
fn a_thousand_splits_add_no_thread_descriptor_or_memory() {
    ranks(4, |group| {
        group.connect_all().unwrap();
        let me = group.rank().0;
        let rounds = |count| {
            for round in 0..count {
                let listed = group.subgroup(&[Rank(me & !1), Rank(me | 1)]).unwrap();
                let part = group.split((me != round % 7).then_some((me + round) % 2), 0).unwrap();
                for part in part.into_iter().chain([listed]) {
                    part.barrier().unwrap();
                    part.send(Rank(0), TAG, b"never received").unwrap();
                }
            }
            usage(group)
        };
        // Queues reach their working size at moments that depend on timing. So this asks for one stretch that adds less
        // than a byte for each group, which could not come if each left something behind.
        let mut history = vec![rounds(100)];
        for _ in 0..8 {
            let ([threads, descriptors, bytes], after) = (history[history.len() - 1], rounds(1000));
            assert_eq!(after[..2], [threads, descriptors]);
            history.push(after);
            if group.broadcast(Rank(0), &[u8::from(after[2] < bytes + 4000)]).unwrap() == [1] {
                return;
            }
        }
        panic!("it keeps growing: {history:?}");
    });
}
