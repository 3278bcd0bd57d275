//! Sockets that a launcher left open for this process, known only by their numbers.

#![allow(unsafe_code)]

use std::io;
use std::net::TcpListener;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::net::{SocketType, sockopt};
use wireup_core::Error;

use crate::address::RootAddress;
use crate::errors::invalid;

/// A private copy of the inherited stream socket `fd`. An error is the rest of a sentence that starts with `fd`.
pub(crate) fn duplicate_socket(fd: i32) -> Result<OwnedFd, String> {
    // SAFETY: F_GETFD touches no memory, and any number is a valid argument.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    // What came through an exec is not close-on-exec. If this is, the number now belongs to something else.
    if flags < 0 || flags & libc::FD_CLOEXEC != 0 {
        return Err("was not inherited: a program between the launcher and this one has closed it".to_owned());
    }
    // SAFETY: as above.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(format!("cannot be duplicated: {}", io::Error::last_os_error()));
    }
    // SAFETY: the descriptor has just been made, so nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    match sockopt::socket_type(&copy) {
        Ok(SocketType::STREAM) => Ok(copy),
        _ => Err("is not a stream socket".to_owned()),
    }
}

/// Takes over the listener that `WIREUP_ROOT_FD` names, or returns `None` if an earlier group has used it up.
pub fn take_root_listener(fd: i32, root: &RootAddress) -> Result<Option<TcpListener>, Error> {
    static TAKEN: Mutex<Vec<i32>> = Mutex::new(Vec::new());
    let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
    if taken.contains(&fd) {
        return Ok(None);
    }
    let refuse = |why: String| invalid(format!("WIREUP_ROOT_FD=\"{fd}\" {why}"));
    let listener = TcpListener::from(duplicate_socket(fd).map_err(refuse)?);
    let bound = listener.local_addr().ok().filter(|bound| bound.port() != 0);
    let bound = bound.ok_or_else(|| refuse("is not a listening TCP socket".to_owned()))?;
    let other_ip = root.host.parse().is_ok_and(|ip: std::net::IpAddr| !bound.ip().is_unspecified() && ip != bound.ip());
    if bound.port() != root.port || other_ip {
        return Err(refuse(format!("listens at {bound}, but the root is {root}")));
    }
    taken.push(fd);
    // SAFETY: the variable hands this descriptor to wireup, it is the listener it should be, and `TAKEN` makes this
    // the only time that it is closed.
    drop(unsafe { OwnedFd::from_raw_fd(fd) });
    // Under a script, an earlier program of this rank may have had it and shut it down.
    Ok((sockopt::socket_acceptconn(&listener) == Ok(true)).then_some(listener))
}
