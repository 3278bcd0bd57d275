//! The few system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{ptr, thread};

use wireup_core::{Error, ErrorKind, Phase};

use crate::handover::Bed;

/// Sleeps on an eventfd and on the transports' descriptors.
pub(crate) struct EventBed {
    bell: File,
    /// Negative where there is none. They belong to the engine, which is dropped together with this.
    watched: [RawFd; 2],
}

impl EventBed {
    pub(crate) fn new(watched: [Option<RawFd>; 2]) -> io::Result<EventBed> {
        // SAFETY: the call takes no pointers.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(EventBed { bell: unsafe { File::from_raw_fd(fd) }, watched: watched.map(|fd| fd.unwrap_or(-1)) })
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

impl Bed for EventBed {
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

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made it from its forked children, without a system call.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Origin {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed after a fork.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Origin(FORKS.load(Ordering::Relaxed))
    }

    pub(crate) fn is_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// Starts a thread that takes none of the signals meant for the host program.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<thread::JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `blocked` before the other calls read it, and `before` is only written.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: the call above, which cannot fail with these arguments, has initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur.try_into().unwrap_or(usize::MAX)
}

/// How many it has open, as far as can be told.
pub(crate) fn open_descriptors() -> usize {
    match std::fs::read_dir("/proc/self/fd") {
        Ok(entries) => entries.count().saturating_sub(1),
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => descriptor_limit(),
        Err(_) => 0,
    }
}

/// The machine's cores, including those that this process is not bound to.
pub(crate) fn online_cores() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.try_into().unwrap_or(1)
}

/// The error for a thread or a descriptor that could not be had.
pub(crate) fn exhausted(doing: &str, error: &io::Error) -> Error {
    let hint = match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let limit = descriptor_limit();
            format!("; the limit is {limit} file descriptors and more than that are needed, so raise `ulimit -n`")
        }
        _ => String::new(),
    };
    Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot {doing}: {error}{hint}"))
}
