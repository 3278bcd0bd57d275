//! Large copies are made without the lock, and a lack of memory for one is an error.
#![allow(unsafe_code)]

#[path = "group/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::mpsc::channel;
use std::time::Duration;

use support::*;
use wireup_group::{Error, ErrorKind, Group, Rank};

const LARGE: usize = 8 << 20;

thread_local! {
    /// Is asked about each large allocation of this thread, and says whether there is memory.
    static JUDGE: Cell<Option<Box<dyn FnMut() -> bool>>> = const { Cell::new(None) };
}

struct Judged;

// SAFETY: every call is passed on unchanged, or fails as an allocation may.
unsafe impl GlobalAlloc for Judged {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE
            && let Some(mut judge) = JUDGE.take()
        {
            let has_memory = judge();
            JUDGE.set(Some(judge));
            if !has_memory {
                return std::ptr::null_mut();
            }
        }
        // SAFETY: the caller's promise is the one that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Judged = Judged;

type Copying = fn(&Group, &[u8]) -> Result<(), Error>;

/// In a group of one, nothing is allocated for a receive unless one is posted.
const CALLS: [(&str, Copying); 6] = [
    ("send", |group, bytes| group.within(MOMENT).send(Rank(0), TAG, bytes)),
    ("try_send", |group, bytes| group.try_send(Rank(0), TAG, bytes).map(|sent| assert!(sent))),
    ("broadcast", |group, bytes| group.broadcast(Rank(0), bytes).map(drop)),
    ("allgather", |group, bytes| group.allgather(bytes).map(drop)),
    ("post_broadcast", |group, bytes| group.post_broadcast(Rank(0), bytes).wait().map(drop)),
    ("post_allgather", |group, bytes| group.post_allgather(bytes).wait().map(drop)),
];

#[test]
fn another_thread_gets_in_during_every_large_copy() {
    let bytes = vec![1; LARGE];
    for manual in [false, true] {
        for (name, call) in CALLS {
            let group = std::sync::Arc::new(groups_with(1, |builder| builder.manual(manual)).remove(0));
            group.connect(Rank(0)).unwrap();
            let (seen, (note, notes)) = (group.clone(), channel());
            JUDGE.set(Some(Box::new(move || {
                let (group, (got_in, answer)) = (seen.clone(), channel());
                std::thread::spawn(move || got_in.send(group.failure()));
                note.send(answer.recv_timeout(Duration::from_secs(10)).is_ok()).is_ok()
            })));
            // A manual send may time out, as nobody receives.
            assert!(call(&group, &bytes).is_ok() || (manual && name == "send"), "{name}");
            JUDGE.take();
            let notes: Vec<bool> = notes.iter().collect();
            assert!(!notes.is_empty() && !notes.contains(&false), "{name}: {notes:?}");
            group.abort("the test is over");
        }
    }
}

#[test]
fn a_copy_without_memory_is_an_error_and_harms_nothing() {
    let bytes = vec![1; LARGE];
    for manual in [false, true] {
        let group = groups_with(1, |builder| builder.manual(manual)).remove(0);
        for (name, call) in CALLS {
            JUDGE.set(Some(Box::new(|| false)));
            let result = call(&group, &bytes);
            JUDGE.take();
            assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Exhausted), "{name}");
        }
        // An allgather's second copy, of its result.
        let mut has_memory = true;
        JUDGE.set(Some(Box::new(move || std::mem::take(&mut has_memory))));
        let result = group.allgather(&bytes).map(drop);
        JUDGE.take();
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Exhausted));

        assert!(group.try_send(Rank(0), TAG, &bytes).unwrap());
        assert_eq!(group.within(PATIENCE).recv(Rank(0), TAG).unwrap().payload().len(), LARGE);
        group.barrier().and_then(|()| group.close()).unwrap();
    }
}
