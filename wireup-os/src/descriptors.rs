//! How many descriptors this process has, and may have.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

fn rlimit() -> Option<libc::rlimit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    (unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0).then_some(limit)
}

/// What Linux starts a process with, for a sandbox that will not say.
const USUAL_LIMIT: usize = 1024;

/// How many it may have open.
pub fn limit() -> usize {
    rlimit().map_or(USUAL_LIMIT, |limit| limit.rlim_cur.try_into().unwrap_or(usize::MAX))
}

/// How far it could raise [`limit`].
pub(crate) fn hard_limit() -> usize {
    rlimit().map_or(USUAL_LIMIT, |limit| limit.rlim_max.try_into().unwrap_or(usize::MAX))
}

/// Raises the soft limit to the hard one. That is for a program to decide, never for the library.
pub fn raise_limit() {
    // Some containers have a hard limit of a billion, and some programs loop over every possible descriptor.
    const ENOUGH: libc::rlim_t = 1 << 20;
    if let Some(mut limit) = rlimit() {
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(ENOUGH));
        // SAFETY: the pointer is to a live `rlimit`.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) };
    }
}

/// Grows the kernel's table so that it has room for `more` descriptors after `last`, as far as the limit allows.
///
/// Once a process has a second thread, each doubling of the table stops it for an RCU grace period: several milliseconds.
pub fn make_room(last: BorrowedFd<'_>, more: usize) {
    let highest = (last.as_raw_fd() as usize).saturating_add(more).min(limit().saturating_sub(1));
    // SAFETY: the calls take no pointers, and the copy that is closed is the one just made.
    unsafe {
        let copy = libc::fcntl(last.as_raw_fd(), libc::F_DUPFD_CLOEXEC, libc::c_int::try_from(highest).unwrap_or(0));
        if copy >= 0 {
            libc::close(copy);
        }
    }
}

/// How many it has open, as far as can be told.
pub fn count() -> usize {
    // From Linux 6.2 on the directory's size is the count, which spares the kernel an inode for each entry.
    if let Ok(count @ 1..) = std::fs::metadata("/proc/self/fd").map(|directory| directory.len()) {
        return count as usize;
    }
    match std::fs::read_dir("/proc/self/fd") {
        Ok(entries) => entries.count().saturating_sub(1),
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => limit(),
        Err(_) => 0,
    }
}
