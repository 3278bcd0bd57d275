//! Compares the hosts' NICs, to find the rails that were never tried because one end is out. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use wireup_group::RankSet;
use wireup_os::interfaces::same_subnet;

use super::hosts::{Hosts, Witness, reports};
use super::report::{Nic, NicState};
use crate::screen::count;

/// How many other hosts each is compared with, at most.
const COMPARED_HOSTS: usize = 32;

/// Where hosts fall short of the others.
#[derive(Default)]
pub struct Gaps<'a> {
    /// NICs that do not work where the other hosts' do, each with the ranks of its host.
    pub findings: Vec<(String, RankSet)>,
    /// Those NICs, by host and name.
    pub down: BTreeSet<(usize, &'a str)>,
    /// NICs that are not there at all.
    pub notes: Vec<String>,
}

/// What the ranks of one host have said.
#[derive(Default)]
struct Kit<'a> {
    nics: BTreeMap<&'a str, &'a Nic>,
    /// Those over which a message has been verified, to or from another host.
    proven: BTreeSet<&'a str>,
    /// Those at an end of a rail that someone has complained of.
    accused: BTreeSet<&'a str>,
}

impl<'a> Kit<'a> {
    /// Those that are up and set up. In a job of two hosts, one whose partner is out can be no more than that.
    fn usable(&self) -> impl Iterator<Item = &'a Nic> {
        let is_set_up = |nic: &Nic| !nic.subnets.is_empty() || self.proven.contains(&*nic.name) || self.is_rdma();
        self.nics.values().copied().filter(move |nic| nic.state == NicState::Up && is_set_up(nic))
    }

    fn is_rdma(&self) -> bool {
        self.nics.values().all(|nic| nic.subnets.is_empty())
    }

    fn serves_subnet_of(&self, nic: &Nic) -> bool {
        self.usable().any(|own| share_subnet(own, nic))
    }
}

fn share_subnet(a: &Nic, b: &Nic) -> bool {
    a.subnets.iter().any(|&(x, p)| b.subnets.iter().any(|&(y, q)| x != y && same_subnet(x, y, p.min(q))))
}

fn kits<'a>(witnesses: &'a [Witness], hosts: &Hosts) -> Vec<Kit<'a>> {
    let mut kits: Vec<Kit<'_>> = hosts.all.iter().map(|_| Kit::default()).collect();
    for (rank, report) in reports(witnesses) {
        let host = hosts.of(rank);
        for nic in &report.nics {
            let known = kits[host].nics.entry(&nic.name).or_insert(nic);
            if nic.state < known.state {
                *known = nic;
            }
        }
        for link in report.links.iter().filter(|link| hosts.of(link.peer) != host) {
            kits[host].proven.insert(report.device(link.device));
        }
        for bad in &report.bad_rails {
            kits[host].accused.insert(&bad.device);
            kits[hosts.of(bad.peer)].accused.insert(&bad.peer_device);
        }
    }
    kits
}

impl<'a> Gaps<'a> {
    pub fn find(witnesses: &'a [Witness], hosts: &Hosts) -> Gaps<'a> {
        let (kits, mut gaps) = (kits(witnesses, hosts), Gaps::default());
        let heard: Vec<usize> = (0..kits.len()).filter(|&host| !kits[host].nics.is_empty()).collect();
        for &host in &heard {
            let others = heard.iter().filter(|&&other| other != host).step_by(heard.len().div_ceil(COMPARED_HOSTS));
            let (kit, others) = (&kits[host], others.map(|&other| &kits[other]).collect::<Vec<_>>());
            let found = out_of_order(kit, &others);
            for &(nic, state) in &found {
                let address = nic
                    .subnets
                    .first()
                    .map(|(ip, prefix)| format!("; its address is {ip}/{prefix}"))
                    .unwrap_or_default();
                let text = format!("{} of {} {state}, where other hosts' work{address}", nic.name, hosts.name(host));
                gaps.findings.push((text, hosts.all[host].ranks.clone()));
                gaps.down.insert((host, &nic.name));
            }
            if let Some(lack) = lack(kit, &others).filter(|_| found.is_empty()) {
                gaps.notes.push(format!("{} {lack}", hosts.name(host)));
            }
        }
        gaps
    }
}

/// Whether `holds` for half of `others`, or more. One odd host, such as a head node, sets no standard.
fn is_usual(others: &[&Kit<'_>], holds: impl Fn(&Kit<'_>) -> bool) -> bool {
    !others.is_empty() && others.iter().filter(|other| holds(other)).count() * 2 >= others.len()
}

/// The NICs of `kit` whose like works on the `others`, and what is wrong with each.
fn out_of_order<'a>(kit: &Kit<'a>, others: &[&Kit<'_>]) -> Vec<(&'a Nic, &'static str)> {
    let usable = kit.usable().count();
    let (mut found, mut unmatched) = (Vec::new(), Vec::new());
    for &nic in kit.nics.values() {
        let name = &*nic.name;
        let state = match nic.state {
            NicState::Excluded => continue,
            NicState::Down => "is down",
            NicState::NoCarrier => "has no carrier",
            NicState::NoAddress => "has no address",
            NicState::Up => {
                let is_idle = !kit.proven.is_empty() && !kit.proven.contains(name) && !kit.accused.contains(name);
                let is_better = |other: &Kit<'_>| other.proven.contains(name) && other.proven.len() > kit.proven.len();
                if is_idle && is_usual(others, is_better) {
                    found.push((nic, "is up but reaches no other host"));
                }
                continue;
            }
        };
        // A name proves little: on another model of server it may be that of the one port that is cabled.
        let has_more = |other: &Kit<'_>| other.usable().count() > usable;
        let in_subnet =
            |other: &&Kit<'_>| other.serves_subnet_of(nic) && (has_more(other) || !kit.serves_subnet_of(nic));
        let has_namesake = |other: &Kit<'_>| has_more(other) && other.usable().any(|theirs| theirs.name == name);
        let is_out_there = |other: &Kit<'_>| other.nics.get(name).is_some_and(|theirs| theirs.state != NicState::Up);
        if others.iter().any(in_subnet) || is_usual(others, has_namesake) {
            found.push((nic, state));
        } else if !nic.subnets.is_empty() && !is_usual(others, is_out_there) {
            unmatched.push((nic, state));
        }
    }
    // Routed rails may agree in neither subnet nor name. Someone has given this one an address, though.
    for candidate in unmatched {
        if is_usual(others, |other| other.usable().count() > usable + found.len()) {
            found.push(candidate);
        }
    }
    found
}

/// What a host lacks that has fewer NICs than is usual, and not by the choice of its settings.
fn lack(kit: &Kit<'_>, others: &[&Kit<'_>]) -> Option<String> {
    let own = kit.usable().count();
    let richer = others.iter().find(|other| other.usable().count() > own)?;
    let has_like = |nic: &&Nic| kit.nics.values().any(|own| own.name == nic.name || share_subnet(own, nic));
    let names: Vec<_> = richer.usable().filter(|nic| !has_like(nic)).map(|nic| &*nic.name).collect();
    let excluded = kit.nics.values().filter(|nic| nic.state == NicState::Excluded && !nic.subnets.is_empty()).count();
    let (usual, names) = (richer.usable().count(), names.join(", "));
    (!names.is_empty() && is_usual(others, |other| other.usable().count() > own + excluded))
        .then(|| format!("has {}, where other hosts have {usual}: it has none like {names}", count(own, "NIC")))
}
