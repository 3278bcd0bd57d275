//! What the owner of a hub can ask of a connection. Each is ignored if the connection has ended.

use std::time::Duration;

use super::Hub;
use super::gate::Gate;
use crate::connection::ending::Cause;
use crate::delivery::inbox::Intake;
use crate::{ConnectionId, Error};

impl<G: Gate> Hub<G> {
    /// Stops waiting for the other end to make the first dial.
    pub fn hurry(&mut self, id: ConnectionId) {
        self.with(id, |live, shared| live.hurry(shared.local.now));
    }

    /// Answers `Notice::Refused`, or repeats the answer: the peer has `span` from now in which to show itself.
    pub fn reprieve(&mut self, id: ConnectionId, span: Duration) {
        self.with(id, |live, shared| live.reprieve(shared.local.now, span));
    }

    /// Says whether others watch the peer for silence. A path through shared memory cannot fail by itself, so it is then not
    /// pinged while it is idle.
    pub fn set_covered(&mut self, id: ConnectionId, is_covered: bool) {
        self.with(id, |live, _| live.is_covered = is_covered);
    }

    /// Measures the round trip of each ready rail.
    pub fn ping(&mut self, id: ConnectionId) {
        self.with(id, |live, _| live.rails.ping());
    }

    /// Queues a control message. A close waits for it only if it is `owed`.
    pub fn send_control(&mut self, id: ConnectionId, bytes: &[u8], owed: bool) {
        self.with(id, |live, _| live.send_control(bytes, owed));
    }

    /// Declines what no receive takes from now on.
    pub fn decline(&mut self, id: ConnectionId) {
        self.with(id, |live, _| live.inbox.restrict(Intake::Decline));
    }

    /// The peer is known to be closing, and so declines what it has not taken: no acknowledgement is awaited. Until
    /// [`drain`](Hub::drain), a link that is lost is not dialled again.
    pub fn excuse(&mut self, id: ConnectionId) {
        if let Some(live) =
            self.slots.get_mut(id.0).filter(|slot| slot.id == id).and_then(|slot| slot.connection.live_mut())
        {
            live.outbox.excuse();
            live.hush(true);
        }
    }

    /// Ends it with no goodbye, as the peer is known to need none. Only if it `lingers` is what was flushed sure to arrive.
    pub fn hang_up(&mut self, id: ConnectionId, lingers: bool) {
        self.with(id, |live, _| live.end(Cause::Closed { acknowledged: !lingers }));
    }

    /// Prepares a close: declines what no receive takes, and has what was sent acknowledged promptly.
    pub fn drain(&mut self, id: ConnectionId) {
        self.with(id, |live, _| {
            live.inbox.restrict(Intake::Decline);
            live.outbox.seek_ack();
            live.hush(false);
        });
    }

    /// Closes, once what was sent has been delivered (I10), or `patience` has run out.
    pub fn close(&mut self, id: ConnectionId, patience: Duration) {
        self.with(id, |live, shared| live.close(shared.local.now, patience));
    }

    /// Fails every send with `error`, and declines nothing from now on: the peer is about to be told the same cause.
    pub fn give_up(&mut self, id: ConnectionId, error: &Error) {
        self.with(id, |live, shared| {
            live.outbox.fail_all(error, &mut shared.store);
            live.inbox.restrict(Intake::Ignore);
        });
    }

    /// Ends it at once, and tells the peer only that it has been given up.
    pub fn kill(&mut self, id: ConnectionId, error: Error) {
        self.with(id, |live, _| live.end(Cause::Killed(error)));
    }

    /// Answers `Notice::Declined`.
    pub fn fail_declined(&mut self, id: ConnectionId, error: &Error) {
        self.with(id, |live, shared| live.outbox.fail_declined(error, &mut shared.store));
    }

    /// Answers `Notice::Ended`: the sends and the matched receives of that connection fail with `error`.
    pub fn release(&mut self, id: ConnectionId, error: &Error) {
        let Some(slot) = self.slots.get_mut(id.0) else { return };
        for mail in slot.connection.release(error, &mut self.shared.store) {
            self.uncharge(&mail);
        }
        self.sweep(id);
    }
}
