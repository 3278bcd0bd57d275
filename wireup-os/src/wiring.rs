//! How this machine is set up to be wired, whether or not it works: every device, and the routes of every table.

use std::net::IpAddr;

use crate::netlink::{LINK_HEADER_BYTES, attribute, dump, records};

/// An `rtmsg`.
const ROUTE_HEADER_BYTES: usize = 12;

/// A network device other than loopback, which need not have an address.
#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    index: u32,
    pub is_up: bool,
    pub has_carrier: bool,
}

/// One way to a subnet.
#[derive(Clone, Debug)]
pub struct Route {
    pub device: String,
    pub destination: IpAddr,
    pub prefix: u8,
}

/// The devices, or none if the kernel will not say.
pub fn ports() -> Vec<Port> {
    let port = |body: &[u8]| {
        let (index, flags) = (number(body.get(4..)?)?, number(body.get(8..)?)?.cast_signed());
        let name = attribute(body.get(LINK_HEADER_BYTES..)?, libc::IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
        let (is_up, has_carrier) = (flags & libc::IFF_UP != 0, flags & libc::IFF_LOWER_UP != 0);
        let name = String::from_utf8_lossy(name).into_owned();
        (flags & libc::IFF_LOOPBACK == 0).then_some(Port { name, index, is_up, has_carrier })
    };
    dump(libc::RTM_GETLINK, port).unwrap_or_default()
}

/// The unicast routes by those devices, or none if the kernel will not say.
pub fn routes() -> Vec<Route> {
    let ports = ports();
    let ways = |body: &[u8]| {
        let (&[family, prefix, .., kind], attributes) = (body.first_chunk::<8>()?, body.get(ROUTE_HEADER_BYTES..)?);
        let bytes = attribute(attributes, libc::RTA_DST).unwrap_or(&[0; 16]);
        let destination = match (i32::from(family), kind) {
            (libc::AF_INET, libc::RTN_UNICAST) => IpAddr::from(*bytes.first_chunk::<4>()?),
            (libc::AF_INET6, libc::RTN_UNICAST) => IpAddr::from(*bytes.first_chunk::<16>()?),
            _ => return None,
        };
        let hops = records(attribute(attributes, libc::RTA_MULTIPATH).unwrap_or_default()).map(|hop| &hop[4..]);
        let indexes = hops.chain(attribute(attributes, libc::RTA_OIF)).filter_map(number);
        let devices = indexes.filter_map(|index| ports.iter().find(|port| port.index == index));
        Some(devices.map(|port| Route { device: port.name.clone(), destination, prefix }).collect::<Vec<_>>())
    };
    dump(libc::RTM_GETROUTE, ways).unwrap_or_default().concat()
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}
