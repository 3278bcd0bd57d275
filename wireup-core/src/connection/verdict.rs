//! How a connection ends, and what people are told about it (I9).

use std::fmt::Write;

use super::link::LinkState;
use super::rail_info::RailState;
use super::rails::Problem;
use super::{Connection, End, Notice, Shared};
use crate::frame::Lane;
use crate::handshake::{Cause, Refusal};
use crate::mailbox::Body;
use crate::transport::LinkError;
use crate::wire::Malformed;
use crate::{Error, ErrorKind, Phase, RankSet, Transport};

/// The most rails that one error lists.
const SHOWN_RAILS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Verdict {
    /// Our close is done with, and the peer may not have heard of it.
    Closed,
    /// The peer has acknowledged our close.
    Acknowledged,
    PeerClosed,
    TurnedAway(Refusal),
    /// Every address answered that the peer is not there.
    Absent,
    NeverProven,
    /// Its links ended, and nothing listens where it did.
    Gone,
    Silent,
    LinkLost(Problem),
    Undelivered,
    Exhausted(LinkError),
    Broke(Malformed),
    Killed(Error),
}

impl Connection {
    /// The peer, as people know it.
    pub fn who(&self) -> String {
        match (self.purpose.rank(), self.peer.host.is_empty()) {
            (Some(rank), _) => format!("rank {rank} ({})", self.peer),
            (None, false) => format!("the peer ({})", self.peer),
            (None, true) => "the listener".into(),
        }
    }

    fn error(&self, kind: ErrorKind, phase: Phase, what: impl std::fmt::Display) -> Error {
        let blamed: RankSet = self.purpose.rank().into_iter().collect();
        Error::new(kind, phase, format!("{} {what}", self.who())).blaming(blamed)
    }

    pub(super) fn closed_error(&self) -> Error {
        Error::new(ErrorKind::Closed, Phase::Close, "this end has closed the connection")
    }

    pub(super) fn left_error(&self) -> Error {
        self.error(ErrorKind::PeerLeft, Phase::Transfer, "has closed and left")
    }

    /// What is wrong with each rail that is not ready.
    pub fn explain_rails(&self, shared: &Shared, transport: &dyn Transport) -> String {
        if self.paths.is_empty() {
            let list = |nics: &[crate::transport::Nic]| {
                let described =
                    nics.iter().filter(|nic| !nic.locator.is_empty()).map(|nic| transport.describe(&nic.locator));
                described.collect::<Vec<_>>().join(", ")
            };
            let (ours, theirs) = (list(&self.local_advert(shared).nics), list(&self.peer.advert.nics));
            return format!(
                "none of its addresses ({theirs}) can be reached from ours ({ours}); see WIREUP_INTERFACES"
            );
        }
        let mut text = String::new();
        let rails = self.rails(shared, transport);
        for rail in rails.iter().filter(|rail| rail.state != RailState::Ready).take(SHOWN_RAILS) {
            let from = if rail.device.is_empty() { String::new() } else { format!("{} to ", rail.device) };
            let to = format!("{} {}", rail.peer_device, rail.peer_address);
            let (gap, problem) =
                (if text.is_empty() { "" } else { "; " }, rail.problem.as_deref().unwrap_or("not dialled yet"));
            let _ = write!(text, "{gap}{from}{}: {problem}", to.trim_start());
        }
        text
    }

    fn judge(&self, verdict: Verdict, shared: &Shared, transport: &dyn Transport) -> End {
        use {ErrorKind::*, Phase::*};
        let rails = || self.explain_rails(shared, transport);
        let aside = || Some(rails()).filter(|text| !text.is_empty()).map_or(String::new(), |text| format!(" ({text})"));
        End::Failed(match verdict {
            Verdict::Closed | Verdict::Acknowledged => return End::Closed,
            Verdict::PeerClosed => return End::Left { goodbye: true },
            Verdict::TurnedAway(Refusal { cause: Cause::Leaving, .. }) => return End::Left { goodbye: false },
            Verdict::Gone if self.peer_leaving => return End::Left { goodbye: false },
            Verdict::Killed(error) => error,
            _ if self.closing.is_some() && self.outbox.is_delivered() => return End::Closed,
            Verdict::TurnedAway(Refusal { cause: Cause::Condemned, reason, .. }) => {
                let text = format!("{} has given this process up: {reason}", self.who());
                return End::Condemned(Error::new(PeerFailed, Transfer, text));
            }
            Verdict::TurnedAway(refusal) => self.error(Refused, Connect, format_args!("refused: {}", refusal.reason)),
            Verdict::Absent => {
                let foreign =
                    |problem: &Problem| matches!(problem, Problem::TurnedAway(r) if r.cause == Cause::Foreign);
                match self.paths.iter().flat_map(|path| &path.problem).any(foreign) {
                    true => self.error(Refused, Connect, format_args!("refused: {}", rails())),
                    false => self.error(Unreachable, Connect, format_args!("cannot be reached: {}", rails())),
                }
            }
            Verdict::NeverProven => self.error(
                Unreachable,
                Connect,
                format_args!("could not be reached within {:?}: {}", self.timeout, rails()),
            ),
            Verdict::Gone => {
                self.error(PeerFailed, Transfer, format_args!("has died, or exited without closing{}", aside()))
            }
            Verdict::Silent => {
                let silence = (shared.now - self.heard_at).as_secs_f64();
                let guess = "its host or every path to it is down, or it is stopped";
                self.error(PeerFailed, Transfer, format_args!("has been silent for {silence:.1}s: {guess}{}", aside()))
            }
            Verdict::LinkLost(problem) => self.error(PeerFailed, Transfer, format_args!("was cut off: {problem}")),
            Verdict::Undelivered => self.error(
                ErrorKind::Undelivered,
                Close,
                format_args!("had not taken all that was sent to it by the deadline{}", aside()),
            ),
            Verdict::Exhausted(error) => Error::new(Exhausted, Connect, format!("cannot dial {}: {error}", self.who())),
            Verdict::Broke(malformed) => {
                self.error(Protocol, Transfer, format_args!("broke the protocol: {malformed}"))
            }
        })
    }

    /// Ends the connection, and gives back all that can be given back at once.
    pub(super) fn conclude(&mut self, verdict: Verdict, shared: &mut Shared, transport: &mut dyn Transport) {
        // A peer that has acknowledged our close needs nothing more, and a reset leaves no port waiting.
        let graceful = matches!(verdict, Verdict::Closed | Verdict::PeerClosed);
        let condemns = matches!(verdict, Verdict::Silent | Verdict::Killed(_));
        let absent = matches!(verdict, Verdict::Absent);
        let end = self.judge(verdict, shared, transport);
        let error = match &end {
            End::Closed => self.closed_error(),
            End::Left { .. } => self.left_error(),
            End::Failed(error) | End::Condemned(error) => error.clone(),
        };
        // A peer that was only stopped reads this when it goes on, and so does not blame this end.
        for link in self.links.iter().filter(|link| condemns && link.carries() && link.confirm.is_none()) {
            let _ = transport.send(link.id, &[&Refusal::new(Cause::Condemned, error.message()).encode()]);
            transport.flush(link.id);
        }
        while let Some(last) = self.links.len().checked_sub(1) {
            match self.remove_link(last, shared) {
                link if graceful && link.state == LinkState::Ready => transport.close(link.id),
                link => transport.abort(link.id),
            }
        }
        self.outbox.fail_all(&error, shared);
        self.outbox.stream = Default::default();
        self.transfers.fail_idle(&error, shared);
        if self.offers_seen > 0 {
            let id = self.id;
            let offers = shared
                .mailbox
                .purge(|mail| matches!((&mail.body, mail.charge), (Body::Offer(_), Some((of, _))) if of == id));
            offers.iter().for_each(|mail| self.release(mail, shared));
        }
        for lane in Lane::ALL {
            self.ledgers[lane as usize].close(&mut shared.pools[lane as usize]);
        }
        self.ended = Some(error.clone());
        self.notify(Notice::Ended { end, error, was_open: self.open, absent }, shared);
    }
}
