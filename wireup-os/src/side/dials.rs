//! Dialling several of a peer's addresses at once.

use std::net::{IpAddr, SocketAddr};
use std::{io, mem};

use mio::net::TcpStream;
use mio::{Registry, Token};
use socket2::{Domain, Socket, Type};
use wireup_core::transport::LinkError;

use super::BOTH_WAYS;
use super::channel::Channel;
use crate::errors::link_error;
use crate::tcp;
use crate::unshared::Unshared;

/// Connections that are being made, of which the first to succeed is used.
#[derive(Default)]
pub struct Dials {
    pending: Vec<(SocketAddr, Unshared<TcpStream>)>,
}

impl Dials {
    /// Starts one more. Its events, and those of the channel that it may become, bear `token`.
    pub fn start(&mut self, address: SocketAddr, registry: &Registry, token: Token) -> Result<(), LinkError> {
        self.start_from(None, address, registry, token)
    }

    /// The same, from an address of this host if one is given.
    pub fn start_from(
        &mut self,
        from: Option<IpAddr>,
        address: SocketAddr,
        registry: &Registry,
        token: Token,
    ) -> Result<(), LinkError> {
        let mut stream = Unshared::open(|| connect(from, address)).map_err(|error| link_error(&error))?;
        registry.register(&mut *stream, token, BOTH_WAYS).map_err(|error| link_error(&error))?;
        self.pending.push((address, stream));
        Ok(())
    }

    /// Takes the earliest started of those that have connected, and those that have failed.
    pub fn poll(&mut self) -> (Option<Channel>, Vec<(SocketAddr, LinkError)>) {
        let (mut winner, mut failed) = (None, Vec::new());
        for (address, stream) in mem::take(&mut self.pending) {
            // Asked in this order, a failure between the two calls is not missed.
            match (stream.peer_addr(), stream.take_error()) {
                (_, Ok(Some(error)) | Err(error)) => failed.push((address, link_error(&error))),
                // A dial to a free port of this host can be given that very port, and so reach itself.
                (Ok(peer), _) if stream.local_addr().is_ok_and(|local| local == peer) => {
                    failed.push((address, link_error(&io::Error::from_raw_os_error(libc::ECONNREFUSED))));
                }
                (Ok(_), _) if winner.is_none() => winner = Some(Channel::new(stream)),
                _ => self.pending.push((address, stream)),
            }
        }
        (winner, failed)
    }

    /// Whether none is left to wait for.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether the host has answered any of them: see [`tcp::host_answers`].
    pub fn host_answers(&self) -> Option<bool> {
        self.pending.iter().filter_map(|(_, stream)| tcp::host_answers(stream)).max()
    }

    /// Ends those that are left, and returns their addresses.
    pub fn abandon(&mut self) -> Vec<SocketAddr> {
        self.pending.drain(..).map(|(address, _)| address).collect()
    }
}

fn connect(from: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    if let Some(from) = from {
        socket.bind(&SocketAddr::new(from, 0).into())?;
    }
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(TcpStream::from_std(socket.into())),
    }
}
