//! What a rank can tell is odd about the root's address, for the first warning and the error of a join that stalls.

use std::net::{IpAddr, SocketAddr};

use wireup_core::Rank;
use wireup_job::{RootDoubt, RootRole};
use wireup_launch::internal::{RootAddress, Settings};
use wireup_os::host;
use wireup_os::interfaces::{self, Address};

/// The most addresses of this host that a doubt lists.
const SHOWN_ADDRESSES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Doubter {
    is_root: bool,
    /// Whether rank 0 listens at the very address that it was given.
    is_bound: bool,
    /// Whether the launcher says that all ranks are on this host, where loopback is right.
    is_one_host: bool,
}

impl Doubter {
    pub(crate) fn new(settings: &Settings, rank: Option<Rank>, role: RootRole) -> Doubter {
        let is_one_host = settings.local_size.is_some() && settings.local_size == settings.size;
        Doubter { is_root: rank == Some(Rank::ROOT), is_bound: role != RootRole::BoundElsewhere, is_one_host }
    }

    /// The doubt about `root`, which stands for the addresses `found`.
    pub(crate) fn doubt(self, root: &RootAddress, found: &[SocketAddr]) -> Option<RootDoubt> {
        let ips: Vec<IpAddr> = found.iter().map(|address| address.ip().to_canonical()).collect();
        if ips.is_empty() || self.is_one_host && ips.iter().all(IpAddr::is_loopback) {
            return None;
        }
        let remedy = "in a job on several hosts, give every rank an address of rank 0's host that the others can reach";
        let (name, here) = (&root.host, host::name);
        let text = match (self.is_root, root.is_loopback(), ips.iter().all(IpAddr::is_loopback)) {
            (true, true, _) => {
                format!("rank 0 listens on loopback alone, so ranks of this host only can join: {remedy}")
            }
            (false, true, _) => format!("{name} is loopback, which leads to this host only ({}): {remedy}", here()),
            // Rank 0 listens everywhere for a name, whatever that means on its own host.
            (true, false, true) => return None,
            (false, false, true) => {
                let text = format!("on {}, {name} stands for {}, which is loopback: {remedy}", here(), ips[0]);
                return Some(RootDoubt::Astray(text));
            }
            (true, false, false) if !self.is_bound => return elsewhere(name, &ips).map(RootDoubt::Astray),
            (true, false, false) => cut_off(&ips)?,
            (false, false, false) => return None,
        };
        Some(RootDoubt::Confined(text))
    }
}

/// Says so if every interface that has one of `ips` is down or unplugged.
fn cut_off(ips: &[IpAddr]) -> Option<String> {
    let mut holders = interfaces::list().ok()?;
    holders.retain(|address| ips.contains(&address.ip));
    let Address { name, ip, .. } = holders.first().filter(|_| !holders.iter().any(Address::has_carrier))?;
    let state = if holders[0].is_up() { "had no carrier" } else { "was down" };
    Some(format!("when rank 0 started, its interface {name}, which has {ip}, {state}"))
}

/// Says so if none of `ips` is this host's.
fn elsewhere(name: &str, ips: &[IpAddr]) -> Option<String> {
    let own: Vec<IpAddr> = interfaces::list().ok()?.iter().map(|address| address.ip).collect();
    if ips.iter().any(|ip| own.contains(ip)) {
        return None;
    }
    let shown = own.iter().filter(|&&ip| !ip.is_loopback() && !interfaces::is_link_local(ip)).take(SHOWN_ADDRESSES);
    let has = shown.map(IpAddr::to_string).reduce(|all, next| format!("{all}, {next}")).unwrap_or("none".into());
    let root = if name.parse() == Ok(ips[0]) { name.to_owned() } else { format!("{name} ({})", ips[0]) };
    Some(format!(
        "{root} is not an address of rank 0's host ({}, which has {has}), and nobody has come by it: run rank 0 on the \
         host that has that address, or give every rank this host's",
        host::process().host
    ))
}
