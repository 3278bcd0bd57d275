//! Settings, and opening the listeners.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;

use wireup_core::transport::{Nic, Process, TransportInfo};
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange, printable};

use crate::errors::setup_error;
use crate::interfaces::{Interface, device, survey};
use crate::listener::Listener;
use crate::route::Routes;
use crate::{TcpTransport, frame, locator, sys};

/// Makes a [`TcpTransport`]. With no settings, it listens on every interface that is up, at ports the kernel picks.
#[derive(Debug, Default)]
#[must_use]
pub struct TcpBuilder {
    interfaces: Option<InterfaceFilter>,
    ports: Option<PortRange>,
    avoided_ports: Vec<u16>,
    adopted: Vec<TcpListener>,
}

impl TcpBuilder {
    /// Listens only on the interfaces that `filter` allows.
    pub fn interfaces(mut self, filter: InterfaceFilter) -> TcpBuilder {
        self.interfaces = Some(filter);
        self
    }

    /// Listens only on these ports. A transport takes one on each of its addresses.
    pub fn listen_ports(mut self, ports: PortRange) -> TcpBuilder {
        self.ports = Some(ports);
        self
    }

    /// Leaves `port` free for someone who may start later, such as a job's root. May be repeated.
    #[doc(hidden)]
    pub fn avoid_port(mut self, port: u16) -> TcpBuilder {
        self.avoided_ports.push(port);
        self
    }

    /// Also accepts links from a listener that is already bound, and is not advertised. May be repeated.
    ///
    /// Dropping the transport stops the listener, also for any other copy of its descriptor.
    #[doc(hidden)]
    pub fn also_listen(mut self, listener: TcpListener) -> TcpBuilder {
        self.adopted.push(listener);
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
        survey(self.interfaces.as_ref())
    }

    /// Chooses the interfaces and starts to listen.
    pub fn build(self) -> Result<TcpTransport, Error> {
        let mut routes = Routes { nics: Vec::new(), all: self.survey()? };
        let (mut listeners, mut nics) = (Vec::new(), Vec::new());
        for interface in routes.all.iter().filter(|interface| interface.used) {
            let mut listener = match Listener::bind(interface, self.ports, &self.avoided_ports) {
                Ok(listener) => listener,
                // It has just gone, or is an IPv6 address still under duplicate detection.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => continue,
                Err(error) => return Err(self.cannot_listen(interface, &error)),
            };
            if !interface.address.is_loopback() && sys::record_arrivals(&listener.socket, listener.address).is_ok() {
                listener.steered = Some(nics.len());
            }
            let advertised = locator(SocketAddr::new(interface.address, listener.address.port()));
            let subnet = Some((interface.address, interface.prefix));
            nics.push(Nic::new(printable(device(&interface.name)), subnet, advertised));
            routes.nics.push(interface.clone());
            listeners.push(listener);
        }
        if nics.is_empty() {
            return Err(self.no_interface(&routes.all));
        }
        for listener in self.adopted {
            listeners.push(Listener::adopt(listener).map_err(|error| setup_error("use the given listener", &error))?);
        }
        let mut info = TransportInfo::new("tcp", this_process(&routes.all), nics);
        info.capabilities.max_packet_bytes = frame::MAX_PACKET_BYTES;
        info.capabilities.max_bulk_bytes = frame::MAX_BULK_BYTES;
        TcpTransport::new(info, routes, listeners).map_err(|error| setup_error("watch the listeners", &error))
    }

    fn cannot_listen(&self, interface: &Interface, error: &io::Error) -> Error {
        let doing = format!("listen on {} ({})", interface.address, interface.name);
        match self.ports {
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
        let (kind, problem) = match &self.interfaces {
            Some(filter) => (ErrorKind::Settings, format!("no usable network interface matches \"{filter}\"")),
            None => (ErrorKind::Unavailable, "no network interface is usable".to_owned()),
        };
        Error::new(kind, Phase::Setup, format!("{problem}; this host has {found}"))
    }
}

fn this_process(addresses: &[Interface]) -> Process {
    let host = sys::host_name();
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let identity = match (boot, std::fs::metadata("/proc/thread-self/ns/net")) {
        (Ok(boot), Ok(namespace)) => format!("{boot} {}", namespace.ino()),
        // With no /proc, the name and the addresses are the best evidence there is.
        _ => {
            let mut addresses: Vec<_> = addresses.iter().map(|interface| interface.address).collect();
            addresses.sort();
            format!("{host} {addresses:?}")
        }
    };
    Process::new(&host, std::process::id(), identity.as_bytes())
}
