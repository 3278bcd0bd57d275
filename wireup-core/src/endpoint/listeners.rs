//! An endpoint's listeners, and the connections that wait at them.

use std::collections::{BTreeMap, VecDeque};

use crate::ConnectionId;
use crate::hub::gate::Gate;
use crate::link::lobby::Admission;
use crate::wire::handshake::{Grounds, Hello, Purpose};

/// The most connections that may wait at one listener for `accept`.
const MAX_BACKLOG: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Listeners {
    pub backlogs: BTreeMap<u32, VecDeque<ConnectionId>>,
    pub made: u32,
}

impl Gate for Listeners {
    fn vet(&self, hello: &Hello) -> Admission {
        let listener = match hello.purpose {
            Purpose::Listener(listener) => listener,
            Purpose::Member { .. } => return Admission::refuse(Grounds::Unwanted, "this process is not in a group"),
            Purpose::Join | Purpose::Status => {
                return Admission::refuse(Grounds::Leaving, "this process is not in a group");
            }
        };
        match self.backlogs.get(&listener) {
            _ if hello.resumes || !hello.connector => Admission::refuse(Grounds::Leaving, "it has closed"),
            None => Admission::refuse(Grounds::Unwanted, "the listener has been closed"),
            Some(backlog) if backlog.len() >= MAX_BACKLOG => {
                Admission::refuse(Grounds::Unwanted, format!("{MAX_BACKLOG} connections already wait to be accepted"))
            }
            Some(_) => Admission::Admit,
        }
    }

    fn handle_admitted(&mut self, purpose: Purpose, connection: ConnectionId) {
        if let Purpose::Listener(listener) = purpose {
            self.backlogs.entry(listener).and_modify(|backlog| backlog.push_back(connection));
        }
    }
}
