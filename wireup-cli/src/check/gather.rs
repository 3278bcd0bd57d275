//! Brings the reports to rank 0 and its verdict back, point to point: a collective would stall on one broken link.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use wireup_group::{Error, ErrorKind, Group, Phase, Rank, RankSet};

use super::hosts::{Hosts, Witness};
use super::probe::Findings;
use super::report::{Report, Trouble};
use super::session::{Note, Session};
use super::verdict::{self, Failure};

/// How long rank 0 waits, once all others have reported, for those that it has no path to and whose reports must be
/// relayed.
const RELAY_WAIT: Duration = Duration::from_secs(5);

/// On rank 0: waits for the report of each rank that can send one.
pub fn collect(session: &mut Session<'_>, findings: &Findings) {
    let (group, mut shown) = (session.group, Instant::now());
    let mut awaited = session.peers().filter(|peer| !findings.bad_peers.contains_key(peer)).peekable();
    // A report can bring the deadline forward, and some of the time must be left for the answer.
    let (start, deadline) = (Instant::now(), session.deadline);
    let is_late =
        |session: &Session<'_>| start.elapsed() > session.deadline.saturating_duration_since(start).mul_f64(0.85);
    session.wait(deadline, |session| {
        if shown.elapsed() > Duration::from_millis(100) {
            shown = Instant::now();
            let missing = session.peers().filter(|peer| !session.reports.contains_key(&peer.0));
            session.progress.set(|| format!("gathering reports, waiting for {}", missing.collect::<RankSet>()));
        }
        while awaited
            .next_if(|&peer| session.reports.contains_key(&peer.0) || group.peer_error(peer).is_some())
            .is_some()
        {}
        (awaited.peek().is_none() || is_late(session)).then_some(())
    });
    let cut_off: Vec<u32> =
        findings.bad_peers.values().filter(|bad| bad.trouble == Trouble::NoPath).map(|bad| bad.peer).collect();
    session.wait(session.after(0.5).min(Instant::now() + RELAY_WAIT), |session| {
        cut_off.iter().all(|peer| session.reports.contains_key(peer)).then_some(())
    });
}

/// What this rank knows of each rank, `own` being its report. On rank 0, this takes the others' reports.
pub fn witnesses(session: &mut Session<'_>, own: Report) -> Vec<Witness> {
    let group = session.group;
    let mut all: Vec<_> = (0..group.size())
        .map(|rank| Witness {
            host: group.member(Rank(rank)).map(|member| member.host).unwrap_or_default(),
            address: address_of(group, Rank(rank)),
            report: session.reports.get_mut(&rank).map(|(_, report)| std::mem::take(report)),
        })
        .collect();
    all[group.rank().index()].report = Some(own);
    all
}

fn address_of(group: &Group, rank: Rank) -> Option<String> {
    let addresses: Vec<IpAddr> = if rank == group.rank() {
        group.addresses().iter().map(SocketAddr::ip).collect()
    } else {
        let parse = |text: &str| text.split([' ', '(', ')', ',']).find_map(|word| word.parse::<SocketAddr>().ok());
        group.rails(rank).iter().filter_map(|rail| Some(parse(&rail.peer_address)?.ip())).collect()
    };
    let is_telling = |ip: &IpAddr| !ip.is_loopback() && !ip.is_unspecified();
    addresses.into_iter().filter(is_telling).min().map(|ip| ip.to_string())
}

/// On rank 0: tells every rank the verdict.
pub fn announce(session: &Session<'_>, failure: Option<&Failure>) {
    let via = |peer: Rank| session.reports.get(&peer.0).map_or(peer, |&(via, _)| via);
    // A relay leaves once it has its own verdict, so it is given the others' first.
    let (direct, relayed): (Vec<_>, Vec<_>) = session.peers().partition(|&peer| via(peer) == peer);
    for peer in relayed.into_iter().chain(direct) {
        session.tell(via(peer), &Note::Verdict { to: peer.0, failure: failure.cloned() });
    }
    session.group.flush();
}

/// On another rank: sends `report`, and waits for the verdict. `Err` means that none came.
pub fn submit(session: &mut Session<'_>, findings: &mut Findings, report: Report) -> Result<Option<Failure>, Error> {
    let group = session.group;
    let is_sound = |&peer: &Rank| !findings.links_to(peer).is_empty() && !findings.bad_peers.contains_key(&peer);
    let via = (0..group.size()).map(Rank).find(is_sound).unwrap_or(Rank::ROOT);
    let patience = session.deadline.saturating_duration_since(Instant::now());
    session.tell(via, &Note::Report { from: group.rank().0, patience, report });
    session.wait(session.deadline, |session| {
        // One that has only left may have given its verdict to the relay.
        let root_is_dead = group.peer_error(Rank::ROOT).is_some_and(|error| error.kind() == ErrorKind::PeerFailed);
        (session.verdict.is_some() || root_is_dead || group.peer_error(via).is_some()).then_some(())
    });
    session.serve();
    if let Some(verdict) = session.verdict.take() {
        return Ok(verdict);
    }

    // Without a verdict, this rank can only say what it saw itself. Not to have heard from a rank proves nothing.
    let own = findings.report(session);
    let lost: RankSet =
        own.bad_peers.iter().filter(|bad| bad.trouble != Trouble::Left).map(|bad| Rank(bad.peer)).collect();
    if !lost.is_empty() {
        let witnesses = witnesses(session, own);
        if let Some(failure) = verdict::judge(&witnesses, &Hosts::new(&witnesses), false).failure {
            return Err(failure.error());
        }
    }
    let host = group.member(Rank::ROOT).map(|member| member.host).unwrap_or_default();
    let silence = format!("no verdict came from rank 0 (host {host}) by the deadline; its output may say why");
    Err(Error::new(ErrorKind::TimedOut, Phase::Transfer, silence))
}
