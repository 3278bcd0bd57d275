//! What a collective is to do, apart from its memory.

use std::sync::Arc;

use crate::call::{Kind, mix};
use crate::element::Reduction;

/// What a collective is to do, apart from its memory and the type of its elements.
///
/// Counts are in elements. A vector of *blocks* has one for each rank, in order of rank and with no gaps. Memory that a
/// rank has no use for, such as the output of a reduce away from its root, is ignored and may be empty.
///
/// *In place*, one vector is both input and output. Each constructor says what it then holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    pub(crate) kind: Kind,
    pub(crate) root: u32,
    pub(crate) reduction: Option<Reduction>,
    /// Of the input's blocks, and of the output's.
    pub(crate) counts: [Option<Arc<Counts>>; 2],
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Counts {
    /// Where each block begins, and where the last one ends. A sum that overflows stays at `usize::MAX`.
    pub bounds: Vec<usize>,
    /// It is 0 if all are equal, and otherwise never.
    pub digest: u64,
}

fn counted(counts: &[usize]) -> Option<Arc<Counts>> {
    let ends = counts.iter().scan(0usize, |end, &count| {
        *end = end.saturating_add(count);
        Some(*end)
    });
    let is_even = counts.iter().all(|&count| count == counts[0]);
    let digest = if is_even { 0 } else { counts.iter().fold(0, |digest, &count| mix(digest, count as u64)).max(1) };
    Some(Arc::new(Counts { bounds: [0].into_iter().chain(ends).collect(), digest }))
}

impl Operation {
    #[inline]
    fn new(kind: Kind, root: u32, reduction: Option<Reduction>) -> Operation {
        Operation { kind, root, reduction, counts: [None, None] }
    }

    /// Gives every rank the reduction of all inputs, element by element.
    #[inline]
    pub fn allreduce(reduction: Reduction) -> Operation {
        Operation::new(Kind::Allreduce, 0, Some(reduction))
    }

    /// Gives `root` the reduction of all inputs. In place, the other ranks' vectors are only read.
    #[inline]
    pub fn reduce(root: impl Into<u32>, reduction: Reduction) -> Operation {
        Operation::new(Kind::Reduce, root.into(), Some(reduction))
    }

    /// Gives each rank its block of the reduction of all inputs. In place, that replaces its block of the input.
    #[inline]
    pub fn reduce_scatter(reduction: Reduction) -> Operation {
        Operation::new(Kind::ReduceScatter, 0, Some(reduction))
    }

    /// A [`reduce_scatter`](Operation::reduce_scatter) with blocks of these `counts`, the same on every rank.
    pub fn reduce_scatter_uneven(reduction: Reduction, counts: &[usize]) -> Operation {
        Operation { counts: [counted(counts), None], ..Operation::reduce_scatter(reduction) }
    }

    /// Gives every rank the inputs of all, as blocks. In place, a rank's input is its block of the output.
    #[inline]
    pub fn allgather() -> Operation {
        Operation::new(Kind::Allgather, 0, None)
    }

    /// An [`allgather`](Operation::allgather) with blocks of these `counts`, the same on every rank.
    pub fn allgather_uneven(counts: &[usize]) -> Operation {
        Operation { counts: [None, counted(counts)], ..Operation::allgather() }
    }

    /// Gives every rank the input of `root`.
    #[inline]
    pub fn broadcast(root: impl Into<u32>) -> Operation {
        Operation::new(Kind::Broadcast, root.into(), None)
    }

    /// Gives `root` the inputs of all, as blocks. In place, the root's input is its block of the output, and the other
    /// ranks' vectors are their inputs.
    #[inline]
    pub fn gather(root: impl Into<u32>) -> Operation {
        Operation::new(Kind::Gather, root.into(), None)
    }

    /// A [`gather`](Operation::gather) with blocks of these `counts`, which only the root needs. All ranks use this form.
    pub fn gather_uneven(root: impl Into<u32>, counts: &[usize]) -> Operation {
        Operation { counts: [None, counted(counts)], ..Operation::new(Kind::GatherUneven, root.into(), None) }
    }

    /// Gives each rank its block of the input of `root`. In place, the root's vector is only read, and the other ranks'
    /// vectors are their outputs.
    #[inline]
    pub fn scatter(root: impl Into<u32>) -> Operation {
        Operation::new(Kind::Scatter, root.into(), None)
    }

    /// A [`scatter`](Operation::scatter) with blocks of these `counts`, which only the root needs. All ranks use this form.
    pub fn scatter_uneven(root: impl Into<u32>, counts: &[usize]) -> Operation {
        Operation { counts: [counted(counts), None], ..Operation::new(Kind::ScatterUneven, root.into(), None) }
    }

    /// Makes block *j* of rank *i*'s input block *i* of rank *j*'s output.
    #[inline]
    pub fn alltoall() -> Operation {
        Operation::new(Kind::Alltoall, 0, None)
    }

    /// An [`alltoall`](Operation::alltoall) in which each rank has counts of its own. All ranks use this form. In place,
    /// the two lists are equal.
    pub fn alltoall_uneven(send_counts: &[usize], receive_counts: &[usize]) -> Operation {
        let counts = [counted(send_counts), counted(receive_counts)];
        Operation { counts, ..Operation::new(Kind::AlltoallUneven, 0, None) }
    }
}
