//! Which of this machine's addresses may be used.

use std::net::IpAddr;

use wireup_core::{Error, InterfaceFilter};
use wireup_os::interfaces::{self, is_link_local, is_local_bridge, same_subnet};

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
        same_subnet(self.ip, other, self.prefix)
    }
}

/// The addresses of this machine, IPv4 first, as UCX prefers them.
pub struct Host(pub Vec<Interface>);

impl Host {
    pub fn discover(filter: Option<&InterfaceFilter>) -> Result<Host, Error> {
        let automatic = filter.is_none_or(InterfaceFilter::is_exclusion);
        let mut interfaces: Vec<Interface> = interfaces::list()?
            .into_iter()
            .map(|found| {
                let ip = found.ip;
                let unused = match filter {
                    Some(filter) if !filter.allows(&found.name, ip) => {
                        Some(format!("not allowed by the interface setting \"{filter}\""))
                    }
                    _ if !found.is_running() && !ip.is_loopback() => Some("down".to_owned()),
                    _ if is_link_local(ip) && (automatic || ip.is_ipv6()) => Some("link-local".to_owned()),
                    _ => None,
                };
                Interface { name: found.name, ip, prefix: found.prefix, unused }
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
