//! Rail matching: which of our addresses to try with which of a peer's. The handshake has the last word.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::advert::Advert;
use crate::transport::Nic;

/// The most candidates that one connection tries.
pub(crate) const MAX_CANDIDATES: usize = 64;

/// How much is expected of a candidate, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// In one subnet. It should work, and it is reported if it does not.
    Direct,
    /// Two devices with no direct partner, which a router may join. Tried at once.
    Routed,
    /// Another pairing or address family, for devices whose first choice has not answered.
    Fallback,
    /// Anything left, for when nothing else has answered.
    LastResort,
}

/// A pair of addresses to try, by their indexes in the two adverts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Candidate {
    /// Ours.
    pub local: u8,
    /// The peer's.
    pub remote: u8,
    /// How much is expected of it.
    pub tier: Tier,
}

/// A device, as the index of its first address.
pub(crate) fn device_of(advert: &Advert, index: usize) -> usize {
    let name = advert.nics.get(index).map(|nic| &nic.name).filter(|name| !name.is_empty());
    advert.nics.iter().position(|nic| Some(&nic.name) == name).unwrap_or(index)
}

/// The candidates between two adverts, best first.
///
/// The two ends pass opposite values of `first`, and so get mirror images of one list.
pub fn match_rails(local: &Advert, remote: &Advert, first: bool, local_bypass: bool) -> Vec<Candidate> {
    let (a, b) = if first { (local, remote) } else { (remote, local) };
    let mut found = pair_up(a, b, local_bypass);
    found.truncate(MAX_CANDIDATES);
    let orient = |(i, j, tier): (usize, usize, Tier)| {
        let (local, remote) = if first { (i, j) } else { (j, i) };
        Candidate { local: local as u8, remote: remote as u8, tier }
    };
    found.into_iter().map(orient).collect()
}

fn ip(nic: &Nic) -> Option<IpAddr> {
    nic.subnet.map(|(ip, _)| ip)
}

fn is_loopback(nic: &Nic) -> bool {
    ip(nic).is_some_and(|ip| ip.is_loopback())
}

fn is_link_local(nic: &Nic) -> bool {
    match ip(nic) {
        Some(IpAddr::V4(ip)) => ip.is_link_local(),
        Some(IpAddr::V6(ip)) => ip.is_unicast_link_local(),
        None => false,
    }
}

fn share_subnet(a: &Nic, b: &Nic) -> bool {
    match (a.subnet, b.subnet) {
        (Some((a, a_prefix)), Some((b, b_prefix))) => {
            IpNet::new(a, a_prefix.min(b_prefix)).is_ok_and(|subnet| subnet.contains(&b))
        }
        (a, b) => a == b,
    }
}

fn pair_up(a: &Advert, b: &Advert, local_bypass: bool) -> Vec<(usize, usize, Tier)> {
    let one_stack = a.network == b.network;
    let usable = |nic: &Nic, other: &Advert| {
        // An address that both hosts own, such as a container bridge's, would only lead back to ourselves.
        let shared = ip(nic).is_some() && other.nics.iter().any(|theirs| ip(theirs) == ip(nic));
        !nic.locator.is_empty() && (one_stack || !(is_loopback(nic) || shared))
    };
    let mut pairs = Vec::new();
    for (i, x) in a.nics.iter().enumerate().filter(|(_, nic)| usable(nic, b)) {
        for (j, y) in b.nics.iter().enumerate().filter(|(_, nic)| usable(nic, a)) {
            if ip(x).map(|ip| ip.is_ipv4()) == ip(y).map(|ip| ip.is_ipv4()) && is_link_local(x) == is_link_local(y) {
                pairs.push((i, j, x, y));
            }
        }
    }
    if one_stack && local_bypass {
        let best = pairs.iter().min_by_key(|(_, _, x, y)| (!(is_loopback(x) && is_loopback(y)), ip(x) != ip(y)));
        return best.map(|&(i, j, ..)| (i, j, Tier::Direct)).into_iter().collect();
    }

    // Every interface has a link-local address, so one says nothing about the cabling, unless there is nothing else.
    let only_link_local = pairs.iter().all(|(_, _, x, _)| is_link_local(x));
    let telling = |x: &Nic| only_link_local || !is_link_local(x);
    // Where there is a choice, devices of one name are likeliest to be cabled alike.
    pairs.sort_by_key(|(_, _, x, y)| x.name != y.name);

    let mut found: Vec<(usize, usize, Tier)> = Vec::new();
    let taken = |found: &[(usize, usize, Tier)], i: usize, j: usize| {
        let has_a = found.iter().any(|pair| device_of(a, pair.0) == device_of(a, i));
        let has_b = found.iter().any(|pair| device_of(b, pair.1) == device_of(b, j));
        usize::from(has_a) + usize::from(has_b)
    };
    // One to one first; then a spare device shares a partner, so that it too carries traffic.
    for (tier, most_taken) in [(Tier::Direct, 0), (Tier::Direct, 1), (Tier::Routed, 0)] {
        for &(i, j, x, y) in &pairs {
            if telling(x) && (tier == Tier::Routed || share_subnet(x, y)) && taken(&found, i, j) <= most_taken {
                found.push((i, j, tier));
            }
        }
    }
    found.sort_by_key(|&(i, j, tier)| (tier, i, j));

    let direct: Vec<_> = found.iter().copied().filter(|pair| pair.2 == Tier::Direct).collect();
    for &(i, j, x, y) in &pairs {
        if !found.iter().any(|pair| (pair.0, pair.1) == (i, j)) {
            let plausible = telling(x) && (share_subnet(x, y) || taken(&direct, i, j) == 0);
            found.push((i, j, if plausible { Tier::Fallback } else { Tier::LastResort }));
        }
    }
    found.sort_by_key(|pair| pair.2);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advert(network: u64, nics: &[(&str, &str)]) -> Advert {
        let nic = |(name, subnet): &(&str, &str)| {
            let subnet: IpNet = subnet.parse().unwrap();
            Nic::new(*name, Some((subnet.addr(), subnet.prefix_len())), vec![1])
        };
        Advert { network, nics: nics.iter().map(nic).collect() }
    }

    /// The candidates that are tried at once, after checking that the other end has the same list.
    fn first_choices(a: &Advert, b: &Advert) -> Vec<(u8, u8, Tier)> {
        let ours: Vec<_> = match_rails(a, b, true, true).iter().map(|c| (c.local, c.remote, c.tier)).collect();
        let theirs: Vec<_> = match_rails(b, a, false, true).iter().map(|c| (c.remote, c.local, c.tier)).collect();
        assert_eq!(ours, theirs);
        ours.into_iter().filter(|c| c.2 <= Tier::Routed).collect()
    }

    #[test]
    fn subnets_pair_in_any_order_and_misleading_addresses_do_not() {
        let junk = [("docker0", "172.17.0.1/16"), ("lo", "127.0.0.1/8")];
        let a = advert(1, &[junk[0], ("x", "10.0.0.1/24"), ("y", "10.0.1.1/24"), ("z", "fe80::1/64"), junk[1]]);
        let b = advert(2, &[junk[0], ("x", "10.0.1.2/24"), ("y", "10.0.0.2/24"), ("z", "fe80::2/64"), junk[1]]);
        assert_eq!(first_choices(&a, &b), [(1, 2, Tier::Direct), (2, 1, Tier::Direct)]);
        assert!(match_rails(&a, &b, true, true).iter().all(|c| ![0, 4].contains(&c.remote)));
    }

    #[test]
    fn one_network_stack_uses_loopback_alone() {
        let a = advert(1, &[("x", "10.0.0.1/24"), ("lo", "127.0.0.1/8")]);
        assert_eq!(first_choices(&a, &a), [(1, 1, Tier::Direct)]);
    }

    #[test]
    fn a_device_with_two_families_is_one_rail() {
        let a = advert(1, &[("x", "10.0.0.1/24"), ("x", "fd00::1/64")]);
        let b = advert(2, &[("x", "10.0.0.2/24"), ("x", "fd00::2/64")]);
        assert_eq!(first_choices(&a, &b), [(0, 0, Tier::Direct)]);
    }

    #[test]
    fn a_spare_device_shares_a_partner_and_routed_devices_pair_by_name() {
        let a = advert(1, &[("x", "10.0.0.1/24"), ("y", "10.0.0.3/24"), ("p", "10.1.0.0/31"), ("q", "10.2.0.0/31")]);
        let b = advert(2, &[("x", "10.0.0.2/24"), ("q", "10.2.0.2/31"), ("p", "10.1.0.2/31")]);
        let expected = [(0, 0, Tier::Direct), (1, 0, Tier::Direct), (2, 2, Tier::Routed), (3, 1, Tier::Routed)];
        assert_eq!(first_choices(&a, &b), expected);
    }
}
