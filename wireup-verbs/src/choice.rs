//! Which ports, GIDs and paths to use: pure functions over the devices' tables.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use wireup_core::{Error, ErrorKind, Phase};

use crate::ffi::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

impl Fabric {
    pub(crate) fn from_byte(byte: u8) -> Option<Fabric> {
        [Fabric::InfiniBand, Fabric::RoceV1, Fabric::RoceV2].get(usize::from(byte)).copied()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Fabric::InfiniBand => "InfiniBand",
            Fabric::RoceV1 => "RoCE v1",
            Fabric::RoceV2 => "RoCE v2",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PortFacts {
    pub(crate) active: bool,
    /// The cable is up, but no subnet manager has configured the port.
    pub(crate) initializing: bool,
    pub(crate) ethernet: bool,
    /// A virtual InfiniBand port may share its LID, and be told apart by its GID alone.
    pub(crate) needs_global_route: bool,
    pub(crate) lid: u16,
    pub(crate) mtu_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GidEntry {
    pub(crate) index: u32,
    pub(crate) gid: Ipv6Addr,
    pub(crate) fabric: Fabric,
    /// The network interface that a RoCE entry belongs to.
    pub(crate) interface_index: u32,
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// The entry most likely to reach other hosts: RoCE v2, routable, one that `preferred` likes, IPv4, the first.
/// Indexes differ from host to host, so only the last step looks at them.
pub(crate) fn choose_gid(table: &[GidEntry], preferred: impl Fn(&GidEntry) -> bool) -> Option<GidEntry> {
    // Some drivers fill unused entries with a prefix and no interface id.
    let is_hole = |gid: Ipv6Addr| gid.to_bits() as u64 == 0 && (gid.is_unspecified() || gid.is_unicast_link_local());
    table.iter().filter(|entry| !is_hole(entry.gid)).copied().min_by_key(|entry| {
        let ip = entry.gid.to_canonical();
        match entry.fabric {
            Fabric::InfiniBand => (false, false, false, false, entry.index),
            fabric => (fabric == Fabric::RoceV1, is_link_local(ip), !preferred(entry), ip.is_ipv6(), entry.index),
        }
    })
}

/// Whether two addresses agree in their first `prefix` bits.
pub(crate) fn same_subnet(a: IpAddr, b: IpAddr, prefix: u8) -> bool {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix.into(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix.into(),
        _ => false,
    }
}

/// One end of a link, as the other needs to know it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct End {
    pub(crate) name: String,
    pub(crate) fabric: Fabric,
    pub(crate) gid: Ipv6Addr,
    pub(crate) lid: u16,
    pub(crate) needs_global_route: bool,
    pub(crate) mtu_bytes: u32,
    pub(crate) queue_pair: u32,
    /// The sequence number of the first packet that it sends.
    pub(crate) psn: u32,
}

/// A port as errors name it.
pub(crate) fn label(name: &str, gid: Ipv6Addr) -> String {
    format!("{name} (GID {gid})")
}

/// Why two ports cannot be connected, if they cannot.
pub(crate) fn mismatch(ours: (Fabric, Ipv6Addr), theirs: (Fabric, Ipv6Addr)) -> Option<String> {
    if ours.0 != theirs.0 {
        Some(format!("{} cannot reach {}", ours.0.name(), theirs.0.name()))
    } else if ours.0 == Fabric::RoceV2 && ours.1.to_canonical().is_ipv4() != theirs.1.to_canonical().is_ipv4() {
        Some("one GID is IPv4 and the other IPv6; choose one family with WIREUP_INTERFACES".into())
    } else {
        None
    }
}

/// The path from `ours` to `theirs`. Both ends arrive at the same MTU and the same kind of addressing.
pub(crate) fn choose_path(ours: &End, gid_index: u8, theirs: &End) -> Result<Path, String> {
    if let Some(why) = mismatch((ours.fabric, ours.gid), (theirs.fabric, theirs.gid)) {
        return Err(why);
    }
    let by_lid = ours.fabric == Fabric::InfiniBand
        && same_subnet(ours.gid.into(), theirs.gid.into(), 64)
        && !(ours.needs_global_route || theirs.needs_global_route);
    Ok(Path {
        lid: theirs.lid,
        global: (!by_lid).then_some((theirs.gid, gid_index)),
        mtu_bytes: ours.mtu_bytes.min(theirs.mtu_bytes),
        queue_pair: theirs.queue_pair,
        receive_psn: theirs.psn,
        send_psn: ours.psn,
    })
}

/// The devices and ports that the user has named: `name[:port],...`.
#[derive(Debug)]
pub(crate) struct DeviceList(pub(crate) Vec<(String, Option<u8>)>);

impl DeviceList {
    /// The place in the list of the first item that names the port, or with `None` any port of the device.
    pub(crate) fn position(&self, device: &str, port: Option<u8>) -> Option<usize> {
        self.0.iter().position(|(name, only)| name == device && (only.is_none() || port.is_none() || *only == port))
    }
}

impl FromStr for DeviceList {
    type Err = Error;

    fn from_str(text: &str) -> Result<DeviceList, Error> {
        let item = |item: &str| {
            let (name, port) = match item.split_once(':') {
                Some((name, port)) => (name.trim(), Some(port.trim().parse().ok().filter(|&port| port > 0)?)),
                None => (item, None),
            };
            let plain = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || "^=*;\"'".contains(c));
            plain.then(|| (name.to_owned(), port))
        };
        let items: Option<Vec<_>> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(item).collect();
        items.filter(|items| !items.is_empty()).map(DeviceList).ok_or_else(|| {
            let why = "is not a comma-separated list of name[:port], such as mlx5_0,mlx5_1:1";
            Error::new(ErrorKind::Settings, Phase::Setup, format!("WIREUP_RDMA_DEVICES: \"{text}\" {why}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Fabric::*;
    use super::*;

    fn chosen(table: &[(u32, &str, Fabric)], preferred_interface: u32) -> Option<u32> {
        let entry = |&(index, gid, fabric): &(u32, &str, Fabric)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            fabric,
            interface_index: index / 10 + 1,
        };
        let table: Vec<_> = table.iter().map(entry).collect();
        choose_gid(&table, |entry| entry.interface_index == preferred_interface).map(|entry| entry.index)
    }

    #[test]
    fn v1_gids_are_chosen_by_type_and_address() {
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

    fn end(fabric: Fabric, gid: &str, number: u16, mtu_bytes: u32) -> End {
        let (name, gid, queue_pair) = (String::new(), gid.parse().unwrap(), number.into());
        End { name, fabric, gid, lid: number, needs_global_route: false, mtu_bytes, queue_pair, psn: queue_pair + 100 }
    }

    #[test]
    fn v2_both_ends_use_the_smaller_mtu() {
        let (a, b) = (end(RoceV2, "::ffff:10.0.0.1", 1, 4096), end(RoceV2, "::ffff:10.0.0.2", 2, 1024));
        let global = Some((b.gid, 3));
        let expected = Path { lid: 2, global, mtu_bytes: 1024, queue_pair: 2, receive_psn: 102, send_psn: 101 };
        assert_eq!(choose_path(&a, 3, &b), Ok(expected));
        assert_eq!(choose_path(&b, 1, &a).unwrap().mtu_bytes, 1024);
    }

    #[test]
    fn infiniband_is_addressed_by_lid_within_a_subnet() {
        let (a, mut b) = (end(InfiniBand, "fe80::1", 1, 4096), end(InfiniBand, "fe80::2", 2, 4096));
        let path = choose_path(&a, 0, &b).unwrap();
        assert_eq!((path.lid, path.global), (2, None));
        b.needs_global_route = true;
        assert!(choose_path(&a, 0, &b).unwrap().global.is_some() && choose_path(&b, 0, &a).unwrap().global.is_some());
        assert!(choose_path(&a, 0, &end(InfiniBand, "fec0::2", 2, 4096)).unwrap().global.is_some());
    }

    #[test]
    fn unlike_ports_are_not_connected() {
        let a = end(RoceV2, "::ffff:10.0.0.1", 1, 1024);
        assert!(choose_path(&a, 0, &end(InfiniBand, "fe80::2", 2, 1024)).unwrap_err().contains("InfiniBand"));
        assert!(choose_path(&a, 0, &end(RoceV2, "fd00::2", 2, 1024)).unwrap_err().contains("IPv6"));
    }

    #[test]
    fn device_lists_are_exact() {
        let list: DeviceList = " mlx5_1 , mlx4_0:2,\r".parse().unwrap();
        assert_eq!(list.position("mlx5_1", Some(1)), Some(0));
        assert_eq!(list.position("mlx5_10", Some(1)), None);
        assert_eq!([None, Some(1), Some(2)].map(|port| list.position("mlx4_0", port)), [Some(1), None, Some(1)]);
        for bad in ["", ",", "a:", "a:0", "a:300", ":1", "a b", "^a"] {
            assert_eq!(bad.parse::<DeviceList>().unwrap_err().kind(), ErrorKind::Settings, "{bad}");
        }
    }
}
