//! Rail matching: which of our addresses to try with which of a peer's. The handshake has the last word.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::transport::{LinkLayer, Nic};
use crate::wire::advert::Advert;

/// The most candidates that one connection tries.
pub const MAX_CANDIDATES: usize = 240;
/// Last resorts are kept only as far as they fit in a list of this length.
const MAX_WITH_LAST_RESORTS: usize = 64;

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

pub(crate) fn is_memory(nic: &Nic) -> bool {
    nic.link_layer == LinkLayer::SharedMemory
}

/// The rail through shared memory, if both ends offer it in one network stack.
pub(crate) fn match_memory(local: &Advert, remote: &Advert) -> Option<Candidate> {
    let index = |advert: &Advert| advert.nics.iter().position(|nic| is_memory(nic) && !nic.locator.is_empty());
    let (ours, theirs) = index(local).zip(index(remote)).filter(|_| local.network == remote.network)?;
    Some(Candidate { local: ours as u8, remote: theirs as u8, tier: Tier::Direct })
}

/// The candidates on the network between two adverts, best first.
///
/// The two ends pass opposite values of `first`, and so get mirror images of one list.
pub fn match_rails(local: &Advert, remote: &Advert, first: bool, local_bypass: bool) -> Vec<Candidate> {
    let (a, b) = if first { (local, remote) } else { (remote, local) };
    let mut found = pair_up(a, b, local_bypass);
    let plausible = found.partition_point(|pair| pair.2 < Tier::LastResort);
    found.truncate(plausible.clamp(MAX_WITH_LAST_RESORTS, MAX_CANDIDATES));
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

fn is_infiniband(nic: &Nic) -> bool {
    nic.link_layer == LinkLayer::InfiniBand
}

fn is_link_local(nic: &Nic) -> bool {
    match ip(nic) {
        // There `fe80::` is the default prefix of a whole subnet.
        _ if is_infiniband(nic) => false,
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

/// In how many bytes two addresses differ. Sites put the number of the rail in one byte, and the host's in another.
fn distance(x: &Nic, y: &Nic) -> usize {
    let differing = |x: &[u8], y: &[u8]| x.iter().zip(y).filter(|(x, y)| x != y).count();
    match (ip(x), ip(y)) {
        // A port's GID holds its serial number, which says nothing of its cable.
        (ours, theirs) if is_infiniband(x) => usize::from(ours != theirs),
        (Some(IpAddr::V4(x)), Some(IpAddr::V4(y))) => differing(&x.octets(), &y.octets()),
        // The lower half is often made from the hardware's address.
        (Some(IpAddr::V6(x)), Some(IpAddr::V6(y))) => differing(&x.octets()[..8], &y.octets()[..8]),
        _ => 0,
    }
}

/// Two addresses that could talk to each other.
#[derive(Clone, Copy)]
struct Pair<'a> {
    at: (usize, usize),
    devices: (usize, usize),
    x: &'a Nic,
    y: &'a Nic,
}

/// The devices of the two adverts that have a partner, as bits.
#[derive(Clone, Copy, Default)]
struct Taken(u64, u64);

impl Taken {
    /// How many of a pair's devices are taken.
    fn count(self, pair: &Pair<'_>) -> u64 {
        (self.0 >> (pair.devices.0 % 64) & 1) + (self.1 >> (pair.devices.1 % 64) & 1)
    }

    fn add(&mut self, pair: &Pair<'_>) {
        *self = Taken(self.0 | 1 << (pair.devices.0 % 64), self.1 | 1 << (pair.devices.1 % 64));
    }
}

fn possible_pairs<'a>(a: &'a Advert, b: &'a Advert) -> Vec<Pair<'a>> {
    let usable = |nic: &Nic, other: &Advert| {
        // An address that both hosts own, such as a container bridge's, would only lead back to ourselves. That of an
        // adapter leads to all who share it.
        let is_twin = |theirs: &Nic| ip(nic).is_some() && ip(theirs) == ip(nic) && !nic.shared && !theirs.shared;
        let leads_there = a.network == b.network || !(is_loopback(nic) || other.nics.iter().any(is_twin));
        !nic.locator.is_empty() && !is_memory(nic) && leads_there
    };
    let kind = |nic: &Nic| (nic.link_layer, ip(nic).map(|ip| ip.is_ipv4()), is_link_local(nic));
    let mut pairs = Vec::new();
    for (i, x) in a.nics.iter().enumerate().filter(|(_, nic)| usable(nic, b)) {
        for (j, y) in b.nics.iter().enumerate().filter(|(_, nic)| kind(nic) == kind(x) && usable(nic, a)) {
            pairs.push(Pair { at: (i, j), devices: (device_of(a, i), device_of(b, j)), x, y });
        }
    }
    pairs
}

fn pair_up(a: &Advert, b: &Advert, local_bypass: bool) -> Vec<(usize, usize, Tier)> {
    let mut pairs = possible_pairs(a, b);
    if a.network == b.network && local_bypass {
        let best = pairs.iter().min_by_key(|Pair { x, y, .. }| (!(is_loopback(x) && is_loopback(y)), ip(x) != ip(y)));
        return best.map(|pair| (pair.at.0, pair.at.1, Tier::Direct)).into_iter().collect();
    }

    // Every interface has a link-local address, so one says nothing about the cabling, unless there is nothing else.
    // InfiniBand is not routed.
    let only_link_local = pairs.iter().all(|pair| is_link_local(pair.x));
    let telling = |&Pair { x, y, .. }: &Pair<'_>| match is_infiniband(x) {
        true => share_subnet(x, y),
        false => only_link_local || !is_link_local(x),
    };
    // Where there is a choice, one adapter is its own best partner. Then devices of one name are likeliest to be cabled
    // alike, and then those with like addresses. IPv4 stays ahead, as it is in the adverts.
    let likeness = |&Pair { x, y, .. }: &Pair<'_>| (ip(x).is_some_and(|ip| ip.is_ipv6()), distance(x, y));
    pairs.sort_by_key(|pair| {
        let same_name = pair.x.name == pair.y.name;
        (ip(pair.x) != ip(pair.y), !same_name, (!same_name).then(|| likeness(pair)))
    });

    // One to one first; then a spare device shares a partner, so that it too carries traffic. A spare InfiniBand port
    // does not: separate planes all have the default prefix.
    let (mut found, mut taken, mut direct) = (Vec::new(), Taken::default(), Taken::default());
    for (tier, most_taken) in [(Tier::Direct, 0), (Tier::Direct, 1), (Tier::Routed, 0)] {
        direct = taken;
        pairs.retain(|pair| {
            let fits = telling(pair) && (tier == Tier::Routed || share_subnet(pair.x, pair.y));
            let is_chosen = fits && taken.count(pair) <= if is_infiniband(pair.x) { 0 } else { most_taken };
            if is_chosen {
                taken.add(pair);
                found.push((pair.at.0, pair.at.1, tier));
            }
            !is_chosen
        });
    }
    found.sort_by_key(|&(i, j, tier)| (tier, i, j));

    pairs.sort_by_key(likeness);
    let (fallbacks, rest) =
        pairs.into_iter().partition(|pair| telling(pair) && (share_subnet(pair.x, pair.y) || direct.count(pair) == 0));
    for (tier, pairs) in [(Tier::Fallback, fallbacks), (Tier::LastResort, rest)] {
        found.extend(in_rounds(pairs).into_iter().map(|(i, j)| (i, j, tier)));
    }
    found
}

/// Orders pairs in rounds, each of which has every device once at most. So a few dials at a time try all the devices.
fn in_rounds(mut pairs: Vec<Pair<'_>>) -> Vec<(usize, usize)> {
    let mut ordered = Vec::with_capacity(pairs.len());
    while !pairs.is_empty() {
        let mut taken = Taken::default();
        pairs.retain(|pair| {
            let is_free = taken.count(pair) == 0;
            if is_free {
                taken.add(pair);
                ordered.push(pair.at);
            }
            !is_free
        });
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advert(network: u64, nics: &[(&str, &str)]) -> Advert {
        let nic = |(name, subnet): &(&str, &str)| {
            let subnet: IpNet = subnet.parse().unwrap();
            Nic::new(*name, Some((subnet.addr(), subnet.prefix_len())), vec![1])
        };
        Advert { network, revision: 0, nics: nics.iter().map(nic).collect() }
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

    /// A host whose NIC number `n` is `describe(n)`: a name and a subnet.
    fn host(network: u64, count: usize, describe: impl Fn(usize) -> (String, String)) -> Advert {
        let nics: Vec<_> = (0..count).map(describe).collect();
        advert(network, &nics.iter().map(|(name, subnet)| (&name[..], &subnet[..])).collect::<Vec<_>>())
    }

    fn infiniband(network: u64, prefix: &str, ports: usize) -> Advert {
        let mut advert = host(network, ports, |n| (format!("mlx5_{n}"), format!("{prefix}::{network}:{n}/64")));
        let port = |nic: Nic| nic.with_link_layer(LinkLayer::InfiniBand).with_shared(true);
        advert.nics = advert.nics.into_iter().map(port).collect();
        advert
    }

    fn straight(count: u8, tier: Tier) -> Vec<(u8, u8, Tier)> {
        (0..count).map(|n| (n, n, tier)).collect()
    }

    #[test]
    fn routed_devices_of_other_names_pair_by_their_addresses() {
        let schemes: [fn(usize, usize) -> String; 3] = [
            |host, rail| format!("10.{rail}.{host}.1/31"),
            |host, rail| format!("10.{host}.{rail}.1/24"),
            |host, rail| format!("fd00:{rail}:{host}::{}/64", 7 * host + rail),
        ];
        for address in schemes {
            let a = host(1, 8, |n| (format!("ens{n}"), address(1, n)));
            let b = host(2, 8, |n| (format!("enp{n}s0"), address(2, 7 - n)));
            assert_eq!(first_choices(&a, &b), (0..8).map(|n| (n, 7 - n, Tier::Routed)).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_pairing_of_twelve_routed_devices_is_a_candidate_and_like_addresses_follow_like_names() {
        let a = host(1, 12, |n| (format!("eth{n}"), format!("10.{n}.1.1/31")));
        let b = host(2, 12, |n| (format!("eth{n}"), format!("10.{}.2.1/31", (n + 5) % 12)));
        assert_eq!(first_choices(&a, &b), straight(12, Tier::Routed));
        let all = match_rails(&a, &b, true, true);
        assert_eq!(all.len(), 144);
        assert!(all[12..24].iter().all(|c| c.local == (c.remote + 5) % 12), "{all:?}");
    }

    #[test]
    fn infiniband_ports_pair_with_each_other_beside_an_ethernet_port() {
        let [mut a, mut b] = [1, 2].map(|network| infiniband(network, "fe80", 8));
        a.nics.extend(advert(1, &[("mlx5_8", "10.0.0.1/24"), ("mlx5_9", "fe80::1/64")]).nics);
        b.nics.extend(advert(2, &[("mlx5_8", "10.0.0.2/24"), ("mlx5_9", "fe80::2/64")]).nics);
        assert_eq!(first_choices(&a, &b), straight(9, Tier::Direct));
        assert!(match_rails(&a, &b, true, false).iter().all(|c| (c.local < 8) == (c.remote < 8)));
    }

    #[test]
    fn neither_a_spare_infiniband_port_nor_one_of_another_subnet_is_a_first_choice() {
        assert_eq!(first_choices(&infiniband(1, "fe80", 8), &infiniband(2, "fe80", 7)), straight(7, Tier::Direct));
        assert_eq!(first_choices(&infiniband(1, "fe80", 2), &infiniband(2, "fec0", 2)), []);
    }

    #[test]
    fn namespaces_that_share_adapters_pair_each_with_itself() {
        let a = infiniband(1, "fe80", 2);
        let mut b = Advert { network: 2, ..a.clone() };
        (b.nics[0].subnet, b.nics[1].subnet) = (a.nics[1].subnet, a.nics[0].subnet);
        assert_eq!(first_choices(&a, &b), [(0, 1, Tier::Direct), (1, 0, Tier::Direct)]);
    }
}
