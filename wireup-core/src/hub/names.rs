//! Finding a connection by the name that both of its ends know.

use std::collections::{BTreeMap, VecDeque};

use crate::ConnectionId;
use crate::connection::live::Name;
use crate::wire::handshake::Purpose;

/// How many ended connections are remembered, so that a link of theirs that arrives late does not start them again.
const REMEMBERED: usize = 1024;

/// Connections of one link have no name, since nothing ever looks for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Names {
    live: BTreeMap<Name, (ConnectionId, Purpose)>,
    ended: VecDeque<Name>,
}

impl Names {
    pub fn get(&self, name: Name) -> Option<(ConnectionId, Purpose)> {
        self.live.get(&name).copied()
    }

    /// Of connections to a listener. A member's owner remembers for itself, and knows why.
    pub fn has_ended(&self, name: Name) -> bool {
        self.ended.contains(&name)
    }

    pub fn insert(&mut self, name: Name, id: ConnectionId, purpose: Purpose) {
        self.live.extend((!purpose.is_brief()).then_some((name, (id, purpose))));
    }

    pub fn remove(&mut self, name: Name, purpose: Purpose) {
        if !purpose.is_brief() {
            self.live.remove(&name);
        }
        if let Purpose::Listener(_) = purpose {
            self.ended.truncate(REMEMBERED - 1);
            self.ended.push_front(name);
        }
    }
}
