//! Which UCP endpoint carries which links.
//!
//! UCX pairs the *n*th endpoint that one worker makes from another's address with the *n*th that the other makes in
//! return, whatever they were made for. With an endpoint for each link, two dials that crossed would be paired with
//! each other, and closing one would break the other. So all links between two workers share one endpoint, and the
//! offers agree on its *n*, the generation. An endpoint through a listener is paired exactly, and has one link.

use std::collections::BTreeMap;
use std::time::Instant;

use wireup_core::transport::{LinkError, LinkErrorKind};

use crate::ffi::{EndpointId, Status, Worker};
use crate::side::Offer;

/// How many generations a peer may be ahead. It gains one only for an endpoint that this end never made.
const MAX_GENERATIONS_BEHIND: u32 = 256;

#[derive(Default)]
pub struct Route {
    pub links: Vec<u64>,
    /// Operations that UCX has not completed.
    pub operations: usize,
    /// Those of them that send a bulk.
    pub bulks: usize,
    /// The worker at the other end, if further links to it may use this endpoint.
    pub shared_with: Option<u64>,
    /// When its timer is due, while it has no links.
    pub due: Option<Instant>,
    /// Whether a message has come over it. One that never got so far is not kept for the next link.
    pub proven: bool,
}

/// UCX too keeps a count for every worker that it has ever met.
#[derive(Default)]
struct Peer {
    made: u32,
    /// The last one made, while it is sound.
    current: Option<EndpointId>,
}

#[derive(Default)]
pub struct Routes {
    routes: BTreeMap<EndpointId, Route>,
    peers: BTreeMap<u64, Peer>,
}

impl Routes {
    #[inline]
    pub fn get_mut(&mut self, endpoint: EndpointId) -> Option<&mut Route> {
        self.routes.get_mut(&endpoint)
    }

    /// The earliest generation that this end can use with `worker`.
    pub fn generation(&self, worker: u64) -> u32 {
        self.peers.get(&worker).map_or(0, |peer| peer.made - u32::from(peer.current.is_some()))
    }

    /// The endpoint to the sender of `offer` that a `generation` later than its own would replace.
    pub fn superseded(&self, offer: &Offer, generation: u32) -> Option<EndpointId> {
        let ahead = generation.saturating_sub(self.generation(offer.worker));
        self.peers.get(&offer.worker)?.current.filter(|_| (1..=MAX_GENERATIONS_BEHIND).contains(&ahead))
    }

    /// The endpoint of this `generation` to the sender of `offer`, made if need be.
    pub fn reach(&mut self, worker: &mut Worker, offer: &Offer, generation: u32) -> Result<EndpointId, LinkError> {
        let earliest = self.generation(offer.worker);
        if generation < earliest {
            return Err(LinkError::new(LinkErrorKind::Reset, "the UCX endpoint was closed during the dial"));
        }
        if generation - earliest > MAX_GENERATIONS_BEHIND {
            return Err(LinkError::new(
                LinkErrorKind::Malformed,
                "the peer has made too many UCX endpoints to this end",
            ));
        }
        let peer = self.peers.entry(offer.worker).or_default();
        if let Some(endpoint) = peer.current.filter(|_| generation == earliest) {
            return Ok(endpoint);
        }
        peer.current = None;
        loop {
            // UCX counts an attempt that fails, too.
            peer.made += 1;
            // SAFETY: `side` yields an offer only when it is whole, and from a process that holds the locator. Those are
            // trusted to send their worker's address, as UCX's own ports let them write to this process anyway.
            #[allow(unsafe_code)]
            let endpoint = unsafe { worker.connect_worker(&offer.address) };
            let endpoint = endpoint.map_err(|status| link_error(status, "connect"))?;
            if peer.made > generation {
                peer.current = Some(endpoint);
                self.routes.insert(endpoint, Route { shared_with: Some(offer.worker), ..Route::default() });
                return Ok(endpoint);
            }
            worker.skip(endpoint);
        }
    }

    /// Returns when the endpoint was due to be looked at, for having no links.
    pub fn attach(&mut self, endpoint: EndpointId, link: u64) -> Option<Instant> {
        let route = self.routes.entry(endpoint).or_default();
        route.links.push(link);
        route.due.take()
    }

    /// Counts an operation that UCX will complete later.
    pub fn began(&mut self, endpoint: EndpointId, sends_bulk: bool) {
        if let Some(route) = self.routes.get_mut(&endpoint) {
            route.operations += 1;
            route.bulks += usize::from(sends_bulk);
        }
    }

    pub fn ended(&mut self, endpoint: EndpointId, sent_bulk: bool) {
        if let Some(route) = self.routes.get_mut(&endpoint) {
            route.operations -= 1;
            route.bulks -= usize::from(sent_bulk);
        }
    }

    /// Keeps new links off an endpoint, and returns those that it has.
    pub fn retire(&mut self, endpoint: EndpointId) -> Vec<u64> {
        let Some(route) = self.routes.get_mut(&endpoint) else { return Vec::new() };
        if let Some(peer) = route.shared_with.take().and_then(|worker| self.peers.get_mut(&worker)) {
            peer.current.take_if(|current| *current == endpoint);
        }
        route.links.clone()
    }

    pub fn close(&mut self, worker: &mut Worker, endpoint: EndpointId) {
        self.retire(endpoint);
        self.routes.remove(&endpoint);
        worker.close(endpoint);
    }
}

/// `action` completes "UCX could not".
pub fn link_error(status: Status, action: &str) -> LinkError {
    let (kind, hint) = match status {
        Status::UNREACHABLE => {
            (LinkErrorKind::Unreachable, "; do UCX_TLS and the devices of both ends have a path in common?")
        }
        Status::TIMED_OUT | Status::ENDPOINT_TIMEOUT => (LinkErrorKind::Unreachable, ""),
        Status::NO_MEMORY => (LinkErrorKind::Exhausted, "; see ulimit -l, and the room in /dev/shm"),
        _ => (LinkErrorKind::Reset, ""),
    };
    LinkError::new(kind, format!("UCX could not {action}: {status}{hint}"))
}
