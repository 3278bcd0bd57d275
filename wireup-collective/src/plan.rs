//! One rank's arguments, checked: its call, and where each block lies in its memory.

use std::ops::Range;
use std::sync::Arc;

use crate::action::{Area, Span};
use crate::call::{Call, Kind, mix};
use crate::element::ElementType;
use crate::error::Error;
use crate::operation::{Counts, Operation};
use crate::seat::Seat;

/// How a vector is cut into one block for each rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Blocks {
    /// The bytes of each.
    Even(usize),
    /// With the size of an element.
    Uneven(Arc<Counts>, usize),
    /// The vector is this many bytes for one rank, and there is nothing for the others.
    Only(u32, usize),
}

impl Blocks {
    pub fn of(&self, rank: u32) -> Range<usize> {
        let at = rank as usize;
        match self {
            Blocks::Even(len) => at * len..(at + 1) * len,
            Blocks::Uneven(counts, element) => counts.bounds[at] * element..counts.bounds[at + 1] * element,
            Blocks::Only(only, len) => 0..if rank == *only { *len } else { 0 },
        }
    }
}

const NOTHING: Blocks = Blocks::Even(0);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub seat: Seat,
    pub call: Call,
    pub is_in_place: bool,
    /// The bytes of the whole vector, for the collectives that have one.
    pub len: usize,
    /// What goes to each rank in a reduce-scatter, a gather, a scatter or an alltoall.
    pub outgoing: Blocks,
    /// What comes from each rank in an allgather, a gather, a scatter or an alltoall.
    pub incoming: Blocks,
}

#[cold]
fn invalid<T>(problem: std::fmt::Arguments<'_>) -> Result<T, Error> {
    Err(Error::Invalid(problem.to_string()))
}

/// Measures one rank's vectors against each other.
#[derive(Clone, Copy)]
struct Ruler {
    element: ElementType,
    size: u32,
}

impl Ruler {
    #[inline]
    fn count(self, what: &str, len: usize) -> Result<usize, Error> {
        if len & (self.element.bytes() - 1) != 0 {
            return invalid(format_args!("the {what} has {len} bytes, which is no whole number of {}", self.element));
        }
        Ok(len >> self.element.bytes().trailing_zeros())
    }

    /// A vector that does not exist, as the input in place, has any length.
    #[inline]
    fn expect(self, what: &str, len: Option<usize>, needed: usize) -> Result<(), Error> {
        let Some(len) = len.filter(|&len| len != needed) else { return Ok(()) };
        let (count, needed) = (self.count(what, len)?, needed / self.element.bytes());
        invalid(format_args!("the {what} has {count} {}, and has to have {needed}", self.element))
    }

    fn cut(self, what: &str, len: usize, counts: &Option<Arc<Counts>>) -> Result<Blocks, Error> {
        let (count, element, size) = (self.count(what, len)?, self.element, self.size as usize);
        match counts.as_ref().map(|counts| (counts, counts.bounds.len() - 1)) {
            None if count.is_multiple_of(size) => Ok(Blocks::Even(len / size)),
            None => invalid(format_args!("the {what} has {count} {element}, which {size} ranks cannot share evenly")),
            Some((_, given)) if given != size => invalid(format_args!("there are {given} counts for {size} ranks")),
            Some((counts, _)) if counts.bounds[size] == count => Ok(Blocks::Uneven(counts.clone(), element.bytes())),
            Some((counts, _)) => invalid(format_args!(
                "the {what} has {count} {element}, and the counts add up to {}",
                counts.bounds[size]
            )),
        }
    }
}

impl Plan {
    /// Lengths are in bytes. With no `input` the collective is in place.
    #[inline]
    pub fn new(
        seat: &Seat,
        operation: &Operation,
        element: ElementType,
        input: Option<usize>,
        output: usize,
    ) -> Result<Plan, Error> {
        let Operation { kind, root, reduction, counts: [ref input_counts, ref output_counts] } = *operation;
        let (me, size) = (seat.rank(), seat.size());
        if root >= size {
            return invalid(format_args!("there is no rank {root} in a group of {size}"));
        }
        if let Some(reduction) = reduction.filter(|reduction| !reduction.applies_to(element)) {
            return invalid(format_args!("there is no {reduction} of {element}"));
        }
        let (ruler, given, apart) = (Ruler { element, size }, input.unwrap_or(output), input.map(|_| output));
        let (mut len, mut outgoing, mut incoming) = (0, NOTHING, NOTHING);
        match kind {
            Kind::Allreduce | Kind::Reduce => {
                len = given;
                ruler.count("input", len)?;
                ruler.expect("output", apart.filter(|_| kind == Kind::Allreduce || me == root), len)?;
            }
            Kind::Broadcast => {
                len = output;
                ruler.count("output", len)?;
                ruler.expect("input", input.filter(|_| me == root), len)?;
            }
            Kind::ReduceScatter => {
                (len, outgoing) = (given, ruler.cut("input", given, input_counts)?);
                ruler.expect("output", apart, outgoing.of(me).len())?;
            }
            Kind::Allgather => {
                (len, incoming) = (output, ruler.cut("output", output, output_counts)?);
                ruler.expect("input", input, incoming.of(me).len())?;
            }
            Kind::Gather | Kind::GatherUneven if me == root => {
                incoming = ruler.cut("output", output, output_counts)?;
                ruler.expect("input", input, incoming.of(me).len())?;
                outgoing = Blocks::Only(root, incoming.of(me).len());
            }
            Kind::Gather | Kind::GatherUneven => {
                ruler.count("input", given)?;
                outgoing = Blocks::Only(root, given);
            }
            Kind::Scatter | Kind::ScatterUneven if me == root => {
                outgoing = ruler.cut("input", given, input_counts)?;
                ruler.expect("output", apart, outgoing.of(me).len())?;
                incoming = Blocks::Only(root, outgoing.of(me).len());
            }
            Kind::Scatter | Kind::ScatterUneven => {
                ruler.count("output", output)?;
                incoming = Blocks::Only(root, output);
            }
            Kind::Alltoall | Kind::AlltoallUneven => {
                outgoing = ruler.cut("input", given, input_counts)?;
                ruler.expect("output", apart.filter(|_| kind == Kind::Alltoall), given)?;
                incoming = ruler.cut("output", output, output_counts)?;
                if input.is_none() && outgoing != incoming {
                    return invalid(format_args!("an alltoall in place has to send each rank as much as it receives"));
                }
                let [sent, expected] = [&outgoing, &incoming].map(|blocks| blocks.of(me).len() / element.bytes());
                if sent != expected {
                    return invalid(format_args!("rank {me} sends itself {sent} {element}, and expects {expected}"));
                }
            }
        }
        let (agreed, counts) = match kind {
            Kind::Gather | Kind::Alltoall => (outgoing.of(root).len(), None),
            Kind::Scatter => (incoming.of(root).len(), None),
            Kind::ReduceScatter | Kind::Allgather => (len, input_counts.as_ref().or(output_counts.as_ref())),
            _ => (len, None),
        };
        let (count, digest) = (ruler.count("input", agreed)? as u64, counts.map_or(0, |counts| counts.digest));
        let call = Call { kind, root, element, count, reduction, message_shift: seat.0.message_shift, digest };
        Ok(Plan { seat: seat.clone(), call, is_in_place: input.is_none(), len, outgoing, incoming })
    }

    /// A stretch of the input, wherever that is.
    pub fn source(&self, range: Range<usize>) -> Span {
        Span::new(if self.is_in_place { Area::Output } else { Area::Input }, range)
    }

    /// Where `range` of the whole vector, which is within this rank's `block`, lies in the vector that is only that block.
    pub fn within(&self, block: &Range<usize>, range: Range<usize>) -> Range<usize> {
        if self.is_in_place { range } else { range.start - block.start..range.end - block.start }
    }

    /// Whether `sender` and `receiver` each have a count for what goes between them.
    pub fn is_pair(&self, sender: u32, receiver: u32) -> bool {
        sender != receiver
            && match self.call.kind {
                Kind::GatherUneven => receiver == self.call.root,
                Kind::ScatterUneven => sender == self.call.root,
                _ => true,
            }
    }

    /// This rank's share of a sum that is 0 if every sender and receiver agree on their count, and otherwise only by a
    /// chance of 1 in 2⁶⁴.
    pub fn balance(&self) -> u64 {
        let me = self.seat.rank();
        let term = |sender: u32, receiver: u32, block: Range<usize>| match block.len() {
            0 => 0,
            len => mix(mix(0, u64::from(sender) << 32 | u64::from(receiver)), len as u64),
        };
        (0..self.seat.size()).fold(0, |sum: u64, peer| {
            sum.wrapping_add(term(me, peer, self.outgoing.of(peer))).wrapping_sub(term(
                peer,
                me,
                self.incoming.of(peer),
            ))
        })
    }
}
