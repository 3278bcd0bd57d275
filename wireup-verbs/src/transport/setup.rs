//! From a dial or a knock to an open link.
//!
//! Each end posts its receives before it greets the other, and sends nothing on the queue pair until it knows that
//! the other end can receive. Crossed dials make two links, of which the protocol keeps one.

use std::time::Instant;

use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::errors::link_error;
use wireup_os::interfaces::same_subnet;

use super::{Source, VerbsTransport};
use crate::choice::{End, label, mismatch};
use crate::host;
use crate::link::{Link, Shared, Stage};
use crate::side::{Attempts, Heard, SideChannel, Stranger};
use crate::wire::{Greeting, Locator, READY};

/// The most strangers that one poll lets in.
const ADMISSIONS_PER_POLL: usize = 16;

/// A dial whose side channel is not connected yet. It has no queue pair, so a dead address costs little.
pub(super) struct Dial {
    rail: usize,
    locator: Locator,
    pub(super) attempts: Attempts,
}

impl VerbsTransport {
    pub(super) fn start_dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let malformed = |why| LinkError::new(LinkErrorKind::Malformed, why);
        let mut locator =
            Locator::decode(locator).ok_or(malformed("not an address of this version of the verbs transport"))?;
        let conflict = |rail: usize| {
            let ours = self.rails[rail].entry;
            mismatch((ours.fabric, ours.gid), (locator.fabric, locator.gid))
        };
        let nearest = (0..self.rails.len()).min_by_key(|&rail| {
            let (theirs, (ours, prefix)) = (locator.gid.to_canonical(), self.rails[rail].subnet);
            (conflict(rail).is_some(), ours != theirs, !same_subnet(ours, theirs, prefix))
        });
        let rail = from.or(nearest).filter(|&rail| rail < self.rails.len()).ok_or(malformed("no such RDMA port"))?;
        if let Some(why) = conflict(rail) {
            return Err(self.on_route(rail, &locator, LinkError::new(LinkErrorKind::Unreachable, why)));
        }
        if locator.network != self.info.process.network as u32 {
            // Such an address would lead back to this host, whose refusal would pass for the peer's death.
            locator.addresses.retain(|at| !at.ip().is_loopback() && !self.own_addresses.contains(&at.ip()));
        }
        self.last_id += 1;
        let id = LinkId(self.last_id);
        let (ours, theirs) = (self.rails[rail].subnet.0, locator.gid.to_canonical());
        let from =
            host::side_source(&locator.addresses, theirs, ours, self.acceptor.listeners.address_on(ours).is_some());
        let attempts = Attempts::start(from, &locator.addresses, self.poller.registry(), Source::Link(id).token())
            .map_err(|error| self.on_route(rail, &locator, error))?;
        self.dials.insert(id, Dial { rail, locator, attempts });
        Ok(id)
    }

    fn on_route(&self, rail: usize, to: &Locator, error: LinkError) -> LinkError {
        LinkError::new(error.kind, format!("{} to {}: {error}", self.rails[rail].label(), label(&to.name, to.gid)))
    }

    pub(super) fn admit(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..ADMISSIONS_PER_POLL {
            let id = LinkId(self.last_id + 1);
            if !self.acceptor.admit((id, Source::Link(id).token()), now, self.poller.registry(), sink) {
                break;
            }
            self.last_id = id.0;
            self.hear_stranger(id, sink);
        }
    }

    pub(super) fn handle_side_channel(&mut self, id: LinkId, sink: &mut dyn Sink) {
        if let Some(mut dial) = self.dials.remove(&id) {
            match dial.attempts.poll() {
                Ok(None) => drop(self.dials.insert(id, dial)),
                Ok(Some(side)) => self.request(id, &dial, side).unwrap_or_else(|error| sink.closed(id, error)),
                Err(error) => sink.closed(id, self.on_route(dial.rail, &dial.locator, error)),
            }
        } else {
            self.hear_stranger(id, sink);
        }
        self.with_link(id, |link, shared| hear_peer(link, shared, sink));
    }

    fn request(&mut self, id: LinkId, Dial { rail, locator, .. }: &Dial, side: SideChannel) -> Result<(), LinkError> {
        self.mend(*rail)?;
        let peer = label(&locator.name, locator.gid);
        let mut link = Link::new(id, (*rail, &mut self.rails[*rail]), &peer, &mut Some(side))?;
        let request = Greeting::Request { token: locator.token, port: locator.port, end: link.ours.clone() };
        say(&mut link, &request.encode());
        self.add_link(link);
        Ok(())
    }

    fn hear_stranger(&mut self, id: LinkId, sink: &mut dyn Sink) {
        let heard = self.acceptor.strangers.get_mut(&id).map_or(Heard::Nothing, |stranger| stranger.side.hear());
        if matches!(heard, Heard::Nothing) {
            return;
        }
        let (Some(Stranger { side, from, .. }), Heard::Greeting(bytes)) = (self.acceptor.strangers.remove(&id), heard)
        else {
            return;
        };
        let mut side = Some(side);
        let refusal = match Greeting::decode(&bytes) {
            Ok(Greeting::Request { token, port, end })
                if token == self.token && usize::from(port) < self.rails.len() =>
            {
                match self.accept(id, port.into(), &end, &mut side) {
                    Ok(()) => {
                        sink.accepted(id, &format_args!("{} via {from}", label(&end.name, end.gid)));
                        self.with_link(id, |link, shared| hear_peer(link, shared, sink));
                        return;
                    }
                    Err(error) => {
                        if error.kind == LinkErrorKind::Exhausted {
                            sink.accept_failed(error.clone());
                        }
                        Greeting::Declined(error.to_string())
                    }
                }
            }
            Ok(_) => Greeting::Unknown,
            Err(why) => Greeting::Declined(why),
        };
        // The socket is dropped whether or not it takes the answer.
        let _ = side.map(|mut side| side.channel.send(&refusal.encode()));
    }

    /// Takes `side`, unless it fails before there is a queue pair.
    fn accept(
        &mut self,
        id: LinkId,
        rail: usize,
        theirs: &End,
        side: &mut Option<SideChannel>,
    ) -> Result<(), LinkError> {
        self.mend(rail)?;
        let mut link = Link::new(id, (rail, &mut self.rails[rail]), &label(&theirs.name, theirs.gid), side)?;
        if let Err(error) = link.connect(&self.rails[rail], theirs) {
            say(&mut link, &Greeting::Declined(error.to_string()).encode());
            self.destroy(Box::new(link));
            return Err(error);
        }
        link.stage = Stage::AwaitingReady;
        let reply = Greeting::Reply(link.ours.clone());
        say(&mut link, &reply.encode());
        self.add_link(link);
        Ok(())
    }
}

fn say(link: &mut Link, bytes: &[u8]) {
    if let Err(error) = link.side.channel.send(bytes) {
        let error = link_error(&error);
        link.fail(error.kind, &format!("the side channel failed: {error}"));
    }
}

/// Reads all that a link's side channel has to say, which is at most a reply or one byte, and then its end.
fn hear_peer(link: &mut Link, shared: &mut Shared, sink: &mut dyn Sink) {
    let mut heard_ready = false;
    while link.failure.is_none() {
        match link.side.hear() {
            Heard::Nothing => break,
            Heard::Greeting(bytes) => hear_reply(link, &bytes, shared, sink),
            Heard::Byte(READY) if !std::mem::replace(&mut heard_ready, true) => {
                link.stage = Stage::Open;
                link.advance(shared, sink);
            }
            Heard::Byte(_) => link.fail(LinkErrorKind::Malformed, "the peer said too much on the side channel"),
            Heard::Closed => link.fail(LinkErrorKind::Reset, "the peer closed the link"),
            Heard::Lost if link.stage == Stage::Open => break,
            Heard::Lost => link.fail(LinkErrorKind::Unreachable, "the side channel failed"),
        }
    }
}

fn hear_reply(link: &mut Link, bytes: &[u8], shared: &mut Shared, sink: &mut dyn Sink) {
    match Greeting::decode(bytes) {
        Ok(Greeting::Reply(theirs)) => {
            link.failure = link.connect(shared.rail, &theirs).err();
            if link.failure.is_none() {
                say(link, &[READY]);
                link.stage = Stage::Open;
                sink.connected(link.id);
            }
        }
        Ok(Greeting::Unknown) => link.fail(LinkErrorKind::Refused, "another process now listens at that address"),
        Ok(Greeting::Declined(why)) => link.fail(LinkErrorKind::Unreachable, &format!("the peer declined: {why}")),
        Ok(Greeting::Request { .. }) => link.fail(LinkErrorKind::Malformed, "the other end answered with a request"),
        Err(why) => link.fail(LinkErrorKind::Malformed, &why),
    }
}
