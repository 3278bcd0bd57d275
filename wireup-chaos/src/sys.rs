//! The system calls, and the allocator, by which faults are made.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::mem::zeroed;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// No rank has a descriptor this high.
const DESCRIPTORS: i32 = 128;

/// The machine's monotonic clock.
pub fn clock_us() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

/// `pid` is this process, or a child that has not been reaped.
pub fn signal(pid: u32, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid as i32, signal) };
}

/// Whether a child that has not been reaped is stopped.
pub fn is_stopped(pid: u32) -> bool {
    // SAFETY: all zeros are a valid `siginfo_t`, whose `si_pid` stays 0 unless there is news.
    unsafe {
        let mut news: libc::siginfo_t = zeroed();
        libc::waitid(libc::P_PID, pid, &mut news, libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT) == 0
            && news.si_pid() != 0
    }
}

/// Sets this process's soft limit, and gives the one before.
pub fn limit_descriptors(limit: u64) -> u64 {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both pointers are to a live `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut old), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit, ..old }), 0);
    }
    old.rlim_cur
}

/// Breaks every connection of this process, and counts them. Both ends of TCP see `ECONNRESET`, and both ends of a Unix
/// socket see it close, as if the other had died.
pub fn reset_own_connections() -> u32 {
    let reset = |&descriptor: &i32| {
        // SAFETY: all zeros are a valid address, of the family `AF_UNSPEC`, and both lengths are its own. Connecting to
        // it, or a shutdown, leaves the descriptor to its owner. Any other descriptor gives an error.
        unsafe {
            let (mut peer, nowhere): (libc::sockaddr, libc::sockaddr) = (zeroed(), zeroed());
            let mut len = size_of_val(&peer) as libc::socklen_t;
            libc::getpeername(descriptor, &mut peer, &mut len) == 0
                && match i32::from(peer.sa_family) {
                    libc::AF_INET | libc::AF_INET6 => {
                        libc::connect(descriptor, &nowhere, size_of_val(&nowhere) as libc::socklen_t) == 0
                    }
                    libc::AF_UNIX => libc::shutdown(descriptor, libc::SHUT_RDWR) == 0,
                    _ => false,
                }
        }
    };
    (3..DESCRIPTORS).filter(reset).count() as u32
}

/// Makes the next `count` allocations of exactly `bytes` fail.
pub fn refuse_allocations(bytes: usize, count: u32) {
    ALLOCATOR.refused_bytes.store(bytes, Relaxed);
    ALLOCATOR.refusals.store(count, Relaxed);
}

struct Allocator {
    refused_bytes: AtomicUsize,
    refusals: AtomicU32,
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { refused_bytes: AtomicUsize::new(0), refusals: AtomicU32::new(0) };

impl Allocator {
    fn refuses(&self, layout: Layout) -> bool {
        layout.size() == self.refused_bytes.load(Relaxed)
            && self.refusals.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

// SAFETY: every call is passed on to the system's allocator, or fails with null, as any allocation may.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        if self.refuses(layout) { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        if self.refuses(layout) { std::ptr::null_mut() } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: all memory comes from `System`.
        unsafe { System.realloc(memory, layout, bytes) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: all memory comes from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}
