//! The round of signals with which every collective begins: up one fixed tree, and down it again.
//!
//! The tree is the same for all calls, and each signal names its call. So ranks that differ anywhere meet on one of its
//! edges, and a rank that gets through knows that none do. The signals also reduce a small *tally*, which is all that a
//! small collective needs: one that only moves bytes lays them out in zeros, and the tally is their bitwise or.

use std::ops::Range;

use smallvec::SmallVec;

use crate::call::{Call, Kind};
use crate::element::{ElementType, Reduction};
use crate::error::Error;
use crate::kernels::Kernels;
use crate::plan::Plan;

/// The largest tally.
const MAX_TALLY_BYTES: usize = 32 << 10;

/// What the tally is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cargo {
    /// The collective's data. A rank that has none to add to a bitwise or leaves it empty.
    Data,
    /// The [balance](Plan::balance) of counts.
    Balance,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    /// With the number of children that have been heard. They are heard in order, so that floats add up alike each time.
    Gathering(u32),
    AwaitingParent,
    /// With the number of children that are still to be told.
    Releasing(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Round {
    pub cargo: Cargo,
    stage: Stage,
    len: usize,
    pub tally: SmallVec<[u8; 64]>,
}

impl Round {
    #[inline]
    pub fn new(plan: &Plan, input: &[u8]) -> Round {
        let (size, block) = (plan.seat.size() as usize, plan.call.count as usize * plan.call.element.bytes());
        let len = match plan.call.kind {
            Kind::Gather | Kind::Scatter => block.saturating_mul(size),
            Kind::Alltoall => block.saturating_mul(size).saturating_mul(size),
            _ => plan.len,
        };
        let mut round = Round { cargo: Cargo::Data, stage: Stage::Gathering(0), len, tally: SmallVec::new() };
        if plan.call.kind.has_private_counts() {
            (round.cargo, round.len) = (Cargo::Balance, size_of::<u64>());
            round.tally.extend_from_slice(&plan.balance().to_ne_bytes());
        } else if len > MAX_TALLY_BYTES.min(plan.seat.0.max_message_bytes()) {
            (round.cargo, round.len) = (Cargo::Nothing, 0);
        } else if plan.call.reduction.is_some() {
            round.tally = SmallVec::from_slice(input);
        } else {
            round.lay_out(plan, input, block);
        }
        round
    }

    fn lay_out(&mut self, plan: &Plan, input: &[u8], block: usize) {
        let (me, root) = (plan.seat.rank(), plan.call.root);
        let (at, share) = match plan.call.kind {
            Kind::Broadcast | Kind::Scatter if me != root => return,
            Kind::Gather if me != root => (me as usize * block, input),
            Kind::Gather | Kind::Allgather => {
                let own = plan.incoming.of(me);
                (own.start, &input[plan.within(&own, own.clone())])
            }
            Kind::Alltoall => (me as usize * input.len(), input),
            _ => (0, input),
        };
        self.tally = SmallVec::from_elem(0, self.len);
        self.tally[at..at + share.len()].copy_from_slice(share);
    }

    /// Writes this rank's part of the data, once the round is over.
    #[inline]
    pub fn store(&self, plan: &Plan, output: &mut [u8]) {
        let (me, Call { kind, root, element, .. }) = (plan.seat.rank(), plan.call);
        let own = |block: Range<usize>| (plan.within(&block, block.clone()), block);
        let (into, from) = match kind {
            Kind::Reduce | Kind::Gather if me != root => return,
            Kind::Scatter if me != root => {
                (0..output.len(), me as usize * output.len()..(me as usize + 1) * output.len())
            }
            Kind::ReduceScatter | Kind::Scatter => own(plan.outgoing.of(me)),
            Kind::Alltoall => {
                for peer in 0..plan.seat.size() {
                    let row = &self.tally[peer as usize * output.len()..];
                    output[plan.incoming.of(peer)].copy_from_slice(&row[plan.outgoing.of(me)]);
                }
                return;
            }
            _ => (0..self.len, 0..self.len),
        };
        let output = &mut output[into];
        output.copy_from_slice(&self.tally[from]);
        if plan.call.reduction == Some(Reduction::Average) {
            Kernels::best().divide(element, output, plan.seat.size());
        }
    }

    /// The rank whose signal is needed next.
    #[inline]
    pub fn awaited(&self, plan: &Plan) -> Option<u32> {
        let tree = &plan.seat.0.signals;
        match self.stage {
            Stage::Gathering(heard) => tree.children.get(heard as usize).copied(),
            Stage::AwaitingParent => tree.parent,
            Stage::Releasing(_) => None,
        }
    }

    /// The rank to send the tally to.
    #[inline]
    pub fn poll_signal(&mut self, plan: &Plan) -> Option<u32> {
        let tree = &plan.seat.0.signals;
        match self.stage {
            Stage::Gathering(heard) if heard as usize == tree.children.len() => {
                self.stage = if tree.parent.is_some() { Stage::AwaitingParent } else { Stage::Releasing(heard) };
                tree.parent.or_else(|| self.poll_signal(plan))
            }
            Stage::Releasing(left @ 1..) => {
                self.stage = Stage::Releasing(left - 1);
                Some(tree.children[left as usize - 1])
            }
            _ => None,
        }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.stage == Stage::Releasing(0)
    }

    /// Takes in the tally of the [awaited](Round::awaited) rank, `peer`.
    #[inline]
    pub fn handle_tally(&mut self, plan: &Plan, peer: u32, tally: &[u8]) -> Result<(), Error> {
        let (element, reduction, may_be_empty) = match (self.cargo, plan.call.reduction) {
            (Cargo::Balance, _) => (ElementType::U64, Reduction::Sum, false),
            (_, Some(reduction)) => (plan.call.element, reduction, false),
            (_, None) => (ElementType::U8, Reduction::Or, true),
        };
        if tally.len() != self.len && !(may_be_empty && tally.is_empty()) {
            return Err(Error::Malformed { peer });
        }
        let is_result = self.stage == Stage::AwaitingParent && !plan.seat.0.is_top;
        if is_result || self.tally.is_empty() {
            self.tally.clear();
            self.tally.extend_from_slice(tally);
        } else if !tally.is_empty() {
            Kernels::best().combine(element, reduction, &mut self.tally, tally);
        }
        let tree = &plan.seat.0.signals;
        let is_last = match self.stage {
            Stage::Gathering(heard) => {
                self.stage = Stage::Gathering(heard + 1);
                tree.parent.is_none() && heard as usize + 1 == tree.children.len()
            }
            _ => {
                self.stage = Stage::Releasing(tree.children.len() as u32);
                true
            }
        };
        if is_last && self.tally.len() != self.len { Err(Error::Malformed { peer }) } else { Ok(()) }
    }
}
