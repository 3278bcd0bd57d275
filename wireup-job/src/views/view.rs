//! A list of members and a context number.

use std::sync::Arc;

use wireup_core::internal::{Context, Lane, Topic};
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet, Tag};

#[derive(Debug, PartialEq, Eq, Hash)]
struct List {
    /// The job's rank of each member.
    outer: Vec<Rank>,
    /// The members, in the order of those.
    by_outer: Vec<Rank>,
}

/// Some of a job's ranks, with a numbering and a context of their own. Clones share the list.
///
/// A member's *outer* rank is the job's, and its *inner* rank the view's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    context: Context,
    rank: Rank,
    size: u32,
    /// There is none if the two numberings are the same.
    list: Option<Arc<List>>,
}

impl View {
    /// All the ranks that a job began with, as `rank` sees them.
    pub fn whole(rank: Rank, size: u32) -> View {
        View { context: Context(0), rank, size, list: None }
    }

    /// The view of the ranks `outer`, unless one is there twice or `me` is not.
    pub(crate) fn of(context: Context, outer: Vec<Rank>, me: Rank) -> Option<View> {
        let (rank, size) = (Rank(outer.iter().position(|&rank| rank == me)? as u32), outer.len() as u32);
        if outer.iter().copied().eq((0..size).map(Rank)) {
            return Some(View { context, rank, size, list: None });
        }
        let mut by_outer: Vec<Rank> = (0..size).map(Rank).collect();
        by_outer.sort_by_key(|rank| outer[rank.index()]);
        let is_distinct = by_outer.windows(2).all(|pair| outer[pair[0].index()] != outer[pair[1].index()]);
        is_distinct.then(|| View { context, rank, size, list: Some(Arc::new(List { outer, by_outer })) })
    }

    /// What keeps its messages apart from those of other views.
    #[inline]
    pub fn context(&self) -> Context {
        self.context
    }

    /// Whether it is the whole group of one generation, and no sub-group.
    pub fn is_generation(&self) -> bool {
        self.context.0 >> 63 == 0
    }

    /// This process's inner rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members there are.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The topic of its messages with `tag`.
    #[inline]
    pub fn topic(&self, lane: Lane, tag: Tag) -> Topic {
        Topic { lane, context: self.context, tag }
    }

    /// The outer rank of a member.
    ///
    /// # Panics
    /// It may if there is no such member. For a caller's rank, use [`check`](View::check).
    #[inline]
    pub fn outer(&self, rank: Rank) -> Rank {
        self.list.as_ref().map_or(rank, |list| list.outer[rank.index()])
    }

    /// The outer rank of a member, or the error for a rank that is out of range.
    #[inline]
    pub fn check(&self, rank: Rank, phase: Phase) -> Result<Rank, Error> {
        if rank.0 < self.size { Ok(self.outer(rank)) } else { Err(self.no_such(rank, phase)) }
    }

    #[cold]
    fn no_such(&self, rank: Rank, phase: Phase) -> Error {
        Error::new(ErrorKind::Usage, phase, format!("there is no rank {rank} in a group of {}", self.size))
    }

    /// The inner rank of one of the job's, if it is a member.
    #[inline]
    pub fn inner(&self, outer: Rank) -> Option<Rank> {
        let Some(list) = &self.list else { return (outer.0 < self.size).then_some(outer) };
        list.by_outer.binary_search_by_key(&outer, |rank| list.outer[rank.index()]).ok().map(|at| list.by_outer[at])
    }

    /// The outer ranks of all members, in the view's order.
    pub fn members(&self) -> impl ExactSizeIterator<Item = Rank> + '_ {
        (0..self.size).map(|rank| self.outer(Rank(rank)))
    }

    /// The outer ranks of those of `ranks` that exist.
    pub fn outer_set(&self, ranks: &RankSet) -> RankSet {
        sorted(ranks.iter().take_while(|rank| rank.0 < self.size).map(|rank| self.outer(rank)))
    }

    /// The inner ranks of those of the job's that are members.
    pub fn inner_set(&self, outer: &RankSet) -> RankSet {
        sorted(outer.iter().filter_map(|rank| self.inner(rank)))
    }

    /// An error of the job, as a user of this view is to get it: it blames inner ranks. Its text keeps the outer ones,
    /// which are what launchers and `wireup status` show, and says which they are here.
    #[cold]
    pub fn localize(&self, error: Error) -> Error {
        let blamed = self.inner_set(error.blamed());
        if error.blamed().iter().all(|rank| self.inner(rank) == Some(rank)) {
            return error;
        }
        let here = match blamed.len() {
            0 => "the ranks at fault are not in this group".to_owned(),
            1 => format!("in this group, the rank at fault is {blamed}"),
            _ => format!("in this group, the ranks at fault are {blamed}"),
        };
        Error::new(error.kind(), error.phase(), format!("{error}; {here}")).blaming(blamed)
    }
}

/// A set takes ranks in rising order at no cost, and in any other by moving its runs.
fn sorted(ranks: impl Iterator<Item = Rank>) -> RankSet {
    let mut ranks: Vec<Rank> = ranks.collect();
    ranks.sort_unstable();
    ranks.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(outer: &[u32], me: u32) -> Option<View> {
        View::of(Context(9), outer.iter().copied().map(Rank).collect(), Rank(me))
    }

    #[test]
    fn ranks_map_both_ways() {
        let view = view(&[7, 2, 5], 5).unwrap();
        assert_eq!((view.rank(), view.outer(Rank(0))), (Rank(2), Rank(7)));
        assert_eq!(
            [2, 3, 5, 7].map(|rank| view.inner(Rank(rank)).map(|rank| rank.0)),
            [Some(1), None, Some(2), Some(0)]
        );
        assert_eq!(view.check(Rank(3), Phase::Transfer).unwrap_err().kind(), ErrorKind::Usage);
    }

    #[test]
    fn a_list_holds_this_rank_and_no_rank_twice() {
        assert_eq!((view(&[1, 2], 0), view(&[1, 2, 1], 2), view(&[], 0)), (None, None, None));
    }

    #[test]
    fn an_error_blames_inner_ranks_also_when_two_have_changed_places() {
        let blaming = |ranks: &[u32]| {
            Error::new(ErrorKind::PeerFailed, Phase::Transfer, "x")
                .blaming(RankSet::from_iter(ranks.iter().copied().map(Rank)))
        };
        let view = view(&[1, 0, 2], 0).unwrap();
        assert_eq!(view.localize(blaming(&[2])), blaming(&[2]));
        assert_eq!(view.localize(blaming(&[0, 9])).blamed(), &Rank(1).into());
        assert!(view.localize(blaming(&[9])).blamed().is_empty());
    }
}
