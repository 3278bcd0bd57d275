//! Every collective's arguments on every rank, and what its outputs have to be.

use std::ops::Range;

use wireup_collective::{ElementType, Operation, Reduction};

use crate::reference;
use crate::world::{Dice, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allreduce,
    Reduce,
    ReduceScatter,
    Allgather,
    Broadcast,
    Gather,
    Scatter,
    Alltoall,
}

pub const KINDS: [Kind; 8] = {
    use Kind::*;
    [Allreduce, Reduce, ReduceScatter, Allgather, Broadcast, Gather, Scatter, Alltoall]
};

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub size: usize,
    pub root: usize,
    pub element: ElementType,
    pub reduction: Reduction,
    /// Of the vector, or of a block. Uneven blocks have at most this many.
    pub count: usize,
    pub is_uneven: bool,
    /// A bit for each rank.
    pub in_place: u64,
    pub seed: u64,
}

impl Case {
    pub fn new(kind: Kind, size: usize, count: usize) -> Case {
        let (element, reduction) = (ElementType::I32, Reduction::Sum);
        Case { kind, size, root: size / 2, element, reduction, count, is_uneven: false, in_place: 0, seed: 1 }
    }

    fn is_in_place(&self, rank: usize) -> bool {
        self.in_place >> (rank % 64) & 1 == 1
    }

    /// The count of block `block` of rank `rank`'s input or output.
    fn count_of(&self, rank: usize, block: usize) -> usize {
        let (a, b) = match self.kind {
            Kind::Alltoall if self.in_place != 0 => (rank.min(block), rank.max(block)),
            Kind::Alltoall => (rank, block),
            _ => (0, block),
        };
        let mut dice = Dice(self.seed ^ (a * 1000 + b) as u64);
        if !self.is_uneven { self.count } else { dice.below(self.count + 1) * dice.below(4).min(1) }
    }

    fn counts(&self, rank: usize) -> Vec<usize> {
        (0..self.size).map(|block| self.count_of(rank, block)).collect()
    }

    fn block(&self, rank: usize, block: usize) -> Range<usize> {
        let start = self.counts(rank)[..block].iter().sum::<usize>() * self.element.bytes();
        start..start + self.count_of(rank, block) * self.element.bytes()
    }

    fn input(&self, rank: usize) -> Vec<u8> {
        let count = match self.kind {
            Kind::Broadcast | Kind::Scatter if rank != self.root => 0,
            Kind::Allreduce | Kind::Reduce | Kind::Broadcast => self.count,
            Kind::Allgather | Kind::Gather => self.count_of(0, rank),
            Kind::ReduceScatter | Kind::Scatter | Kind::Alltoall => self.counts(rank).iter().sum(),
        };
        reference::draw(self.element, count, &mut Dice(self.seed.wrapping_add(rank as u64)))
    }

    fn operation(&self, rank: usize) -> Operation {
        let (root, reduction, counts) = (self.root as u32, self.reduction, self.counts(rank));
        let at_root = if rank == self.root { &counts[..] } else { &[] };
        match (self.kind, self.is_uneven) {
            (Kind::Allreduce, _) => Operation::allreduce(reduction),
            (Kind::Reduce, _) => Operation::reduce(root, reduction),
            (Kind::Broadcast, _) => Operation::broadcast(root),
            (Kind::ReduceScatter, false) => Operation::reduce_scatter(reduction),
            (Kind::ReduceScatter, true) => Operation::reduce_scatter_uneven(reduction, &counts),
            (Kind::Allgather, false) => Operation::allgather(),
            (Kind::Allgather, true) => Operation::allgather_uneven(&counts),
            (Kind::Gather, false) => Operation::gather(root),
            (Kind::Gather, true) => Operation::gather_uneven(root, at_root),
            (Kind::Scatter, false) => Operation::scatter(root),
            (Kind::Scatter, true) => Operation::scatter_uneven(root, at_root),
            (Kind::Alltoall, false) => Operation::alltoall(),
            (Kind::Alltoall, true) => {
                let incoming: Vec<_> = (0..self.size).map(|sender| self.count_of(sender, rank)).collect();
                Operation::alltoall_uneven(&counts, &incoming)
            }
        }
    }

    /// The output of a collective that only moves bytes.
    fn moved(&self, inputs: &[Vec<u8>], rank: usize) -> Vec<u8> {
        match self.kind {
            Kind::Gather if rank != self.root => Vec::new(),
            Kind::Allgather | Kind::Gather => inputs.concat(),
            Kind::Broadcast => inputs[self.root].clone(),
            Kind::Scatter => inputs[self.root][self.block(0, rank)].to_vec(),
            _ => (0..self.size).flat_map(|sender| inputs[sender][self.block(sender, rank)].to_vec()).collect(),
        }
    }

    pub fn entries(&self) -> Vec<Entry> {
        let inputs: Vec<_> = (0..self.size).map(|rank| self.input(rank)).collect();
        let entry = |(rank, input): (usize, &Vec<u8>)| {
            let len = match self.kind {
                Kind::Reduce if rank != self.root => 0,
                Kind::Allreduce | Kind::Reduce => input.len(),
                Kind::ReduceScatter => self.block(0, rank).len(),
                _ => self.moved(&inputs, rank).len(),
            };
            let (mut input, mut output) = (Some(input.clone()), vec![0xa5; len]);
            if let Some(input) = input.take_if(|_| self.is_in_place(rank)) {
                match (self.kind, rank == self.root) {
                    (Kind::Broadcast | Kind::Scatter, false) => {}
                    (Kind::Allgather, _) | (Kind::Gather, true) => output[self.block(0, rank)].copy_from_slice(&input),
                    _ => output = input,
                }
            }
            Entry { operation: self.operation(rank), element: self.element, input, output }
        };
        inputs.iter().enumerate().map(entry).collect()
    }

    pub fn check(&self, entries: &[Entry]) {
        let inputs: Vec<_> = (0..self.size).map(|rank| self.input(rank)).collect();
        let check_reduced = |range: Range<usize>, result: &[u8]| {
            let parts: Vec<_> = inputs.iter().map(|input| &input[range.clone()]).collect();
            reference::check(self.element, self.reduction, &parts, result);
        };
        for (rank, Entry { output, .. }) in entries.iter().enumerate() {
            let (input, is_root) = (&inputs[rank], rank == self.root);
            match (self.kind, self.is_in_place(rank)) {
                (Kind::Allreduce, _) if !is_root => assert!(*output == entries[self.root].output, "the bits differ"),
                (Kind::Allreduce | Kind::Reduce, _) if is_root => check_reduced(0..input.len(), output),
                (Kind::Reduce, false) => {}
                (Kind::Reduce, true) => assert!(output == input),
                (Kind::Gather, true) if !is_root => assert!(output == input),
                (Kind::Scatter, true) if is_root => assert!(output == input),
                (Kind::ReduceScatter, false) => check_reduced(self.block(0, rank), output),
                (Kind::ReduceScatter, true) => {
                    let Range { start, end } = self.block(0, rank);
                    check_reduced(start..end, &output[start..end]);
                    assert!(output[..start] == input[..start] && output[end..] == input[end..]);
                }
                _ => assert!(*output == self.moved(&inputs, rank), "rank {rank} has the wrong bytes"),
            }
        }
    }
}
