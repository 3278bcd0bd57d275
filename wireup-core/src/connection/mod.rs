//! One connection to one peer, from the first dial until all that it was lent has come back.

mod closing;
pub(crate) mod ending;
pub(crate) mod live;
mod liveness;
pub(crate) mod shared;
mod sounding;
mod tally;

use self::live::Live;
use self::shared::Shared;
use crate::delivery::inbox::Inbox;
use crate::delivery::mailbox::mail::Mail;
use crate::delivery::outbox::Outbox;
use crate::delivery::store::Store;
use crate::delivery::transfers::Transfers;
use crate::transport::LinkId;
use crate::{Buffer, Error, Transport};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Connection {
    Live(Box<Live>),
    /// It has no links left. The owner has yet to say what its operations fail with.
    Ended(Box<(Outbox, Inbox)>),
    /// The transport still holds pieces of these transfers' buffers (I5).
    Failed(Box<Transfers>, Error),
    Spent,
}

impl Connection {
    #[inline]
    pub fn live(&self) -> Option<&Live> {
        if let Connection::Live(live) = self { Some(live) } else { None }
    }

    #[inline]
    pub fn live_mut(&mut self) -> Option<&mut Live> {
        if let Connection::Live(live) = self { Some(live) } else { None }
    }

    /// Ends a live connection whose cause is known.
    pub fn end(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        *self = match std::mem::replace(self, Connection::Spent) {
            Connection::Live(live) => Connection::Ended(Box::new(live.conclude(shared, transport))),
            other => other,
        };
    }

    /// Fails the operations of a connection that has ended. Gives the messages that can no longer be received.
    pub fn release(&mut self, error: &Error, store: &mut Store) -> Vec<Mail> {
        let Connection::Ended(halves) = self else { return Vec::new() };
        let (outbox, inbox) = &mut **halves;
        outbox.fail_all(error, store);
        let lost = if inbox.has_seen_offers() { store.mailbox.cut(inbox.source, error) } else { Vec::new() };
        *self = Connection::Failed(Box::new(std::mem::take(&mut inbox.transfers)), error.clone());
        self.fail_idle(store);
        lost
    }

    /// The transport has given a piece of a buffer back.
    pub fn handle_returned(&mut self, link: LinkId, label: u64, buffer: Buffer, filled: bool, shared: &mut Shared) {
        let transfers = match self {
            Connection::Live(live) => return live.handle_returned(link, label, buffer, filled, shared),
            Connection::Ended(halves) => &mut halves.1.transfers,
            Connection::Failed(transfers, _) => transfers,
            Connection::Spent => return,
        };
        // No message is completed after the end: an earlier one of its flow may be lost (I11).
        transfers.take_back(label, Some(buffer), false, &mut shared.store.mailbox);
        self.fail_idle(&mut shared.store);
    }

    fn fail_idle(&mut self, store: &mut Store) {
        if let Connection::Failed(transfers, error) = self {
            transfers.fail_idle(error, &mut store.mailbox);
            if transfers.is_empty() {
                *self = Connection::Spent;
            }
        }
    }
}
