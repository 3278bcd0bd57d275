//! Sorts ranks into hosts, and finds the few that explain many bad links.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use wireup_group::{Rank, RankSet};

use super::report::Report;
use crate::screen;

/// All that rank 0 knows of one rank.
#[derive(Clone, Debug, Default)]
pub struct Witness {
    pub host: String,
    /// An IP address of its host, if rank 0 has seen one.
    pub address: Option<String>,
    pub report: Option<Report>,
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
}

impl Hosts {
    pub fn new(witnesses: &[Witness]) -> Hosts {
        // A rank that sent no report is on the network of another with its name and address, or else of its own.
        let mut networks = HashMap::new();
        for witness in witnesses {
            if let Some(report) = &witness.report {
                networks.entry((&witness.host, &witness.address)).or_insert(report.network);
            }
        }
        let (mut indexes, mut namesakes) = (HashMap::new(), HashMap::<&str, usize>::new());
        let (mut members, mut of_rank) = (Vec::<RankSet>::new(), Vec::new());
        for (rank, Witness { host, address, report }) in witnesses.iter().enumerate() {
            let network = report.as_ref().map(|report| report.network).or(networks.get(&(host, address)).copied());
            let index = *indexes.entry((host, network.ok_or(address))).or_insert_with(|| {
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
        Hosts { all: members.into_iter().map(host).collect(), of_rank }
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

/// Accounts for `links`, each of whose ends has `possible` links in all, by as few causes as it can.
pub fn explain<N: Ord + Clone>(links: impl IntoIterator<Item = (N, N)>, possible: usize) -> Vec<Cause<N>> {
    let mut bad = BTreeMap::<N, BTreeSet<N>>::new();
    for (a, b) in links {
        bad.entry(a.clone()).or_default().insert(b.clone());
        bad.entry(b).or_default().insert(a);
    }
    if bad.len() > 2 && bad.values().all(|others| others.len() >= possible) {
        return vec![Cause::All(bad.into_keys().collect())];
    }
    let mut causes = Vec::new();
    while let Some((node, others)) = bad.iter().rev().max_by_key(|(_, others)| others.len())
        && others.len() >= 2
        && others.len() * 2 >= possible
    {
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
