//! Admitting the links that peers dial, and the connections that they begin.

use super::gate::Gate;
use super::names::Names;
use super::{Hub, Slot};
use crate::ConnectionId;
use crate::connection::live::{Live, Name};
use crate::connection::shared::Terms;
use crate::link::lobby::{Admission, Host, Proven};
use crate::link::rails::FOLLOWER_DELAY;
use crate::transport::{LinkId, Sink};
use crate::types::arena::Arena;
use crate::wire::handshake::{Grounds, Hello, Purpose};

fn name_of(hello: &Hello) -> Name {
    Name { peer: hello.from.incarnation, serial: hello.serial, connector: !hello.connector }
}

fn vet(hello: &Hello, gate: &impl Gate, names: &Names, leaving: bool) -> Admission {
    let name = name_of(hello);
    let admission = match (hello.purpose, names.get(name)) {
        (Purpose::Join | Purpose::Status, _) => gate.vet(hello),
        (purpose, Some((_, known))) if known == purpose => Admission::Admit,
        (_, Some(_)) => Admission::refuse(Grounds::Unwanted, "the connection is for something else"),
        _ if names.has_ended(name) => Admission::refuse(Grounds::Leaving, "the connection has ended"),
        _ => match gate.vet(hello) {
            Admission::Wait if leaving => Admission::refuse(Grounds::Leaving, "it has given up joining"),
            // A connection that this end has had must not start afresh, with its stream at the beginning (I11).
            Admission::Admit if leaving || hello.resumes => Admission::refuse(Grounds::Leaving, "it has closed"),
            admission => admission,
        },
    };
    match admission {
        Admission::Refuse(mut refusal) if refusal.grounds == Grounds::Leaving => {
            refusal.last_words = gate.last_words();
            Admission::Refuse(refusal)
        }
        admission => admission,
    }
}

/// The parts of a hub that its lobby consults.
struct Parts<'a, G> {
    gate: &'a G,
    names: &'a Names,
    slots: &'a Arena<Slot>,
    leaving: bool,
}

impl<G: Gate> Host for Parts<'_, G> {
    fn vet(&self, hello: &Hello) -> Admission {
        vet(hello, self.gate, self.names, self.leaving)
    }

    fn first_bytes(&self, hello: &Hello) -> &[u8] {
        let known = self.names.get(name_of(hello)).filter(|known| known.1 == hello.purpose);
        known.and_then(|(id, _)| self.slots.get(id.0)?.connection.live()).map_or(&[], Live::first_bytes)
    }
}

impl<G: Gate> Hub<G> {
    /// The gate.
    pub fn gate(&self) -> &G {
        &self.gate
    }

    /// The gate, for a change that makes no difference to a dialler that already waits.
    pub fn gate_mut(&mut self) -> &mut G {
        &mut self.gate
    }

    /// Changes the gate, and looks again at those who wait.
    pub fn change_gate<R>(&mut self, change: impl FnOnce(&mut G) -> R) -> R {
        let result = change(&mut self.gate);
        let parts = Parts { gate: &self.gate, names: &self.names, slots: &self.slots, leaving: self.leaving };
        self.lobby.review(&mut self.shared.local, &parts);
        result
    }

    /// Admits no new connection from now on, other than to join or to ask.
    pub fn leave(&mut self) {
        self.leaving = true;
        self.change_gate(|_| ());
    }

    /// Whether [`leave`](Hub::leave) has been called.
    pub fn is_leaving(&self) -> bool {
        self.leaving
    }

    /// Stops counting a guest among the few that are served at once. The owner answers for how many it keeps.
    pub fn keep_guest(&mut self, id: ConnectionId) {
        self.guests.remove(&id);
    }

    /// Why whoever dials this process now is kept waiting.
    pub fn hindrance(&self) -> Option<String> {
        self.lobby.hindrance(&self.shared.local)
    }

    pub(super) fn handle_lobby_packet(&mut self, link: LinkId, packet: &[u8]) {
        let parts = Parts { gate: &self.gate, names: &self.names, slots: &self.slots, leaving: self.leaving };
        let proven = self.lobby.handle_packet(link, packet, &mut self.shared.local, &parts);
        let Some(Proven { hello, first_bytes, rest }) = proven else { return };
        let (purpose, is_brief) = (hello.purpose, hello.purpose.is_brief());
        let known = self.names.get(name_of(&hello)).filter(|_| !is_brief).map(|known| known.0);
        let id = known.unwrap_or_else(|| {
            let id = self.open(Terms {
                purpose,
                peer: hello.from.clone(),
                serial: hello.serial,
                connector: !hello.connector && !is_brief,
                pinned: None,
                hold_back: FOLLOWER_DELAY,
                timeout: self.config().timeout,
            });
            self.guests.extend(is_brief.then_some(id));
            self.gate.handle_admitted(purpose, id);
            id
        });
        self.with(id, |live, shared| live.handle_accepted(link, hello, first_bytes, shared));
        if !rest.is_empty() {
            self.packet(link, rest);
        }
    }
}
