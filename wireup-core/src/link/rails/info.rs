//! What callers are told about a connection's rails.

use std::fmt::Write;
use std::time::Duration;

use super::Rails;
use crate::link::local::Local;
use crate::link::matching::Tier;
use crate::link::path::Problem;
use crate::link::state::LinkState;
use crate::transport::LinkErrorKind;
use crate::{Rail, Transport};

/// The most rails that one error lists.
const SHOWN_RAILS: usize = 4;

/// What has become of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RailState {
    /// It has not been proven, and has not failed yet. The search for a connection's rails is over when none is left so.
    Trying,
    /// It is proven, and carries traffic.
    Ready,
    /// It has failed. It is tried again.
    Down,
}

/// One rail of a connection, as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailInfo {
    /// Its number.
    pub rail: Rail,
    /// The local interface or RDMA device.
    pub device: String,
    /// The peer's.
    pub peer_device: String,
    /// Where the peer listens on it.
    pub peer_address: String,
    /// What has become of it.
    pub state: RailState,
    /// Whether it should work: its ends share a subnet, or it has worked before. Other rails are only guesses.
    pub expected: bool,
    /// Why it is not ready.
    pub problem: Option<String>,
    /// What the transport says of the link.
    pub detail: Option<String>,
    /// The round trip of the last ping that was answered.
    pub rtt: Option<Duration>,
    /// How many pings have been answered.
    pub pongs: u64,
    /// Bytes given to the transport, framing included.
    pub bytes_sent: u64,
    /// Bytes that have arrived, framing included.
    pub bytes_received: u64,
    /// How often a proven link on it has been lost.
    pub failures: u32,
}

impl RailInfo {
    /// Both of its ends, for people.
    pub(crate) fn ends(&self) -> String {
        let from = if self.device.is_empty() { String::new() } else { format!("{} to ", self.device) };
        format!("{from}{}", format!("{} {}", self.peer_device, self.peer_address).trim_start())
    }
}

impl Rails {
    /// Which rails are worth telling of. Of the guesses that failed, one stands for each device that found no partner.
    fn listed(&self, local: &Local) -> Vec<usize> {
        let mut listed: Vec<usize> = Vec::new();
        for (rail, path) in self.paths.iter().enumerate() {
            let on_rail = || self.links.iter().filter(|link| link.rail.index() == rail);
            let is_new = || {
                let (ours, theirs) = self.devices(path.ends, local);
                let mut earlier = listed.iter().map(|&other| self.devices(self.paths[other].ends, local));
                !earlier.any(|other| other.0 == ours || other.1 == theirs)
            };
            let is_listed = match path.ends.tier {
                _ if on_rail().any(|link| link.carries()) => true,
                _ if path.is_superseded() => false,
                Tier::Direct | Tier::Routed => true,
                _ if !self.has_link() => path.problem.is_some() || on_rail().next().is_some(),
                Tier::Fallback if !self.layout.single => path.problem.is_none() || path.has_worked() || is_new(),
                Tier::Fallback | Tier::LastResort => false,
            };
            listed.extend(is_listed.then_some(rail));
        }
        listed
    }

    /// The rails that have been tried or are about to be.
    pub fn info(&self, local: &Local, transport: &dyn Transport) -> Vec<RailInfo> {
        let describe = |index: usize| {
            let path = &self.paths[index];
            let on_rail = || self.links.iter().filter(move |link| link.rail.index() == index);
            let ready = on_rail().find(|link| link.carries());
            let waiting = on_rail().next().map(|link| match link.state {
                LinkState::Dialling => Problem::Unanswered,
                _ if link.is_held => Problem::Held,
                _ => Problem::Ungreeted,
            });
            // The end of the last link says less than a first redial that hangs.
            let is_stale = path.tries == 0 && waiting == Some(Problem::Ungreeted);
            let problem = path.problem.clone().filter(|_| !is_stale).or(waiting).filter(|_| ready.is_none());
            let remote = self.peer.advert.nics.get(usize::from(path.ends.remote));
            RailInfo {
                rail: Rail(index as u8),
                device: local
                    .me
                    .advert
                    .nics
                    .get(usize::from(path.ends.local))
                    .map(|nic| nic.name.clone())
                    .unwrap_or_default(),
                peer_device: remote.map(|nic| nic.name.clone()).unwrap_or_default(),
                peer_address: remote
                    .filter(|nic| !nic.locator.is_empty())
                    .map(|nic| crate::printable(&transport.describe(&nic.locator)))
                    .unwrap_or_default(),
                state: match (ready, &path.problem) {
                    (Some(_), _) => RailState::Ready,
                    (None, Some(_)) => RailState::Down,
                    (None, None) => RailState::Trying,
                },
                expected: path.is_expected(),
                problem: problem.map(|problem| crate::printable(&advised(&problem, path.ends.local, transport))),
                detail: ready.and_then(|link| transport.link_detail(link.id)),
                rtt: path.rtt,
                pongs: path.pongs,
                bytes_sent: path.bytes_sent,
                bytes_received: path.bytes_received,
                failures: path.failures,
            }
        };
        self.listed(local).into_iter().map(describe).collect()
    }

    /// What is wrong with each rail that is not ready.
    pub fn explain(&self, local: &Local, transport: &dyn Transport) -> String {
        if self.paths.iter().all(|path| path.is_withdrawn && !path.has_worked()) {
            let list = |nics: &[crate::transport::Nic]| {
                let described =
                    nics.iter().filter(|nic| !nic.locator.is_empty()).map(|nic| transport.describe(&nic.locator));
                described.collect::<Vec<_>>().join(", ")
            };
            let (ours, theirs) = (list(&self.local_advert(local).nics), list(&self.peer.advert.nics));
            let is_confined = |nics: &[crate::transport::Nic]| {
                nics.iter().all(|nic| nic.subnet.is_some_and(|(ip, _)| ip.is_loopback()))
            };
            let hint = match is_confined(&self.local_advert(local).nics) || is_confined(&self.peer.advert.nics) {
                true => {
                    "one end has loopback alone, as a rank has that is given loopback as the root's address; see WIREUP_INTERFACES"
                }
                false => "see WIREUP_INTERFACES, and WIREUP_ADVERTISE for a port mapping",
            };
            return format!("none of its addresses ({theirs}) can be reached from ours ({ours}); {hint}");
        }
        let mut text = String::new();
        let rails = self.info(local, transport);
        for rail in rails.iter().filter(|rail| rail.state != RailState::Ready).take(SHOWN_RAILS) {
            let (gap, problem) =
                (if text.is_empty() { "" } else { "; " }, rail.problem.as_deref().unwrap_or("not dialled yet"));
            let _ = write!(text, "{gap}{}: {problem}", rail.ends());
        }
        if !text.is_empty() && !self.has_link() && self.peer.advert.nics.iter().any(|nic| nic.is_outside) {
            text += "; its address is translated, so its ports must be published: see WIREUP_LISTEN_PORTS and WIREUP_ADVERTISE";
        }
        text
    }
}

/// A problem in words, with the transport's advice if nothing got through from its address number `from`.
fn advised(problem: &Problem, from: u8, transport: &dyn Transport) -> String {
    let is_silence = *problem == Problem::Unanswered || problem.is(LinkErrorKind::Unreachable);
    match is_silence.then(|| transport.advice(from.into())).flatten() {
        Some(advice) => format!("{problem} ({advice})"),
        None => problem.to_string(),
    }
}
