//! What an executor asks of its caller.

use std::ops::Range;

use crate::element::{ElementType, Reduction};
use crate::kernels::Kernels;

/// One thing for the caller to do. Actions are done, or at least started, in the order in which they are given.
///
/// The caller has to know every kind, so a new one is a breaking change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Send a copy of [`header`](crate::Executor::header) and [`signal`](crate::Executor::signal), as they are now.
    /// The signals of one sender must arrive in order.
    Signal {
        /// The rank to send it to.
        to: u32,
    },
    /// Start to send the span, and call [`handle_sent`](crate::Executor::handle_sent) once it may be changed.
    Send(Transfer),
    /// Start to receive into the span, and call [`handle_received`](crate::Executor::handle_received) once that is done.
    Receive(Transfer),
    /// Do some arithmetic or copying now, on at most 1 MiB.
    Compute(Compute),
}

/// One of the vectors that a collective works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Area {
    /// It is only read, and a collective in place has none.
    Input,
    /// The output, or the one vector of a collective in place.
    Output,
    /// One of the caller's spare buffers, numbered from 0. Its spans begin at 0, and it is written before it is read.
    Scratch(u16),
}

/// A stretch of an area, in bytes. It is never empty. Two that are in use at once are the same, or do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Where it lies.
    pub area: Area,
    /// Its first byte.
    pub offset: usize,
    /// How many bytes it has.
    pub len: usize,
}

impl Span {
    pub(crate) fn new(area: Area, range: Range<usize>) -> Span {
        Span { area, offset: range.start, len: range.len() }
    }

    /// Its bytes within the area.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

/// One end of a message. A receive takes the oldest message of its peer that has its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Transfer {
    /// The rank at the other end.
    pub peer: u32,
    /// The same at both ends.
    pub tag: u32,
    /// The payload, or the room for it.
    pub span: Span,
    /// To give back when it is done.
    pub ticket: Ticket,
}

/// Names a transfer to its executor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(crate) piece: u64,
    pub(crate) step: u32,
}

/// Arithmetic or copying, from one span into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Compute {
    /// What is changed.
    pub into: Span,
    /// What else is read. It is as long, and in another area.
    pub from: Option<Span>,
    pub(crate) work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Copy,
    Combine(ElementType, Reduction),
    Divide(ElementType, u32),
}

impl Compute {
    /// Does it, given the bytes of the two spans. With no `from`, those are ignored.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn apply(&self, into: &mut [u8], from: &[u8]) {
        match self.work {
            Work::Copy => into.copy_from_slice(from),
            Work::Combine(element, reduction) => Kernels::best().combine(element, reduction, into, from),
            Work::Divide(element, ranks) => Kernels::best().divide(element, into, ranks),
        }
    }
}
