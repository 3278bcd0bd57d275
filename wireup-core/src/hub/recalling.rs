//! Getting an operation's memory back, whatever the peer does (I15).

use std::time::Duration;

use super::Hub;
use super::gate::Gate;
use crate::{Buffer, ConnectionId, Error, ErrorKind, OpId, Phase};

/// How long the pieces that a transport holds have to move, before their links are reset.
const GRACE: Duration = Duration::from_millis(20);

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, Phase::Transfer, "the operation was cancelled")
}

impl<G: Gate> Hub<G> {
    /// Has `op` complete at once, or else within a moment, even if the peer is frozen. That takes a flush and polls.
    ///
    /// A receive fails as cancelled, even if it has completed and not been taken, and its message stays for the next one.
    /// A send fails as cancelled if the peer cannot have got all of it, and then never will. Otherwise it succeeds, and
    /// a copy goes on. Without the memory to keep the message in, the operation goes on as it was.
    pub fn recall(&mut self, op: OpId) {
        let mailbox = &mut self.shared.store.mailbox;
        let connection = if let Some((id, stage)) = mailbox.ops.sending(op) {
            self.with(id, |live, shared| live.outbox.recall(op, stage, &cancelled(), &mut shared.store)).map(|()| id)
        } else if let Some((id, offer, len)) = mailbox.transfer_of(op) {
            let Ok(room) = Buffer::try_zeroed_up_to(len, mailbox.max_allocation_bytes) else { return };
            self.with(id, |live, shared| live.inbox.transfers.rehouse(offer, room, &mut shared.store.mailbox))
                .map(|()| id)
        } else {
            mailbox.recall(op, cancelled);
            None
        };
        if let Some(id) = connection.filter(|_| !self.is_done(op)) {
            self.recalls.push_back((self.now() + GRACE, op, id));
        }
    }

    pub(super) fn handle_recall_timeouts(&mut self) {
        let now = self.now();
        while let Some((_, op, id)) = self.recalls.pop_front_if(|recall| recall.0 <= now) {
            if self.shared.store.mailbox.ops.is_pending(op) {
                self.with(id, |live, shared| live.reset_links(|_| true, shared));
            }
        }
    }

    /// Has the receives whose messages were taken back wait again.
    #[cold]
    pub(super) fn repost_withdrawn(&mut self) {
        for (op, buffer, id) in std::mem::take(&mut self.shared.store.mailbox.withdrawn) {
            let may_wait = self.takes_messages(id);
            if let Some((claim, mail)) = self.shared.store.mailbox.handle_withdrawn(op, buffer, may_wait) {
                self.give(claim, mail);
            }
        }
    }

    fn takes_messages(&self, id: ConnectionId) -> bool {
        self.get(id).is_some_and(|live| !live.is_closing() && live.inbox.is_keeping())
    }
}
