//! The side of a process that has no place in a group yet.

use std::collections::BTreeSet;
use std::time::Duration;

use wireup_core::internal::{Countdown, Identity, Notice, Purpose};
use wireup_core::{ConnectionId, Error, ErrorKind, Phase, Rank, Time};

use super::messages::{AdmissionMessage, Application, Welcome};
use crate::gate::Hub;
use crate::joining::PARTING;
use crate::roster::Entry;

/// The pause between two dials, and how long one may go without a word before another is tried.
const RETRY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(3);
/// How many other processes may wait here for this one to be admitted. The rest ask again.
const MAX_HELD: usize = 256;
const MAX_WELCOME_BYTES: usize = 512 << 20;

/// What has come of a notice or a deadline.
pub(crate) enum Progress {
    /// It is the rendezvous's.
    NotMine,
    None,
    Welcomed(Box<Welcome>),
    Failed(Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Newcomer {
    claim: Option<Rank>,
    transport: String,
    /// Whether its own policy lets it join a running group.
    is_willing: bool,
    /// Where members may be, besides the root's address.
    members: Vec<Vec<u8>>,
    timeout: Duration,
    deadline: Countdown,
    /// Whether it has heard that the group is running.
    pub is_late: bool,
    /// Its own dial, and when to give that up or to make the next.
    dial: Option<ConnectionId>,
    dial_at: Time,
    sponsor: Option<ConnectionId>,
    /// Those who have dialled this process, as it has the root's address.
    pub held: BTreeSet<ConnectionId>,
    welcome: Vec<u8>,
}

impl Newcomer {
    pub fn new(claim: Option<Rank>, transport: String, is_willing: bool, members: Vec<Vec<u8>>, hub: &Hub) -> Newcomer {
        let (timeout, (is_late, dial, sponsor, held, welcome)) = (hub.config().timeout, Default::default());
        let (deadline, dial_at) =
            (Countdown::timeout(hub.now(), timeout), if members.is_empty() { Time::NEVER } else { hub.now() });
        Newcomer {
            claim,
            transport,
            is_willing,
            members,
            timeout,
            deadline,
            is_late,
            dial,
            dial_at,
            sponsor,
            held,
            welcome,
        }
    }

    pub fn next_deadline(&self) -> Time {
        if self.is_late { self.deadline.due().min(self.dial_at) } else { self.dial_at }
    }

    /// What it is waiting for, once it is late.
    pub fn explain(&self) -> Option<String> {
        let why = match (self.sponsor, self.claim) {
            (None, _) => "no member has answered lately".to_owned(),
            (Some(_), None) => "its members have not admitted this process".to_owned(),
            (Some(_), Some(rank)) => {
                format!("its members have not admitted this process, or rank {rank} is still among them")
            }
        };
        self.is_late.then(|| format!("the group is already running, and {why}"))
    }

    pub fn handle_timeout(&mut self, root: &[Vec<u8>], hub: &mut Hub) -> Progress {
        let now = hub.now();
        if self.is_late && self.deadline.advance(now) {
            let problem = format!("could not join within {:?}: {}", self.timeout, self.explain().unwrap_or_default());
            return Progress::Failed(Error::new(ErrorKind::Missing, Phase::Join, problem));
        }
        if self.dial_at <= now {
            self.hang_up(hub);
            // Until it is late, the rendezvous dials the root. Rank 0 would only find itself there.
            let root = if self.is_late && self.claim != Some(Rank::ROOT) { root } else { &[] };
            let places = [root, &self.members].concat();
            self.dial =
                (!places.is_empty()).then(|| hub.open_brief(Purpose::Join, Identity::whoever(&places), PATIENCE));
            self.dial_at = now + PATIENCE;
        }
        Progress::None
    }

    /// Ends its own dial.
    pub fn hang_up(&mut self, hub: &mut Hub) {
        self.dial.take().into_iter().for_each(|dial| hub.close(dial, PARTING));
    }

    /// `entry` gives this process's latest addresses.
    pub fn handle_notice(
        &mut self,
        connection: ConnectionId,
        notice: &Notice,
        hub: &mut Hub,
        entry: impl FnOnce(&Hub) -> Entry,
    ) -> Progress {
        let message =
            if let Notice::Control(bytes) = notice { AdmissionMessage::decode(bytes).ok().flatten() } else { None };
        // Any other has only inherited a member's address, and two of those could hold each other for ever.
        let may_be_root = self.claim.is_none_or(|rank| rank == Rank::ROOT);
        let is_sponsor = self.sponsor == Some(connection);
        match (message, notice) {
            (Some(AdmissionMessage::Invite | AdmissionMessage::Hold), _) if !self.is_willing => {
                let problem = "the job has already started, and takes only processes whose failure policy is `Recover`";
                return Progress::Failed(Error::new(ErrorKind::Refused, Phase::Join, problem));
            }
            (Some(AdmissionMessage::Invite), _) if self.sponsor.is_none() => {
                self.settle_on(connection, hub);
                (self.sponsor, self.dial, self.welcome) = (Some(connection), None, Vec::new());
                let application =
                    Application { claim: self.claim, transport: self.transport.clone(), entry: entry(hub) };
                hub.send_control(connection, &AdmissionMessage::Apply(application).encode(), false);
            }
            (Some(AdmissionMessage::Invite), _) if !is_sponsor => hub.close(connection, PARTING),
            (Some(AdmissionMessage::Hold), _)
                if self.sponsor.is_none() && hub.get(connection).is_some_and(|it| it.is_connector()) =>
            {
                self.settle_on(connection, hub);
                self.dial = Some(connection);
            }
            (Some(AdmissionMessage::Decline(error)), _) if is_sponsor => return Progress::Failed(error),
            (Some(AdmissionMessage::Welcome(piece, is_last)), _) if is_sponsor => {
                return self.handle_piece(piece, is_last, connection, hub);
            }
            (_, Notice::Ended(_)) if is_sponsor || self.dial == Some(connection) => {
                (self.sponsor, self.dial, self.dial_at) = (None, None, hub.now() + RETRY);
            }
            _ if !self.is_late && self.dial != Some(connection) => return Progress::NotMine,
            (_, Notice::Ended(_)) => _ = self.held.remove(&connection),
            (_, Notice::Ready { connector: false }) if self.held.len() < MAX_HELD && may_be_root => {
                self.held.insert(connection);
                hub.send_control(connection, &AdmissionMessage::Hold.encode(), false);
            }
            (_, Notice::Ready { connector: false }) => hub.close(connection, PARTING),
            _ => {}
        }
        Progress::None
    }

    /// From now on it waits on `connection` alone. Those who hung below it in the rendezvous ask the root again.
    fn settle_on(&mut self, connection: ConnectionId, hub: &mut Hub) {
        self.dial.take_if(|dial| *dial == connection);
        self.hang_up(hub);
        self.held.remove(&connection);
        self.dial_at = Time::NEVER;
        if !std::mem::replace(&mut self.is_late, true) {
            let others = hub.connections().filter(|live| live.purpose() == Purpose::Join && live.id() != connection);
            others.map(|live| live.id()).collect::<Vec<_>>().into_iter().for_each(|other| hub.close(other, PARTING));
        }
    }

    fn handle_piece(&mut self, piece: &[u8], is_last: bool, sponsor: ConnectionId, hub: &mut Hub) -> Progress {
        self.welcome.extend_from_slice(piece);
        if !is_last && self.welcome.len() <= MAX_WELCOME_BYTES {
            return Progress::None;
        }
        hub.close(sponsor, PARTING);
        match Welcome::decode(&std::mem::take(&mut self.welcome)) {
            Ok(welcome) => Progress::Welcomed(Box::new(welcome)),
            Err(why) => Progress::Failed(Error::new(
                ErrorKind::Protocol,
                Phase::Join,
                format!("a member broke the protocol: {why}"),
            )),
        }
    }
}
