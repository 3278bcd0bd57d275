//! Brings the reports to rank 0 and its orders back, over the links that were tested: a collective would stall on a
//! broken one, and a link from each rank to rank 0 would be too many.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use wireup_group::{Error, ErrorKind, Group, Phase, Rank, RankSet};

use super::gate::Gate;
use super::hosts::{Hosts, Witness};
use super::nics::peer_ip;
use super::probe::Findings;
use super::report::{Report, Trouble};
use super::session::{Filed, Note, Order, Session};
use super::verdict;

/// How long rank 0 waits, once all others have reported, for those that someone has no path to, and whose reports may
/// come another way.
const RELAY_WAIT: Duration = Duration::from_secs(5);

/// On rank 0: waits for the report of each of `ranks` that can send one, for at most `share` of the time that is left.
pub fn collect(session: &mut Session<'_>, findings: &Findings, mut ranks: RankSet, share: f64) {
    let (group, round, mut shown) = (session.group, session.round, Instant::now());
    ranks.remove(Rank::ROOT);
    let mut accused: BTreeMap<u32, Trouble> = findings.bad_peers.values().map(|bad| (bad.peer, bad.trouble)).collect();
    let has_come = |session: &Session<'_>, rank: u32| session.reports.get(&rank).is_some_and(|it| it.round >= round);
    // A report can bring the deadline forward, and some of the time must be left for the answer.
    let (start, deadline) = (Instant::now(), session.deadline);
    let is_late =
        |session: &Session<'_>| start.elapsed() > session.deadline.saturating_duration_since(start).mul_f64(share);
    let mut awaited = ranks.iter().peekable();
    session.wait(deadline, |session| {
        for from in std::mem::take(&mut session.fresh) {
            accused.extend(session.reports[&from].report.bad_peers.iter().map(|bad| (bad.peer, bad.trouble)));
        }
        if shown.elapsed() > Duration::from_millis(100) {
            shown = Instant::now();
            let missing = ranks.iter().filter(|rank| !has_come(session, rank.0));
            session.progress.set(|| format!("gathering reports, waiting for {}", missing.collect::<RankSet>()));
        }
        // Whoever is asked again has been heard before.
        let is_excused = |rank: Rank| round == 0 && accused.contains_key(&rank.0) || group.peer_error(rank).is_some();
        while awaited.next_if(|&rank| has_come(session, rank.0) || is_excused(rank)).is_some() {}
        (awaited.peek().is_none() || is_late(session)).then_some(())
    });
    accused
        .retain(|&rank, trouble| ranks.contains(Rank(rank)) && matches!(trouble, Trouble::NoPath | Trouble::Damaged));
    session.wait(session.after(0.5).min(Instant::now() + RELAY_WAIT), |session| {
        accused.keys().all(|&rank| has_come(session, rank)).then_some(())
    });
}

/// What this rank knows of each rank, `own` being its report. Only rank 0 has the others'.
pub fn witnesses(session: &Session<'_>, own: Report) -> Vec<Witness> {
    let (group, is_root) = (session.group, session.group.rank() == Rank::ROOT);
    let witness = |rank: Rank| {
        let report = session.reports.get(&rank.0).filter(|_| is_root).map(|filed| filed.report.clone());
        let (host, network) = group.placement(rank);
        Witness {
            host: host.unwrap_or_default(),
            network,
            address: address_of(group, rank).or_else(|| report.as_ref()?.address.clone()),
            is_absent: session.absent.contains(rank),
            is_unsure: false,
            report,
        }
    };
    let mut all: Vec<_> = (0..group.size()).map(Rank).map(witness).collect();
    all[group.rank().index()].report = Some(own);
    all
}

pub fn address_of(group: &Group, rank: Rank) -> Option<String> {
    let addresses: Vec<IpAddr> = if rank == group.rank() {
        group.addresses().iter().map(SocketAddr::ip).collect()
    } else {
        group.rails(rank).iter().filter_map(peer_ip).collect()
    };
    let is_telling = |ip: &IpAddr| !ip.is_loopback() && !ip.is_unspecified();
    addresses.into_iter().filter(is_telling).min().map(|ip| ip.to_string())
}

/// How another rank's reports, and those that it has been handed, get nearer to rank 0.
#[derive(Default)]
pub struct Uplink {
    via: Option<Rank>,
    /// Peers that have gone, or have sent this rank's report back to it.
    dead_ends: BTreeSet<Rank>,
}

impl Uplink {
    /// Sends `report`, and waits for what rank 0 has to say to this rank. `None` means that nothing came.
    pub fn submit(&mut self, session: &mut Session<'_>, findings: &Findings, report: Report) -> Option<Order> {
        let (group, me) = (session.group, session.group.rank());
        session.reports.insert(me.0, Filed { round: session.round, report });
        session.fresh.push(me.0);
        session
            .wait(session.deadline, |session| {
                if let Some(order) = session.orders.pop_front() {
                    return Some(Some(order));
                }
                // One that has only left may have given its verdict to a relay.
                let is_gone = |rank| group.peer_error(rank).is_some();
                let root_is_dead =
                    group.peer_error(Rank::ROOT).is_some_and(|error| error.kind() == ErrorKind::PeerFailed);
                if root_is_dead || self.via.is_some_and(is_gone) && is_gone(Rank::ROOT) {
                    return Some(None);
                }
                let has_come_back = std::mem::take(&mut session.own_report_is_back);
                if self.via.is_none_or(|via| has_come_back && via != Rank::ROOT || is_gone(via)) {
                    self.dead_ends.extend(self.via);
                    let is_sound =
                        |&peer: &Rank| findings.is_sound(peer) && !self.dead_ends.contains(&peer) && !is_gone(peer);
                    let nearest = session.peers().filter(is_sound).min_by_key(|&peer| (session.distance(peer), peer));
                    self.via = nearest.or(Some(Rank::ROOT));
                    session.fresh = session.reports.keys().copied().collect();
                }
                let patience = session.earliest_deadline.saturating_duration_since(Instant::now());
                for from in std::mem::take(&mut session.fresh) {
                    let filed = session.reports[&from].clone();
                    session.tell(self.via.unwrap_or(Rank::ROOT), &Note::Report { from, patience, filed });
                }
                None
            })
            .flatten()
            .or_else(|| {
                session.serve();
                session.orders.pop_back()
            })
    }
}

/// Without a verdict, a rank can only say what it saw itself. Not to have heard from a rank proves nothing.
pub fn own_verdict(session: &Session<'_>, own: Report) -> Error {
    if own.bad_peers.iter().any(|bad| bad.trouble != Trouble::Left) {
        let witnesses = witnesses(session, own);
        if let Some(failure) = verdict::judge(&witnesses, &Hosts::new(&witnesses), Gate::default()).failure {
            return failure.error();
        }
    }
    if let Some(death) = session.group.peer_error(Rank::ROOT).filter(|error| error.kind() == ErrorKind::PeerFailed) {
        return death;
    }
    let host = session.group.member(Rank::ROOT).map(|member| member.host).unwrap_or_default();
    let silence = format!("no verdict came from rank 0 (host {host}) by the deadline; its output may say why");
    Error::new(ErrorKind::TimedOut, Phase::Transfer, silence)
}
