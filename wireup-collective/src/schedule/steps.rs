//! What one rank does for one piece.

use crate::action::{Area, Compute, Span, Ticket, Transfer, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    Send(Transfer),
    Receive(Transfer),
    Compute(Compute),
    /// Until the transfer that is the step with this index has ended.
    Await(usize),
    /// Takes the place of a transfer that has.
    Ended,
}

/// Steps to be taken in order. The piece is finished once they have been, and its transfers have ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Steps {
    pub list: Vec<Step>,
    /// How many scratch buffers it needs. It numbers them from 0, whichever it is given.
    pub scratch: u16,
}

impl Steps {
    pub(super) fn scratch(&mut self, len: usize) -> Span {
        self.scratch += 1;
        Span::new(Area::Scratch(self.scratch - 1), 0..len)
    }

    /// Gives the step that waits for it.
    pub(super) fn send(&mut self, peer: u32, tag: u32, span: Span) -> Step {
        self.list.push(Step::Send(Transfer { peer, tag, span, ticket: Ticket::default() }));
        Step::Await(self.list.len() - 1)
    }

    /// Gives the step that waits for it.
    pub(super) fn receive(&mut self, peer: u32, tag: u32, span: Span) -> Step {
        self.list.push(Step::Receive(Transfer { peer, tag, span, ticket: Ticket::default() }));
        Step::Await(self.list.len() - 1)
    }

    pub(super) fn compute(&mut self, work: Work, into: Span, from: Option<Span>) {
        self.list.push(Step::Compute(Compute { into, from, work }));
    }

    pub(super) fn copy(&mut self, into: Span, from: Span) {
        if into != from {
            self.compute(Work::Copy, into, Some(from));
        }
    }
}
