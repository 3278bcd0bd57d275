//! Sets of ranks, kept as runs so that they stay small at any job size.

use std::fmt;
use std::ops::Range;

use crate::Rank;

/// How many runs [`Display`](fmt::Display) shows before it only counts.
const SHOWN_RUNS: usize = 16;

/// A set of ranks. It displays as `3, 17-18`.
///
/// ```
/// use wireup_core::{Rank, RankSet};
///
/// let set: RankSet = [17, 3, 18].into_iter().map(Rank).collect();
/// assert_eq!(set.to_string(), "3, 17-18");
/// assert_eq!(set.complement(20).len(), 17);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RankSet {
    /// Sorted and non-empty, with a gap between neighbours.
    runs: Vec<Range<u32>>,
}

impl RankSet {
    /// The empty set.
    pub const fn new() -> RankSet {
        RankSet { runs: Vec::new() }
    }

    /// How many ranks there are.
    pub fn len(&self) -> usize {
        self.runs.iter().map(ExactSizeIterator::len).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Whether `rank` is in the set.
    pub fn contains(&self, rank: Rank) -> bool {
        self.runs.get(self.runs.partition_point(|run| run.end <= rank.0)).is_some_and(|run| run.start <= rank.0)
    }

    /// The ranks in rising order.
    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.runs.iter().cloned().flatten().map(Rank)
    }

    /// Adds `rank`, and says whether it is new. `u32::MAX` is no rank of any group, and is not added.
    pub fn insert(&mut self, rank: Rank) -> bool {
        if rank.0 == u32::MAX || self.contains(rank) {
            return false;
        }
        let at = self.runs.partition_point(|run| run.end < rank.0);
        match self.runs.get_mut(at) {
            Some(run) if run.end == rank.0 => {
                run.end += 1;
                if self.runs.get(at + 1).is_some_and(|next| next.start == rank.0 + 1) {
                    self.runs[at].end = self.runs.remove(at + 1).end;
                }
            }
            Some(run) if run.start == rank.0 + 1 => run.start = rank.0,
            _ => self.runs.insert(at, rank.0..rank.0 + 1),
        }
        true
    }

    /// Takes `rank` out, and says whether it was there.
    pub fn remove(&mut self, rank: Rank) -> bool {
        if !self.contains(rank) {
            return false;
        }
        let at = self.runs.partition_point(|run| run.end <= rank.0);
        let halves = [self.runs[at].start..rank.0, rank.0 + 1..self.runs[at].end];
        self.runs.splice(at..=at, halves.into_iter().filter(|run| !run.is_empty()));
        true
    }

    /// Adds every rank of `other`, and says whether any was new.
    pub fn merge(&mut self, other: &RankSet) -> bool {
        let mut all = [&self.runs[..], &other.runs[..]].concat();
        all.sort_by_key(|run| run.start);
        let mut merged = RankSet::new();
        all.into_iter().for_each(|run| merged.push(run));
        std::mem::replace(self, merged) != *self
    }

    /// The ranks below `size` that are not in the set.
    pub fn complement(&self, size: u32) -> RankSet {
        let (mut gaps, mut from) = (RankSet::new(), 0);
        for run in &self.runs {
            gaps.push(from..run.start.min(size));
            from = run.end;
        }
        gaps.push(from..size);
        gaps
    }

    /// Appends a run that starts no earlier than the last one.
    #[doc(hidden)]
    pub fn push(&mut self, run: Range<u32>) {
        match self.runs.last_mut() {
            _ if run.is_empty() => {}
            Some(last) if last.end >= run.start => last.end = last.end.max(run.end),
            _ => self.runs.push(run),
        }
    }

    #[doc(hidden)]
    pub fn runs(&self) -> &[Range<u32>] {
        &self.runs
    }
}

impl From<Rank> for RankSet {
    fn from(rank: Rank) -> RankSet {
        [rank].into_iter().collect()
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> RankSet {
        let mut set = RankSet::new();
        for rank in ranks {
            set.insert(rank);
        }
        set
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, run) in self.runs.iter().take(SHOWN_RUNS).enumerate() {
            write!(f, "{}{}", if i == 0 { "" } else { ", " }, run.start)?;
            if run.len() > 1 {
                write!(f, "-{}", run.end - 1)?;
            }
        }
        match self.runs.iter().skip(SHOWN_RUNS).map(ExactSizeIterator::len).sum::<usize>() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
