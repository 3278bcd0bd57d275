//! Which ports are rails, and with which GID: pure functions over the devices' tables.

use std::net::Ipv6Addr;

use wireup_core::InterfaceFilter;
use wireup_core::transport::{LinkLayer, MAX_NICS, Nic};
use wireup_os::interfaces::{is_link_local, same_subnet};
use wireup_os::rdma::{Gid, Tuning};

use crate::choice::{Fabric, GidEntry, PortFacts};
use crate::host::Address;
use crate::partition;

/// One port of an RDMA device, and whether a transport would use it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, followed by the port's number unless that is 1: `mlx5_0`, `mlx4_0:2`.
    pub name: String,
    /// `InfiniBand`, `RoCE v2` or `RoCE v1`; `Ethernet` if it has no GID, and `unknown` if it was not opened.
    pub link_layer: &'static str,
    /// The GID that would be used, as an IPv4 address if it stands for one.
    pub gid: Option<std::net::IpAddr>,
    /// That GID's place in the port's table.
    pub gid_index: Option<u32>,
    /// The port's active MTU, or 0 if it is not known.
    pub mtu_bytes: u32,
    /// Whether it would be a rail.
    pub used: bool,
    /// Why, or why not.
    pub reason: String,
}

/// What a device says of one port.
#[derive(Clone, Debug)]
pub(crate) struct Tables {
    pub(crate) facts: PortFacts,
    /// Those of every network namespace: the kernel hides none.
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) keys: Vec<u16>,
}

/// A port, with its tables or the reason why it has none.
#[derive(Clone, Debug)]
pub(crate) struct Listed {
    pub(crate) name: String,
    /// Which item of the device list names it. With no list, the first.
    pub(crate) position: Option<usize>,
    pub(crate) tables: Result<Tables, String>,
}

/// What decides among ports and GIDs.
#[derive(Clone, Copy)]
pub(crate) struct Policy<'a> {
    /// Those of this network namespace.
    pub(crate) addresses: &'a [Address],
    pub(crate) filter: Option<&'a InterfaceFilter>,
    pub(crate) tuning: &'a Tuning,
    pub(crate) devices_named: bool,
}

/// Why a device whose queue pairs cannot be connected by exchanging numbers is not used.
pub(crate) const UNCONNECTED: &str = "neither InfiniBand nor RoCE; for EFA, set WIREUP_TRANSPORT=ucx";

impl Policy<'_> {
    /// The address that a GID stands for, if it is this namespace's. An interface's index alone proves nothing, since
    /// each namespace has its own.
    fn address_of(&self, entry: &GidEntry) -> Option<&Address> {
        let same = self.addresses.iter().filter(|address| address.ip == entry.gid.to_canonical());
        same.min_by_key(|address| address.interface_index != entry.interface_index)
    }

    fn is_foreign(&self, entry: &GidEntry) -> bool {
        entry.fabric != Fabric::InfiniBand && self.address_of(entry).is_none()
    }

    /// The entry most likely to reach other hosts. Indexes differ from host to host, so they are looked at last.
    pub(crate) fn choose_gid(&self, table: &[GidEntry]) -> Option<GidEntry> {
        // Some drivers fill unused entries with a prefix and no interface id.
        let is_hole =
            |gid: Ipv6Addr| gid.to_bits() as u64 == 0 && (gid.is_unspecified() || gid.is_unicast_link_local());
        let set = || table.iter().filter(|entry| !is_hole(entry.gid)).copied();
        if let Some(first) = set().filter(|entry| entry.fabric == Fabric::InfiniBand).min_by_key(|entry| entry.index) {
            return Some(first);
        }
        set().filter(|entry| self.tuning.gid.is_none_or(|gid| is_meant(gid, entry))).min_by_key(|entry| {
            let (ip, address) = (entry.gid.to_canonical(), self.address_of(entry));
            let interface = address.map_or("", |address| &address.interface);
            let allowed = self.filter.is_some_and(|filter| filter.allows(interface, ip));
            let hinted = self.tuning.hints.gid.is_some_and(|gid| is_meant(gid, entry));
            let elsewhere = address.is_none_or(|address| address.interface_index != entry.interface_index);
            let kind = (address.is_none(), entry.fabric == Fabric::RoceV1, is_link_local(ip));
            (kind, !allowed, !hinted, ip.is_ipv6(), elsewhere, entry.index)
        })
    }

    /// Every port, with the GID of those that are rails. The order is the device list's, and then InfiniBand first.
    pub(crate) fn judge(&self, mut listed: Vec<Listed>) -> Vec<(Port, Option<GidEntry>)> {
        let is_ethernet = |port: &Listed| port.tables.as_ref().map_or(true, |tables| tables.facts.ethernet);
        listed.sort_by_key(|port| (port.position.unwrap_or(usize::MAX), is_ethernet(port)));
        let mut ports: Vec<_> = listed.into_iter().map(|port| self.examine(port)).collect();
        let is_own = |entry: &GidEntry| entry.fabric != Fabric::InfiniBand && !self.is_foreign(entry);
        // A container that was given no RoCE address shares the host's. One that was leaves the others' ports alone.
        let keeps_to_its_own = !self.devices_named && ports.iter().flat_map(|(_, entry)| entry).any(is_own);
        let mut rails = 0;
        for (port, chosen) in &mut ports {
            port.reason = match chosen {
                None => continue,
                Some(entry) if keeps_to_its_own && self.is_foreign(entry) => {
                    "its GID is no address of this network namespace".to_owned()
                }
                Some(_) if rails == MAX_NICS => format!("only the first {MAX_NICS} ports are used"),
                Some(_) => {
                    rails += 1;
                    continue;
                }
            };
            (port.used, *chosen) = (false, None);
        }
        ports
    }

    fn examine(&self, Listed { name, tables, .. }: Listed) -> (Port, Option<GidEntry>) {
        let (link_layer, reason) = ("unknown", String::new());
        let mut port = Port { name, link_layer, gid: None, gid_index: None, mtu_bytes: 0, used: false, reason };
        let verdict = tables.and_then(|tables| {
            let entry = self.choose_gid(&tables.gids);
            let bare = if tables.facts.ethernet { "Ethernet" } else { Fabric::InfiniBand.name() };
            port.link_layer = entry.map_or(bare, |entry| entry.fabric.name());
            (port.gid, port.gid_index) = entry.map(|entry| (entry.gid.to_canonical(), entry.index)).unzip();
            port.mtu_bytes = tables.facts.mtu_bytes;
            let entry = self.verdict(&port.name, &tables, entry)?;
            Ok((entry, self.remarks(&tables, &entry).join("; ")))
        });
        let entry = verdict.as_ref().ok().map(|(entry, _)| *entry);
        (port.used, port.reason) = (entry.is_some(), verdict.map_or_else(|why| why, |(_, remarks)| remarks));
        (port, entry)
    }

    fn verdict(&self, name: &str, tables: &Tables, entry: Option<GidEntry>) -> Result<GidEntry, String> {
        let Tables { facts, gids, keys } = tables;
        let has_partition = facts.ethernet || !partition::usable(keys, self.tuning).is_empty();
        Err(match (entry, self.tuning.partition_key) {
            // Linux gives such a device no verbs, but UCX has reason to look for them among those that have.
            _ if name.starts_with("smi") && !self.devices_named => "a subnet management interface".to_owned(),
            _ if facts.initializing => "not active: is a subnet manager running?".to_owned(),
            _ if !facts.active => "down".to_owned(),
            (None, _) if self.tuning.gid.is_some() && !gids.is_empty() => {
                let shown = gids.iter().take(8).map(|entry| format!("{}={}", entry.index, entry.gid.to_canonical()));
                format!("WIREUP_RDMA_GID matches none of its GIDs: {}", shown.collect::<Vec<_>>().join(" "))
            }
            (None, _) => "has no GID: give its interface an IP address".to_owned(),
            (Some(entry), _) if has_partition => return Ok(entry),
            (_, Some(key)) => format!("WIREUP_RDMA_PKEY={key:#06x} is not among its P_Keys: {}", partition::list(keys)),
            (_, None) => "is in no partition: the subnet manager has given it no P_Key".to_owned(),
        })
    }

    /// What is worth knowing of a port that is used.
    fn remarks(&self, tables: &Tables, entry: &GidEntry) -> Vec<String> {
        let (mut remarks, hints) = (vec!["active".to_owned()], &self.tuning.hints);
        if self.is_foreign(entry) {
            remarks.push("its GID is no address of this network namespace".to_owned());
        }
        if tables.facts.ethernet {
            let passed_over = hints.gid.filter(|&gid| self.tuning.gid.is_none() && !is_meant(gid, entry));
            remarks.extend(passed_over.map(|gid| {
                let variable = match gid {
                    Gid::Index(index) => format!("NCCL_IB_GID_INDEX={index}"),
                    Gid::Within(..) => "NCCL_IB_ADDR_RANGE or NCCL_IB_ADDR_FAMILY".to_owned(),
                };
                format!("{variable} is passed over, as it names no GID as good as this one")
            }));
        } else if let Some(index) = hints.partition_index.filter(|_| self.tuning.partition_key.is_none())
            && !partition::usable(&tables.keys, self.tuning).iter().any(|key| key.index == index)
        {
            remarks.push(format!("NCCL_IB_PKEY={index} is passed over, as there is no P_Key at that index"));
        }
        remarks.extend(hints.ignored.iter().cloned());
        remarks
    }

    /// A port as peers see it, less its locator.
    pub(crate) fn nic(&self, name: &str, entry: &GidEntry) -> Nic {
        let own = self.address_of(entry).filter(|_| entry.fabric != Fabric::InfiniBand);
        let ip = entry.gid.to_canonical();
        let prefix = own.map_or(if ip.is_ipv4() { 24 } else { 64 }, |address| address.prefix);
        let link_layer = match entry.fabric {
            Fabric::InfiniBand => LinkLayer::InfiniBand,
            Fabric::RoceV1 => LinkLayer::RoceV1,
            Fabric::RoceV2 => LinkLayer::Ip,
        };
        Nic::new(name, Some((ip, prefix)), Vec::new()).with_link_layer(link_layer).with_shared(own.is_none())
    }
}

fn is_meant(gid: Gid, entry: &GidEntry) -> bool {
    match gid {
        Gid::Index(index) => entry.index == u32::from(index),
        Gid::Within(ip, prefix) => same_subnet(ip, entry.gid.to_canonical(), prefix),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::choice::Fabric::*;

    /// Every GID is this namespace's, on the interface `eth1` for the first ten indexes, `eth2` for the next, and so on.
    fn chosen(table: &[(u32, &str, Fabric)], preferred_interface: u32) -> Option<u32> {
        let entry = |&(index, gid, fabric): &(u32, &str, Fabric)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            fabric,
            interface_index: index / 10 + 1,
        };
        let table: Vec<_> = table.iter().map(entry).collect();
        let address = |&GidEntry { gid, interface_index, .. }: &GidEntry| {
            let (interface, ip) = (format!("eth{interface_index}"), gid.to_canonical());
            Address { interface, interface_index, ip, prefix: 24, up: true, physical: true }
        };
        let addresses: Vec<_> = table.iter().map(address).collect();
        let (filter, tuning) = (format!("eth{preferred_interface}").parse().unwrap(), &Tuning::default());
        let policy = Policy { addresses: &addresses, filter: Some(&filter), tuning, devices_named: false };
        policy.choose_gid(&table).map(|entry| entry.index)
    }

    #[test]
    fn gids_are_chosen_by_type_and_address() {
        let (local, v4, v6) = ("fe80::1", "::ffff:10.0.0.1", "fd00::1");
        assert_eq!(chosen(&[(0, local, RoceV1), (1, local, RoceV2), (2, v4, RoceV1), (3, v4, RoceV2)], 0), Some(3));
        assert_eq!(chosen(&[(0, "::", RoceV2), (1, "fe80::", RoceV2), (6, v4, RoceV1), (7, v4, RoceV2)], 0), Some(7));
        assert_eq!(chosen(&[(0, local, RoceV2), (4, v6, RoceV1), (5, v6, RoceV2)], 0), Some(5));
        assert_eq!(chosen(&[(0, v6, RoceV2), (1, v4, RoceV2)], 0), Some(1));
        assert_eq!(chosen(&[(0, "::ffff:169.254.0.9", RoceV2), (1, v6, RoceV2)], 0), Some(1));
        assert_eq!(chosen(&[(0, local, RoceV1), (1, local, RoceV2)], 0), Some(1));
        assert_eq!(chosen(&[(0, local, RoceV1), (1, v4, RoceV1)], 0), Some(1));
        assert_eq!(chosen(&[(0, local, InfiniBand), (1, v6, InfiniBand)], 0), Some(0));
        assert_eq!(chosen(&[(0, "::", RoceV2)], 0), None);
    }

    #[test]
    fn the_interface_filter_chooses_among_routable_gids() {
        let table = [(1, "::ffff:10.0.0.1", RoceV2), (11, "fd00::1", RoceV2), (21, "fe80::1", RoceV2)];
        assert_eq!([0, 2, 3].map(|interface| chosen(&table, interface)), [Some(1), Some(11), Some(1)]);
    }
}
