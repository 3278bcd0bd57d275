//! Finding rank 0 under plain `srun`, which offers no channel at all.
//!
//! All ranks derive the same few ports from the job and the step. Rank 0 binds the first that is free, and tells
//! whoever connects where it really listens. So a port that is taken costs a moment and not the job, and a rank that
//! does not know rank 0's node can try each.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use wireup_os::unshared::Unshared;

use super::failure::Failure;
use super::offer::RootOffer;
use super::wait::{Backoff, Deadline, Server, Stop};
use super::wire::{Wire, describe, resolve};
use crate::listen::{listen, listen_everywhere};

/// Below the ephemeral ports, the node ports of Kubernetes, and PyTorch's 29400 and 29500.
pub(crate) const DEFAULT_PORTS: RangeInclusive<u16> = 20000..=28999;
const CANDIDATE_PORTS: u32 = 8;
/// How long the first round waits for one port. Each later one waits twice as long, up to the limit.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const MAX_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Beacon {
    /// Names the step among all that may share a node.
    pub(crate) step: String,
    /// Where rank 0 may be.
    pub(crate) hosts: Vec<String>,
    pub(crate) range: RangeInclusive<u16>,
}

impl Beacon {
    fn greeting(&self, group: u32) -> String {
        format!("wireup {} {group} ", self.step)
    }

    /// Spread over the range, since listeners that share it tend to take runs of ports.
    pub(crate) fn ports(&self, group: u32) -> Vec<u16> {
        // FNV-1a: ranks built by different compilers have to agree, which the standard hasher does not promise.
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = self.greeting(group).bytes().fold(0x811c_9dc5, step);
        let (first, len) = (*self.range.start(), self.range.len() as u32);
        let count = CANDIDATE_PORTS.min(len);
        (0..count).map(|index| first + ((hash % len + index * (len / count)) % len) as u16).collect()
    }

    pub(crate) fn publish(&self, group: u32, offer: &RootOffer) -> Result<Server, Failure> {
        let loopback_only = offer.addresses.iter().all(|address| address.ip().is_loopback());
        let ports = self.ports(group);
        let mut bound = Err(io::ErrorKind::AddrInUse.into());
        for &port in &ports {
            bound = bound.or_else(|_| Unshared::open(|| bind(port, loopback_only)));
        }
        let listener = bound
            .map_err(|error| Failure::Launcher(format!("rank 0 can bind none of the ports {ports:?}: {error}")))?;
        let line = format!("{}{}\n", self.greeting(group), offer.encode());
        Server::spawn(move |stop| serve(&listener, &line, &stop))
    }

    pub(crate) fn fetch(&self, group: u32, deadline: Deadline) -> Result<String, Failure> {
        let (greeting, ports, backoff) = (self.greeting(group), self.ports(group), Backoff::until(deadline));
        let mut resolved = vec![Vec::new(); self.hosts.len()];
        let (mut patience, mut problem) = (FIRST_PATIENCE, None);
        loop {
            for (index, &port) in ports.iter().enumerate() {
                for (host, addresses) in self.hosts.iter().zip(&mut resolved) {
                    if deadline.left().is_zero() {
                        break;
                    }
                    let outcome = match addresses.is_empty() && index == 0 {
                        true => resolve(host, deadline).map(|found| *addresses = found),
                        false => Ok(()),
                    };
                    match outcome.and_then(|()| ask(addresses, port, &greeting, patience, deadline)) {
                        Ok(offer) => return Ok(offer),
                        // A try that the deadline cut short says nothing about the host.
                        Err(_) if index > 0 || (deadline.left().is_zero() && problem.is_some()) => {}
                        Err(error) => problem = Some(format!("{host}:{port} {}", describe(&error))),
                    }
                }
            }
            patience = (patience * 2).min(MAX_PATIENCE);
            if !backoff.pause() {
                return Err(Failure::NoRoot(problem.map(|problem| format!(" ({problem})")).unwrap_or_default()));
            }
        }
    }
}

fn bind(port: u16, loopback_only: bool) -> io::Result<TcpListener> {
    let listener = if loopback_only { listen((Ipv4Addr::LOCALHOST, port).into()) } else { listen_everywhere(port) }?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Reads nothing and keeps no connection, so a stranger can hold nothing up.
fn serve(listener: &TcpListener, line: &str, stop: &Stop) {
    while stop.pause(Duration::ZERO) {
        match Unshared::accept(|| listener.accept()) {
            Ok((stream, _)) => drop(Wire::new(stream).write(line.as_bytes(), Deadline::after(Duration::ZERO))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ =
                    Deadline::after(Duration::MAX).poll(&mut [PollFd::new(listener, PollFlags::IN), stop.poll_fd()]);
            }
            // Out of descriptors, most likely, which leaves the listener readable.
            Err(_) => drop(stop.pause(Duration::from_millis(50))),
        }
    }
}

/// Sends nothing, so whatever else may own the port sees only a connection that closes.
fn ask(addresses: &[SocketAddr], port: u16, greeting: &str, patience: Duration, end: Deadline) -> io::Result<String> {
    let mut answer = Err(io::ErrorKind::NotFound.into());
    for mut address in addresses.iter().copied() {
        address.set_port(port);
        answer = answer.or_else(|_| {
            let deadline = end.min(Deadline::after(patience));
            let line = Wire::connect(address, deadline)?.read_line(deadline)?;
            line.strip_prefix(greeting)
                .map(str::to_owned)
                .ok_or_else(|| io::Error::other("it belongs to something else"))
        });
    }
    answer
}
