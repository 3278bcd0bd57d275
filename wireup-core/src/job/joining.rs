//! Runs the rendezvous over the control side's connections, and answers operators.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{CONTROL, Job, JobEvent, Membership};
use crate::connection::{End, Notice};
use crate::handshake::Purpose;
use crate::hub::Hub;
use crate::overlay::Overlay;
use crate::rendezvous::{Channel, ChannelEnd, JoinAction};
use crate::{ConnectionId, Error, ErrorKind, Transport};

/// How long one try at the root may take. Its queue can be long when a large job starts.
const ROOT_PATIENCE: Duration = Duration::from_secs(60);
/// How long the last words on a channel may take to arrive.
const PARTING: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Channels {
    connections: BTreeMap<Channel, ConnectionId>,
    channels: BTreeMap<ConnectionId, Channel>,
    root: Vec<Vec<u8>>,
    to_root: Option<ConnectionId>,
}

impl Channels {
    fn insert(&mut self, channel: Channel, connection: ConnectionId) {
        self.connections.insert(channel, connection);
        self.channels.insert(connection, channel);
    }

    fn remove(&mut self, channel: Channel) -> Option<ConnectionId> {
        let connection = self.connections.remove(&channel)?;
        self.channels.remove(&connection);
        Some(connection)
    }
}

impl<T: Transport> Job<T> {
    /// Says where the root is, as locators of the control transport, all of which are tried at once.
    pub fn set_root(&mut self, locators: Vec<Vec<u8>>) {
        if std::mem::replace(&mut self.channels.root, locators) != self.channels.root {
            self.rendezvous.set_root_problem(String::new());
            let now = self.read_clock();
            self.rendezvous.retry(now);
            self.settle();
        }
    }

    /// Says why the root's address is not known, to be quoted at the deadline.
    pub fn set_root_problem(&mut self, problem: String) {
        self.rendezvous.set_root_problem(problem);
    }

    /// Whether the group has formed, or why it will not.
    ///
    /// A rank that promises no heartbeats has joined only once its control links are up, so that it strands no
    /// neighbour if it then stops polling (I2).
    pub fn poll_join(&self) -> Result<bool, Error> {
        let polls_itself = self.sides[CONTROL].hub.shared.config.heartbeats;
        match (&self.membership, self.failure()) {
            (_, Some(error)) => Err(error.clone()),
            (membership, None) => Ok(membership.as_ref().is_some_and(|membership| polls_itself || membership.linked)),
        }
    }

    pub(super) fn handle_join_timeout(&mut self) {
        let side = &self.sides[CONTROL];
        let problem = self.channels.to_root.map(|connection| side.hub.explain(connection, &side.transport));
        if let Some(problem) = problem.filter(|problem| !problem.is_empty()) {
            self.rendezvous.set_root_problem(problem);
        }
        self.rendezvous.handle_timeout(self.now);
        self.changes += 1;
    }

    pub(super) fn run_join_action(&mut self, action: JoinAction) {
        let (hub, now) = (&mut self.sides[CONTROL].hub, self.now);
        match action {
            JoinAction::DialRoot(channel) if self.channels.root.is_empty() => {
                self.rendezvous.handle_ended(channel, ChannelEnd::Goodbye, now);
            }
            JoinAction::DialRoot(channel) => {
                let connection = hub.open_brief(Purpose::Join, Hub::whoever(&self.channels.root), ROOT_PATIENCE);
                self.channels.insert(channel, connection);
                self.channels.to_root = Some(connection);
            }
            JoinAction::Dial(channel, peer) => {
                // The root takes in whoever cannot reach a parent, if there is still time.
                let patience = hub.shared.config.peer_timeout.min(hub.shared.config.timeout / 3);
                self.channels.insert(channel, hub.open_brief(Purpose::Join, peer, patience));
            }
            JoinAction::Send(channel, bytes) => {
                if let Some(&connection) = self.channels.connections.get(&channel) {
                    let accepted = hub.get(connection).is_some_and(|connection| !connection.connector);
                    hub.with(connection, |connection, _| connection.send_control(&bytes, accepted));
                }
            }
            JoinAction::Close(channel) => {
                let parting = if self.failure.is_some() { super::closing::AFTER_FAILURE } else { PARTING };
                self.channels
                    .remove(channel)
                    .and_then(|connection| hub.with(connection, |connection, _| connection.close(now + parting)));
            }
            JoinAction::Progress(missing) => self.push_event(JobEvent::Progress { missing }),
            JoinAction::Joined(roster, rank) => {
                for side in &mut self.sides {
                    side.hub.door.membership = Some((roster.clone(), rank));
                    side.hub.review_lobby();
                }
                let overlay = Overlay::new(rank, self.size, self.policy);
                self.membership = Some(Membership { roster, rank, overlay, linked: false });
                self.push_event(JobEvent::Joined);
            }
            JoinAction::Failed(error) => {
                if self.failure.is_none() {
                    self.report(error, true)
                }
            }
            JoinAction::Suspect(rank) => self.suspect(rank),
        }
    }

    pub(super) fn handle_brief_notice(&mut self, connection: ConnectionId, purpose: Purpose, notice: Notice) {
        let now = self.now;
        match (notice, self.channels.channels.get(&connection).copied()) {
            (Notice::Ready { .. }, _) if purpose == Purpose::Status => {
                let answer = self.status().encode();
                self.sides[CONTROL].hub.with(connection, |connection, _| {
                    connection.send_control(&answer, false);
                    connection.close(now + PARTING);
                });
            }
            (Notice::Ready { connector: false }, _) => self.channels.insert(self.rendezvous.handle_guest(), connection),
            (Notice::Ready { .. }, Some(channel)) => self.rendezvous.handle_ready(channel, now),
            (Notice::Control(bytes), Some(channel)) => self.rendezvous.handle_message(channel, &bytes, now),
            (Notice::Ended { end, error, .. }, Some(channel)) => {
                self.channels.remove(channel);
                // The rendezvous says whom it was dialling, so only the reason is kept.
                let reason = error.message().split_once(": ").map_or(error.message(), |parts| parts.1).to_owned();
                let end = match end {
                    End::Closed | End::Left { .. } => ChannelEnd::Goodbye,
                    _ if error.kind() == ErrorKind::Refused => ChannelEnd::Refused(reason),
                    _ => ChannelEnd::Broken(reason),
                };
                self.rendezvous.handle_ended(channel, end, now);
            }
            _ => {}
        }
    }
}
