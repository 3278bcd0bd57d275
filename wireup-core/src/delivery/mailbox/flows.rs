//! A queue for each source and topic.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::RangeBounds;

use crate::delivery::line::Line;
use crate::types::ids::{Source, Topic};

/// The messages of one source on one topic, which keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Flow {
    pub topic: Topic,
    pub source: Source,
}

/// Emptied queues are kept for reuse, so the steady path allocates nothing. A lone one even stays in its place, since
/// the next item is usually of its flow. No other queue is ever empty.
#[derive(Clone, Debug)]
pub(super) struct Flows<T> {
    lines: BTreeMap<Flow, Line<T>>,
    spare: Vec<Line<T>>,
}

/// The longest queue whose memory is kept.
const KEPT_ITEMS: usize = 256;

impl<T> Flows<T> {
    pub fn new() -> Self {
        Flows { lines: BTreeMap::new(), spare: Vec::new() }
    }

    #[inline]
    pub fn insert(&mut self, flow: Flow, order: u64, item: T) {
        if let Some(idle) = self.lines.first_entry().filter(|first| first.get().is_empty() && *first.key() != flow) {
            self.spare.push(idle.remove());
        }
        self.lines.entry(flow).or_insert_with(|| self.spare.pop().unwrap_or_default()).insert(order, item);
    }

    #[inline]
    pub fn front(&self, flow: &Flow) -> Option<(u64, &T)> {
        self.lines.get(flow)?.front()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
            || (self.lines.len() == 1 && self.lines.first_key_value().is_some_and(|(_, line)| line.is_empty()))
    }

    /// Whether no other flow has anything.
    #[inline]
    pub fn has_only(&self, flow: &Flow) -> bool {
        self.lines.len() <= 1 && self.lines.first_key_value().is_none_or(|(only, _)| only == flow)
    }

    /// The flows in `range` that have anything, in order.
    pub fn range(&self, range: impl RangeBounds<Flow>) -> impl Iterator<Item = (&Flow, &Line<T>)> {
        self.lines.range(range).filter(|(_, line)| !line.is_empty())
    }

    /// Takes an item out of the queue of `flow`.
    #[inline]
    pub fn take(&mut self, flow: &Flow, take: impl FnOnce(&mut Line<T>) -> Option<T>) -> Option<T> {
        let is_lone = self.lines.len() == 1;
        let line = self.lines.get_mut(flow)?;
        let item = take(line)?;
        let is_small = line.capacity() <= KEPT_ITEMS;
        if line.is_empty() && !(is_lone && is_small) {
            let line = self.lines.remove(flow)?;
            if self.spare.len() < 16 && is_small {
                self.spare.push(line);
            }
        }
        Some(item)
    }

    /// Removes every item that `which` picks.
    pub fn extract(&mut self, which: impl Fn(&Flow, &T) -> bool) -> Vec<T> {
        let mut extracted = Vec::new();
        self.lines.retain(|flow, line| {
            extracted.extend(line.extract(|item| which(flow, item)));
            !line.is_empty()
        });
        extracted
    }
}

/// What is kept for reuse makes no difference.
impl<T: PartialEq> PartialEq for Flows<T> {
    fn eq(&self, other: &Self) -> bool {
        self.range(..).eq(other.range(..))
    }
}

impl<T: Eq> Eq for Flows<T> {}

impl<T: Hash> Hash for Flows<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.range(..).count());
        self.range(..).for_each(|entry| entry.hash(state));
    }
}
