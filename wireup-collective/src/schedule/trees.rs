//! All-reduce, reduce, reduce-scatter, allgather and broadcast: each piece is reduced up a tree, passed down it, or both.
//!
//! A piece's tree enters each host once, so no byte crosses the network more often than it must. The tree turns from
//! piece to piece, so that every host and every rank does the same share of the work. Within a host of up to eight
//! ranks, an all-reduce is thus a direct reduce-scatter and a direct allgather, which overlap.

use std::ops::Range;

use super::steps::Steps;
use crate::action::{Area, Span, Work};
use crate::call::Kind;
use crate::element::Reduction;
use crate::plan::Plan;
use crate::seat::{Branch, Place};

/// A piece and what is added to it fit in a core's own cache.
const PIECE_BYTES: usize = 512 << 10;
/// Between hosts the links idle while the first and the last pieces pass through the tree, so those are smaller.
const FAR_PIECE_BYTES: usize = 256 << 10;
/// A vector is not cut finer than this only so that each rank gets a piece.
const MIN_PIECE_BYTES: usize = 16 << 10;
/// Each piece costs every rank a transfer. Among more than two ranks of one host that outweighs sharing the work of
/// smaller ones, above all of those that are too small to be read in one copy.
const MIN_CROWDED_PIECE_BYTES: usize = 64 << 10;
/// Pieces begin on cache lines, if their block does.
const ALIGNMENT: usize = 64;

/// Bytes whose trees have the same apex, unless it is an all-reduce.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Block {
    apex: Place,
    left: Range<usize>,
    piece_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Trees {
    /// Each gives a piece in turn.
    blocks: Vec<Block>,
    next: usize,
    laps: usize,
    pieces: usize,
}

impl Block {
    /// Cuts `bytes` into equal pieces, as many for each of `sharers` if they are not too small.
    fn new(plan: &Plan, apex: Place, bytes: Range<usize>, sharers: usize) -> Block {
        let (least, most) = match (plan.seat.0.hosts.len(), sharers) {
            (2.., _) => (MIN_PIECE_BYTES, FAR_PIECE_BYTES),
            (_, 3..) => (MIN_CROWDED_PIECE_BYTES, PIECE_BYTES),
            _ => (MIN_PIECE_BYTES, PIECE_BYTES),
        };
        let most = most.min(plan.seat.0.max_message_bytes());
        let fewest = bytes.len().div_ceil(most).max(1);
        let pieces = fewest.next_multiple_of(sharers).min(bytes.len() / least).max(fewest);
        Block { apex, piece_bytes: bytes.len().div_ceil(pieces).next_multiple_of(ALIGNMENT).min(most), left: bytes }
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Trees {
    pub fn new(plan: &Plan) -> Trees {
        let (placement, mut blocks) = (&plan.seat.0, Vec::new());
        if let Kind::ReduceScatter | Kind::Allgather = plan.call.kind {
            let cut = if plan.call.kind == Kind::Allgather { &plan.incoming } else { &plan.outgoing };
            for (host, ranks) in placement.hosts.iter().enumerate() {
                let block = |(index, &rank)| Block::new(plan, Place { host, index }, cut.of(rank), 1);
                blocks.extend(ranks.iter().enumerate().map(block));
            }
            // Neighbouring pieces then load different hosts.
            blocks.sort_by_key(|block| block.apex.index);
        } else {
            blocks.push(Block::new(plan, placement.place_of(plan.call.root), 0..plan.len, placement.size as usize));
        }
        blocks.retain(|block| !block.left.is_empty());
        Trees { blocks, next: 0, laps: 0, pieces: 0 }
    }

    pub fn next(&mut self, plan: &Plan) -> Option<Steps> {
        if self.next == self.blocks.len() {
            self.blocks.retain(|block| !block.left.is_empty());
            (self.next, self.laps) = (0, self.laps + 1);
        }
        let (block, placement) = (self.blocks.get_mut(self.next)?, &plan.seat.0);
        let range = block.left.start..block.left.end.min(block.left.start + block.piece_bytes);
        block.left.start = range.end;
        let (apex, turn, relays) = match plan.call.kind {
            Kind::Allreduce => {
                // The hosts slip by one after each common period, so that the apex comes to every rank.
                let (hosts, width, turn) = (placement.hosts.len(), placement.hosts[0].len(), self.laps);
                let host = (turn + turn / (hosts / greatest_common_divisor(hosts, width) * width)) % hosts;
                (Place { host, index: turn % placement.hosts[host].len() }, turn, false)
            }
            Kind::Reduce | Kind::Broadcast => (block.apex, self.laps, true),
            _ => (block.apex, block.apex.index + self.laps, false),
        };
        let branch = placement.branch_at(placement.place, apex, turn, relays);
        let piece = Piece { plan, branch, range, tag: (self.pieces as u32).wrapping_mul(2) };
        (self.next, self.pieces) = (self.next + 1, self.pieces + 1);
        Some(piece.steps())
    }
}

struct Piece<'a> {
    plan: &'a Plan,
    branch: Branch,
    /// In the whole vector.
    range: Range<usize>,
    /// Of the messages that go up. Those that go down have the next.
    tag: u32,
}

impl Piece<'_> {
    fn steps(&self) -> Steps {
        let (plan, range, is_apex) = (self.plan, || self.range.clone(), self.branch.parent.is_none());
        let (input, output, me) = (plan.source(range()), Span::new(Area::Output, range()), plan.seat.rank());
        let mut steps = Steps::default();
        match plan.call.kind {
            Kind::Allreduce => {
                self.reduce(&mut steps, input, Some(output));
                self.spread(&mut steps, output, output);
            }
            Kind::Reduce => self.reduce(&mut steps, input, is_apex.then_some(output)),
            Kind::ReduceScatter => {
                let own = is_apex.then(|| Span::new(Area::Output, plan.within(&plan.outgoing.of(me), range())));
                self.reduce(&mut steps, input, own);
            }
            Kind::Allgather if is_apex => {
                self.spread(&mut steps, plan.source(plan.within(&plan.incoming.of(me), range())), output);
            }
            _ => self.spread(&mut steps, input, output),
        }
        steps
    }

    /// Combines `own` with the children's results, always in the same order, and sends that to the parent. It is done in
    /// `room` if there is any, which the apex has.
    fn reduce(&self, steps: &mut Steps, own: Span, room: Option<Span>) {
        let (Branch { parent, children }, call) = (&self.branch, self.plan.call);
        let combine = Work::Combine(call.element, call.reduction.unwrap_or(Reduction::Sum));
        let result = match room {
            _ if children.is_empty() && parent.is_some() => own,
            Some(room) => room,
            None => steps.scratch(own.len),
        };
        let mut arrivals = Vec::with_capacity(children.len());
        for &child in children {
            // The first child's share lands where the result will be, which spares a copy of this rank's own.
            let is_direct = arrivals.is_empty() && result != own;
            let into = if is_direct { result } else { steps.scratch(own.len) };
            arrivals.push((steps.receive(child, self.tag, into), if is_direct { own } else { into }));
        }
        if children.is_empty() {
            steps.copy(result, own);
        }
        for (arrival, other) in arrivals {
            steps.list.push(arrival);
            steps.compute(combine, result, Some(other));
        }
        if let Some(parent) = *parent {
            let sent = steps.send(parent, self.tag, result);
            // What comes down is received into the same room.
            steps.list.extend((Some(result) == room).then_some(sent));
        } else if call.reduction == Some(Reduction::Average) {
            steps.compute(Work::Divide(call.element, self.plan.seat.size()), result, None);
        }
    }

    /// Brings the apex's `source` to every rank's `output`.
    fn spread(&self, steps: &mut Steps, mut source: Span, output: Span) {
        if let Some(parent) = self.branch.parent {
            let arrival = steps.receive(parent, self.tag + 1, output);
            steps.list.push(arrival);
            source = output;
        }
        for &child in self.branch.children.iter().rev() {
            steps.send(child, self.tag + 1, source);
        }
        steps.copy(output, source);
    }
}
