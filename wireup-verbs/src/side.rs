//! What two ends say on the TCP side channel, to learn each other's queue pair.
//!
//! The dialler sends a request, the acceptor a reply, and the dialler one byte to say that it is ready.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use wireup_core::PortRange;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::side::{Channel, Dials, Listeners};

use crate::wire::{GREETING_BYTES, could_be_greeting};

/// The most sockets that have been accepted and have not yet said who they are.
const MAX_STRANGERS: usize = 64;
/// How long such a socket is safe from being dropped to make room for another.
const STRANGER_GRACE: Duration = Duration::from_millis(100);
/// How long it is kept at all.
const STRANGER_LIFE: Duration = Duration::from_secs(30);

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
    pub(crate) channel: Channel,
    /// What has arrived of the other end's greeting, until it is whole.
    greeting: Option<Vec<u8>>,
}

impl SideChannel {
    fn new(channel: Channel) -> SideChannel {
        SideChannel { channel, greeting: Some(Vec::new()) }
    }

    /// Also goes on sending, since one event may stand for both.
    pub(crate) fn hear(&mut self) -> Heard {
        // Whatever makes this fail also ends the reading.
        let _ = self.channel.flush();
        let mut bytes = [0; GREETING_BYTES];
        loop {
            let wanted = self.greeting.as_ref().map_or(1, |greeting| GREETING_BYTES - greeting.len());
            let len = match self.channel.read(&mut bytes[..wanted]).map_err(|error| error.kind()) {
                Ok(Some(0)) | Err(io::ErrorKind::ConnectionReset) => return Heard::Closed,
                Ok(Some(len)) => len,
                Ok(None) => return Heard::Nothing,
                Err(_) => return Heard::Lost,
            };
            let Some(greeting) = &mut self.greeting else { return Heard::Byte(bytes[0]) };
            greeting.extend(&bytes[..len]);
            if let Some(greeting) = self.greeting.take_if(|greeting| len == wanted || !could_be_greeting(greeting)) {
                return Heard::Greeting(greeting);
            }
        }
    }
}

/// TCP connections to each address of a locator, of which the first to be made is used.
pub(crate) struct Attempts {
    pub(crate) dials: Dials,
    /// Only a refusal from this address shows that the peer has gone.
    best: Option<SocketAddr>,
    error: Option<LinkError>,
}

impl Attempts {
    pub(crate) fn start(
        from: Option<IpAddr>,
        addresses: &[SocketAddr],
        registry: &Registry,
        token: Token,
    ) -> Result<Attempts, LinkError> {
        let mut attempts = Attempts { dials: Dials::default(), best: addresses.first().copied(), error: None };
        for &address in addresses {
            if let Err(error) = attempts.dials.start_from(from, address, registry, token) {
                attempts.note(address, &error);
            }
        }
        attempts.verdict().map(|()| attempts)
    }

    fn note(&mut self, address: SocketAddr, error: &LinkError) {
        let best = self.best == Some(address);
        let kind = if error.kind == LinkErrorKind::Refused && !best { LinkErrorKind::Unreachable } else { error.kind };
        if best || self.error.is_none() {
            self.error = Some(LinkError::new(kind, format!("side channel to {address}: {error}")));
        }
    }

    fn verdict(&self) -> Result<(), LinkError> {
        match &self.error {
            Some(error) if error.kind == LinkErrorKind::Refused || self.dials.is_empty() => Err(error.clone()),
            None if self.dials.is_empty() => Err(LinkError::new(
                LinkErrorKind::Unreachable,
                "its side channel has no address that leads to its host",
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn poll(&mut self) -> Result<Option<SideChannel>, LinkError> {
        let (winner, failed) = self.dials.poll();
        if let Some(channel) = winner {
            return Ok(Some(SideChannel::new(channel)));
        }
        failed.iter().for_each(|(address, error)| self.note(*address, error));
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
pub(crate) struct Acceptor {
    pub(crate) listeners: Listeners,
    /// Oldest first, by the id that each will have if it becomes a link.
    pub(crate) strangers: BTreeMap<LinkId, Stranger>,
    /// The protocol has asked that new links be left waiting.
    pub(crate) suspended: bool,
}

impl Acceptor {
    /// Listens on `ip` at the first port of `range` that can be had, unless it listens there already.
    pub(crate) fn listen(&mut self, ip: IpAddr, range: Option<PortRange>) -> io::Result<SocketAddr> {
        if let Some(address) = self.listeners.address_on(ip) {
            return Ok(address);
        }
        let mut last = io::Error::from(io::ErrorKind::AddrInUse);
        for port in range.map_or(0..=0, PortRange::ports) {
            match self.listeners.bind(SocketAddr::new(ip, port)) {
                Err(error) if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) => {
                    last = error
                }
                result => return result,
            }
        }
        Err(last)
    }

    /// When there will next be something to do without an event.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let expiry = self.strangers.values().next().map(|oldest| oldest.since + STRANGER_LIFE);
        let admission = self.listeners.due_in().filter(|_| !self.suspended).map(|pause| now + pause);
        expiry.into_iter().chain(admission).min()
    }

    /// Lets in one stranger, if there is one and there is room. Its events will bear `token`.
    pub(crate) fn admit(
        &mut self,
        (id, token): (LinkId, Token),
        now: Instant,
        registry: &Registry,
        sink: &mut dyn Sink,
    ) -> bool {
        while let Some(oldest) = self.strangers.first_entry().filter(|oldest| now >= oldest.get().since + STRANGER_LIFE)
        {
            oldest.remove();
        }
        if self.suspended || !self.listeners.is_due() {
            return false;
        }
        let oldest = self.strangers.values().next().filter(|_| self.strangers.len() >= MAX_STRANGERS);
        if let Some(until) = oldest.map(|oldest| oldest.since + STRANGER_GRACE).filter(|&until| now < until) {
            self.listeners.pause_until(until);
            return false;
        }
        match self.listeners.accept(registry, token) {
            Ok(Some((channel, from))) => {
                if self.strangers.len() >= MAX_STRANGERS {
                    self.strangers.pop_first();
                }
                self.strangers.insert(id, Stranger { side: SideChannel::new(channel), from, since: now });
                true
            }
            Ok(None) => false,
            Err(error) => {
                self.strangers.pop_first();
                sink.accept_failed(LinkError::new(error.kind, format!("cannot accept a side channel: {error}")));
                false
            }
        }
    }
}
