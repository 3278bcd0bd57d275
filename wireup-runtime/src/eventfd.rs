//! Where the threads of a group or an agent sleep.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::ptr;
use std::time::Duration;

use crate::handover::Sleeper;

/// Sleeps on an eventfd and on the transports' descriptors.
pub struct EventfdSleeper {
    bell: File,
    /// Negative where there is none. They belong to the engine, which is dropped together with this.
    watched: [RawFd; 2],
}

impl EventfdSleeper {
    pub fn new(watched: [Option<RawFd>; 2]) -> io::Result<EventfdSleeper> {
        // SAFETY: the call takes no pointers.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(EventfdSleeper { bell: unsafe { File::from_raw_fd(fd) }, watched: watched.map(|fd| fd.unwrap_or(-1)) })
    }

    /// A signal or an error only makes the sleep short, which every caller allows for.
    fn sleep(&self, watched: [RawFd; 2], timeout: Option<Duration>) {
        let mut fds = [self.bell.as_raw_fd(), watched[0], watched[1]].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        let timeout = timeout.map(|span| libc::timespec {
            tv_sec: span.as_secs().min(86_400) as libc::time_t,
            tv_nsec: span.subsec_nanos() as libc::c_long,
        });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the pointer and the count describe `fds`, and the timeout is null or outlives the call.
        unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, timeout, ptr::null()) };
        if fds[0].revents != 0 {
            _ = (&self.bell).read(&mut [0; 8]);
        }
    }
}

impl Sleeper for EventfdSleeper {
    fn watch(&self, timeout: Option<Duration>) {
        self.sleep(self.watched, timeout);
    }

    fn nap(&self, timeout: Duration) {
        self.sleep([-1; 2], Some(timeout));
    }

    fn ring(&self) {
        // It can only fail on a counter so high that the sleeper wakes anyway.
        _ = (&self.bell).write(&1u64.to_ne_bytes());
    }
}
