//! Listening for side channels.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use socket2::{Domain, Socket, Type};
use wireup_core::transport::LinkError;

use super::BOTH_WAYS;
use super::channel::Channel;
use crate::errors::link_error;
use crate::unshared::Unshared;

/// How long to leave the listeners alone after `accept` has failed, as it does for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Listening sockets, which are served in turn so that a flood at one does not starve another.
#[derive(Default)]
pub struct Listeners {
    sockets: Vec<(SocketAddr, Unshared<TcpListener>)>,
    next: usize,
    /// Whether someone may be waiting. Events come only on an edge, so this stays until `accept` finds nobody.
    waiting: bool,
    paused_until: Option<Instant>,
}

impl Listeners {
    /// Listens at one more address. The result has the port that the kernel chose, if `address` has none.
    pub fn bind(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = Unshared::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        // The kernel lowers this to `net.core.somaxconn`.
        socket.listen(i32::MAX)?;
        let listener = socket.map(|socket| TcpListener::from_std(socket.into()));
        let bound = listener.local_addr()?;
        self.sockets.push((bound, listener));
        Ok(bound)
    }

    /// Where it listens on `ip`, if it does.
    pub fn address_on(&self, ip: IpAddr) -> Option<SocketAddr> {
        self.sockets.iter().map(|(address, _)| *address).find(|address| address.ip() == ip)
    }

    /// Has the poller report them all as `token`, upon which the caller calls [`notify`](Listeners::notify).
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.sockets
            .iter_mut()
            .try_for_each(|(_, listener)| registry.register(&mut **listener, token, Interest::READABLE))
    }

    /// Notes that the poller has reported one of them.
    pub fn notify(&mut self) {
        self.waiting = true;
    }

    /// How long until [`accept`](Listeners::accept) is worth calling, or `None` if that takes an event.
    #[inline]
    pub fn due_in(&self) -> Option<Duration> {
        let pause = || self.paused_until.map(|until| until.saturating_duration_since(Instant::now()));
        self.waiting.then(|| pause().unwrap_or_default())
    }

    /// Whether it is worth calling now.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.due_in() == Some(Duration::ZERO)
    }

    /// Leaves those who wait in the kernel's queue until then.
    pub fn pause_until(&mut self, until: Instant) {
        self.paused_until = Some(until);
    }

    /// The next channel, whose events will bear `token`, and where it is from. An error starts a pause.
    pub fn accept(&mut self, registry: &Registry, token: Token) -> Result<Option<(Channel, SocketAddr)>, LinkError> {
        if !self.is_due() {
            return Ok(None);
        }
        self.paused_until = None;
        for _ in 0..self.sockets.len() {
            self.next = (self.next + 1) % self.sockets.len();
            let accepted = Unshared::accept(|| self.sockets[self.next].1.accept()).and_then(|(mut stream, from)| {
                registry.register(&mut *stream, token, BOTH_WAYS)?;
                Ok((Channel::new(stream), from))
            });
            match accepted {
                Ok(accepted) => return Ok(Some(accepted)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {
                    return Ok(None);
                }
                Err(error) => {
                    self.pause_until(Instant::now() + ACCEPT_PAUSE);
                    return Err(link_error(&error));
                }
            }
        }
        self.waiting = false;
        Ok(None)
    }
}
