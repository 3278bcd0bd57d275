//! Sorts ranks into hosts, and finds the few that explain many bad links.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use wireup_group::{Rank, RankSet};

use super::report::{Link, Report};
use crate::screen;

/// All that rank 0 knows of one rank.
#[derive(Clone, Debug, Default)]
pub struct Witness {
    pub host: String,
    /// The same for ranks that share a network stack. Containers and test hosts often share a name without doing so.
    pub network: Option<u64>,
    /// An IP address of its host, if rank 0 has seen one.
    pub address: Option<String>,
    /// It did not join, and is on no host.
    pub is_absent: bool,
    /// Busy processors may be all that made its host slow.
    pub is_unsure: bool,
    pub report: Option<Report>,
}

/// The ranks that have reported, with their reports.
pub fn reports(witnesses: &[Witness]) -> impl Iterator<Item = (u32, &Report)> {
    (0..).zip(witnesses).filter_map(|(rank, witness)| Some((rank, witness.report.as_ref()?)))
}

pub struct Host {
    /// Its name, and its address too if another host has that name.
    pub label: String,
    /// Whichever of the two tells it from the others.
    pub short: String,
    pub ranks: RankSet,
}

pub struct Hosts {
    /// In order of their lowest ranks.
    pub all: Vec<Host>,
    of_rank: Vec<usize>,
    pub is_sampled: bool,
    /// If so, the others that each has been tested against.
    partners: Vec<BTreeSet<usize>>,
}

impl Hosts {
    pub fn new(witnesses: &[Witness]) -> Hosts {
        let (mut indexes, mut namesakes) = (HashMap::new(), HashMap::<&str, usize>::new());
        let (mut members, mut of_rank) = (Vec::<RankSet>::new(), Vec::new());
        for (rank, Witness { host, network, is_absent, .. }) in witnesses.iter().enumerate() {
            if *is_absent {
                of_rank.push(0);
                continue;
            }
            let index = *indexes.entry((host, network)).or_insert_with(|| {
                *namesakes.entry(host).or_default() += 1;
                members.push(RankSet::new());
                members.len() - 1
            });
            members[index].insert(Rank(rank as u32));
            of_rank.push(index);
        }
        let host = |ranks: RankSet| {
            let name = &witnesses[ranks.iter().next().unwrap_or_default().index()].host;
            let address = ranks.iter().find_map(|rank| witnesses[rank.index()].address.as_ref());
            match address.filter(|_| namesakes[name.as_str()] > 1) {
                Some(address) => Host { label: format!("{name} at {address}"), short: address.clone(), ranks },
                None => Host { label: name.clone(), short: name.clone(), ranks },
            }
        };
        let (mut partners, mut is_sampled) = (vec![BTreeSet::new(); members.len()], false);
        for (near, sample) in
            of_rank.iter().zip(witnesses).filter_map(|(&at, it)| Some((at, it.report.as_ref()?.sample.as_ref()?)))
        {
            is_sampled = true;
            for far in sample.iter().map(|&peer| of_rank[peer as usize]).filter(|&far| far != near) {
                partners[near].insert(far);
                partners[far].insert(near);
            }
        }
        Hosts { all: members.into_iter().map(host).collect(), of_rank, is_sampled, partners }
    }

    /// How many others `host` has been tested against.
    pub fn tested(&self, host: usize) -> usize {
        if self.is_sampled { self.partners[host].len() } else { self.all.len() - 1 }
    }

    pub fn met(&self, a: usize, b: usize) -> bool {
        !self.is_sampled || self.partners[a].contains(&b)
    }

    /// The rank that is timed for `host`.
    pub fn first(&self, host: usize) -> Rank {
        self.all[host].ranks.iter().next().unwrap_or_default()
    }

    /// How many ranks came.
    pub fn ranks(&self) -> usize {
        self.all.iter().map(|host| host.ranks.len()).sum()
    }

    pub fn of(&self, rank: u32) -> usize {
        self.of_rank[rank as usize]
    }

    /// `host b (ranks 4-7)`.
    pub fn name(&self, host: usize) -> String {
        format!("host {} ({})", self.all[host].label, screen::ranks(&self.all[host].ranks))
    }

    /// Ranks of one host: as the host if they are all of its ranks.
    pub fn name_ranks(&self, ranks: &RankSet) -> String {
        let host = self.of(ranks.iter().next().unwrap_or_default().0);
        if ranks.len() > 1 && *ranks == self.all[host].ranks {
            self.name(host)
        } else {
            format!("{} (host {})", screen::ranks(ranks), self.all[host].label)
        }
    }
}

/// A host's index, and a device's name.
pub type Interface<'a> = (usize, &'a str);

/// Every verified link, with the interface that received and the one that sent.
pub fn links<'a>(
    witnesses: &'a [Witness],
    hosts: &Hosts,
) -> impl Iterator<Item = (Interface<'a>, Interface<'a>, &'a Link)> {
    reports(witnesses).flat_map(move |(rank, report)| {
        report.links.iter().map(move |link| {
            ((hosts.of(rank), report.device(link.device)), (hosts.of(link.peer), report.device(link.peer_device)), link)
        })
    })
}

/// For each host, the devices over which a message has come from another host, or in a job on one from anyone.
pub fn working_devices<'a>(witnesses: &'a [Witness], hosts: &Hosts) -> Vec<BTreeSet<&'a str>> {
    let mut working = vec![BTreeSet::new(); hosts.all.len()];
    for (near, _, _) in links(witnesses, hosts).filter(|(near, far, _)| near.0 != far.0 || hosts.all.len() == 1) {
        working[near.0].insert(near.1);
    }
    working
}

/// What accounts for a set of bad links.
#[derive(Debug, PartialEq, Eq)]
pub enum Cause<N> {
    /// The links from this node to these.
    Node(N, Vec<N>),
    /// A link whose ends are equally suspect.
    Link(N, N),
    /// Every link among these.
    All(Vec<N>),
}

/// Accounts for `links`, whose ends have `possible` links in all, by as few causes as it can.
pub fn explain<N: Ord + Clone>(
    links: impl IntoIterator<Item = (N, N)>,
    possible: impl Fn(&N) -> usize,
) -> Vec<Cause<N>> {
    let mut bad = BTreeMap::<N, BTreeSet<N>>::new();
    for (a, b) in links {
        bad.entry(a.clone()).or_default().insert(b.clone());
        bad.entry(b).or_default().insert(a);
    }
    if bad.len() > 2 && bad.iter().all(|(node, others)| others.len() >= possible(node)) {
        return vec![Cause::All(bad.into_keys().collect())];
    }
    let mut causes = Vec::new();
    let stands_out = |(node, others): &(&N, &BTreeSet<N>)| others.len() >= 2 && others.len() * 2 >= possible(node);
    while let Some((node, _)) = bad.iter().rev().filter(stands_out).max_by_key(|(_, others)| others.len()) {
        let node = node.clone();
        let others = bad.remove(&node).unwrap_or_default();
        for other in &others {
            bad.entry(other.clone()).or_default().remove(&node);
        }
        causes.push(Cause::Node(node, others.into_iter().collect()));
    }
    for (a, others) in bad {
        causes.extend(others.into_iter().filter(|b| a <= *b).map(|b| Cause::Link(a.clone(), b)));
    }
    causes
}
