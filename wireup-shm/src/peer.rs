//! What the kernel says of the process at the other end of a socket. The peer's own word counts for nothing here.

#![allow(unsafe_code)]

use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use wireup_os::unshared::Unshared;

/// Reads an option of the socket level.
///
/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn option<T>(socket: BorrowedFd<'_>, name: i32, mut value: T) -> Result<T, Errno> {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the socket is open, and the kernel writes at most `len` bytes, which is the size of `value`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len) } {
        0 => Ok(value),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

fn credentials(socket: BorrowedFd<'_>) -> Option<libc::ucred> {
    // SAFETY: a `ucred` is three integers.
    unsafe { option(socket, libc::SO_PEERCRED, libc::ucred { pid: 0, uid: 0, gid: 0 }) }.ok()
}

/// Its id, if it is this user's and this process can name it.
pub(crate) fn own_process(socket: BorrowedFd<'_>) -> Result<Pid, &'static str> {
    match credentials(socket) {
        Some(peer) if peer.uid == geteuid().as_raw() => {
            Pid::from_raw(peer.pid).ok_or("the peer is in another pid namespace")
        }
        _ => Err("the peer is another user's"),
    }
}

/// It, for people.
pub(crate) struct Described<'a>(pub BorrowedFd<'a>);

impl fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match credentials(self.0) {
            Some(peer) if peer.pid != 0 => write!(f, "pid {} of user {} on this host", peer.pid, peer.uid),
            _ => f.write_str("a process on this host"),
        }
    }
}

/// What is known of its exit.
pub(crate) enum Exit {
    Seen,
    /// The descriptor becomes readable at the exit.
    Watched(Unshared<OwnedFd>),
    Unknowable,
}

pub(crate) fn watch(socket: BorrowedFd<'_>) -> Exit {
    /// It needs Linux 6.5, and also works across pid namespaces.
    const SO_PEERPIDFD: i32 = 77;
    let by_socket = || {
        // SAFETY: the option is an integer.
        let number = unsafe { option(socket, SO_PEERPIDFD, -1) }?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(number) })
    };
    // If the id has passed to another process, the exit is missed. None is ever made up.
    let by_id = |_: Errno| match credentials(socket).and_then(|peer| Pid::from_raw(peer.pid)) {
        Some(pid) => pidfd_open(pid, PidfdFlags::empty()),
        None => Err(Errno::NOSYS),
    };
    match Unshared::open(|| by_socket().or_else(by_id)) {
        Ok(process) if has_exited(&process) => Exit::Seen,
        Ok(process) => Exit::Watched(process),
        Err(Errno::SRCH) => Exit::Seen,
        Err(_) => Exit::Unknowable,
    }
}

pub(crate) fn has_exited(process: &Unshared<OwnedFd>) -> bool {
    let mut watched = [PollFd::new(process, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::IN)
}
