//! Large payloads while a transport may have clones of them.
//!
//! A transport drops its clones under the lock, at a time that nothing reports, and the last clone runs the destructor
//! of the payload's owner. So it is given a stand-in on the same memory, whose last clone only queues the payload.
//! A small payload needs none: it is copied on its way to a transport, and comes back with its completion.

use std::sync::Arc;

use crossbeam_queue::SegQueue;
use wireup_core::{Payload, Rank};

#[derive(Default)]
pub(crate) struct Loan {
    pub payload: Payload,
    /// It is a copy for this rank, and holds a part of the budget for copies.
    pub reserved_for: Option<Rank>,
}

struct StandIn {
    loan: Loan,
    returns: Loans,
}

impl AsRef<[u8]> for StandIn {
    fn as_ref(&self) -> &[u8] {
        &self.loan.payload
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.returns.0.push(std::mem::take(&mut self.loan));
    }
}

/// The loans that have ended: at most one for each send, until the lock is next let go.
#[derive(Default)]
pub(crate) struct Loans(Arc<SegQueue<Loan>>);

impl Loans {
    pub(crate) fn lend(&self, payload: Payload, reserved_for: Option<Rank>) -> Payload {
        Payload::from_owner(StandIn { loan: Loan { payload, reserved_for }, returns: Loans(self.0.clone()) })
    }

    #[inline]
    pub(crate) fn has_returns(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn poll_return(&self) -> Option<Loan> {
        self.0.pop()
    }
}
