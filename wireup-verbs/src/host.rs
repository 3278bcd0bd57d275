//! This machine's IP addresses, and which of them the side channel uses.

use std::net::{IpAddr, SocketAddr};

use wireup_core::{Error, InterfaceFilter};
use wireup_os::interfaces::{self, is_link_local};

#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub(crate) interface: String,
    pub(crate) interface_index: u32,
    pub(crate) ip: IpAddr,
    pub(crate) prefix: u8,
    pub(crate) up: bool,
    /// Backed by a device, unlike a container bridge.
    pub(crate) physical: bool,
}

pub(crate) fn addresses() -> Result<Vec<Address>, Error> {
    let address = |found: interfaces::Address| Address {
        interface_index: interfaces::index(&found.name),
        ip: found.ip,
        prefix: found.prefix,
        up: found.is_running() || found.ip.is_loopback(),
        physical: interfaces::is_physical(&found.name),
        interface: found.name,
    };
    Ok(interfaces::list()?.into_iter().map(address).collect())
}

/// Where the side channel of the port with the GID `gid` should listen, best first.
///
/// A RoCE port's own address is used alone: it shares the port's fate, so a cut cable touches no other port's links
/// and a dial over it ends before the kernel is asked to resolve a neighbour that cannot answer.
pub(crate) fn side_addresses(all: &[Address], gid: IpAddr, filter: Option<&InterfaceFilter>) -> Vec<IpAddr> {
    let allowed = |address: &&Address| filter.is_none_or(|filter| filter.allows(&address.interface, address.ip));
    // A link-local IPv6 address cannot be dialled without knowing the interface.
    let dialable = |address: &&Address| address.up && !(address.ip.is_ipv6() && is_link_local(address.ip));
    let mut usable: Vec<&Address> = all.iter().filter(allowed).filter(dialable).collect();
    if usable.iter().any(|address| address.ip == gid) {
        return vec![gid];
    }
    if usable.iter().any(|address| !address.ip.is_loopback()) {
        usable.retain(|address| !address.ip.is_loopback());
    } else {
        usable.sort_by_key(|address| address.ip.is_ipv6());
        usable.truncate(1);
    }
    usable.sort_by_key(|address| (is_link_local(address.ip), !address.physical, address.ip.is_ipv6()));
    usable.iter().map(|address| address.ip).collect()
}

/// The address to dial a side channel from, where the kernel's choice may not do.
///
/// Between two RoCE ports' own addresses it takes the path of the queue pair. Where each NIC has a /31 and a routing
/// table of its own, only a socket with that source finds the route.
pub(crate) fn side_source(
    to: &[SocketAddr],
    their_gid: IpAddr,
    our_gid: IpAddr,
    listens_there: bool,
) -> Option<IpAddr> {
    let is_their_port = matches!(to, [only] if only.ip() == their_gid);
    (is_their_port && listens_there && our_gid.is_ipv4() == their_gid.is_ipv4()).then_some(our_gid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(gid: &str, filter: Option<&str>) -> Vec<String> {
        let all = [
            ("lo", "::1"),
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "fe80::1"),
            ("eth0", "fd00::1"),
            ("eth0", "10.0.0.1"),
            ("eth1", "10.1.0.1"),
        ]
        .map(|(name, ip)| Address {
            interface: name.into(),
            interface_index: 0,
            ip: ip.parse().unwrap(),
            prefix: 24,
            up: true,
            physical: name.starts_with("eth"),
        });
        let filter = filter.map(|filter| filter.parse().unwrap());
        side_addresses(&all, gid.parse().unwrap(), filter.as_ref()).iter().map(IpAddr::to_string).collect()
    }

    #[test]
    fn the_side_channel_follows_its_port_and_obeys_the_filter() {
        assert_eq!(chosen("10.1.0.1", None), ["10.1.0.1"]);
        assert_eq!(chosen("10.1.0.1", Some("eth0")), ["10.0.0.1", "fd00::1"]);
        assert_eq!(chosen("10.1.0.1", Some("lo")), ["127.0.0.1"]);
        assert_eq!(chosen("fe80::1", None), ["10.0.0.1", "10.1.0.1", "fd00::1", "172.17.0.1"]);
        assert!(chosen("10.1.0.1", Some("ib")).is_empty());
    }
}
