//! A member's side: the processes that wait here, and the greeting of a new rank 0.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::{Cause, Identity, Notice, Purpose};
use wireup_core::{ConnectionId, Error, ErrorKind, Phase, Time};

use super::messages::{AdmissionMessage, Application};
use crate::gate::Hub;
use crate::generations::agreement::MAX_NEWCOMERS;
use crate::joining::PARTING;

/// The pause between two dials of the root's address, and after one that a stranger has answered.
const GREETING_PAUSE: Duration = Duration::from_millis(50);
const STRANGER_PAUSE: Duration = Duration::from_secs(2);
/// After so many dials in vain, the pause has grown to that too.
const PATIENT_GREETINGS: u32 = 400;
/// How long one dial may take. The host may be down, and come back.
const GREETING_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sponsor {
    /// Those who have been invited, with what they have answered.
    invited: BTreeMap<ConnectionId, Option<Application>>,
    greeting: Option<ConnectionId>,
    greetings: u32,
    /// When the root's address is next dialled. It is never while that is not this rank's task, or under way.
    pub greet_at: Time,
    /// Numbers what this rank tells the group of those who wait.
    pub serial: u64,
}

impl Default for Sponsor {
    fn default() -> Sponsor {
        Sponsor { invited: BTreeMap::new(), greeting: None, greetings: 0, greet_at: Time::NEVER, serial: 0 }
    }
}

impl Sponsor {
    pub fn has(&self, connection: ConnectionId) -> bool {
        self.invited.contains_key(&connection)
    }

    pub fn applications(&self) -> impl Iterator<Item = (ConnectionId, &Application)> {
        self.invited.iter().filter_map(|(&connection, application)| Some((connection, application.as_ref()?)))
    }

    /// A process that finds no room here asks again.
    pub fn invite(&mut self, connection: ConnectionId, hub: &mut Hub) {
        if self.invited.len() >= MAX_NEWCOMERS.min(hub.config().descriptor_limit / 4).max(1) {
            return hub.close(connection, PARTING);
        }
        self.invited.insert(connection, None);
        hub.keep_guest(connection);
        hub.send_control(connection, &AdmissionMessage::Invite.encode(), false);
    }

    /// Says whether it is this rank's task to dial the root's address.
    pub fn set_greeting(&mut self, is_task: bool, now: Time) {
        match (is_task, self.greeting) {
            (true, None) if self.greet_at == Time::NEVER => self.greet_at = now,
            (true, _) => {}
            (false, _) => (self.greet_at, self.greetings) = (Time::NEVER, 0),
        }
    }

    pub fn handle_timeout(&mut self, root: &[Vec<u8>], hub: &mut Hub) {
        if self.greet_at <= hub.now() {
            self.greet_at = Time::NEVER;
            if !root.is_empty() {
                let connection = hub.open_brief(Purpose::Join, Identity::whoever(root), GREETING_PATIENCE);
                (self.greeting, self.greetings) = (Some(connection), self.greetings.saturating_add(1));
                self.invite(connection, hub);
            }
        }
    }

    /// Whether `connection` is one of its own dials.
    pub fn is_greeting(&self, connection: ConnectionId) -> bool {
        self.greeting == Some(connection)
    }

    /// Says whether those who wait have changed. `mine` is what this rank would apply with.
    pub fn handle_notice(
        &mut self,
        connection: ConnectionId,
        notice: &Notice,
        mine: &Application,
        hub: &mut Hub,
    ) -> bool {
        match notice {
            Notice::Ended(ending) => {
                if self.greeting.take_if(|greeting| *greeting == connection).is_some() {
                    let is_stranger = matches!(ending.cause, Cause::Absent { strangers: true } | Cause::Unwanted(_));
                    let pause =
                        if is_stranger || self.greetings > PATIENT_GREETINGS { STRANGER_PAUSE } else { GREETING_PAUSE };
                    self.greet_at = hub.now() + pause;
                }
                self.invited.remove(&connection).flatten().is_some()
            }
            Notice::Control(bytes) => match AdmissionMessage::decode(bytes) {
                Ok(Some(AdmissionMessage::Apply(application))) => {
                    self.handle_application(connection, application, mine, hub)
                }
                // It had begun the rendezvous, or waits for another member's welcome.
                Ok(None | Some(AdmissionMessage::Hold)) => false,
                _ => self.dismiss(connection, &[], hub),
            },
            _ => false,
        }
    }

    fn handle_application(
        &mut self,
        connection: ConnectionId,
        theirs: Application,
        mine: &Application,
        hub: &mut Hub,
    ) -> bool {
        let who = &theirs.entry.identity;
        if hub.get(connection).is_none_or(|live| live.peer().incarnation != who.incarnation) {
            return self.dismiss(connection, &[], hub);
        }
        if theirs.transport != mine.transport || theirs.entry.data.is_some() != mine.entry.data.is_some() {
            let problem = format!(
                "the running group has the transport {}, and this process {}",
                mine.transport, theirs.transport
            );
            let decline = AdmissionMessage::Decline(Error::new(ErrorKind::Conflict, Phase::Join, problem));
            return self.dismiss(connection, &[decline.encode()], hub);
        }
        self.invited.get_mut(&connection).map(|slot| *slot = Some(theirs)).is_some()
    }

    /// Says the `last_words` to a process, and whether it had been waiting.
    pub fn dismiss(&mut self, connection: ConnectionId, last_words: &[Vec<u8>], hub: &mut Hub) -> bool {
        last_words.iter().for_each(|word| hub.send_control(connection, word, true));
        hub.close(connection, PARTING);
        self.invited.remove(&connection).flatten().is_some()
    }

    /// This rank can admit nobody any more. Those who wait look for another.
    pub fn stop(&mut self, hub: &mut Hub) {
        let gone = Error::new(ErrorKind::Closed, Phase::Join, "this rank has left the group");
        std::mem::take(self).invited.into_keys().for_each(|connection| hub.kill(connection, gone.clone()));
    }
}
