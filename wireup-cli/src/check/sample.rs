//! Who tests whom, when not every rank tests every other. Each rank works it out alike from the roster.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use wireup_group::Rank;

use crate::args::Peers;

/// Above this many hosts, a check samples unless it is told not to.
const MESH_HOSTS: usize = 32;
const USUAL_PEERS: usize = 8;

/// The hosts stand in a ring, and each is tested against those at a few distances from it, on either side.
pub struct Sample {
    /// The ranks of each host. In a job on one host, each rank counts as one.
    hosts: Vec<Vec<Rank>>,
    /// Each rank's host, and its index there.
    places: Vec<Option<(usize, usize)>>,
    /// Steps forwards round the ring. With each comes the one that undoes it.
    steps: Vec<usize>,
}

impl Sample {
    /// `hosts` has the host of each rank that came. `None` stands for the full mesh.
    pub fn new<K: Hash + Eq>(hosts: impl Iterator<Item = Option<K>>, asked: Option<Peers>) -> Option<Sample> {
        let (mut indexes, mut members, mut size) = (HashMap::new(), Vec::<Vec<Rank>>::new(), 0);
        for (rank, host) in (0..).map(Rank).zip(hosts) {
            size += 1;
            let Some(host) = host else { continue };
            let index = *indexes.entry(host).or_insert(members.len());
            members.resize(members.len().max(index + 1), Vec::new());
            members[index].push(rank);
        }
        let peers = match asked {
            Some(Peers::Some(peers)) => peers as usize,
            None if members.len() > MESH_HOSTS => USUAL_PEERS,
            Some(Peers::All) | None => return None,
        };
        if let [ranks] = &members[..] {
            members = ranks.iter().map(|&rank| vec![rank]).collect();
        }
        let mut places = vec![None; size];
        for (host, ranks) in members.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(index, rank)| places[rank.index()] = Some((host, index)));
        }
        Some(Sample { steps: steps(members.len(), peers)?, hosts: members, places })
    }

    /// How many others each host is tested against.
    pub fn width(&self) -> usize {
        self.steps.len()
    }

    /// The others on its host, and its partners on the hosts that that is tested against.
    pub fn peers(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        self.places[rank.index()].into_iter().flat_map(move |(host, index)| {
            let own = &self.hosts[host];
            let far = self.steps.iter().map(move |step| &self.hosts[(host + step) % self.hosts.len()]);
            let partners = far.flat_map(move |far| pairs(own, far).filter(move |it| it.0 == rank).map(|it| it.1));
            own[index + 1..].iter().chain(&own[..index]).copied().chain(partners)
        })
    }

    /// How many tested links each rank is from rank 0.
    pub fn distances(&self) -> Vec<u32> {
        let mut distances = vec![u32::MAX; self.places.len()];
        let mut queue = VecDeque::from([Rank::ROOT]);
        distances[0] = 0;
        while let Some(rank) = queue.pop_front() {
            for peer in self.peers(rank) {
                if distances[peer.index()] == u32::MAX {
                    distances[peer.index()] = distances[rank.index()] + 1;
                    queue.push_back(peer);
                }
            }
        }
        distances
    }
}

/// Pairs the ranks of two hosts so that each is in a pair: ranks may each have a NIC of their own.
pub fn pairs<'a>(a: &'a [Rank], b: &'a [Rank]) -> impl Iterator<Item = (Rank, Rank)> + 'a {
    a.iter().cycle().zip(b.iter().cycle()).map(|(&a, &b)| (a, b)).take(a.len().max(b.len()))
}

/// The distances grow geometrically, so that some paths stay in a rack, some leave it, and any host is a few hops from
/// the first. A ring has two sides, so `peers` is rounded up where it has to be. `None` if that leaves nobody out.
fn steps(hosts: usize, peers: usize) -> Option<Vec<usize>> {
    let has_opposite = peers > 2 && !peers.is_multiple_of(2) && hosts.is_multiple_of(2);
    let sides = if has_opposite { peers / 2 } else { peers.div_ceil(2) };
    if sides * 2 + usize::from(has_opposite) + 1 >= hosts {
        return None;
    }
    let (mut steps, mut last) = (Vec::from_iter(has_opposite.then_some(hosts / 2)), 0);
    // In whole numbers, on which all machines agree.
    let ratio = (1..=hosts).find(|ratio| (ratio + 1).checked_pow(sides as u32).is_none_or(|power| power > hosts))?;
    for side in 0..sides {
        let spread = ratio.max(2).saturating_pow(side as u32);
        last = spread.max(last + 1).min((hosts - 1) / 2 - (sides - 1 - side));
        steps.extend([last, hosts - last]);
    }
    Some(steps)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn both_ends_agree_and_every_host_has_as_many_as_were_asked_for() {
        for (hosts, peers) in (3..40).flat_map(|hosts| (1..12).map(move |peers| (hosts, peers))) {
            // Hosts of one to three ranks, after one rank that is missing.
            let of_rank: Vec<_> = (0..hosts).flat_map(|host| vec![Some(host); 1 + host % 3]).chain([None]).collect();
            let Some(sample) = Sample::new(of_rank.iter().copied(), Some(Peers::Some(peers))) else {
                assert!(peers as usize + 2 >= hosts);
                continue;
            };
            assert!((peers..=peers + 1).contains(&(sample.width() as u32)));
            for rank in (0..of_rank.len() as u32 - 1).map(Rank) {
                let all: Vec<_> = sample.peers(rank).collect();
                assert!(all.iter().all(|&peer| peer != rank && sample.peers(peer).any(|back| back == rank)));
                assert_eq!(all.iter().collect::<BTreeSet<_>>().len(), all.len());
                let mut far: BTreeSet<_> = all.iter().map(|peer| of_rank[peer.index()]).collect();
                far.remove(&of_rank[rank.index()]);
                assert_eq!(far.len(), sample.width(), "{hosts} {peers}");
            }
            assert_eq!(sample.distances().iter().filter(|&&far| far == u32::MAX).count(), 1);
        }
    }

    #[test]
    fn large_jobs_are_sampled_unasked_and_stay_shallow() {
        let sample = |hosts, asked| Sample::new((0..hosts).map(Some), asked);
        assert!(sample(32, None).is_none() && sample(1000, Some(Peers::All)).is_none());
        let large = sample(1000, None).unwrap();
        assert_eq!(large.peers(Rank(7)).count(), 8);
        assert!(large.distances().into_iter().max() <= Some(12));
    }
}
