//! Which of this machine's addresses to listen on, and in what order to offer them.

use std::cmp::Reverse;
use std::net::IpAddr;

use wireup_core::transport::MAX_NICS;
use wireup_core::{Error, InterfaceFilter};
use wireup_os::interfaces::{self, Address, device, is_link_local, same_subnet};
use wireup_os::netlink::{self, Standing};

const TENTATIVE: &str = "duplicate address detection has not ended";
const MAX_ADDRESSES_PER_DEVICE: usize = 4;
/// Devices that usually lead only to this machine's containers and guests, or into an overlay.
const VIRTUAL_PREFIXES: [&str; 12] =
    ["docker", "br-", "virbr", "cni", "flannel", "lxcbr", "lxdbr", "podman", "cali", "cilium", "tunl", "nodelocaldns"];

/// One address of one interface, and whether the transport would use it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
    /// Whether the transport would listen there.
    pub used: bool,
    /// Why, or why not, for people.
    pub reason: String,
}

pub(crate) fn survey(filter: Option<&InterfaceFilter>) -> Result<Vec<Interface>, Error> {
    let table = interfaces::list()?;
    let matters = |entry: &Address| !entry.ip.is_loopback() && filter.is_none_or(|it| it.allows(&entry.name, entry.ip));
    // Where the kernel will not say, every address is taken to be stable.
    let unstable =
        if table.iter().any(matters) { netlink::unstable_addresses().unwrap_or_default() } else { Vec::new() };
    let standing = |entry: &Address| {
        let is_it =
            |found: &&(u32, IpAddr, _)| found.1 == entry.ip && found.0 == interfaces::index(device(&entry.name));
        unstable.iter().find(is_it).map_or(Standing::Stable, |found| found.2)
    };
    Ok(choose(table, filter, interfaces::speed_mbps, standing))
}

pub(crate) fn is_link_local_v6(ip: IpAddr) -> bool {
    ip.is_ipv6() && is_link_local(ip)
}

impl Interface {
    pub(crate) fn subnet_holds(&self, ip: IpAddr) -> bool {
        same_subnet(self.address, ip, self.prefix)
    }

    /// Whether it is of the kind that leads to other hosts.
    pub(crate) fn is_ordinary(&self) -> bool {
        classify(&self.name, self.address) == Class::Ordinary
    }

    /// Whether it would be used, if only it could be bound yet.
    pub(crate) fn is_tentative(&self) -> bool {
        self.reason == TENTATIVE
    }
}

/// In order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Ordinary,
    Virtual,
    Loopback,
    LinkLocal,
}

fn classify(name: &str, ip: IpAddr) -> Class {
    if ip.is_loopback() {
        Class::Loopback
    } else if is_link_local(ip) {
        Class::LinkLocal
    } else if VIRTUAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        Class::Virtual
    } else {
        Class::Ordinary
    }
}

/// Why an address is out of the question. One whose carrier is `awaited` may do without it.
fn unfit(entry: &Address, standing: Standing, filter: Option<&InterfaceFilter>, awaited: bool) -> Option<String> {
    let named = awaited || filter.is_some_and(|filter| !filter.is_exclusion());
    match filter {
        Some(filter) if !filter.allows(&entry.name, entry.ip) => Some(format!("left out by the filter \"{filter}\"")),
        _ if !entry.is_up() => Some("the interface is down".into()),
        _ if !entry.has_carrier() && !named => Some("the interface has no carrier".into()),
        _ if standing == Standing::Tentative => Some(TENTATIVE.into()),
        _ if standing == Standing::Duplicate => Some("another host has this address".into()),
        _ => None,
    }
}

/// Why an address adds nothing to the better ones already chosen.
fn redundant(entry: &Address, class: Class, chosen: &[Interface]) -> Option<String> {
    let siblings = || chosen.iter().filter(|other| device(&other.name) == device(&entry.name));
    let stands_in = |other: &&Interface| match class {
        Class::Loopback => other.address.is_loopback(),
        Class::LinkLocal => !other.address.is_loopback() && other.address.is_ipv4() | entry.ip.is_ipv6(),
        _ => other.subnet_holds(entry.ip),
    };
    if let Some(other) = siblings().find(stands_in) {
        Some(format!("{} serves this interface", other.address))
    } else if class != Class::Loopback && siblings().count() >= MAX_ADDRESSES_PER_DEVICE {
        Some(format!("at most {MAX_ADDRESSES_PER_DEVICE} addresses of an interface are used"))
    } else if chosen.len() + usize::from(class < Class::Loopback) >= MAX_NICS {
        Some(format!("at most {MAX_NICS} addresses are used, loopback among them"))
    } else {
        None
    }
}

fn choose(
    table: Vec<Address>,
    filter: Option<&InterfaceFilter>,
    speed_mbps: impl Fn(&str) -> Option<u32>,
    standing: impl Fn(&Address) -> Standing,
) -> Vec<Interface> {
    let is_ordinary = |entry: &Address| classify(&entry.name, entry.ip) == Class::Ordinary;
    // With no carrier anywhere the process has started before its network, and what it hands out now must work later.
    let is_early =
        !table.iter().any(|entry| is_ordinary(entry) && unfit(entry, Standing::Stable, filter, false).is_none());
    let verdict = |entry: Address, used, reason| {
        let Address { name, ip: address, prefix, .. } = entry;
        Interface { name, address, prefix, used, reason }
    };
    let (mut candidates, mut chosen, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for entry in table {
        match unfit(&entry, standing(&entry), filter, is_early && is_ordinary(&entry)) {
            Some(reason) => others.push(verdict(entry, false, reason)),
            None => {
                let class = classify(&entry.name, entry.ip);
                let speed = if class == Class::Ordinary { speed_mbps(device(&entry.name)) } else { None };
                candidates.push((class, speed, entry));
            }
        }
    }
    candidates.sort_by_key(|(class, speed, entry)| (*class, Reverse(*speed), standing(entry), entry.ip.is_ipv6()));
    for (class, speed, entry) in candidates {
        if let Some(reason) = redundant(&entry, class, &chosen) {
            others.push(verdict(entry, false, reason));
            continue;
        }
        let reason = match (class, speed) {
            (Class::Ordinary, _) if !entry.has_carrier() => "no carrier yet".into(),
            (Class::Ordinary, Some(speed)) => format!("up, {speed} Mbit/s"),
            (Class::Ordinary, None) => "up".into(),
            (Class::Virtual, _) => "probably a container or overlay network: offered after the others".into(),
            (Class::Loopback, _) => "for peers in this network namespace".into(),
            (Class::LinkLocal, _) => "link-local: offered last".into(),
        };
        chosen.push(verdict(entry, true, reason));
    }
    chosen.append(&mut others);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    const UP: i32 = libc::IFF_UP | libc::IFF_LOWER_UP;

    fn entry(name: &str, subnet: &str, flags: i32) -> Address {
        let (ip, prefix) = subnet.split_once('/').unwrap();
        Address { name: name.into(), ip: ip.parse().unwrap(), prefix: prefix.parse().unwrap(), flags }
    }

    fn used(table: Vec<Address>, filter: Option<&str>) -> Vec<String> {
        let filter = filter.map(|text| text.parse().unwrap());
        let speed = |name: &str| Some(if name == "ib0" { 100_000 } else { 1000 });
        let standing = |entry: &Address| match &*entry.ip.to_string() {
            "fd00::7e" => Standing::Temporary,
            "fd00::de" => Standing::Deprecated,
            "fd00::7a" => Standing::Tentative,
            _ => Standing::Stable,
        };
        choose(table, filter.as_ref(), speed, standing)
            .iter()
            .filter(|i| i.used)
            .map(|i| i.address.to_string())
            .collect()
    }

    fn machine() -> Vec<Address> {
        vec![
            entry("lo", "127.0.0.1/8", UP),
            entry("usb0", "fe80::9/64", UP),
            entry("docker0", "172.17.0.1/16", UP),
            entry("eth0", "10.0.0.1/24", UP),
            entry("eth0:1", "10.0.0.99/24", UP),
            entry("eth1", "10.1.0.1/24", libc::IFF_UP),
            entry("eth2", "10.2.0.1/24", 0),
            entry("ib0", "10.9.0.1/16", UP),
            entry("lo", "::1/128", UP),
            entry("eth0", "fd00::1/64", UP),
            entry("eth0", "fe80::1/64", UP),
        ]
    }

    #[test]
    fn the_fastest_is_first_and_the_doubtful_are_last() {
        assert_eq!(used(machine(), None), ["10.9.0.1", "10.0.0.1", "fd00::1", "172.17.0.1", "127.0.0.1", "fe80::9"]);
    }

    #[test]
    fn the_address_that_will_last_longest_serves_its_subnet() {
        let all = ["fd00::7a", "fd00::de", "fd00::7e", "fd00::1"];
        let of =
            |count: usize| used(all[..count].iter().map(|ip| entry("eth0", &format!("{ip}/64"), UP)).collect(), None);
        assert!(of(1).is_empty());
        assert_eq!([2, 3, 4].map(of), [["fd00::de"], ["fd00::7e"], ["fd00::1"]]);
    }

    #[test]
    fn the_only_interface_is_offered_before_its_carrier_comes() {
        assert_eq!(used(machine(), Some("^eth0,ib,usb")), ["10.1.0.1", "172.17.0.1", "127.0.0.1"]);
    }

    #[test]
    fn a_filter_is_obeyed() {
        assert_eq!(used(machine(), Some("127.0.0.0/8,::1")), ["127.0.0.1"]);
        assert_eq!(used(machine(), Some("::1")), ["::1"]);
        assert_eq!(used(machine(), Some("^eth,docker,usb")), ["10.9.0.1", "127.0.0.1"]);
        assert_eq!(used(machine(), Some("=eth1,eth2")), ["10.1.0.1"], "a named interface may get its carrier later");
    }

    #[test]
    fn a_crowd_of_addresses_leaves_room_for_loopback() {
        let mut table: Vec<_> =
            (0..200).map(|i| entry(&format!("eth{}", i / 10), &format!("10.{i}.0.1/24"), UP)).collect();
        table.push(entry("lo", "127.0.0.1/8", UP));
        let used = used(table, None);
        assert_eq!((used.len(), &*used[4], &*used[MAX_NICS - 1]), (MAX_NICS, "10.10.0.1", "127.0.0.1"));
    }
}
