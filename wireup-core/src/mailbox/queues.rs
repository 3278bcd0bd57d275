//! A queue for each topic.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::ops::RangeBounds;

use super::Topic;

/// Emptied queues are kept for reuse, so the steady path allocates nothing. A lone one even stays in its place, since
/// the next item is usually of its topic. No other queue is ever empty.
#[derive(Clone, Debug)]
pub(super) struct Queues<T> {
    by_topic: BTreeMap<Topic, VecDeque<T>>,
    spare: Vec<VecDeque<T>>,
}

/// The longest queue whose memory is kept.
const KEPT_ITEMS: usize = 256;

impl<T> Queues<T> {
    pub fn new() -> Self {
        Queues { by_topic: BTreeMap::new(), spare: Vec::new() }
    }

    /// The queue of `topic`, to which the caller must add.
    #[inline]
    pub fn queue(&mut self, topic: Topic) -> &mut VecDeque<T> {
        if let Some(idle) = self.by_topic.first_entry().filter(|first| first.get().is_empty() && *first.key() != topic)
        {
            self.spare.push(idle.remove());
        }
        self.by_topic.entry(topic).or_insert_with(|| self.spare.pop().unwrap_or_default())
    }

    #[inline]
    pub fn front(&self, topic: &Topic) -> Option<&T> {
        self.by_topic.get(topic)?.front()
    }

    /// Whether no other topic has anything.
    #[inline]
    pub fn has_only(&self, topic: &Topic) -> bool {
        self.by_topic.len() <= 1 && self.by_topic.first_key_value().is_none_or(|(only, _)| only == topic)
    }

    /// The topics in `range` that have anything, in order.
    pub fn range(&self, range: impl RangeBounds<Topic>) -> impl Iterator<Item = (&Topic, &VecDeque<T>)> {
        self.by_topic.range(range).filter(|(_, queue)| !queue.is_empty())
    }

    #[inline]
    pub fn remove(&mut self, topic: &Topic, which: impl FnMut(&T) -> bool) -> Option<T> {
        let is_lone = self.by_topic.len() == 1;
        let queue = self.by_topic.get_mut(topic)?;
        let item = match queue.iter().position(which)? {
            0 => queue.pop_front(),
            at => queue.remove(at),
        };
        let is_small = queue.capacity() <= KEPT_ITEMS;
        if queue.is_empty() && !(is_lone && is_small) {
            let queue = self.by_topic.remove(topic)?;
            if self.spare.len() < 16 && is_small {
                self.spare.push(queue);
            }
        }
        item
    }

    /// Removes every item that `which` picks.
    pub fn purge(&mut self, which: impl Fn(&T) -> bool) -> Vec<T> {
        let mut purged = Vec::new();
        self.by_topic.retain(|_, queue| {
            if queue.iter().any(&which) {
                let (gone, kept): (VecDeque<_>, _) = std::mem::take(queue).into_iter().partition(&which);
                purged.extend(gone);
                *queue = kept;
            }
            !queue.is_empty()
        });
        purged
    }
}

/// What is kept for reuse makes no difference.
impl<T: PartialEq> PartialEq for Queues<T> {
    fn eq(&self, other: &Self) -> bool {
        self.range(..).eq(other.range(..))
    }
}

impl<T: Eq> Eq for Queues<T> {}

impl<T: Hash> Hash for Queues<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.range(..).count());
        self.range(..).for_each(|entry| entry.hash(state));
    }
}
