//! Candidates for addresses that are on no interface, such as those of a port mapping.
//!
//! Such an address may cost money or lead nowhere, so it never competes with a device's own. It is a last resort.

use super::matching::{Candidate, Tier, match_memory, match_rails};
use crate::transport::Nic;
use crate::wire::advert::Advert;

/// The most candidates with an outside address.
const MAX_OUTSIDE_CANDIDATES: usize = 8;

fn has_outside(advert: &Advert) -> bool {
    advert.nics.iter().any(|nic| nic.is_outside)
}

/// Whether an outside address leads to the device of entry `index`.
fn is_behind(advert: &Advert, index: u8) -> bool {
    let device = advert.nics.get(usize::from(index)).map(|nic| &nic.name);
    advert.nics.iter().any(|nic| nic.is_outside && Some(&nic.name) == device)
}

/// Whether either end of a candidate is on no interface.
pub(crate) fn is_outside(ends: Candidate, local: &Advert, remote: &Advert) -> bool {
    let at = |advert: &Advert, index: u8| advert.nics.get(usize::from(index)).is_some_and(|nic| nic.is_outside);
    at(local, ends.local) || at(remote, ends.remote)
}

/// Shared memory alone if both ends have it, and otherwise the candidates on the network.
pub fn candidates(local: &Advert, remote: &Advert, first: bool, local_bypass: bool) -> Vec<Candidate> {
    match_memory(local, remote).map_or_else(|| network_candidates(local, remote, first, local_bypass), |it| vec![it])
}

/// Those of [`match_rails`] for the interfaces' own addresses, and then the outside ones, mirrored in the same way.
pub(crate) fn network_candidates(local: &Advert, remote: &Advert, first: bool, local_bypass: bool) -> Vec<Candidate> {
    if !has_outside(local) && !has_outside(remote) {
        return match_rails(local, remote, first, local_bypass);
    }
    let inside = |advert: &Advert| {
        let nics = advert.nics.iter().map(|nic| if nic.is_outside { nic.withdrawn() } else { nic.clone() });
        Advert { nics: nics.collect(), ..*advert }
    };
    let mut found = match_rails(&inside(local), &inside(remote), first, local_bypass);
    if local.network != remote.network {
        // Behind a translation, one subnet says little: every Docker host has 172.17.0.0/16. Such a pair is still tried
        // at once, but nothing is expected of it once its device has another link.
        for ends in found.iter_mut().filter(|ends| is_behind(local, ends.local) || is_behind(remote, ends.remote)) {
            ends.tier = ends.tier.max(Tier::Routed);
        }
        let (a, b) = if first { (local, remote) } else { (remote, local) };
        let family = |nic: &Nic| nic.subnet.map(|(ip, _)| ip.is_ipv4());
        let pairs = fronts(a).flat_map(|x| fronts(b).map(move |y| (x, y)));
        let pairs = pairs.filter(|((_, x), (_, y))| (x.is_outside || y.is_outside) && family(x) == family(y));
        found.extend(pairs.take(MAX_OUTSIDE_CANDIDATES).map(|((i, _), (j, _))| {
            let (local, remote) = if first { (i, j) } else { (j, i) };
            Candidate { local, remote, tier: Tier::LastResort }
        }));
    }
    found
}

/// Where a process is to be found from afar: at its outside addresses if it has any.
fn fronts(advert: &Advert) -> impl Iterator<Item = (u8, &Nic)> {
    let is_hidden = has_outside(advert);
    let is_front = move |nic: &Nic| match is_hidden {
        true => nic.is_outside,
        false => advert.routable().any(|routable| routable == nic),
    };
    (0..).zip(&advert.nics).filter(move |(_, nic)| is_front(nic))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host with `own` on its interface, loopback, and perhaps an outside address.
    fn advert(network: u64, own: [u8; 4], outside: Option<[u8; 4]>) -> Advert {
        let nic = |name: &str, ip: [u8; 4], prefix| Nic::new(name, Some((ip.into(), prefix)), ip.to_vec());
        let outside = outside.map(|ip| Nic { is_outside: true, ..nic("eth0", ip, 32) });
        let nics = [nic("eth0", own, 16), nic("lo", [127, 0, 0, 1], 8)].into_iter().chain(outside).collect();
        Advert { network, revision: 0, nics }
    }

    fn mirrored(a: &Advert, b: &Advert) -> Vec<(u8, u8, Tier)> {
        let ours: Vec<_> = candidates(a, b, true, true).iter().map(|c| (c.local, c.remote, c.tier)).collect();
        let theirs: Vec<_> = candidates(b, a, false, true).iter().map(|c| (c.remote, c.local, c.tier)).collect();
        assert_eq!(ours, theirs);
        ours
    }

    #[test]
    fn containers_with_one_address_meet_at_their_outside_ones() {
        let a = advert(1, [172, 17, 0, 2], Some([10, 0, 0, 1]));
        assert_eq!(mirrored(&a, &advert(2, [172, 17, 0, 2], Some([10, 0, 0, 2]))), [(2, 2, Tier::LastResort)]);
        assert_eq!(mirrored(&a, &advert(2, [172, 17, 0, 2], None)), [(2, 0, Tier::LastResort)]);
        assert_eq!(mirrored(&a, &a), [(1, 1, Tier::Direct)]);
    }

    #[test]
    fn an_outside_address_never_competes_with_an_interface() {
        let (a, b) = (advert(1, [10, 1, 0, 1], Some([10, 1, 9, 1])), advert(2, [10, 1, 0, 2], Some([10, 1, 9, 2])));
        assert_eq!(mirrored(&a, &b), [(0, 0, Tier::Routed), (2, 2, Tier::LastResort)]);
    }
}
