//! This machine's identity and IP addresses.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use if_addrs::IfAddr;
use wireup_core::transport::Process;
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase};

use crate::choice::is_link_local;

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
    let address = |interface: if_addrs::Interface| Address {
        interface_index: interface.index.unwrap_or(0),
        ip: interface.ip(),
        prefix: match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        up: interface.is_oper_up() || interface.is_loopback(),
        physical: Path::new("/sys/class/net").join(&interface.name).join("device").exists(),
        interface: interface.name,
    };
    let interfaces = if_addrs::get_if_addrs().map_err(|error| {
        Error::new(ErrorKind::Unavailable, Phase::Setup, format!("cannot list interfaces: {error}"))
    })?;
    Ok(interfaces.into_iter().map(address).collect())
}

pub(crate) fn process() -> Process {
    let mut network = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    if let Ok(namespace) = std::fs::metadata("/proc/thread-self/ns/net") {
        network.extend(namespace.ino().to_le_bytes());
    }
    Process::new(&rustix::system::uname().nodename().to_string_lossy(), std::process::id(), &network)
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
