//! What the kernel's tables and settings mean for two NICs that lead to the same places.

use std::net::IpAddr;

use wireup_os::interfaces::is_link_local;
use wireup_os::wiring::Route;

/// Whether `device` has a route for the family of `ip` behind another device's. The kernel lists the routes to one
/// destination together, the chosen one first.
pub(crate) fn has_outranked_route(routes: &[Route], device: &str, ip: IpAddr) -> bool {
    let outranks = |same: &[Route]| {
        // Every device has a link-local route.
        let counts = same[0].destination.is_ipv4() == ip.is_ipv4() && !is_link_local(same[0].destination);
        counts && same[0].device != device && same.iter().any(|route| route.device == device)
    };
    routes.chunk_by(|a, b| (a.destination, a.prefix) == (b.destination, b.prefix)).any(outranks)
}

/// The settings that keep `device` from being a rail of its own beside another NIC of its IPv4 subnet, put right.
pub(crate) fn missing_sysctls(device: &str) -> Vec<&'static str> {
    let effective = |name: &str| {
        let of = |scope| {
            std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}")).ok()?.trim().parse::<u32>().ok()
        };
        of("all").max(of(device))
    };
    let arp = (effective("arp_ignore").unwrap_or(0) == 0).then_some("net.ipv4.conf.all.arp_ignore=1");
    arp.into_iter().chain((effective("rp_filter") == Some(1)).then_some("net.ipv4.conf.all.rp_filter=2")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_route_that_another_device_beats_is_outranked() {
        let table = [
            ("0.0.0.0", 0, "eth0"),
            ("0.0.0.0", 0, "eth1"),
            ("10.80.0.0", 24, "eth2"),
            ("10.80.0.0", 16, "eth0"),
            ("fd00::", 64, "eth1"),
            ("fd00::", 64, "eth0"),
            ("fe80::", 64, "eth0"),
            ("fe80::", 64, "eth2"),
        ];
        let routes =
            table.map(|(to, prefix, device)| Route { device: device.into(), destination: to.parse().unwrap(), prefix });
        let outranked =
            |ip: &str| ["eth0", "eth1", "eth2"].map(|device| has_outranked_route(&routes, device, ip.parse().unwrap()));
        assert_eq!([outranked("10.0.0.1"), outranked("fd00::1")], [[false, true, false], [true, false, false]]);
    }
}
