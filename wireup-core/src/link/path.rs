//! What is known of one rail, whether or not it has a link.

use std::time::Duration;

use super::matching::{Candidate, Tier};
use crate::Time;
use crate::transport::{LinkError, LinkErrorKind};
use crate::wire::handshake::Refusal;

/// A dial that is ended within this time was hung up on. A proxy that takes longer may have waited for a lost host.
const HANG_UP: Duration = Duration::from_millis(500);
/// So many hang-ups running, over so long, are a proxy's way of saying that nothing listens behind it.
const LASTING_HANG_UPS: (u8, Duration) = (3, Duration::from_millis(500));

/// So many links that were tampered with, each within so long of the last, have their rail given up.
const LASTING_CORRUPTION: (u8, Duration) = (5, Duration::from_secs(60));
/// For how long. That outlasts the timeouts, so a connection with no other rail fails, and does not go round for ever.
const SHUNNED: Duration = Duration::from_secs(3600);

/// Why a dial or a link came to nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{0}")]
    Transport(LinkError),
    #[error("turned away: {}", .0.reason)]
    TurnedAway(Refusal),
    #[error("no answer, not even a refusal: a firewall may be dropping packets")]
    Unanswered,
    #[error(
        "it accepts connections but does not answer the hello: the process may be stopped, not polling, or gone from behind a proxy"
    )]
    Ungreeted,
    #[error("it has answered that it is still waiting for the roster")]
    Held,
    #[error(
        "it connects, but a large packet is not answered although another rail works: compare the MTUs on the path"
    )]
    Swallowed,
    #[error("every connection is accepted and closed at once, as by a proxy with no process behind it")]
    HungUp,
    #[error("it went silent while another rail answered")]
    Silent,
    #[error("the address of one end has gone")]
    Withdrawn,
    #[error("it has been given up, as what it carries keeps being damaged or tampered with")]
    Corrupting,
}

impl Problem {
    /// Whether it shows that the peer's process is not there.
    pub fn is_absence(&self) -> bool {
        match self {
            Problem::Transport(error) => matches!(error.kind, LinkErrorKind::Refused | LinkErrorKind::Malformed),
            problem => matches!(problem, Problem::TurnedAway(_) | Problem::HungUp),
        }
    }

    pub fn is(&self, kind: LinkErrorKind) -> bool {
        matches!(self, Problem::Transport(error) if error.kind == kind)
    }
}

/// How far working links on other rails already use a rail's two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cover {
    Neither,
    /// One of them has a link, or they have one with each other.
    Partly,
    /// Each has a link with another partner, so they are probably not cabled to each other.
    Crossed,
    /// It is on the network and shared memory has a link, or the other way round.
    Bypassed,
}

/// One rail: a pair of addresses, and its history.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub ends: Candidate,
    pub cover: Cover,
    /// The highest generation of any link proven on it.
    pub generation: u32,
    pub dial_at: Time,
    /// Whether the address of either end has gone, or the peer's is none that this end could dial.
    pub is_withdrawn: bool,
    /// Dials that have failed since it last worked.
    pub tries: u32,
    pub problem: Option<Problem>,
    /// How many dials running have been hung up on, and since when.
    pub hang_ups: Option<(u8, Time)>,
    /// How many links running have been corrupted, and when the last was.
    corruptions: (u8, Time),
    pub rtt: Option<Duration>,
    pub pongs: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub failures: u32,
}

impl Path {
    #[inline]
    pub fn count_sent(&mut self, bytes: usize, of_nic: &mut crate::Traffic) {
        self.bytes_sent += bytes as u64;
        of_nic.sent += bytes as u64;
    }

    pub fn new(ends: Candidate, from: Time) -> Path {
        let dial_at = from
            + Duration::from_millis(match ends.tier {
                Tier::Direct | Tier::Routed => 0,
                Tier::Fallback => 250,
                Tier::LastResort => 2000,
            });
        Path {
            ends,
            cover: Cover::Neither,
            generation: 0,
            dial_at,
            is_withdrawn: false,
            tries: 0,
            problem: None,
            hang_ups: None,
            corruptions: (0, Time::ZERO),
            rtt: None,
            pongs: 0,
            bytes_sent: 0,
            bytes_received: 0,
            failures: 0,
        }
    }

    /// What the end of a link amounts to, if it is one more that was corrupted.
    pub fn count_corruption(&mut self, problem: Problem, now: Time) -> Problem {
        if problem.is(LinkErrorKind::Corrupt) {
            let (count, last) = self.corruptions;
            let is_running = count >= LASTING_CORRUPTION.0 || now - last < LASTING_CORRUPTION.1;
            self.corruptions = (if is_running { count.saturating_add(1) } else { 1 }, now);
        }
        if now < self.shunned_until() { Problem::Corrupting } else { problem }
    }

    /// It is not dialled before this.
    #[inline]
    pub fn shunned_until(&self) -> Time {
        if self.corruptions.0 >= LASTING_CORRUPTION.0 { self.corruptions.1 + SHUNNED } else { Time::ZERO }
    }

    /// What the failure of a dial amounts to, together with those before it.
    pub fn weigh(&mut self, problem: Problem, dialled_at: Time, now: Time) -> Problem {
        let (count, since) = self.hang_ups.take().unwrap_or((0, now));
        if !problem.is(LinkErrorKind::Reset) || now - dialled_at > HANG_UP {
            return problem;
        }
        let count = LASTING_HANG_UPS.0.min(count + 1);
        self.hang_ups = Some((count, since));
        if count == LASTING_HANG_UPS.0 && now - since >= LASTING_HANG_UPS.1 { Problem::HungUp } else { problem }
    }

    #[inline]
    pub fn has_worked(&self) -> bool {
        self.generation > 0
    }

    /// Whether nothing speaks for it, so that it has to wait for its turn in the search.
    #[inline]
    pub fn is_guess(&self) -> bool {
        self.ends.tier >= Tier::Fallback && !self.has_worked()
    }

    /// Whether other rails have made it pointless.
    #[inline]
    pub fn is_superseded(&self) -> bool {
        match self.ends.tier {
            _ if self.cover == Cover::Bypassed => true,
            _ if self.is_withdrawn => self.cover != Cover::Neither || !self.has_worked(),
            Tier::Direct => self.cover == Cover::Crossed && !self.has_worked(),
            Tier::Routed => self.cover != Cover::Neither && !self.has_worked(),
            Tier::Fallback | Tier::LastResort => self.cover != Cover::Neither,
        }
    }

    pub fn is_expected(&self) -> bool {
        let tier = self.ends.tier;
        !self.is_superseded() && (tier == Tier::Direct || (tier < Tier::LastResort && self.has_worked()))
    }
}

#[test]
fn only_prompt_hang_ups_that_last_show_an_absence() {
    let at = |ms| Time::ZERO + Duration::from_millis(ms);
    let absences = |dials: &[(u64, u64)]| {
        let mut path = Path::new(Candidate { local: 0, remote: 0, tier: Tier::Direct }, Time::ZERO);
        let reset = || Problem::Transport(LinkError::new(LinkErrorKind::Reset, "reset"));
        dials.iter().filter(|dial| path.weigh(reset(), at(dial.0), at(dial.1)).is_absence()).count()
    };
    assert_eq!(absences(&[(0, 1), (10, 11), (30, 31), (70, 71), (630, 631)]), 1);
    assert_eq!(absences(&[(0, 1), (1000, 1001)]), 0);
    assert_eq!(absences(&[(0, 1), (10, 11), (30, 3030), (3100, 3101), (4000, 4001)]), 0);
}
