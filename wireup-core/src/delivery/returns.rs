//! Sends of the caller's memory end only when the transport has let go of every piece of it (I15).

use std::sync::Arc;

use super::mailbox::Mailbox;
use crate::{Completion, OpId, Payload};

/// Counts the pieces of one send that a transport holds. The payload's own count would include the caller's clones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Loan(Option<Arc<()>>);

/// The piece is dropped first.
struct Counted(Payload, #[expect(dead_code)] Arc<()>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Loan {
    pub fn count(&mut self, piece: Payload) -> Payload {
        Payload::from_owner(Counted(piece, self.0.get_or_insert_default().clone()))
    }

    #[inline]
    fn is_back(&mut self) -> bool {
        self.0.as_mut().is_none_or(|count| Arc::get_mut(count).is_some())
    }
}

/// The sends that are over but for their loans. A transport lets go of a piece when that has left, or its link has ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Returns(Vec<(OpId, Completion, Loan)>);

impl Returns {
    #[inline]
    pub(super) fn complete(&mut self, op: OpId, completion: Completion, mut loan: Loan, mailbox: &mut Mailbox) {
        if loan.is_back() { mailbox.ops.complete(op, completion) } else { self.0.push((op, completion, loan)) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn review(&mut self, mailbox: &mut Mailbox) {
        for (op, completion, _) in self.0.extract_if(.., |send| send.2.is_back()) {
            mailbox.ops.complete(op, completion);
        }
    }
}
