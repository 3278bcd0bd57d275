//! This machine: which of its addresses may be used, and which process this is.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use if_addrs::IfAddr;
use wireup_core::transport::Process;
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase};

/// One address of an interface.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix: u8,
    /// Why it is not to be used.
    pub unused: Option<String>,
}

impl Interface {
    fn is_on_link(&self, other: IpAddr) -> bool {
        let common = match (self.ip, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }
}

/// The addresses of this machine, IPv4 first, as UCX prefers them.
pub struct Host(pub Vec<Interface>);

impl Host {
    pub fn discover(filter: Option<&InterfaceFilter>) -> Result<Host, Error> {
        let found = if_addrs::get_if_addrs().map_err(|error| {
            Error::new(ErrorKind::Unavailable, Phase::Setup, format!("cannot list the network interfaces: {error}"))
        })?;
        let automatic = filter.is_none_or(InterfaceFilter::is_exclusion);
        let mut interfaces: Vec<Interface> = found
            .into_iter()
            .map(|found| {
                let ip = found.ip();
                let unused = match filter {
                    Some(filter) if !filter.allows(&found.name, ip) => {
                        Some(format!("not allowed by the interface setting \"{filter}\""))
                    }
                    _ if !found.is_oper_up() && !ip.is_loopback() => Some("down".to_owned()),
                    _ if found.is_link_local() && (automatic || ip.is_ipv6()) => Some("link-local".to_owned()),
                    _ => None,
                };
                let prefix = match &found.addr {
                    IfAddr::V4(address) => address.prefixlen,
                    IfAddr::V6(address) => address.prefixlen,
                };
                Interface { name: found.name, ip, prefix, unused }
            })
            .collect();
        let leads_out = |interface: &Interface| {
            interface.unused.is_none() && !interface.ip.is_loopback() && !is_local_bridge(&interface.name)
        };
        if automatic && interfaces.iter().any(leads_out) {
            for interface in interfaces.iter_mut().filter(|interface| is_local_bridge(&interface.name)) {
                interface.unused.get_or_insert_with(|| "a bridge that does not leave this host".to_owned());
            }
        }
        interfaces.sort_by_key(|interface| interface.ip.is_ipv6());
        Ok(Host(interfaces))
    }

    fn used(&self) -> impl Iterator<Item = &Interface> {
        self.0.iter().filter(|interface| interface.unused.is_none())
    }

    pub fn is_loopback_only(&self) -> bool {
        self.used().all(|interface| interface.ip.is_loopback())
    }

    /// Where to listen: on the first address of each interface, and on loopback only if there is nothing else.
    pub fn listening(&self) -> Vec<&Interface> {
        let loopback = self.is_loopback_only();
        let mut chosen: Vec<&Interface> = Vec::new();
        for interface in self.used().filter(|interface| interface.ip.is_loopback() == loopback) {
            if !chosen.iter().any(|other| other.name == interface.name || other.ip == interface.ip) {
                chosen.push(interface);
            }
        }
        chosen
    }

    /// Which of a peer's addresses to try, best first. `local` is whether it shares this network stack.
    pub fn candidates(&self, addresses: &[IpAddr], local: bool) -> Vec<IpAddr> {
        if local {
            return addresses.iter().copied().take(1).collect();
        }
        let near = |ip: IpAddr| self.used().any(|interface| interface.is_on_link(ip));
        let mut candidates = addresses.to_vec();
        // An address of this host's would lead back here, and a barred interface's subnet would lead over it.
        candidates.retain(|&ip| {
            !ip.is_loopback()
                && self.0.iter().all(|interface| interface.ip != ip)
                && (near(ip) || !self.0.iter().any(|interface| interface.is_on_link(ip)))
        });
        candidates.sort_by_key(|&ip| !near(ip));
        candidates
    }
}

/// Whether `name` is a bridge with nothing behind it but this host's own containers or guests, as `docker0` is.
fn is_local_bridge(name: &str) -> bool {
    let net = Path::new("/sys/class/net");
    let Ok(ports) = fs::read_dir(net.join(name).join("brif")) else { return false };
    // A card has a device; a bond or VLAN has something below it.
    let leads_out = |port: fs::DirEntry| {
        let entries = fs::read_dir(net.join(port.file_name())).into_iter().flatten().flatten();
        entries
            .map(|entry| entry.file_name())
            .any(|name| name == "device" || name.as_encoded_bytes().starts_with(b"lower_"))
    };
    !ports.flatten().any(leads_out)
}

pub fn process() -> Process {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.clone().into_bytes());
    if let Ok(namespace) = fs::metadata("/proc/thread-self/ns/net") {
        identity.extend(namespace.ino().to_le_bytes());
    }
    Process::new(&host, std::process::id(), &identity)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A host with loopback, `eth0` and `eth1`, of which only those in `allowed` may be used.
    pub fn host(allowed: &[&str]) -> Host {
        let interface = |name: &str, ip: [u8; 4]| Interface {
            name: name.to_owned(),
            ip: ip.into(),
            prefix: 24,
            unused: (!allowed.contains(&name)).then(|| "barred".to_owned()),
        };
        Host(vec![interface("lo", [127, 0, 0, 1]), interface("eth0", [10, 0, 0, 1]), interface("eth1", [10, 0, 1, 1])])
    }

    #[test]
    fn loopback_is_listened_on_only_when_nothing_else_may_be() {
        let names = |host: Host| host.listening().iter().map(|found| found.name.clone()).collect::<Vec<_>>();
        assert_eq!(names(host(&["lo", "eth0", "eth1"])), ["eth0", "eth1"]);
        assert_eq!(names(host(&["lo"])), ["lo"]);
    }

    #[test]
    fn a_remote_peer_is_never_dialled_at_an_own_or_barred_address() {
        let offered = [[127, 0, 0, 1], [10, 0, 0, 1], [10, 9, 9, 2], [10, 0, 1, 2], [10, 0, 0, 2]].map(IpAddr::from);
        let host = host(&["lo", "eth0"]);
        assert_eq!(host.candidates(&offered, false), [offered[4], offered[2]]);
        assert_eq!(host.candidates(&offered, true), [offered[0]]);
    }
}
