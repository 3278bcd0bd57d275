//! Where the members of a view run, and the tree that every collective signals on.
//!
//! Where ranks share cores, each step that depends on another costs a context switch. So within a host the tree is flat,
//! and a rank runs once for each barrier. The hosts' first ranks form two binomial trees whose tops signal each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use wireup_barrier::Barrier;
use wireup_core::Rank;

/// The most ranks that signal as one host. A fuller host counts as several.
const MAX_FLAT: usize = 32;

/// Which members share a host. Hosts are in the order of their first ranks, and a host's ranks in rising order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The members, host by host.
    pub(crate) order: Arc<[Rank]>,
    /// Where each host begins there, and where the last ends.
    bounds: Vec<usize>,
    my_host: usize,
}

impl Placement {
    /// The placement that `me` sees, given each member's host.
    pub fn new<H: Ord>(me: Rank, hosts: impl Iterator<Item = H>) -> Placement {
        let (mut numbers, mut members, mut my_host) = (BTreeMap::new(), Vec::<Vec<Rank>>::new(), 0);
        for (rank, host) in (0..).map(Rank).zip(hosts) {
            let number = *numbers.entry(host).or_insert(members.len());
            members.resize_with(numbers.len(), Vec::new);
            members[number].push(rank);
            my_host = if rank == me { number } else { my_host };
        }
        let ends = members.iter().scan(0, |end, host| Some(*end + host.len()).inspect(|&next| *end = next));
        Placement { bounds: [0].into_iter().chain(ends).collect(), order: members.concat().into(), my_host }
    }

    /// How many hosts there are.
    pub fn host_count(&self) -> usize {
        self.bounds.len().saturating_sub(1)
    }

    /// The members on one host.
    pub fn host(&self, number: usize) -> &[Rank] {
        &self.order[self.bounds[number]..self.bounds[number + 1]]
    }

    /// The members of each host.
    pub fn hosts(&self) -> impl ExactSizeIterator<Item = &[Rank]> {
        (0..self.host_count()).map(|number| self.host(number))
    }

    /// The number of this rank's host.
    pub fn my_host(&self) -> usize {
        self.my_host
    }
}

/// One rank's place in the tree. It and the subtrees of its children, in order, are a run of [`Placement::order`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tree {
    /// A lone top has none. Two tops are each other's.
    pub parent: Option<Rank>,
    pub is_top: bool,
    /// Fewer than 64.
    pub children: Vec<Rank>,
}

impl Tree {
    pub fn new(me: Rank, placement: &Placement) -> Tree {
        // Two ranks simply exchange.
        let flat = if placement.order.len() == 2 { 1 } else { MAX_FLAT };
        let blocks: Vec<&[Rank]> = placement.hosts().flat_map(|host| host.chunks(flat)).collect();
        let Some(mine) = blocks.iter().position(|block| block.contains(&me)) else { return Tree::default() };
        if blocks[mine][0] != me {
            return Tree { parent: Some(blocks[mine][0]), is_top: false, children: Vec::new() };
        }
        // The edges of a barrier among the blocks: the children in rising order, and then the parent.
        let mut edges = Barrier::new(mine as u32, blocks.len() as u32).map_or(Vec::new(), |mut barrier| {
            _ = barrier.enter();
            barrier.awaited().map(|block| blocks[block as usize][0]).collect()
        });
        let is_top = mine == 0 || (mine.is_power_of_two() && mine >= blocks.len() - mine);
        Tree { parent: edges.pop(), is_top, children: [&blocks[mine][1..], &edges].concat() }
    }

    pub fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.children.iter().copied().chain(self.parent)
    }
}

/// One rank's signals in one collective: up once all children have been heard, and down once the parent has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signals {
    /// A bit for each child.
    unheard: u64,
    /// How many children are still to be told.
    untold: usize,
    awaits_parent: bool,
    owes_parent: bool,
}

impl Signals {
    #[inline]
    pub fn new(tree: &Tree) -> Signals {
        let (untold, has_parent) = (tree.children.len(), tree.parent.is_some());
        Signals { unheard: (1 << untold) - 1, untold, awaits_parent: has_parent, owes_parent: has_parent }
    }

    /// Takes in a signal. `None` means that no honest rank sends it now.
    #[inline]
    pub fn handle(&mut self, tree: &Tree, from: Rank) -> Option<()> {
        if Some(from) == tree.parent {
            return (std::mem::take(&mut self.awaits_parent) && (tree.is_top || !self.owes_parent)).then_some(());
        }
        let bit = 1 << tree.children.iter().position(|&child| child == from)?;
        (self.unheard & bit != 0).then(|| self.unheard ^= bit)
    }

    /// The next rank to signal. The last child has the longest way still to go, so it is served first.
    #[inline]
    pub fn poll(&mut self, tree: &Tree) -> Option<Rank> {
        if self.unheard != 0 {
            return None;
        }
        if std::mem::take(&mut self.owes_parent) {
            return tree.parent;
        }
        self.untold = self.untold.checked_sub(1).filter(|_| !self.awaits_parent)?;
        Some(tree.children[self.untold])
    }

    /// The first of those that have yet to be heard.
    #[inline]
    pub fn awaited(&self, tree: &Tree) -> Option<Rank> {
        tree.children
            .get(self.unheard.trailing_zeros() as usize)
            .copied()
            .or(tree.parent.filter(|_| self.awaits_parent))
    }

    /// All of them.
    #[inline]
    pub fn all_awaited(self, tree: &Tree) -> impl Iterator<Item = Rank> {
        let children = tree.children.iter().enumerate().filter(move |(at, _)| self.unheard >> at & 1 == 1);
        children.map(|(_, &child)| child).chain(tree.parent.filter(|_| self.awaits_parent))
    }

    /// Whether all ranks have been heard of, and every signal has been given.
    #[inline]
    pub fn have_passed(&self) -> bool {
        self.unheard == 0 && self.untold == 0 && !self.awaits_parent && !self.owes_parent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trees(size: u32, host_of: impl Fn(u32) -> u32) -> (Placement, Vec<Tree>) {
        let placement = |me| Placement::new(me, (0..size).map(&host_of));
        (placement(Rank(0)), (0..size).map(Rank).map(|me| Tree::new(me, &placement(me))).collect())
    }

    fn subtree(trees: &[Tree], top: Rank) -> Vec<Rank> {
        [top].into_iter().chain(trees[top.index()].children.iter().flat_map(|&child| subtree(trees, child))).collect()
    }

    #[test]
    fn every_placement_gives_one_tree_whose_subtrees_are_runs() {
        let placements: [fn(u32) -> u32; 5] =
            [|_| 0, |rank| rank, |rank| rank / 8, |rank| rank % 3, |rank| rank * rank % 7];
        for (size, host_of) in (1..=70).flat_map(|size| placements.map(|host_of| (size, host_of))) {
            let (placement, trees) = trees(size, host_of);
            let tops = [Rank(0)].into_iter().chain(trees[0].parent);
            assert_eq!(tops.flat_map(|top| subtree(&trees, top)).collect::<Vec<_>>(), *placement.order);
            for (me, tree) in (0..).map(Rank).zip(&trees) {
                assert!(tree.children.iter().all(|child| trees[child.index()].parent == Some(me)));
                assert_eq!(tree.is_top, tree.parent.is_none_or(|parent| trees[parent.index()].parent == Some(me)));
            }
        }
    }

    #[test]
    fn a_host_is_flat_and_only_its_first_rank_speaks_to_others() {
        let (_, trees) = trees(32, |rank| rank % 4);
        assert!(
            (4..32).all(|rank| trees[rank].parent == Some(Rank(rank as u32 % 4)) && trees[rank].children.is_empty())
        );
        assert_eq!(self::trees(2, |_| 0).1.iter().filter(|tree| tree.is_top).count(), 2);
    }

    #[test]
    fn a_signal_out_of_turn_is_refused() {
        let tree = Tree { parent: Some(Rank(0)), is_top: false, children: vec![Rank(2)] };
        assert_eq!(Signals::new(&tree).handle(&tree, Rank(0)), None);
        assert_eq!(Signals::new(&tree).handle(&tree, Rank(3)), None);
        let mut signals = Signals::new(&tree);
        assert_eq!([(); 2].map(|()| signals.handle(&tree, Rank(2))), [Some(()), None]);
    }
}
