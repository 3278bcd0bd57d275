//! Telling the process that made something from a forked child with a copy of it.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many forks lie between this process and the first of its ancestors that made an [`Origin`].
static FORKS: AtomicU32 = AtomicU32::new(0);

/// It may do only what is allowed between fork and exec.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    forks: u32,
    pid: u32,
}

impl Origin {
    /// This process.
    pub fn here() -> Origin {
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches an atomic.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Origin { forks: FORKS.load(Ordering::Relaxed), pid: std::process::id() }
    }

    /// Whether the caller is a child that `fork` made since. It takes no system call.
    #[inline]
    pub fn is_forked(self) -> bool {
        self.forks != FORKS.load(Ordering::Relaxed)
    }

    /// Like [`is_forked`](Origin::is_forked), but at the price of a system call it also knows a child of a bare `clone`,
    /// which runs no fork handlers. Ask it before destroying what the parent shares.
    pub fn is_another_process(self) -> bool {
        self.is_forked() || self.pid != std::process::id()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `origin` says in the child that `fork` makes.
    fn seen_by_child(origin: Origin, fork: impl FnOnce() -> libc::pid_t) -> (bool, bool) {
        let (child, mut status) = (fork(), 0);
        // SAFETY: the child makes only async-signal-safe calls, and `status` is a valid place for the result.
        unsafe {
            if child == 0 {
                libc::_exit(i32::from(origin.is_forked()) | i32::from(origin.is_another_process()) << 1);
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        (libc::WEXITSTATUS(status) & 1 != 0, libc::WEXITSTATUS(status) & 2 != 0)
    }

    #[test]
    fn a_child_is_told_from_its_parent_however_it_was_made() {
        let origin = Origin::here();
        // SAFETY: see `seen_by_child`.
        assert_eq!(seen_by_child(origin, || unsafe { libc::fork() }), (true, true));
        // SAFETY: as above. With no flag but the signal, and no stack, `clone` is a fork.
        let clone =
            || unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0usize, 0usize, 0usize, 0usize) };
        assert_eq!(seen_by_child(origin, || clone() as libc::pid_t), (false, true));
        assert!(!origin.is_forked() && !origin.is_another_process());
    }
}
