//! The system calls that `std` lacks.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::{null, null_mut};
use std::time::Duration;

pub type Pid = libc::pid_t;

/// Proof that the process has one thread, which is what makes it sound to fork it or change its environment.
///
/// Whoever holds one must start no thread.
pub struct OneThread(());

impl OneThread {
    pub fn check() -> io::Result<OneThread> {
        // Without /proc there is no telling, but nothing in this program starts a thread before it launches ranks.
        match std::fs::read_dir("/proc/self/task").map(Iterator::count) {
            Ok(2..) => Err(io::Error::other("a library has started a thread in the launcher; see LD_PRELOAD")),
            _ => Ok(OneThread(())),
        }
    }

    pub fn set_var(&self, name: &str, value: impl AsRef<OsStr>) {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var(name, value) }
    }

    pub fn remove_var(&self, name: impl AsRef<OsStr>) {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::remove_var(name) }
    }

    /// The child's pid in the parent, and `None` in the child.
    pub fn fork(&self) -> io::Result<Option<Pid>> {
        // SAFETY: with one thread, no lock is held and nothing is half done in the child.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => Ok(None),
            pid => Ok(Some(pid)),
        }
    }
}

/// Signals that are blocked, so that they are taken one at a time and no handler is needed.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: libc::sigset_t,
    before: libc::sigset_t,
    parent: Pid,
}

/// A signal that has been taken.
pub struct Signal {
    pub number: i32,
    /// For `SIGCHLD`, the first child to have ended since the last one was taken.
    pub sender: Pid,
    /// Whether the kernel sent it, as it does to a terminal's whole foreground group.
    pub from_kernel: bool,
}

impl Signals {
    /// Blocks `SIGCHLD`, and those of `signals` that are not ignored, as some are under `nohup`.
    pub fn block(signals: &[i32]) -> Signals {
        // SAFETY: zeroes are valid for these C structs, and each pointer is to a live one or may be null.
        unsafe {
            let (mut blocked, mut before) = (zeroed(), zeroed());
            libc::sigemptyset(&mut blocked);
            // Left ignored, it would make the kernel discard the children's statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for &signal in signals.iter().chain(&[libc::SIGCHLD]) {
                let mut action: libc::sigaction = zeroed();
                libc::sigaction(signal, null(), &mut action);
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut blocked, signal);
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, &mut before);
            Signals { blocked, before, parent: libc::getpid() }
        }
    }

    /// The next signal, or `None` after `timeout` or an interruption.
    pub fn take(&self, timeout: Option<Duration>) -> Option<Signal> {
        let timeout = timeout.map(|t| libc::timespec { tv_sec: t.as_secs() as _, tv_nsec: t.subsec_nanos() as _ });
        // SAFETY: the pointers are to live values or null. `si_pid` reads an integer of a struct that began as zeroes.
        unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let number = libc::sigtimedwait(&self.blocked, &mut info, timeout.as_ref().map_or(null(), |t| t));
            (number > 0).then(|| Signal { number, sender: info.si_pid(), from_kernel: info.si_code == libc::SI_KERNEL })
        }
    }

    /// In a new child: unblocks the signals, and has the kernel kill it if the parent dies.
    pub fn enter_child(&self) {
        // SAFETY: these calls are async-signal-safe, and take only integers and a live set.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            if libc::getppid() != self.parent {
                libc::_exit(1);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &self.before, null_mut());
        }
    }

    /// Starts `command` as [`enter_child`](Signals::enter_child) describes, with `inherited` left open in it.
    pub fn spawn(self, mut command: Command, inherited: Option<BorrowedFd<'_>>) -> io::Result<Pid> {
        let inherited = inherited.map(|fd| fd.as_raw_fd());
        // SAFETY: the closure makes only async-signal-safe calls, and the descriptor is open until `spawn` returns.
        unsafe {
            command.pre_exec(move || {
                self.enter_child();
                match inherited.map(|fd| libc::fcntl(fd, libc::F_SETFD, 0)) {
                    Some(-1) => Err(io::Error::last_os_error()),
                    _ => Ok(()),
                }
            });
        }
        Ok(command.spawn()?.id() as Pid)
    }
}

/// Makes this process the parent of any descendant whose own parent ends.
pub fn adopt_orphans() {
    // SAFETY: it takes only integers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
}

/// Collects `child`, or any child, if it has ended. An error means that there is no such child at all.
pub fn reap(child: Option<Pid>) -> io::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    match unsafe { libc::waitpid(child.unwrap_or(-1), &mut status, libc::WNOHANG) } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        pid => Ok(Some((pid, ExitStatus::from_raw(status)))),
    }
}

/// Signals a child that has not been reaped, and whose pid therefore still means that child.
pub fn kill(child: Pid, signal: i32) {
    if child > 0 {
        // SAFETY: it takes only integers.
        unsafe { libc::kill(child, signal) };
    }
}

/// Ends a forked child, without running what the parent has registered for its own exit.
pub fn exit_child(status: u8) -> ! {
    // SAFETY: it takes only an integer.
    unsafe { libc::_exit(status.into()) }
}

/// Runs `write` while no other wireup process writes to `fd`, if that is a pipe or a socket.
///
/// Ranks often share one pipe, which keeps a write whole only up to 4 KiB.
pub fn exclusively<T>(fd: BorrowedFd<'_>, write: impl FnOnce() -> T) -> T {
    let set = |kind: i32| {
        // SAFETY: zeroes are valid for the struct and mean the whole file; the descriptor is borrowed, so it is open.
        unsafe {
            let mut lock: libc::flock = zeroed();
            lock.l_type = kind as _;
            libc::fcntl(fd.as_raw_fd(), libc::F_SETLKW, &lock) == 0
        }
    };
    // SAFETY: zeroes are valid for the struct, and the descriptor is open.
    let kind = unsafe {
        let mut stat: libc::stat = zeroed();
        libc::fstat(fd.as_raw_fd(), &mut stat);
        stat.st_mode & libc::S_IFMT
    };
    let locked = matches!(kind, libc::S_IFIFO | libc::S_IFSOCK) && set(libc::F_WRLCK);
    let result = write();
    if locked {
        set(libc::F_UNLCK);
    }
    result
}

/// The width of the terminal at `fd`, if it is one.
pub fn columns(fd: BorrowedFd<'_>) -> Option<usize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`.
    let known = unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0;
    (known && size.ws_col > 0).then_some(size.ws_col.into())
}
