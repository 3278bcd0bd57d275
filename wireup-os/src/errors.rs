//! The system's errors, as what the protocol decides on and what people can act on.

use std::io;

use wireup_core::transport::{LinkError, LinkErrorKind};
use wireup_core::{Error, ErrorKind, Phase};

use crate::descriptors;

/// The limit and the remedy, if `error` is for want of a descriptor.
pub fn descriptor_shortage(error: &io::Error) -> Option<String> {
    match error.raw_os_error()? {
        libc::EMFILE => {
            let (soft, hard) = (descriptors::limit(), descriptors::hard_limit());
            Some(format!(
                "out of file descriptors: the limit is {soft} (hard limit {hard}), and each peer needs at least one per \
                 rail; raise it with `ulimit -n`"
            ))
        }
        libc::ENFILE => Some("the machine is out of file descriptors; raise the sysctl fs.file-max".into()),
        _ => None,
    }
}

/// What the failure of a call on a socket, or on the poller that watches it, means for its link.
pub fn link_error(error: &io::Error) -> LinkError {
    let exhausted = |detail: String| LinkError::new(LinkErrorKind::Exhausted, detail);
    if let Some(shortage) = descriptor_shortage(error) {
        return exhausted(shortage);
    }
    match error.raw_os_error().unwrap_or(0) {
        libc::ECONNREFUSED => LinkError::new(LinkErrorKind::Refused, "connection refused"),
        libc::ECONNRESET | libc::EPIPE | libc::ECONNABORTED => LinkError::new(LinkErrorKind::Reset, "connection reset"),
        libc::ENOSPC => exhausted("out of epoll watches; raise the sysctl fs.epoll.max_user_watches".into()),
        libc::ENOMEM | libc::ENOBUFS => exhausted(format!("the kernel is out of socket memory: {error}")),
        libc::EACCES | libc::EPERM => {
            LinkError::new(LinkErrorKind::Unreachable, format!("forbidden by this host's firewall or routes: {error}"))
        }
        _ => LinkError::new(LinkErrorKind::Unreachable, error.to_string()),
    }
}

/// The error for a socket that could not be set up. `doing` follows the word "cannot".
pub fn setup_error(doing: &str, error: &io::Error) -> Error {
    let cause = link_error(error);
    if cause.kind == LinkErrorKind::Exhausted {
        Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot {doing}: {cause}"))
    } else {
        Error::new(ErrorKind::Unavailable, Phase::Setup, format!("cannot {doing}: {error}"))
    }
}

/// The error for a thread or a descriptor that could not be had. `doing` follows the word "cannot".
pub fn exhausted(doing: &str, error: &io::Error) -> Error {
    let cause = descriptor_shortage(error).unwrap_or_else(|| error.to_string());
    Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot {doing}: {cause}"))
}

#[test]
fn what_this_process_lacks_is_never_put_down_to_the_peer() {
    let kind = |number| link_error(&io::Error::from_raw_os_error(number)).kind;
    for lack in [libc::EMFILE, libc::ENFILE, libc::ENOSPC, libc::ENOMEM, libc::ENOBUFS] {
        assert_eq!(kind(lack), LinkErrorKind::Exhausted, "errno {lack}");
    }
    assert_eq!(kind(libc::ECONNREFUSED), LinkErrorKind::Refused);
    assert_eq!([libc::ECONNRESET, libc::EPIPE, libc::ECONNABORTED].map(kind), [LinkErrorKind::Reset; 3]);
    assert_eq!([libc::EHOSTUNREACH, libc::ETIMEDOUT, libc::EPERM].map(kind), [LinkErrorKind::Unreachable; 3]);
}
