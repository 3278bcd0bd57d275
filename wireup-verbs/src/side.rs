//! The TCP side channel, over which two ends learn each other's queue pair.
//!
//! The dialler sends a request, the acceptor a reply, and the dialler one byte to say that it is ready. Then the
//! socket stays open and silent, with no keep-alive: a cut cable cannot make it fail, but a peer that dies closes it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry};
use socket2::{Domain, Socket, Type};
use wireup_core::PortRange;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};

use crate::transport::Source;
use crate::wire::{GREETING_BYTES, could_be_greeting};

/// The most sockets that have been accepted and have not yet said who they are.
const MAX_STRANGERS: usize = 64;
/// How long such a socket is safe from being dropped to make room for another.
const STRANGER_GRACE: Duration = Duration::from_millis(100);
/// How long it is kept at all.
const STRANGER_LIFE: Duration = Duration::from_secs(30);
/// How long to wait after `accept` has failed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// Classifies an error of the operating system. `what` already quotes it.
pub(crate) fn socket_error(error: &io::Error, what: String) -> LinkError {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => LinkError::new(LinkErrorKind::Refused, what),
        Some(libc::ECONNRESET | libc::EPIPE) => LinkError::new(LinkErrorKind::Reset, what),
        Some(libc::EMFILE | libc::ENFILE) => {
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
            let remedy =
                format!("the limit on open files is {limit} and each link needs one; raise it with `ulimit -n`");
            LinkError::new(LinkErrorKind::Exhausted, format!("{what}; {remedy}"))
        }
        _ => LinkError::new(LinkErrorKind::Unreachable, what),
    }
}

pub(crate) fn listen(ip: IpAddr, range: Option<PortRange>) -> io::Result<TcpListener> {
    let mut last = io::Error::from(io::ErrorKind::AddrInUse);
    for port in range.map_or(0..=0, PortRange::ports) {
        let address = SocketAddr::new(ip, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        match socket.bind(&address.into()).and_then(|()| socket.listen(i32::MAX)) {
            Ok(()) => return Ok(TcpListener::from_std(socket.into())),
            Err(error) if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) => {
                last = error
            }
            Err(error) => return Err(error),
        }
    }
    Err(last)
}

/// What has come of reading a side channel.
pub(crate) enum Heard {
    Nothing,
    /// A whole greeting, or the start of something that is none.
    Greeting(Vec<u8>),
    Byte(u8),
    Closed,
    /// The socket has failed in a way that says nothing of the peer.
    Lost,
}

pub(crate) struct SideChannel {
    socket: TcpStream,
    /// What has arrived of the other end's greeting, until it is whole.
    greeting: Option<Vec<u8>>,
}

impl SideChannel {
    fn new(socket: TcpStream) -> SideChannel {
        // Without this the exchange is only slower.
        let _ = socket.set_nodelay(true);
        SideChannel { socket, greeting: Some(Vec::new()) }
    }

    /// A socket that has sent less than a kilobyte always has room, so this never needs to be tried again.
    pub(crate) fn say(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes)
    }

    pub(crate) fn hear(&mut self) -> Heard {
        let mut bytes = [0; GREETING_BYTES];
        loop {
            let wanted = self.greeting.as_ref().map_or(1, |greeting| GREETING_BYTES - greeting.len());
            let len = match self.socket.read(&mut bytes[..wanted]).map_err(|error| error.kind()) {
                Ok(0) | Err(io::ErrorKind::ConnectionReset) => return Heard::Closed,
                Ok(len) => len,
                Err(io::ErrorKind::Interrupted) => continue,
                Err(io::ErrorKind::WouldBlock) => return Heard::Nothing,
                Err(_) => return Heard::Lost,
            };
            let Some(greeting) = &mut self.greeting else { return Heard::Byte(bytes[0]) };
            greeting.extend(&bytes[..len]);
            if let Some(greeting) = self.greeting.take_if(|greeting| len == wanted || !could_be_greeting(greeting)) {
                return Heard::Greeting(greeting);
            }
        }
    }

    /// Closes the connection even if a forked child still holds a copy of the socket.
    pub(crate) fn shut(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }
}

/// TCP connections to each address of a locator, of which the first to be made is used.
pub(crate) struct Attempts {
    /// With whether each is to the best address. Only a refusal from that one shows that the peer has gone.
    pending: Vec<(TcpStream, SocketAddr, bool)>,
    error: Option<LinkError>,
}

impl Attempts {
    pub(crate) fn start(addresses: &[SocketAddr], registry: &Registry, link: LinkId) -> Result<Attempts, LinkError> {
        let mut attempts = Attempts { pending: Vec::new(), error: None };
        for (index, &address) in addresses.iter().enumerate() {
            let started = TcpStream::connect(address).and_then(|mut socket| {
                registry.register(&mut socket, Source::Link(link).token(), Interest::READABLE | Interest::WRITABLE)?;
                Ok(socket)
            });
            match started {
                Ok(socket) => attempts.pending.push((socket, address, index == 0)),
                Err(error) => attempts.note(&error, address, index == 0),
            }
        }
        attempts.verdict().map(|()| attempts)
    }

    fn note(&mut self, error: &io::Error, address: SocketAddr, best: bool) {
        let mut error = socket_error(error, format!("side channel to {address}: {error}"));
        if error.kind == LinkErrorKind::Refused && !best {
            error.kind = LinkErrorKind::Unreachable;
        }
        if best || self.error.is_none() {
            self.error = Some(error);
        }
    }

    fn verdict(&self) -> Result<(), LinkError> {
        match &self.error {
            Some(error) if error.kind == LinkErrorKind::Refused || self.pending.is_empty() => Err(error.clone()),
            None if self.pending.is_empty() => Err(LinkError::new(
                LinkErrorKind::Unreachable,
                "its side channel has no address that leads to its host",
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn poll(&mut self) -> Result<Option<SideChannel>, LinkError> {
        for (socket, address, best) in std::mem::take(&mut self.pending) {
            // Asked in this order, a failure between the two calls is not missed.
            match (socket.peer_addr(), socket.take_error()) {
                (_, Ok(Some(error)) | Err(error)) => self.note(&error, address, best),
                // A dial to a free port of this host can be given that very port, and so reach itself.
                (Ok(peer), _) if socket.local_addr().is_ok_and(|local| local == peer) => {
                    self.note(&io::Error::from_raw_os_error(libc::ECONNREFUSED), address, best);
                }
                (Ok(_), _) => return Ok(Some(SideChannel::new(socket))),
                (Err(_), _) => self.pending.push((socket, address, best)),
            }
        }
        self.verdict().map(|()| None)
    }
}

pub(crate) struct Stranger {
    pub(crate) side: SideChannel,
    pub(crate) from: SocketAddr,
    since: Instant,
}

/// The listening sockets, and those who have come in and not yet sent a request.
#[derive(Default)]
pub(crate) struct Door {
    pub(crate) listeners: Vec<TcpListener>,
    /// Oldest first, by the id that each will have if it becomes a link.
    pub(crate) strangers: BTreeMap<LinkId, Stranger>,
    /// A listener may have someone waiting.
    pub(crate) knocked: bool,
    pub(crate) shut: bool,
    paused_until: Option<Instant>,
    next_listener: usize,
}

impl Door {
    /// When there will next be something to do without anyone knocking.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let expiry = self.strangers.values().next().map(|oldest| oldest.since + STRANGER_LIFE);
        let admission = (self.knocked && !self.shut).then(|| self.paused_until.unwrap_or(now));
        expiry.into_iter().chain(admission).min()
    }

    /// Lets in one stranger, if there is one and there is room.
    pub(crate) fn admit(&mut self, id: LinkId, now: Instant, registry: &Registry, sink: &mut dyn Sink) -> bool {
        while let Some(oldest) = self.strangers.first_entry().filter(|oldest| now >= oldest.get().since + STRANGER_LIFE)
        {
            oldest.remove();
        }
        if !self.knocked || self.shut || self.paused_until.is_some_and(|until| now < until) {
            return false;
        }
        let oldest = self.strangers.values().next().filter(|_| self.strangers.len() >= MAX_STRANGERS);
        self.paused_until = oldest.map(|oldest| oldest.since + STRANGER_GRACE).filter(|&until| now < until);
        if self.paused_until.is_some() {
            return false;
        }
        for _ in 0..self.listeners.len() {
            self.next_listener = (self.next_listener + 1) % self.listeners.len();
            let accepted = self.listeners[self.next_listener].accept().and_then(|(mut socket, from)| {
                registry.register(&mut socket, Source::Link(id).token(), Interest::READABLE)?;
                Ok(Stranger { side: SideChannel::new(socket), from, since: now })
            });
            match accepted {
                Ok(stranger) => {
                    if self.strangers.len() >= MAX_STRANGERS {
                        self.strangers.pop_first();
                    }
                    self.strangers.insert(id, stranger);
                    return true;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted) => {
                    return false;
                }
                Err(error) => {
                    self.strangers.pop_first();
                    self.paused_until = Some(now + ACCEPT_PAUSE);
                    sink.accept_failed(socket_error(&error, format!("cannot accept a side channel: {error}")));
                    return false;
                }
            }
        }
        self.knocked = false;
        false
    }
}
