//! Settings, and opening the listeners.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use mio::Poll;
use wireup_core::transport::TransportInfo;
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange};
use wireup_os::errors::setup_error;
use wireup_os::host;
use wireup_os::interfaces::names;
use wireup_os::unshared::Unshared;

use crate::follow::Follower;
use crate::frame;
use crate::interfaces::{Interface, survey};
use crate::listener::Listener;
use crate::offer::{Offer, Wishes};
use crate::route::Routes;
use crate::transport::TcpTransport;

const MAX_ADVERTISED: usize = 8;
/// How long to wait for the first address, if there is none at all and one is expected.
const LATE_ADDRESS: Duration = Duration::from_secs(5);

/// Makes a [`TcpTransport`]. With no settings, it listens on every interface that is up, at ports the kernel picks.
#[derive(Debug, Default)]
#[must_use]
pub struct TcpBuilder {
    wishes: Wishes,
    adopted: Vec<Unshared<TcpListener>>,
}

impl TcpTransport {
    /// Starts from the default settings.
    pub fn builder() -> TcpBuilder {
        TcpBuilder::default()
    }

    /// A transport that listens on loopback alone.
    pub fn loopback() -> Result<TcpTransport, Error> {
        TcpTransport::builder().interfaces(InterfaceFilter::loopback()).build()
    }
}

impl TcpBuilder {
    /// Listens only on the interfaces that `filter` allows.
    pub fn interfaces(mut self, filter: InterfaceFilter) -> TcpBuilder {
        self.wishes.interfaces = Some(filter);
        self
    }

    /// Listens only on these ports. A transport takes one on each of its addresses.
    pub fn listen_ports(mut self, ports: PortRange) -> TcpBuilder {
        self.wishes.ports = Some(ports);
        self
    }

    /// Also offers `address`, which is on no interface but leads here, as that of a port mapping does. May be
    /// repeated, up to 8 times. With none, the addresses at which peers see this process are offered.
    ///
    /// Port 0 stands for the port that is listened on. Any other leads to the first of the
    /// [`listen_ports`](TcpBuilder::listen_ports), the port after it to the second, and so on.
    pub fn advertise(mut self, address: SocketAddr) -> TcpBuilder {
        self.wishes.advertised.push(SocketAddr::new(address.ip().to_canonical(), address.port()));
        self
    }

    /// Leaves `port` free for someone who may start later, such as a job's root. May be repeated.
    #[doc(hidden)]
    pub fn avoid_port(mut self, port: u16) -> TcpBuilder {
        self.wishes.avoided_ports.push(port);
        self
    }

    /// Also accepts links from a listener that is already bound, and is not advertised. May be repeated.
    ///
    /// Dropping the transport stops the listener, also for any other copy of its descriptor.
    #[doc(hidden)]
    pub fn also_listen(mut self, listener: impl Into<Unshared<TcpListener>>) -> TcpBuilder {
        self.adopted.push(listener.into());
        self
    }

    /// Lists this machine's addresses: those that would be used, best first, and then the rest. It opens no listener.
    ///
    /// ```
    /// let builder = wireup_tcp::TcpTransport::builder().interfaces(wireup_core::InterfaceFilter::loopback());
    /// assert!(builder.survey()?.iter().all(|interface| interface.address.is_loopback() || !interface.used));
    /// # Ok::<(), wireup_core::Error>(())
    /// ```
    pub fn survey(&self) -> Result<Vec<Interface>, Error> {
        survey(self.wishes.interfaces.as_ref())
    }

    /// Chooses the interfaces and starts to listen. It waits up to 5 s if the filter names only interfaces that have
    /// no address yet.
    pub fn build(self) -> Result<TcpTransport, Error> {
        let is_unusable = |ip: IpAddr| ip.is_unspecified() || ip.is_multicast();
        if self.wishes.advertised.len() > MAX_ADVERTISED || self.wishes.advertised.iter().any(|at| is_unusable(at.ip()))
        {
            let problem = format!(
                "cannot advertise {:?}: give at most {MAX_ADVERTISED} addresses, each of one host",
                self.wishes.advertised
            );
            return Err(Error::new(ErrorKind::Settings, Phase::Setup, problem));
        }
        let cannot_watch = |error: io::Error| setup_error("watch the listeners", &error);
        let poll = Poll::new().map_err(cannot_watch)?;
        // Loopback never changes. Where a sandbox has no routing socket, the first choice stands.
        let is_local = self.wishes.interfaces == Some(InterfaceFilter::loopback());
        let follower = if is_local { None } else { Follower::open(poll.registry()).ok() };
        let mut offer = Offer::new(self.wishes.clone(), Routes { nics: Vec::new(), all: Vec::new() });
        let deadline = Instant::now() + LATE_ADDRESS;
        loop {
            if let Some((interface, error)) = offer.update(self.survey()?, poll.registry()).first() {
                return Err(self.cannot_listen(interface, error));
            }
            if !offer.is_empty() {
                break;
            }
            if Instant::now() >= deadline || !self.expects_address(&offer.routes.all) {
                return Err(self.no_interface(&offer.routes.all));
            }
            std::thread::sleep(LATE_ADDRESS / 100);
        }
        for listener in self.adopted {
            let adopted = Listener::adopt(listener).and_then(|listener| offer.adopt(listener, poll.registry()));
            adopted.map_err(|error| setup_error("use the given listener", &error))?;
        }
        let mut info = TransportInfo::new("tcp", host::process(), offer.nics());
        info.capabilities.max_packet_bytes = frame::MAX_PACKET_BYTES;
        info.capabilities.max_bulk_bytes = frame::MAX_BULK_BYTES;
        info.capabilities.follows_addresses = follower.is_some();
        info.capabilities.returns_memory = true;
        Ok(TcpTransport::new(info, poll, offer, follower))
    }

    /// Whether an address seems to be on its way, where a mistyped filter would match nothing at all.
    fn expects_address(&self, all: &[Interface]) -> bool {
        let is_named = |name: &String| {
            let filter = self.wishes.interfaces.as_ref().filter(|filter| !filter.is_exclusion());
            name != "lo" && filter.is_some_and(|filter| filter.allows(name, Ipv4Addr::UNSPECIFIED.into()))
        };
        all.iter().any(|interface| interface.used || interface.is_tentative()) || names().iter().any(is_named)
    }

    fn cannot_listen(&self, interface: &Interface, error: &io::Error) -> Error {
        let doing = format!("listen on {} ({})", interface.address, interface.name);
        match self.wishes.ports {
            Some(ports) if error.kind() == io::ErrorKind::AddrInUse => {
                let why =
                    format!("every port in {ports} is taken; each process on a host needs one, so widen the range");
                Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot {doing}: {why}"))
            }
            Some(ports) => setup_error(&format!("{doing} at ports {ports}"), error),
            None => setup_error(&doing, error),
        }
    }

    fn no_interface(&self, all: &[Interface]) -> Error {
        let describe = |interface: &Interface| {
            let reason = if interface.used { "not ready to be bound" } else { &interface.reason };
            format!("{} {} ({reason})", interface.name, interface.address)
        };
        let mut found = all.iter().take(16).map(describe).collect::<Vec<_>>().join(", ");
        if all.is_empty() {
            found.push_str("no address, not even loopback (`ip link set lo up`)");
        }
        let (kind, problem) = match &self.wishes.interfaces {
            Some(filter) => (ErrorKind::Settings, format!("no usable network interface matches \"{filter}\"")),
            None => (ErrorKind::Unavailable, "no network interface is usable".to_owned()),
        };
        Error::new(kind, Phase::Setup, format!("{problem}; this host has {found}"))
    }
}
