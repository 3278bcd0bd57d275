//! Making a link's traffic leave by the NIC that it is meant for.
//!
//! Linux routes by destination alone, so a source address does not choose the NIC. Tying a socket to a device does, but
//! also makes it deaf to what arrives by any other. So a socket is tied only where the routes would choose wrongly.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};
use wireup_core::transport::{LinkError, LinkErrorKind};

use crate::errors::link_error;
use crate::interfaces::{Interface, device, is_link_local_v6};
use crate::link::delay_acknowledgements;
use crate::sys;

pub(crate) struct Routes {
    /// In the order of the transport's NICs.
    pub(crate) nics: Vec<Interface>,
    /// Every address of the machine, used or not.
    pub(crate) all: Vec<Interface>,
}

pub(crate) fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// The address to bind for `port` on an interface.
pub(crate) fn local_address(interface: &Interface, port: u16) -> SocketAddr {
    scoped(SocketAddr::new(interface.address, port), interface)
}

fn scoped(mut address: SocketAddr, interface: &Interface) -> SocketAddr {
    if let SocketAddr::V6(v6) = &mut address
        && v6.ip().is_unicast_link_local()
    {
        v6.set_scope_id(sys::interface_index(device(&interface.name)));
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

    /// Starts to connect, by NIC number `from` if one is given.
    pub(crate) fn connect(&self, from: Option<usize>, mut peer: SocketAddr) -> Result<Socket, LinkError> {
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
    pub(crate) fn steer_accepted(&self, socket: &Socket, nic: &Interface, peer: SocketAddr) {
        // By default any NIC answers ARP for any IPv4 address, so the peer may be sending to another one.
        let name = device(&nic.name);
        let arrives_there = || sys::arrival_interface(socket, peer) == Some(sys::interface_index(name));
        if self.would_stray(nic, peer) && arrives_there() {
            let _ = socket.bind_device(Some(name.as_bytes()));
        }
        if peer.is_ipv6() {
            let _ = sys::stop_recording(socket);
        }
    }
}
