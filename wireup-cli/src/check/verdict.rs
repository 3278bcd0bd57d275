//! Turns the ranks' reports into a few findings. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wireup_group::{Error, ErrorKind, Phase, Rank, RankSet};

use super::gaps::Gaps;
use super::gate::Gate;
use super::hosts::{Cause, Hosts, Interface, Witness, explain, reports};
use super::report::{BadPeer, BadRail, Report, Trouble};
use crate::screen::{self, count};

/// The most findings of one kind that are spelled out.
pub const SHOWN: usize = 8;

/// Why `check` fails.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    trouble: Option<Trouble>,
    findings: Vec<String>,
    blamed: BTreeSet<u32>,
}

impl Failure {
    pub fn error(&self) -> Error {
        let kind = match self.trouble {
            Some(Trouble::Damaged) => ErrorKind::Protocol,
            Some(Trouble::Dead) => ErrorKind::PeerFailed,
            Some(Trouble::NoPath) => ErrorKind::Unreachable,
            Some(Trouble::Left) => ErrorKind::PeerLeft,
            None => ErrorKind::TimedOut,
        };
        let blamed: RankSet = self.blamed.iter().copied().map(Rank).collect();
        Error::new(kind, Phase::Connect, self.findings.join("; ")).blaming(blamed)
    }
}

pub struct Verdict {
    /// Its findings are cut short, since it travels to every rank.
    pub failure: Option<Failure>,
    /// All of them.
    pub failures: Vec<String>,
    /// The hosts that the warnings single out.
    pub suspects: BTreeSet<usize>,
    /// Rails that do not work, though their pairs have other paths.
    pub warnings: Vec<String>,
    /// NICs that some hosts simply lack.
    pub notes: Vec<String>,
}

struct Judge<'a> {
    witnesses: &'a [Witness],
    hosts: &'a Hosts,
    failure: Failure,
}

pub fn judge(witnesses: &[Witness], hosts: &Hosts, gate: Gate) -> Verdict {
    let failure = Failure { trouble: None, findings: Vec::new(), blamed: BTreeSet::new() };
    let mut judge = Judge { witnesses, hosts, failure };
    let lost = judge.lost_ranks();
    let broken = judge.broken_pairs(&lost);
    let (mut warnings, mut suspects) = (Vec::new(), BTreeSet::new());
    let gaps = Gaps::find(witnesses, hosts);
    for (finding, ranks) in gaps.findings.into_iter().chain(judge.bad_rails(&lost, &broken, &gaps.down)) {
        let at_fault: BTreeSet<usize> = ranks.iter().map(|rank| hosts.of(rank.0)).collect();
        suspects.extend(at_fault.first().filter(|_| at_fault.len() == 1));
        if gate.strict { judge.fail(Some(Trouble::NoPath), finding, &ranks) } else { warnings.push(finding) }
    }
    judge.unfinished();
    for (finding, at_fault) in gate.findings(witnesses, hosts) {
        let ranks: RankSet = at_fault.iter().flat_map(|&host| hosts.all[host].ranks.iter()).collect();
        judge.fail((!ranks.is_empty()).then_some(Trouble::NoPath), finding, &ranks);
    }
    let (mut failure, notes) = (judge.failure, gaps.notes);
    let failures = failure.findings.clone();
    shorten(&mut failure.findings);
    Verdict { failure: Some(failure).filter(|_| !failures.is_empty()), failures, suspects, warnings, notes }
}

pub fn shorten(findings: &mut Vec<String>) {
    if findings.len() > SHOWN + 1 {
        let more = findings.drain(SHOWN..).count();
        findings.push(format!("and {more} more"));
    }
}

impl<'a> Judge<'a> {
    fn complaints(&self) -> impl Iterator<Item = (u32, &'a BadPeer)> + use<'a> {
        reports(self.witnesses).flat_map(|(rank, report)| report.bad_peers.iter().map(move |bad| (rank, bad)))
    }

    fn fail(&mut self, trouble: Option<Trouble>, finding: String, blamed: &RankSet) {
        self.failure.trouble = self.failure.trouble.or(trouble);
        self.failure.findings.push(finding);
        self.failure.blamed.extend(blamed.iter().map(|rank| rank.0));
    }

    /// Ranks that others complain of and that have not spoken for themselves, host by host.
    fn lost_ranks(&mut self) -> RankSet {
        let mut worst = BTreeMap::<u32, &BadPeer>::new();
        for (_, bad) in self.complaints().filter(|(_, bad)| self.witnesses[bad.peer as usize].report.is_none()) {
            let known = worst.entry(bad.peer).or_insert(bad);
            if bad.trouble < known.trouble {
                *known = bad;
            }
        }
        let mut groups = BTreeMap::<(Trouble, usize), (RankSet, &str)>::new();
        for bad in worst.values() {
            let group = groups.entry((bad.trouble, self.hosts.of(bad.peer))).or_insert((RankSet::new(), &bad.reason));
            group.0.insert(Rank(bad.peer));
        }
        for ((trouble, _), (ranks, reason)) in groups {
            let who = self.hosts.name_ranks(&ranks);
            match trouble {
                Trouble::NoPath if reason.starts_with(&format!("rank {ranks} (")) => {
                    self.fail(Some(trouble), reason.to_owned(), &ranks)
                }
                Trouble::Dead if ranks.len() == 1 => self.fail(Some(trouble), reason.to_owned(), &ranks),
                Trouble::Dead | Trouble::Damaged => self.fail(Some(trouble), format!("{who} failed: {reason}"), &ranks),
                Trouble::NoPath => self.fail(Some(trouble), format!("{who} cannot be reached: {reason}"), &ranks),
                // It was only waiting for the cause, and its deadline came first.
                Trouble::Left => {}
            }
        }
        worst.into_keys().map(Rank).collect()
    }

    /// Pairs of live ranks that cannot work together, put down to a rank or a host where one stands out.
    fn broken_pairs(&mut self, lost: &RankSet) -> BTreeSet<(u32, u32)> {
        let mut pairs = BTreeMap::<(u32, u32), &BadPeer>::new();
        for (rank, bad) in self.complaints() {
            if bad.trouble != Trouble::Left && !lost.contains(Rank(bad.peer)) {
                let known = pairs.entry(ordered(rank, bad.peer)).or_insert(bad);
                if bad.trouble < known.trouble {
                    *known = bad;
                }
            }
        }
        // On one host only ranks can be told apart. Otherwise a finding names the ranks at each host that it is about.
        let is_local = self.hosts.all.len() == 1;
        let node = |rank: u32| if is_local { rank as usize } else { self.hosts.of(rank) };
        let (hosts, witnesses, noun) = (self.hosts, self.witnesses, if is_local { "rank" } else { "host" });
        let tested = |&node: &usize| match witnesses[node].report.as_ref().and_then(|report| report.sample.as_ref()) {
            _ if !is_local => hosts.tested(node),
            sample => sample.map_or(hosts.ranks() - 1, Vec::len),
        };
        let mut ends = BTreeMap::<(usize, usize), (RankSet, &BadPeer)>::new();
        for (&(a, b), &bad) in &pairs {
            for (near, far) in [(a, b), (b, a)] {
                ends.entry((node(near), node(far))).or_insert((RankSet::new(), bad)).0.insert(Rank(near));
            }
        }
        for cause in explain(ends.keys().copied(), tested) {
            let mut blamed = RankSet::new();
            let mut blame = |near: usize, far: usize| {
                blamed.merge(&ends[&(near, far)].0);
                ends[&(near, far)].1
            };
            let (between, bad) = match cause {
                Cause::Node(near, mut far) => {
                    // A rank that reaches nobody does not reach those beside it either, which is no fault of theirs.
                    far.retain(|&far| far != near);
                    let bad = far.iter().rev().map(|&far| blame(near, far)).last();
                    let others = share(hosts, far.len(), tested(&near), noun);
                    (format!("{} and {others}", self.hosts.name_ranks(&blamed)), bad)
                }
                Cause::Link(a, b) => {
                    let bad = [blame(a, b), blame(b, a)][0];
                    let [a, b] = [(a, b), (b, a)].map(|end| self.hosts.name_ranks(&ends[&end].0));
                    (if a == b { a } else { format!("{a} and {b}") }, Some(bad))
                }
                Cause::All(_) => (format!("any two {noun}s"), ends.keys().map(|&(a, b)| blame(a, b)).last()),
            };
            if let Some(bad) = bad {
                let what = if bad.trouble == Trouble::Damaged { "data is damaged" } else { "no path" };
                let trouble = if bad.trouble == Trouble::Damaged { bad.trouble } else { Trouble::NoPath };
                self.fail(Some(trouble), format!("{what} between {between}: {}", bad.reason), &blamed);
            }
        }
        pairs.into_keys().collect()
    }

    /// Unusable rails of pairs that have another path, put down to an interface where one stands out. Those of
    /// the interfaces that are `down` need no more words.
    fn bad_rails(
        &self,
        lost: &RankSet,
        broken: &BTreeSet<(u32, u32)>,
        down: &BTreeSet<Interface<'_>>,
    ) -> Vec<(String, RankSet)> {
        let mut links = BTreeMap::<(Interface<'_>, Interface<'_>), &BadRail>::new();
        for (rank, report) in reports(self.witnesses) {
            for bad in &report.bad_rails {
                if !lost.contains(Rank(bad.peer)) && !broken.contains(&ordered(rank, bad.peer)) {
                    let (near, far) = (self.hosts.of(rank), self.hosts.of(bad.peer));
                    let (near, far) = ((near, &*bad.device), (far, &*bad.peer_device));
                    if !down.contains(&near) && !down.contains(&far) {
                        links.entry((near, far)).or_insert(bad);
                    }
                }
            }
        }
        let likelier = self.cut_off_from_a_good_host(broken);
        let finding = |cause: Cause<Interface<'_>>| {
            let cause = match cause {
                Cause::Link(a, b) if likelier.contains(&a.0) && !likelier.contains(&b.0) => Cause::Node(a, vec![b]),
                Cause::Link(a, b) if likelier.contains(&b.0) && !likelier.contains(&a.0) => Cause::Node(b, vec![a]),
                cause => cause,
            };
            let (a, b) = example(&cause, |a, b| links.contains_key(&(a, b)));
            let bad = links.get(&(b, a)).or(links.get(&(a, b)));
            let why = bad.map(|bad| format!(" (to {}): {}", bad.peer_address, bad.problem)).unwrap_or_default();
            (format!("{}{why}", describe(self.hosts, &cause, "unusable")), suspects(self.hosts, &cause))
        };
        explain(links.keys().copied(), |&(host, _)| self.hosts.tested(host)).into_iter().map(finding).collect()
    }

    /// The hosts with no path to one that reaches all others. Each of their interfaces has failed there, and so is the
    /// likelier end of a further bad link.
    fn cut_off_from_a_good_host(&self, broken: &BTreeSet<(u32, u32)>) -> BTreeSet<usize> {
        let mut lacks = BTreeMap::<usize, BTreeSet<usize>>::new();
        for (a, b) in broken.iter().map(|&(a, b)| (self.hosts.of(a), self.hosts.of(b))).filter(|(a, b)| a != b) {
            lacks.entry(a).or_default().insert(b);
            lacks.entry(b).or_default().insert(a);
        }
        lacks.into_values().filter(|hosts| hosts.len() == 1).flatten().collect()
    }

    /// Ranks that ran out of time. While anything else is wrong, that is probably what they were waiting for.
    fn unfinished(&mut self) {
        if !self.failure.findings.is_empty() {
            return;
        }
        let mut absent = BTreeMap::<usize, RankSet>::new();
        for (rank, _) in (0..).zip(self.witnesses).filter(|(_, witness)| witness.report.is_none() && !witness.is_absent)
        {
            absent.entry(self.hosts.of(rank)).or_default().insert(Rank(rank));
        }
        for ranks in absent.values() {
            self.fail(None, format!("{} did not report by the deadline", self.hosts.name_ranks(ranks)), ranks);
        }
        let is_short = |report: &Report| report.untested > 0 || !report.bad_peers.is_empty();
        let short: RankSet =
            reports(self.witnesses).filter(|(_, report)| is_short(report)).map(|(rank, _)| Rank(rank)).collect();
        if absent.is_empty() && !short.is_empty() {
            let finding = format!("time ran out before {} had tested every link", screen::ranks(&short));
            self.fail(None, format!("{finding}; raise WIREUP_TIMEOUT"), &RankSet::new());
        }
    }
}

/// `rail1 of host b (ranks 4-7) is slow to all 7 other hosts`, for the `state` slow.
pub fn describe(hosts: &Hosts, cause: &Cause<Interface<'_>>, state: &str) -> String {
    let name = |&(host, device): &Interface<'_>| format!("{device} of {}", hosts.name(host));
    match cause {
        Cause::Node(near, far) => {
            let far: BTreeSet<usize> = far.iter().map(|(host, _)| *host).collect();
            format!("{} is {state} to {}", name(near), share(hosts, far.len(), hosts.tested(near.0), "host"))
        }
        Cause::Link(a, b) => format!("the link between {} and {} is {state}", name(a), name(b)),
        Cause::All(all) => {
            let devices: BTreeSet<&str> = all.iter().map(|(_, device)| *device).collect();
            let devices: Vec<&str> = devices.into_iter().take(SHOWN).collect();
            format!("{} is {state} between all hosts", devices.join(", "))
        }
    }
}

/// One of the links that `cause` accounts for. `is_link` says whether one was seen in that direction.
pub fn example<N: Copy>(cause: &Cause<N>, is_link: impl Fn(N, N) -> bool) -> (N, N) {
    match cause {
        Cause::Node(near, far) => (*near, far[0]),
        Cause::Link(a, b) => (*a, *b),
        Cause::All(all) => {
            (all[0], *all.iter().find(|&&b| is_link(all[0], b) || is_link(b, all[0])).unwrap_or(&all[1]))
        }
    }
}

fn suspects(hosts: &Hosts, cause: &Cause<Interface<'_>>) -> RankSet {
    let interfaces = match cause {
        Cause::Node(near, _) => &[*near][..],
        Cause::Link(a, b) => &[*a, *b],
        Cause::All(all) => all,
    };
    interfaces.iter().flat_map(|&(host, _)| hosts.all[host].ranks.iter()).collect()
}

/// `all 7 other hosts`, `3 of the 7 other hosts`.
fn share(hosts: &Hosts, some: usize, all: usize, noun: &str) -> String {
    let noun = format!("{} {noun}", if hosts.is_sampled { "sampled" } else { "other" });
    let others = count(all, &noun);
    match all {
        _ if some < all => format!("{some} of the {others}"),
        2 => format!("both {noun}s"),
        _ => format!("all {others}"),
    }
}

fn ordered(a: u32, b: u32) -> (u32, u32) {
    (a.min(b), a.max(b))
}
