//! The root's address: binding it on rank 0, and resolving it elsewhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use wireup_core::{Error, ErrorKind, Phase};
use wireup_launch::internal::{RootAddress, listen, listen_everywhere};
pub(crate) use wireup_runtime::resolver::{Resolver, find};

/// The address, if the host is written so that no lookup is needed.
pub(crate) fn literal(root: &RootAddress) -> Option<SocketAddr> {
    let loopback = root.is_loopback().then_some(Ipv4Addr::LOCALHOST.into());
    root.host.parse::<IpAddr>().ok().or(loopback).map(|ip| SocketAddr::new(ip.to_canonical(), root.port))
}

/// What to dial for a literal address. A wildcard means this host.
pub(crate) fn dialable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}

/// A name is never looked up here: on its own host it often means 127.0.1.1, which no other host could reach.
pub(crate) fn bind(root: &RootAddress) -> io::Result<TcpListener> {
    match literal(root).map(listen) {
        // It may be a service's or a gateway's address that leads here.
        Some(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable && !root.is_loopback() => {}
        Some(result) => return result,
        None => {}
    }
    listen_everywhere(root.port)
}

pub(crate) fn cannot_bind(root: &RootAddress, error: &io::Error) -> Error {
    let hint = if error.kind() == io::ErrorKind::AddrInUse { "; another program or job has that port" } else { "" };
    Error::new(ErrorKind::Unavailable, Phase::Setup, format!("rank 0 cannot listen at {root}: {error}{hint}"))
}
