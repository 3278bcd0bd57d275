//! The path between two ports, and the devices that the user has named: pure functions.

use std::net::Ipv6Addr;
use std::str::FromStr;

use wireup_core::{Error, ErrorKind, Phase};
use wireup_os::interfaces::same_subnet;

use crate::partition;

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
    /// The P_Keys that it may use, best first. RoCE has none.
    pub(crate) keys: Vec<u16>,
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
        Some("one GID is IPv4 and the other IPv6; choose one family with WIREUP_RDMA_GID".into())
    } else if ours.0 == Fabric::InfiniBand && !same_subnet(ours.1.into(), theirs.1.into(), 64) {
        Some("the ports are in different InfiniBand subnets, and wireup does not use routers between those".into())
    } else {
        None
    }
}

/// How to reach the peer's queue pair.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) lid: u16,
    /// The peer's GID and the index of ours, where packets need a global route header.
    pub(crate) global: Option<(Ipv6Addr, u8)>,
    pub(crate) mtu_bytes: u32,
    pub(crate) queue_pair: u32,
    pub(crate) receive_psn: u32,
    pub(crate) send_psn: u32,
    /// Which of this end's [`keys`](End::keys), if it has any.
    pub(crate) key: Option<usize>,
}

/// The path from `ours` to `theirs`. Both ends arrive at the same MTU, partition and kind of addressing.
pub(crate) fn choose_path(ours: &End, gid_index: u8, theirs: &End) -> Result<Path, String> {
    if let Some(why) = mismatch((ours.fabric, ours.gid), (theirs.fabric, theirs.gid)) {
        return Err(why);
    }
    let infiniband = ours.fabric == Fabric::InfiniBand;
    let by_lid = infiniband && !(ours.needs_global_route || theirs.needs_global_route);
    Ok(Path {
        lid: theirs.lid,
        global: (!by_lid).then_some((theirs.gid, gid_index)),
        mtu_bytes: ours.mtu_bytes.min(theirs.mtu_bytes),
        queue_pair: theirs.queue_pair,
        receive_psn: theirs.psn,
        send_psn: ours.psn,
        key: infiniband.then(|| partition::agree(&ours.keys, &theirs.keys)).transpose()?,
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

    fn end(fabric: Fabric, gid: &str, number: u16, mtu_bytes: u32) -> End {
        let (name, gid, queue_pair) = (String::new(), gid.parse().unwrap(), number.into());
        let (psn, keys) = (queue_pair + 100, vec![0xffff]);
        End { name, fabric, gid, lid: number, needs_global_route: false, mtu_bytes, queue_pair, psn, keys }
    }

    #[test]
    fn both_ends_use_the_smaller_mtu() {
        let (a, b) = (end(RoceV2, "::ffff:10.0.0.1", 1, 4096), end(RoceV2, "::ffff:10.0.0.2", 2, 1024));
        let global = Some((b.gid, 3));
        let expected =
            Path { lid: 2, global, mtu_bytes: 1024, queue_pair: 2, receive_psn: 102, send_psn: 101, key: None };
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
        assert!(
            choose_path(&a, 0, &end(InfiniBand, "fec0::2", 2, 4096))
                .unwrap_err()
                .contains("different InfiniBand subnets")
        );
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
