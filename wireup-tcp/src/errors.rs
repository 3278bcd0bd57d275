//! The system's errors, as what the protocol decides on and what people can act on.

use std::io;

use wireup_core::transport::{LinkError, LinkErrorKind};
use wireup_core::{Error, ErrorKind, Phase};

use crate::sys;

pub(crate) fn link_error(error: &io::Error) -> LinkError {
    let exhausted = |detail: String| LinkError::new(LinkErrorKind::Exhausted, detail);
    match error.raw_os_error().unwrap_or(0) {
        libc::ECONNREFUSED => LinkError::new(LinkErrorKind::Refused, "connection refused"),
        libc::ECONNRESET | libc::EPIPE | libc::ECONNABORTED => LinkError::new(LinkErrorKind::Reset, "connection reset"),
        libc::EMFILE => {
            let (soft, hard) = sys::descriptor_limits();
            exhausted(format!(
                "out of file descriptors: the limit is {soft} (hard limit {hard}), and each peer needs one per rail; \
                 raise it with `ulimit -n`"
            ))
        }
        libc::ENFILE => exhausted("the machine is out of file descriptors; raise the sysctl fs.file-max".into()),
        libc::ENOSPC => exhausted("out of epoll watches; raise the sysctl fs.epoll.max_user_watches".into()),
        libc::ENOMEM | libc::ENOBUFS => exhausted(format!("the kernel is out of socket memory: {error}")),
        libc::EACCES | libc::EPERM => {
            LinkError::new(LinkErrorKind::Unreachable, format!("forbidden by this host's firewall or routes: {error}"))
        }
        _ => LinkError::new(LinkErrorKind::Unreachable, error.to_string()),
    }
}

pub(crate) fn setup_error(doing: &str, error: &io::Error) -> Error {
    let cause = link_error(error);
    if cause.kind == LinkErrorKind::Exhausted {
        Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot {doing}: {cause}"))
    } else {
        Error::new(ErrorKind::Unavailable, Phase::Setup, format!("cannot {doing}: {error}"))
    }
}
