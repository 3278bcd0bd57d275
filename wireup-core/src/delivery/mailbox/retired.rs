//! The contexts in which nothing more will be received.

use std::collections::BTreeMap;

use crate::types::ids::Context;

/// How many runs are remembered. A message for an older one is kept, like any that no receive takes.
const MAX_RUNS: usize = 4096;

/// Runs of consecutive contexts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Retired {
    /// By its first context, the last of each run and when it last grew.
    runs: BTreeMap<u64, (u64, u64)>,
    count: u64,
}

impl Retired {
    #[inline]
    pub fn contains(&self, context: Context) -> bool {
        !self.runs.is_empty() && self.is_in_a_run(context)
    }

    #[inline(never)]
    fn is_in_a_run(&self, Context(context): Context) -> bool {
        self.runs.range(..=context).next_back().is_some_and(|(_, run)| context <= run.0)
    }

    pub fn insert(&mut self, context: Context) {
        if self.contains(context) {
            return;
        }
        let before = self.runs.range(..context.0).next_back().filter(|(_, run)| run.0 + 1 == context.0);
        let first = before.map_or(context.0, |(&first, _)| first);
        let after = context.0.checked_add(1).and_then(|next| self.runs.remove(&next));
        self.count += 1;
        self.runs.insert(first, (after.map_or(context.0, |run| run.0), self.count));
        if self.runs.len() > MAX_RUNS {
            let oldest = self.runs.iter().min_by_key(|(_, run)| run.1).map(|(&first, _)| first);
            oldest.iter().for_each(|first| _ = self.runs.remove(first));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_make_one_run_and_only_the_oldest_run_is_forgotten() {
        let mut retired = Retired::default();
        [5, 3, 4, 4, u64::MAX].into_iter().for_each(|context| retired.insert(Context(context)));
        assert_eq!([2, 3, 4, 5, 6].map(|context| retired.contains(Context(context))), [false, true, true, true, false]);
        assert_eq!(retired.runs.len(), 2);
        (1..MAX_RUNS as u64).for_each(|run| retired.insert(Context(run * 10)));
        assert!(!retired.contains(Context(4)) && retired.contains(Context(u64::MAX)));
    }
}
