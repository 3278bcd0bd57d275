//! What ranks give to collectives on vectors of `u32`, and what they must get (I13).

use wireup_collective::{Operation, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Allreduce,
    Reduce(u32),
    ReduceScatter,
    Allgather,
    Broadcast(u32),
    Gather(u32),
    Scatter(u32),
    /// Each pair has a count of its own, which is up to two more.
    AlltoallUneven,
}

/// A call. Any two that differ are in conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Vectors {
    pub shape: Shape,
    /// Of the vector, or of each block.
    pub count: usize,
    /// A power of two. With a low one, a few bytes take all the ways that megabytes do.
    pub max_message_bytes: usize,
}

/// One rank's arguments.
pub struct Arguments {
    pub operation: Operation,
    pub input: Option<Vec<u8>>,
    pub output: Vec<u8>,
}

fn bytes(elements: impl Iterator<Item = u32>) -> Vec<u8> {
    elements.flat_map(u32::to_ne_bytes).collect()
}

impl Vectors {
    fn count_of(self, from: u32, to: u32) -> usize {
        self.count + if self.shape == Shape::AlltoallUneven { (from + 2 * to) as usize % 3 } else { 0 }
    }

    /// What `from` has for `to` in collective `number`. No two blocks are alike.
    fn block(self, number: u64, from: u32, to: u32) -> impl Iterator<Item = u32> {
        let seed = (number as u32) << 20 | from << 10 | to;
        (0..self.count_of(from, to) as u32).map(move |at| (seed ^ at.rotate_right(12)).wrapping_mul(0x9e37_79b9))
    }

    /// What `rank` must find in its output.
    pub fn expected(self, rank: u32, size: u32, number: u64) -> Vec<u8> {
        let sum = |to| {
            let add =
                |sums: Vec<u32>, from| self.block(number, from, to).zip(sums).map(|(a, b)| a.wrapping_add(b)).collect();
            bytes((0..size).fold(vec![0; self.count], add).into_iter())
        };
        let from_all = |to| bytes((0..size).flat_map(|from| self.block(number, from, to)));
        match self.shape {
            Shape::Reduce(root) | Shape::Gather(root) if root != rank => Vec::new(),
            Shape::Allreduce | Shape::Reduce(_) => sum(0),
            Shape::ReduceScatter => sum(rank),
            Shape::Allgather | Shape::Gather(_) => from_all(0),
            Shape::Broadcast(root) => bytes(self.block(number, root, 0)),
            Shape::Scatter(root) => bytes(self.block(number, root, rank)),
            Shape::AlltoallUneven => from_all(rank),
        }
    }

    /// Odd ranks do an all-reduce in place.
    pub fn arguments(self, rank: u32, size: u32, number: u64) -> Arguments {
        let (operation, blocks) = match self.shape {
            Shape::Allreduce => (Operation::allreduce(Reduction::Sum), 1),
            Shape::Reduce(root) => (Operation::reduce(root, Reduction::Sum), 1),
            Shape::ReduceScatter => (Operation::reduce_scatter(Reduction::Sum), size),
            Shape::Allgather => (Operation::allgather(), 1),
            Shape::Broadcast(root) => (Operation::broadcast(root), 1),
            Shape::Gather(root) => (Operation::gather(root), 1),
            Shape::Scatter(root) => (Operation::scatter(root), size),
            Shape::AlltoallUneven => {
                let (sent, expected): (Vec<_>, Vec<_>) =
                    (0..size).map(|peer| (self.count_of(rank, peer), self.count_of(peer, rank))).unzip();
                (Operation::alltoall_uneven(&sent, &expected), size)
            }
        };
        let input = bytes((0..blocks).flat_map(|to| self.block(number, rank, to)));
        if self.shape == Shape::Allreduce && rank % 2 == 1 {
            return Arguments { operation, input: None, output: input };
        }
        Arguments { operation, input: Some(input), output: vec![0xa5; self.expected(rank, size, number).len()] }
    }

    /// Words that a conflict has to have.
    pub fn name(self) -> String {
        let count = self.count;
        match self.shape {
            Shape::Allreduce => format!("an allreduce (sum) of {count} u32"),
            Shape::Reduce(root) => format!("a reduce (sum) to rank {root} of {count} u32"),
            Shape::ReduceScatter => "a reduce-scatter (sum) of".into(),
            Shape::Allgather => "an allgather of".into(),
            Shape::Broadcast(root) => format!("a broadcast from rank {root} of {count} u32"),
            Shape::Gather(root) => format!("a gather to rank {root} of {count} u32"),
            Shape::Scatter(root) => format!("a scatter from rank {root} of {count} u32"),
            Shape::AlltoallUneven => "an uneven alltoall of u32".into(),
        }
    }
}
