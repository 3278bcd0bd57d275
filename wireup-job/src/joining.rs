//! Runs the rendezvous over the control hub's connections.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::{Cause, Identity, Notice, Purpose};
use wireup_core::{ConnectionId, Error, ErrorKind, Phase, Rank, RankSet, Time, Transport};

use crate::gate::Hub;
use crate::leaving::AFTER_FAILURE;
use crate::rendezvous::{Channel, ChannelEnd, JoinAction, Rendezvous};
use crate::roster::Roster;

/// How long one try at the root may take. Its queue can be long when a large job starts.
const ROOT_PATIENCE: Duration = Duration::from_secs(60);
/// How long a dial to a root that has been heard before must go unanswered to be held against it.
const ROOT_GRACE: Duration = Duration::from_secs(1);
/// How long a joiner dials its parent, which may drop every dial, before it asks the root for another.
const PARENT_PATIENCE: Duration = Duration::from_secs(3);
const PARENT_PATIENCE_PER_RANK: Duration = Duration::from_millis(20);
/// How long the last words on a channel may take to arrive.
pub(crate) const PARTING: Duration = Duration::from_secs(10);

/// A channel's stream is given more only while it holds less than this. It is twice what goes unacknowledged at most.
const WINDOW_BYTES: usize = 256 << 10;

/// What the rendezvous has found. See [`JoinAction`].
pub(crate) enum JoinNews {
    Progress(RankSet),
    Joined(Roster, Rank),
    Failed(Error),
    Suspect(Rank),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Joining {
    pub rendezvous: Rendezvous,
    connections: BTreeMap<Channel, ConnectionId>,
    channels: BTreeMap<ConnectionId, Channel>,
    /// What waits for room in a stream. So the pages of a roster are shared, and not held once for each child.
    backlogs: BTreeMap<ConnectionId, VecDeque<Bytes>>,
    root: Vec<Vec<u8>>,
    to_root: Option<ConnectionId>,
    /// From when the state of the dial to the root says something about the root.
    telling_from: Time,
    /// What this process lacked for its last dial.
    shortage: Option<String>,
}

/// The most children that one process keeps. Joiners that cannot reach each other all become the root's.
fn max_children(hub: &Hub) -> usize {
    (hub.config().descriptor_limit / 4 * 3).max(48)
}

/// The one of `children` that is `newcomer` with earlier addresses. Most have never moved, and cost no search.
fn earlier_self<'a, T>(newcomer: &Identity, mut children: impl Iterator<Item = (T, &'a Identity)>) -> Option<T> {
    let previous = newcomer.advert.revision.checked_sub(1)?;
    let is_earlier = |child: &Identity| child.incarnation == newcomer.incarnation && child.advert.revision <= previous;
    children.find(|child| is_earlier(child.1)).map(|child| child.0)
}

fn send(hub: &mut Hub, connection: ConnectionId, bytes: &[u8]) {
    let is_guest = hub.get(connection).is_some_and(|live| !live.is_connector());
    hub.send_control(connection, bytes, is_guest);
}

fn has_room(hub: &Hub, connection: ConnectionId) -> bool {
    hub.get(connection).is_none_or(|live| live.unacknowledged_bytes() < WINDOW_BYTES)
}

impl Joining {
    pub fn new(rendezvous: Rendezvous) -> Joining {
        let (connections, channels, backlogs, root, to_root, shortage) = Default::default();
        Joining { rendezvous, connections, channels, backlogs, root, to_root, telling_from: Time::ZERO, shortage }
    }

    fn insert(&mut self, channel: Channel, connection: ConnectionId) {
        self.connections.insert(channel, connection);
        self.channels.insert(connection, channel);
    }

    fn remove(&mut self, channel: Channel) -> Option<ConnectionId> {
        self.connections.remove(&channel).inspect(|connection| _ = self.channels.remove(connection))
    }

    pub fn set_root(&mut self, locators: Vec<Vec<u8>>, hub: &Hub) {
        if std::mem::replace(&mut self.root, locators) != self.root {
            self.rendezvous.set_root_problem(String::new());
            self.rendezvous.retry(hub.now());
        }
    }

    pub fn handle_timeout(&mut self, hub: &Hub, transport: &dyn Transport) {
        let problem = self
            .to_root
            .filter(|_| hub.now() >= self.telling_from)
            .map(|connection| hub.explain(connection, transport));
        if let Some(problem) = problem.filter(|problem| !problem.is_empty()) {
            self.rendezvous.set_root_problem(problem);
        }
        // A dial that has since been made shows that the shortage is over, however long it waits.
        self.shortage.take_if(|_| self.to_root.and_then(|id| hub.get(id)).is_some_and(|live| live.link_count() > 0));
        let hindrance = if self.rendezvous.is_root() { hub.hindrance() } else { self.shortage.clone() };
        self.rendezvous.set_hindrance(hindrance);
        self.rendezvous.handle_timeout(hub.now());
    }

    #[cold]
    fn feed(&mut self, hub: &mut Hub) {
        self.backlogs.retain(|&connection, backlog| {
            while let Some(bytes) = backlog.pop_front_if(|_| has_room(hub, connection)) {
                send(hub, connection, &bytes);
            }
            !backlog.is_empty()
        });
    }

    /// Does what the rendezvous asks, until it has something to say. A rank that `has_failed` is in a hurry.
    #[inline]
    pub fn poll(&mut self, hub: &mut Hub, has_failed: bool) -> Option<JoinNews> {
        if !self.backlogs.is_empty() {
            self.feed(hub);
        }
        loop {
            match self.rendezvous.poll_action()? {
                JoinAction::DialRoot(channel) if self.root.is_empty() => {
                    self.rendezvous.handle_ended(channel, ChannelEnd::Goodbye, hub.now());
                }
                JoinAction::DialRoot(channel) => {
                    let connection = hub.open_brief(Purpose::Join, Identity::whoever(&self.root), ROOT_PATIENCE);
                    self.insert(channel, connection);
                    if self.rendezvous.is_errand(channel) {
                        continue;
                    }
                    self.to_root = Some(connection);
                    if self.rendezvous.missing().is_some() {
                        self.telling_from = hub.now() + ROOT_GRACE;
                    }
                }
                JoinAction::Dial(channel, peer) => {
                    // The root takes in whoever cannot reach a parent, if there is still time.
                    let mut patience = hub.config().peer_timeout.min(self.rendezvous.timeout() / 3);
                    if !self.rendezvous.is_root() {
                        patience = patience.min(PARENT_PATIENCE + PARENT_PATIENCE_PER_RANK * self.rendezvous.size());
                    }
                    self.insert(channel, hub.open_brief(Purpose::Join, peer, patience));
                }
                JoinAction::Send(channel, bytes) => match self.connections.get(&channel) {
                    Some(&connection) if has_room(hub, connection) && !self.backlogs.contains_key(&connection) => {
                        send(hub, connection, &bytes)
                    }
                    Some(&connection) => self.backlogs.entry(connection).or_default().push_back(bytes),
                    None => {}
                },
                JoinAction::Close(channel) => {
                    if let Some(connection) = self.remove(channel) {
                        self.backlogs
                            .remove(&connection)
                            .iter()
                            .flatten()
                            .for_each(|bytes| send(hub, connection, bytes));
                        hub.close(connection, if has_failed { AFTER_FAILURE } else { PARTING });
                    }
                }
                JoinAction::Progress(missing) => return Some(JoinNews::Progress(missing)),
                JoinAction::Joined(roster, rank) => return Some(JoinNews::Joined(roster, rank)),
                JoinAction::Failed(error) => return Some(JoinNews::Failed(error)),
                JoinAction::Suspect(rank) => return Some(JoinNews::Suspect(rank)),
            }
        }
    }

    pub fn handle_notice(&mut self, connection: ConnectionId, notice: Notice, hub: &mut Hub) {
        let now = hub.now();
        match (notice, self.channels.get(&connection).copied()) {
            (Notice::Ready { connector: false }, _) => {
                self.end_stale_child(connection, hub);
                let channel = self.rendezvous.handle_guest();
                self.insert(channel, connection);
            }
            (Notice::Ready { .. }, Some(channel)) => {
                self.shortage = None;
                self.rendezvous.handle_ready(channel, now);
            }
            (Notice::Control(bytes), Some(channel)) => {
                let addresses = hub.get(connection).map(|live| &live.peer().advert);
                self.rendezvous.handle_message_from(channel, &bytes, addresses, now);
                if self.rendezvous.is_child(channel) {
                    self.keep_child(connection, hub);
                }
            }
            (Notice::Ended(ending), Some(channel)) => {
                self.remove(channel);
                // The rendezvous says whom it was dialling, so only the reason is kept.
                let error = ending.error("it");
                let reason = error.message().split_once(": ").map_or(error.message(), |parts| parts.1).to_owned();
                let is_short = matches!(ending.cause, Cause::Exhausted(_)) && !self.rendezvous.is_errand(channel);
                self.shortage = is_short.then(|| format!("it cannot dial: {reason}"));
                let end = match error.kind() {
                    _ if ending.cause.is_orderly() => ChannelEnd::Goodbye,
                    ErrorKind::Refused => ChannelEnd::Refused(reason),
                    _ => ChannelEnd::Broken(reason),
                };
                self.rendezvous.handle_ended(channel, end, now);
            }
            _ => {}
        }
    }

    /// A child that comes again with other addresses has lost its link, of which this end would never hear.
    fn end_stale_child(&self, guest: ConnectionId, hub: &mut Hub) {
        let Some(newcomer) = hub.get(guest).map(|live| live.peer()) else { return };
        let children = self.connections.iter().filter(|(channel, _)| self.rendezvous.is_child(**channel));
        let children = children.filter_map(|(_, &connection)| Some((connection, hub.get(connection)?.peer())));
        if let Some(stale) = earlier_self(newcomer, children) {
            hub.kill(stale, Error::new(ErrorKind::Unreachable, Phase::Join, "it has come again from another address"));
        }
    }

    /// A child stays until the roster comes, so it must not hold one of the places that joiners pass through.
    fn keep_child(&mut self, connection: ConnectionId, hub: &mut Hub) {
        let (most, limit) = (max_children(hub), hub.config().descriptor_limit);
        if self.rendezvous.children() <= most {
            hub.keep_guest(connection);
        } else if self.rendezvous.is_root() {
            self.rendezvous.fail_hindered(&format!(
                "over {most} ranks can reach no other rank, and its limit of {limit} descriptors (`ulimit -n`) lets it \
                 serve no more of them itself"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::internal::Incarnation;

    use super::*;

    fn process(number: u64, revision: u32) -> Identity {
        let mut identity = Identity::whoever(&[]);
        (identity.incarnation, identity.advert.revision) = (Incarnation(number), revision);
        identity
    }

    #[test]
    fn only_the_same_process_with_earlier_addresses_is_a_stale_child() {
        let children = [process(1, 0), process(2, 1)];
        let find = |number, revision| earlier_self(&process(number, revision), children.iter().enumerate());
        assert_eq!([find(1, 1), find(2, 2), find(2, 5)], [Some(0), Some(1), Some(1)]);
        assert_eq!([find(1, 0), find(2, 1), find(3, 1)], [None; 3]);
    }
}
