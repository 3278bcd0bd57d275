//! Gather, scatter and alltoall: every byte goes straight from its sender to its receiver.
//!
//! In turn *t*, rank *r* exchanges with rank *t* − *r*, modulo the size. So each rank has one partner at a time.

use std::ops::Range;

use super::steps::Steps;
use crate::action::{Area, Span};
use crate::plan::Plan;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Pairs {
    turn: u32,
    /// How many pieces the turn has had.
    pieces: usize,
}

impl Pairs {
    pub fn next(&mut self, plan: &Plan) -> Option<Steps> {
        let (me, size, most) = (plan.seat.rank(), plan.seat.size(), plan.seat.0.max_message_bytes());
        while self.turn < size {
            let peer = self.turn.checked_sub(me).unwrap_or_else(|| self.turn + (size - me));
            let part = |block: Range<usize>| {
                let start = block.start + self.pieces * most;
                (start < block.end).then(|| start..block.end.min(start + most))
            };
            let outgoing = part(plan.outgoing.of(peer)).map(|range| plan.source(range));
            let incoming = part(plan.incoming.of(peer)).map(|range| Span::new(Area::Output, range));
            if outgoing.or(incoming).is_none() || (peer == me && plan.is_in_place) {
                *self = Pairs { turn: self.turn + 1, pieces: 0 };
                continue;
            }
            let (mut steps, tag) = (Steps::default(), self.pieces as u32);
            self.pieces += 1;
            match (outgoing, incoming) {
                (Some(from), Some(into)) if peer == me => steps.copy(into, from),
                (Some(from), Some(into)) if from == into => {
                    let saved = steps.scratch(from.len);
                    steps.copy(saved, from);
                    steps.receive(peer, tag, into);
                    steps.send(peer, tag, saved);
                }
                _ => {
                    incoming.map(|into| steps.receive(peer, tag, into));
                    outgoing.map(|from| steps.send(peer, tag, from));
                }
            }
            return Some(steps);
        }
        None
    }
}
