//! The root's address: binding it on rank 0, and resolving it elsewhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::mpsc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use wireup_core::{Error, ErrorKind, Phase};

use crate::settings::RootAddress;
use crate::sys;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;
/// The most addresses of one name that are dialled.
const MAX_ADDRESSES: usize = 16;
/// A name may not exist yet, or may still point at the last attempt's host, so it is looked up again and again.
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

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

/// A name is never looked up here: on its own host it often means 127.0.1.1, which no other host could reach (A1).
pub(crate) fn bind(root: &RootAddress) -> io::Result<TcpListener> {
    match literal(root).map(listen) {
        // It may be a service's or a gateway's address that leads here.
        Some(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable && !root.is_loopback() => {}
        Some(result) => return result,
        None => {}
    }
    match listen((Ipv6Addr::UNSPECIFIED, root.port).into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => listen((Ipv4Addr::UNSPECIFIED, root.port).into()),
        result => result,
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A job that restarts at once finds its last connections still lingering on the port (F9).
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub(crate) fn cannot_bind(root: &RootAddress, error: &io::Error) -> Error {
    let hint = if error.kind() == io::ErrorKind::AddrInUse { "; another program or job has that port" } else { "" };
    Error::new(ErrorKind::Unavailable, Phase::Setup, format!("rank 0 cannot listen at {root}: {error}{hint}"))
}

fn look_up(root: &RootAddress) -> Result<Vec<SocketAddr>, String> {
    let found = (root.host.as_str(), root.port).to_socket_addrs();
    let mut addresses = Vec::new();
    for address in found.map_err(|error| format!("cannot resolve \"{}\": {error}", root.host))? {
        if addresses.len() < MAX_ADDRESSES && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Looks a name up on a thread of its own, since the system's resolver has no deadline. Dropping it ends the retries.
pub(crate) struct Resolver {
    _stop: mpsc::Sender<()>,
}

impl Resolver {
    /// `report` is called with every answer that differs from the one before.
    pub(crate) fn start(
        root: RootAddress,
        mut report: impl FnMut(Result<Vec<SocketAddr>, String>) + Send + 'static,
    ) -> Result<Resolver, Error> {
        let (stop, stopped) = mpsc::channel();
        let work = move || {
            let (mut last, mut pause) = (None, FIRST_RETRY);
            loop {
                let answer = look_up(&root);
                pause = if answer.is_ok() { LAST_RETRY } else { LAST_RETRY.min(pause * 2) };
                if last.replace(answer.clone()).as_ref() != Some(&answer) {
                    report(answer);
                }
                if stopped.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        sys::spawn("wireup-resolve", work).map_err(|error| sys::exhausted("start a thread", &error))?;
        Ok(Resolver { _stop: stop })
    }
}
