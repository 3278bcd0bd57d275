//! Making links.
//!
//! By worker address, the two ends first exchange offers over the side channel; by host and port, UCX's connection
//! manager does the like. Either way the dialler then sends `Open` through UCX and the listener answers it, and only
//! that is reported. A flush would not do: it succeeds against a stopped peer.

use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use mio::Token;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::side::Dials;

use super::link::{Dial, Link, Stage};
use super::{Timer, UcxTransport};
use crate::ffi::{ConnRequest, EndpointId, Protocol, Status, Ticket};
use crate::frame::Head;
use crate::locator::{Addressing, Locator};
use crate::side::{Channel, Offer, WorkerAddress};
use crate::{routes, table};

/// Accepted links that have not shown the proof. One more displaces the oldest.
const MAX_STRANGERS: usize = 64;
/// Requests at a UCP listener that may wait while this end is not accepting.
const MAX_REQUESTS: usize = 4096;
const ACCEPTS_PER_POLL: usize = 32;
/// How long an accepted link may stay unknown to the protocol, which cannot end it.
const ACCEPT_LIMIT: Duration = Duration::from_secs(60);
/// How long a refusal at one of a peer's addresses waits for the others, which may never answer.
const REFUSAL_GRACE: Duration = Duration::from_millis(300);
/// How often one address of a UCP listener may reset a dial.
const MAX_RESETS: u32 = 8;

impl UcxTransport {
    pub(super) fn start_dial(&mut self, locator: &[u8]) -> Result<u64, LinkError> {
        let locator = Locator::decode(locator)
            .ok_or(LinkError::new(LinkErrorKind::Malformed, "the address is not one of wireup's UCX transport"))?;
        if locator.addressing != self.locator.addressing {
            let (theirs, ours) = (locator.addressing, self.locator.addressing);
            return Err(LinkError::new(
                LinkErrorKind::Malformed,
                format!("its addressing is {theirs:?}, not {ours:?}"),
            ));
        }
        if self.links.len() >= table::MAX_ENTRIES {
            return Err(LinkError::new(LinkErrorKind::Exhausted, format!("the limit is {} links", table::MAX_ENTRIES)));
        }
        let local = locator.network == self.locator.network;
        let candidates = self.host.candidates(&locator.addresses, local);
        let dial = Dial {
            proofs: locator.proofs,
            worker: (locator.addressing == Addressing::WorkerAddress).then(|| locator.worker()),
            untried: candidates.into_iter().map(|ip| SocketAddr::new(ip, locator.port)).collect(),
            racing: Dials::default(),
            resets: 0,
            error: None,
        };
        let key = self.links.insert(Link { local, ..Link::new(Stage::Dialling(Box::new(dial))) });
        self.try_addresses(key);
        Ok(key)
    }

    /// Tries the addresses that are left: all at once for a side channel, and the next one for a UCP listener.
    fn try_addresses(&mut self, key: u64) {
        let Some(Link { stage: Stage::Dialling(dial), .. }) = self.links.get_mut(key) else { return };
        if dial.worker.is_none() && !dial.untried.is_empty() {
            return match self.worker.connect_listener(dial.untried[0]) {
                Ok(endpoint) => {
                    self.attach(key, endpoint);
                    self.wire(key, endpoint);
                }
                Err(status) => self.on_listener_error(key, status),
            };
        }
        for address in mem::take(&mut dial.untried) {
            if let Err(error) = dial.racing.start(address, self.poller.registry(), Token(key as usize)) {
                dial.note(error);
            }
        }
        if dial.racing.is_empty() {
            let error = dial.take_error();
            self.fail(key, error, Duration::ZERO);
        }
    }

    /// Lets UCX connect an endpoint before anything is queued on it, by either end. If the peer dies meanwhile, 1.13
    /// aborts on a queued wire-up message, and 1.18 crashes on a queued active message.
    fn wire(&mut self, key: u64, endpoint: EndpointId) {
        self.routes.began(endpoint, false);
        self.worker.flush(Ticket { link: key, endpoint, label: 0, len: 0 });
    }

    /// The flush has ended. That proves nothing about the peer.
    pub(super) fn on_wired(&mut self, Ticket { link: key, endpoint, .. }: Ticket, status: Status) {
        self.routes.ended(endpoint, false);
        let Some(link) = self.links.get_mut(key).filter(|link| link.endpoint == Some(endpoint)) else { return };
        match (&link.stage, &mut link.channel) {
            _ if status != Status::OK => self.on_endpoint_error(endpoint, status),
            (Stage::Dialling(dial), _) => {
                let proof = dial.proofs.dialler;
                self.send_open(key, proof);
            }
            (Stage::Accepting { generation, .. }, Some(channel)) => {
                let answer = offer(&self.locator, &self.address, link.local, key, *generation);
                let answer = Offer { proof: self.locator.proofs.listener, ..answer };
                if channel.send(&answer).is_err() {
                    self.remove(key);
                }
            }
            _ => {}
        }
    }

    /// One address of a dial has failed.
    fn try_next(&mut self, key: u64, error: LinkError) {
        self.detach(key);
        let Some(Link { stage: Stage::Dialling(dial), channel, .. }) = self.links.get_mut(key) else { return };
        *channel = None;
        if dial.worker.is_none() && !dial.untried.is_empty() {
            dial.untried.remove(0);
            dial.resets = 0;
        }
        dial.note(error);
        self.try_addresses(key);
    }

    pub(super) fn on_listener_error(&mut self, key: u64, status: Status) {
        if let Some(Link { stage: Stage::Dialling(dial), .. }) = self.links.get_mut(key) {
            // UCX now and then reports a refusal as a reset, and the protocol needs to know which it was.
            dial.resets += 1;
            if status == Status::CONNECTION_RESET && dial.resets < MAX_RESETS {
                self.detach(key);
                return self.try_addresses(key);
            }
        }
        let error = match status {
            Status::NOT_CONNECTED | Status::REJECTED => {
                LinkError::new(LinkErrorKind::Refused, format!("connection refused: {status}"))
            }
            _ => routes::link_error(status, "connect"),
        };
        self.try_next(key, error);
    }

    pub(super) fn on_socket(&mut self, key: u64) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.ending.is_none()) else { return };
        let Some(channel) = &mut link.channel else { return self.on_racing(key) };
        let written = channel.write();
        match &link.stage {
            _ if link.endpoint.is_some() => {
                if let Err(error) = written.and_then(|()| channel.watch()) {
                    self.on_hang_up(key, error);
                }
            }
            Stage::Dialling(dial) => match written.and_then(|()| channel.receive(dial.proofs.listener)) {
                Ok(Some(answer)) => self.on_answer(key, &answer),
                Ok(None) => {}
                Err(error) => self.try_next(key, error),
            },
            _ => match channel.receive(self.locator.proofs.dialler) {
                Ok(Some(offer)) => self.on_offer(key, &offer),
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!(%error, "dropped a stranger on the UCX side channel");
                    if error.kind == LinkErrorKind::Refused {
                        // They may be looking for an earlier owner of this port. If this is lost they see a reset.
                        let _ = channel.send(&Offer::default());
                    }
                    self.remove(key);
                }
            },
        }
    }

    fn on_racing(&mut self, key: u64) {
        let Some(Link { stage: Stage::Dialling(dial), channel, deadline, local, .. }) = self.links.get_mut(key) else {
            return;
        };
        let Some(worker) = dial.worker else { return };
        let (winner, failed) = dial.racing.poll();
        failed.into_iter().for_each(|(_, error)| dial.note(error));
        let Some(socket) = winner else {
            if dial.racing.is_empty() {
                self.try_addresses(key);
            } else if dial.is_refused() && deadline.is_none() {
                self.set_deadline(key, Some(REFUSAL_GRACE));
            }
            return;
        };
        dial.untried = dial.racing.abandon();
        let offer = offer(&self.locator, &self.address, *local, key, self.routes.generation(worker));
        let offer = Offer { proof: dial.proofs.dialler, ..offer };
        let sent = channel.insert(Channel::new(socket)).send(&offer);
        self.set_deadline(key, None);
        match sent {
            Ok(()) => self.on_socket(key),
            Err(error) => self.try_next(key, error),
        }
    }

    fn on_offer(&mut self, key: u64, offer: &Offer) {
        self.strangers.retain(|&stranger| stranger != key);
        let Some(Link { stage: Stage::Accepting { generation, .. }, .. }) = self.links.get_mut(key) else { return };
        let agreed = offer.generation.max(self.routes.generation(offer.worker));
        *generation = agreed;
        if let Err(error) = self.join(key, offer, agreed) {
            self.end_accepting(key, &error);
        }
    }

    /// Ends a link that the protocol has not been told of, so that only the dialler can report why.
    pub(super) fn end_accepting(&mut self, key: u64, error: &LinkError) {
        tracing::debug!(%error, "could not accept a UCX link");
        if let Some(channel) = self.links.get_mut(key).and_then(|link| link.channel.as_mut())
            && !channel.has_sent()
        {
            // If this is lost, the dialler sees a reset.
            let _ = channel.send(&Offer { proof: self.locator.proofs.listener, ..Offer::default() });
        }
        self.remove(key);
    }

    fn on_answer(&mut self, key: u64, answer: &Offer) {
        if let Err(error) = self.join(key, answer, answer.generation) {
            self.fail(key, error, Duration::ZERO);
        }
    }

    /// Puts a link on the endpoint of `generation` to the sender of `offer`.
    fn join(&mut self, key: u64, offer: &Offer, generation: u32) -> Result<(), LinkError> {
        if let Some(old) = self.routes.superseded(offer, generation) {
            self.fail_endpoint(old, &LinkError::new(LinkErrorKind::Reset, "the peer has closed its UCX endpoint"));
        }
        let endpoint = self.routes.reach(&mut self.worker, offer, generation)?;
        self.attach(key, endpoint);
        if let Some(link) = self.links.get_mut(key) {
            (link.remote, link.local) = (offer.link, offer.network == self.locator.network);
        }
        self.wire(key, endpoint);
        Ok(())
    }

    fn attach(&mut self, key: u64, endpoint: EndpointId) {
        if let Some(link) = self.links.get_mut(key) {
            link.endpoint = Some(endpoint);
            if let Some(timer) = self.routes.attach(endpoint, key) {
                self.timers.remove(&(timer, Timer::Settle(endpoint)));
                self.timers.remove(&(timer, Timer::Idle(endpoint)));
            }
        }
    }

    fn send_open(&mut self, key: u64, proof: u64) {
        self.send_frame(key, Protocol::Introduced, Head::Open { sender: key }, &[&proof.to_le_bytes()]);
    }

    /// `key` is zero from a dialler at a UCP listener, which is known by its endpoint.
    pub(super) fn on_open(
        &mut self,
        key: u64,
        from: Option<EndpointId>,
        sender: u64,
        proof: &[u8],
        sink: &mut dyn Sink,
    ) {
        let key = match (key, from.and_then(|endpoint| self.routes.get_mut(endpoint))) {
            (0, Some(route)) if route.shared_with.is_none() => route.links.first().copied().unwrap_or(0),
            _ => key,
        };
        let Some(link) = self.links.get_mut(key) else { return };
        let Some(route) = link.endpoint.and_then(|endpoint| self.routes.get_mut(endpoint)) else { return };
        route.proven = true;
        let ours = self.locator.proofs;
        match &link.stage {
            Stage::Dialling(dial) if proof == dial.proofs.listener.to_le_bytes() => {
                (link.stage, link.remote) = (Stage::Up, sender);
                sink.connected(LinkId(key));
            }
            Stage::Dialling(_) => {
                self.try_next(key, LinkError::new(LinkErrorKind::Refused, "another process listens there now"));
            }
            Stage::Accepting { from, .. } if proof == ours.dialler.to_le_bytes() => {
                sink.accepted(LinkId(key), from);
                (link.stage, link.remote) = (Stage::Up, sender);
                if link.ending.is_none() {
                    self.set_deadline(key, None);
                }
                self.strangers.retain(|&stranger| stranger != key);
                self.send_open(key, ours.listener);
            }
            Stage::Accepting { .. } => {
                // An answer without the proof, upon which the dialler hangs up. From its key, others could be guessed.
                link.remote = sender;
                self.send_frame(key, Protocol::Introduced, Head::Open { sender: 0 }, &[&[0; 8]]);
            }
            Stage::Up | Stage::Closing { .. } => {}
        }
    }

    pub(super) fn on_request(&mut self, request: ConnRequest) {
        if self.requests.len() < MAX_REQUESTS { self.requests.push_back(request) } else { self.worker.reject(request) }
    }

    pub(super) fn can_accept(&self) -> bool {
        // A request at a UCP listener costs an endpoint and shows its proof late, so these wait for room.
        let request = !self.requests.is_empty() && self.strangers.len() < MAX_STRANGERS;
        (self.listeners.is_due() || request) && self.has_room()
    }

    /// Whether the protocol and the table of links allow for more.
    pub(super) fn has_room(&self) -> bool {
        self.accepting && self.links.len() < table::MAX_ENTRIES - ACCEPTS_PER_POLL * 64
    }

    pub(super) fn accept(&mut self, sink: &mut dyn Sink) {
        while self.strangers.len() < MAX_STRANGERS
            && let Some(request) = self.requests.pop_front()
        {
            let from = self.worker.origin(&request).map_or("an unknown address".to_owned(), |from| from.to_string());
            match self.worker.accept(request) {
                Ok(endpoint) => {
                    let key = self.admit(from, None);
                    self.attach(key, endpoint);
                }
                Err(status) => tracing::debug!(%status, from, "could not accept a UCX endpoint"),
            }
        }
        for _ in 0..ACCEPTS_PER_POLL {
            let (socket, from) =
                match self.listeners.accept(self.poller.registry(), Token(self.links.next_key() as usize)) {
                    Ok(Some(accepted)) => accepted,
                    Ok(None) => return,
                    Err(error) => return sink.accept_failed(error),
                };
            let key = self.admit(from.to_string(), Some(Channel::new(socket)));
            self.on_socket(key);
            if self.strangers.len() > MAX_STRANGERS {
                self.remove(self.strangers[0]);
            }
        }
    }

    fn admit(&mut self, from: String, channel: Option<Channel>) -> u64 {
        let key = self.links.insert(Link { channel, ..Link::new(Stage::Accepting { from, generation: 0 }) });
        self.strangers.push_back(key);
        self.set_deadline(key, Some(ACCEPT_LIMIT));
        key
    }
}

/// This end's offer, still without its proof.
fn offer(locator: &Locator, address: &WorkerAddress, local: bool, link: u64, generation: u32) -> Offer {
    let address = if local { &address.local } else { &address.remote }.clone();
    Offer { proof: 0, worker: locator.worker(), network: locator.network, link, generation, address }
}

impl Dial {
    fn is_refused(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind == LinkErrorKind::Refused)
    }

    /// A refusal says that the peer is gone, so it is kept over a mere lack of route.
    fn note(&mut self, error: LinkError) {
        if self.error.is_none() || error.kind != LinkErrorKind::Unreachable {
            self.error = Some(error);
        }
    }

    pub(super) fn take_error(&mut self) -> LinkError {
        let none = "it has no address that the interfaces allowed here can reach";
        self.error.take().unwrap_or(LinkError::new(LinkErrorKind::Unreachable, none))
    }
}
