//! Ending links and endpoints. Nothing here needs the peer's help to finish.

use std::mem;
use std::time::{Duration, Instant};

use wireup_core::internal::Deaf;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};
use wireup_core::{Buffer, Transport};
use wireup_os::side::Listeners;

use super::link::{Link, Stage};
use super::{Timer, UcxTransport};
use crate::ffi::{EndpointId, Status};
use crate::routes;

/// How long a closed link has to deliver its packets.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// The side channel's end can overtake the peer's last packets, so a link outlives it until it has been this quiet.
pub(super) const HANG_UP_GRACE: Duration = Duration::from_millis(50);
/// How long the end of a link is put off while UCX has work, which may be that link's last packets.
const BUSY_GRACE: Duration = Duration::from_millis(200);
/// How long an endpoint without links may keep operations, which only closing it cancels.
const SETTLE_LIMIT: Duration = Duration::from_millis(100);
/// How long an endpoint without links is kept for the next one.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// How long after its link has ended a buffer may stay with UCX, before another is given back in its place.
const RECLAIM_LIMIT: Duration = Duration::from_millis(300);
/// How long `Drop` waits for closed links: while UCX holds their packets, and while their peers have not hung up.
const DROP_SEND_LIMIT: Duration = Duration::from_secs(2);
const DROP_HANG_UP_LIMIT: Duration = Duration::from_millis(100);

impl UcxTransport {
    pub(super) fn start_close(&mut self, key: u64) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.is_reported()) else { return };
        if !link.is_up() {
            return self.remove(key);
        }
        link.stage = Stage::Closing { said: false };
        self.release_buffers(key);
        self.set_deadline(key, Some(CLOSE_LIMIT));
        self.say_goodbye(key);
    }

    /// The goodbye is an empty packet, so it is delivered after the others. Bulks keep no order, and have to end first.
    pub(super) fn say_goodbye(&mut self, key: u64) {
        if let Some(Link { stage: Stage::Closing { said }, outbound, ending: None, .. }) = self.links.get_mut(key)
            && outbound.bulks == 0
            && !mem::replace(said, true)
        {
            self.send_in_turn(key, &[]);
        }
    }

    pub(super) fn on_hang_up(&mut self, key: u64, error: LinkError) {
        match self.links.get(key).map(|link| &link.stage) {
            Some(Stage::Closing { .. }) => self.remove(key),
            _ => self.fail(key, error, HANG_UP_GRACE),
        }
    }

    /// A packet has arrived after the peer hung up, and more may follow.
    pub(super) fn prolong(&mut self, key: u64) {
        self.set_deadline(key, Some(HANG_UP_GRACE));
    }

    pub(super) fn on_endpoint_error(&mut self, endpoint: EndpointId, status: Status) {
        let first = self.routes.get_mut(endpoint).and_then(|route| route.links.first().copied());
        match first.and_then(|key| Some((key, self.links.get(key)?))) {
            Some((key, Link { stage: Stage::Dialling(dial), .. })) if dial.worker.is_none() => {
                self.on_listener_error(key, status);
            }
            _ => self.fail_endpoint(endpoint, &routes::link_error(status, "reach the peer")),
        }
    }

    pub(super) fn fail_endpoint(&mut self, endpoint: EndpointId, error: &LinkError) {
        let links = self.routes.retire(endpoint);
        if links.is_empty() {
            self.close_endpoint(endpoint);
        }
        for key in links {
            self.fail(key, error.clone(), Duration::ZERO);
        }
    }

    /// Has a later poll end the link, once `grace` has passed. The first cause is the one reported.
    pub(super) fn fail(&mut self, key: u64, error: LinkError, grace: Duration) {
        if let Some(link) = self.links.get_mut(key).filter(|link| link.ending.is_none()) {
            link.ending = Some(error);
            self.set_deadline(key, Some(grace));
        }
    }

    /// Ends a link now, and says so if the protocol still cares.
    pub(super) fn end(&mut self, key: u64, error: LinkError, sink: &mut dyn Sink) {
        match self.links.get(key).map(|link| &link.stage) {
            Some(Stage::Accepting { .. }) => return self.end_accepting(key, &error),
            Some(Stage::Dialling(_) | Stage::Up) => sink.closed(LinkId(key), error),
            Some(Stage::Closing { .. }) | None => {}
        }
        self.remove(key);
    }

    /// Ends a link now. Hanging up, or closing its own endpoint, tells the peer.
    pub(super) fn remove(&mut self, key: u64) {
        self.links.get(key).into_iter().for_each(Link::hang_up);
        self.release_buffers(key);
        self.set_deadline(key, None);
        self.detach(key);
        if let Some(Link { stage: Stage::Accepting { .. }, .. }) = self.links.remove(key) {
            self.strangers.retain(|&stranger| stranger != key);
        }
    }

    fn release_buffers(&mut self, key: u64) {
        let Some(link) = self.links.get_mut(key) else { return };
        self.unfilled.extend(link.spoiled.drain(..).map(|(label, buffer)| (key, label, buffer)));
        if mem::take(&mut link.receiving) > 0 {
            self.timers.insert((Instant::now() + RECLAIM_LIMIT, Timer::Reclaim(key)));
        }
    }

    pub(super) fn return_unfilled(&mut self, sink: &mut dyn Sink) {
        for (key, label, buffer) in self.unfilled.drain(..) {
            sink.unfilled(LinkId(key), label, buffer);
        }
    }

    /// Takes a link off its endpoint.
    pub(super) fn detach(&mut self, key: u64) {
        let Some(endpoint) = self.links.get_mut(key).and_then(|link| link.endpoint.take()) else { return };
        let Some(route) = self.routes.get_mut(endpoint) else { return };
        route.links.retain(|&link| link != key);
        if route.links.is_empty() && (route.shared_with.is_none() || !route.proven) {
            self.close_endpoint(endpoint);
        } else if route.links.is_empty() {
            let due = *route.due.insert(Instant::now() + SETTLE_LIMIT);
            self.timers.insert((due, Timer::Settle(endpoint)));
        }
    }

    fn close_endpoint(&mut self, endpoint: EndpointId) {
        // Its timer, if it has one, will find nothing.
        self.routes.close(&mut self.worker, endpoint);
    }

    /// `quiet` is whether UCX has just been seen to have nothing more to deliver.
    pub(super) fn expire(&mut self, quiet: bool, sink: &mut dyn Sink) {
        let now = Instant::now();
        while let Some(&(due, timer)) = self.timers.first()
            && due + if quiet { Duration::ZERO } else { BUSY_GRACE } <= now
        {
            self.timers.pop_first();
            match timer {
                Timer::Link(key) => {
                    let Some(link) = self.links.get_mut(key) else { continue };
                    let error = link.ending.take().unwrap_or_else(|| match &mut link.stage {
                        Stage::Dialling(dial) => dial.take_error(),
                        _ => LinkError::new(LinkErrorKind::Unreachable, "the peer did not answer"),
                    });
                    self.end(key, error, sink);
                }
                Timer::Reclaim(key) => {
                    for ticket in self.worker.disown_receives(key) {
                        self.unfilled.push((key, ticket.label, Buffer::zeroed(ticket.len)));
                    }
                }
                Timer::Settle(endpoint) => match self.routes.get_mut(endpoint) {
                    Some(route) if route.operations == 0 => {
                        self.timers.insert((*route.due.insert(now + IDLE_LIMIT), Timer::Idle(endpoint)));
                    }
                    _ => self.close_endpoint(endpoint),
                },
                Timer::Idle(endpoint) => self.close_endpoint(endpoint),
            }
        }
    }

    /// How long, in all, `Drop` should wait for the links that are closing.
    fn linger(&self) -> Duration {
        let limit = |(_, link): (u64, &Link)| match link.stage {
            Stage::Closing { said: true } if link.outbound.frames == 0 => DROP_HANG_UP_LIMIT,
            Stage::Closing { .. } => DROP_SEND_LIMIT,
            _ => Duration::ZERO,
        };
        self.links.iter().map(limit).max().unwrap_or_default()
    }
}

impl Drop for UcxTransport {
    fn drop(&mut self) {
        if self.worker.is_forked() {
            return;
        }
        self.listeners = Listeners::default();
        self.accepting = false;
        let start = Instant::now();
        while let Some(left) = self.linger().checked_sub(start.elapsed()).filter(|left| !left.is_zero()) {
            self.sleep(Some(left));
            self.poll(&mut Deaf);
        }
        self.links.iter().for_each(|(_, link)| link.hang_up());
        while let Some(request) = self.requests.pop_front() {
            self.worker.reject(request);
        }
    }
}
