//! Making a link's traffic leave by the NIC that it is meant for.
//!
//! Linux routes by destination alone, so a source address does not choose the NIC. Tying a socket to a device does, but
//! also makes it deaf to what arrives by any other. So a socket is tied only where the routes would choose wrongly.

use std::cell::LazyCell;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};
use wireup_core::transport::{LinkError, LinkErrorKind};
use wireup_os::errors::link_error;
use wireup_os::interfaces::{self, device};
use wireup_os::unshared::Unshared;
use wireup_os::wiring::Route;

use crate::interfaces::{Interface, is_link_local_v6};
use crate::link::delay_acknowledgements;
use crate::{rivalry, sys};

pub(crate) struct Routes {
    /// In the order of the transport's NICs.
    pub(crate) nics: Vec<Interface>,
    /// Every address of the machine, used or not.
    pub(crate) all: Vec<Interface>,
}

pub(crate) fn new_socket(address: SocketAddr) -> io::Result<Unshared<Socket>> {
    Unshared::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

/// The address to bind for `port` on an interface.
pub(crate) fn local_address(interface: &Interface, port: u16) -> SocketAddr {
    scoped(SocketAddr::new(interface.address, port), interface)
}

fn scoped(mut address: SocketAddr, interface: &Interface) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address
        && v6.ip().is_unicast_link_local()
    {
        v6.set_scope_id(interfaces::index(device(&interface.name)));
    }
    address
}

impl Routes {
    /// Whether traffic to `ip` stays within this network stack.
    pub(crate) fn is_local(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        ip.is_loopback() || self.all.iter().any(|interface| interface.address == ip)
    }

    /// Whether another device has a subnet that overlaps that of `nic`.
    fn shares_subnet(&self, nic: &Interface) -> bool {
        !is_link_local_v6(nic.address)
            && self.all.iter().any(|other| {
                device(&other.name) != device(&nic.name)
                    && (other.subnet_holds(nic.address) || nic.subnet_holds(other.address))
            })
    }

    /// Whether the routes would send traffic for `peer` by another device than that of `nic`.
    fn would_stray(&self, nic: &Interface, peer: SocketAddr) -> bool {
        let obvious = nic.subnet_holds(peer.ip()) && !self.shares_subnet(nic);
        if obvious || nic.name == "lo" || self.is_local(peer.ip()) {
            return false;
        }
        // Connecting a datagram socket asks the routing table, and sends nothing.
        let any = if peer.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
        let source = UdpSocket::bind((any, 0)).and_then(|probe| probe.connect(peer).and_then(|()| probe.local_addr()));
        let Ok(source) = source else { return false };
        !self.all.iter().any(|other| other.address == source.ip() && device(&other.name) == device(&nic.name))
    }

    /// Whether the answer to a dial that arrives at `nic` may be routed by another device, where the dialler's tied
    /// socket would not hear it.
    pub(crate) fn answers_would_stray(&self, nic: &Interface, table: &LazyCell<Vec<Route>>) -> bool {
        let is_rival = |other: &Interface| other.is_ordinary() && device(&other.name) != device(&nic.name);
        let neighbour = |bits: u8| match nic.address {
            IpAddr::V4(ip) => IpAddr::from((ip.to_bits() ^ u32::from(bits)).to_be_bytes()),
            IpAddr::V6(ip) => IpAddr::from((ip.to_bits() ^ u128::from(bits)).to_be_bytes()),
        };
        let is_hidden =
            || self.shares_subnet(nic) && (1..4).any(|bits| self.would_stray(nic, (neighbour(bits), 1).into()));
        (nic.is_ordinary() && self.all.iter().any(is_rival))
            && (is_hidden() || rivalry::has_outranked_route(table, device(&nic.name), nic.address))
    }

    /// The settings that `nic` lacks, if it shares an IPv4 subnet with another NIC.
    pub(crate) fn advice(&self, nic: &Interface) -> Option<String> {
        let name = device(&nic.name);
        let missing = (nic.address.is_ipv4() && self.shares_subnet(nic)).then(|| rivalry::missing_sysctls(name));
        let missing = missing.filter(|missing| !missing.is_empty())?.join(" ");
        Some(format!("{name} shares its subnet with another NIC, and may need `sysctl {missing}` on both hosts"))
    }

    /// Starts to connect, by NIC number `from` if one is given.
    pub(crate) fn connect(&self, from: Option<usize>, mut peer: SocketAddr) -> Result<Unshared<Socket>, LinkError> {
        let unreachable = |detail: String| LinkError::new(LinkErrorKind::Unreachable, detail);
        let nic =
            from.map(|i| self.nics.get(i).ok_or_else(|| unreachable(format!("there is no NIC {i}")))).transpose()?;
        let has_scope = matches!(peer, SocketAddr::V6(v6) if v6.scope_id() != 0);
        if let Some(scope) = nic.or_else(|| self.link_local_nic(peer).filter(|_| !has_scope)) {
            peer = scoped(peer, scope);
        }
        let socket = new_socket(peer).map_err(|error| link_error(&error))?;
        socket.set_tcp_nodelay(true).map_err(|error| link_error(&error))?;
        delay_acknowledgements(&socket);
        if let Some(nic) = nic.filter(|_| !peer.ip().is_loopback()) {
            if self.would_stray(nic, peer) {
                // Before Linux 5.7 this takes a privilege. Without it the link still works, by the routes' choice.
                let _ = socket.bind_device(Some(device(&nic.name).as_bytes()));
            }
            if nic.address.is_ipv4() == peer.is_ipv4() {
                let _ = sys::defer_port_choice(&socket);
                let bound = socket.bind(&local_address(nic, 0).into());
                bound.map_err(|error| {
                    unreachable(format!("cannot send from {} on {}: {error}", nic.address, nic.name))
                })?;
            }
        }
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) && (peer.is_ipv4() || nic.is_some()) => {
                let detail = "out of local ports; widen the sysctl net.ipv4.ip_local_port_range";
                Err(LinkError::new(LinkErrorKind::Exhausted, detail))
            }
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(link_error(&error)),
            _ => Ok(socket),
        }
    }

    /// The best guess at where a link-local `peer` is, when the caller has not said.
    fn link_local_nic(&self, peer: SocketAddr) -> Option<&Interface> {
        let own = self.nics.iter().find(|nic| nic.address == peer.ip());
        own.or_else(|| self.nics.iter().find(|nic| is_link_local_v6(nic.address))).or(self.nics.first())
    }

    /// Ties a socket that was accepted at `nic`, if that is what it takes, so that its replies leave by that NIC.
    /// Says whether it has come from outside by another NIC of the same subnet.
    pub(crate) fn steer_accepted(&self, socket: &Socket, nic: &Interface, peer: SocketAddr) -> bool {
        // By default any NIC answers ARP for any IPv4 address, so the peer may be sending to another one.
        let name = device(&nic.name);
        let arrives_there = || sys::arrival_interface(socket, peer).map(|index| index == interfaces::index(name));
        if self.would_stray(nic, peer) && arrives_there() == Some(true) {
            let _ = socket.bind_device(Some(name.as_bytes()));
        }
        let has_strayed = self.shares_subnet(nic) && !self.is_local(peer.ip()) && arrives_there() == Some(false);
        if peer.is_ipv6() {
            let _ = sys::stop_recording(socket);
        }
        has_strayed
    }
}
