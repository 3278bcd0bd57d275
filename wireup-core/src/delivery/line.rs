//! A queue in which anything can be put back or taken out at a logarithmic cost.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{Hash, Hasher};

/// Items in the order of their numbers. Adding and taking at either end is all that the steady path does, and
/// allocates nothing. Anything else moves the items to a tree, once each.
#[derive(Clone, Debug)]
pub(crate) struct Line<T> {
    /// All come before those of `recent`.
    sorted: BTreeMap<u64, T>,
    recent: VecDeque<(u64, T)>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Line { sorted: BTreeMap::new(), recent: VecDeque::new() }
    }
}

impl<T> Line<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.sorted.is_empty()
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.recent.capacity()
    }

    #[inline]
    pub fn insert(&mut self, number: u64, item: T) {
        let last = self.recent.back().map(|entry| &entry.0).or_else(|| self.sorted.keys().next_back());
        if last.is_none_or(|&last| last < number) {
            self.recent.push_back((number, item));
        } else if self.sorted.is_empty() && self.recent.front().is_some_and(|first| number < first.0) {
            self.recent.push_front((number, item));
        } else {
            self.tree().insert(number, item);
        }
    }

    #[inline]
    pub fn front(&self) -> Option<(u64, &T)> {
        match self.sorted.first_key_value() {
            Some((&number, item)) => Some((number, item)),
            None => self.recent.front().map(|(number, item)| (*number, item)),
        }
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<T> {
        if self.sorted.is_empty() { self.recent.pop_front() } else { self.sorted.pop_first() }.map(|entry| entry.1)
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let is_it = |entry: &mut (u64, T)| entry.0 == number;
        match self.recent.pop_front_if(is_it).or_else(|| self.recent.pop_back_if(is_it)) {
            Some((_, item)) => Some(item),
            None => self.tree().remove(&number),
        }
    }

    /// Removes the items that `which` picks.
    pub fn extract(&mut self, which: impl Fn(&T) -> bool) -> Vec<T> {
        if !self.iter().any(|(_, item)| which(item)) {
            return Vec::new();
        }
        self.tree().extract_if(.., |_, item| which(item)).map(|entry| entry.1).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&u64, &T)> {
        self.sorted.iter().chain(self.recent.iter().map(|(number, item)| (number, item)))
    }

    #[cold]
    fn tree(&mut self) -> &mut BTreeMap<u64, T> {
        self.sorted.extend(self.recent.drain(..));
        &mut self.sorted
    }
}

/// Where the items are kept makes no difference.
impl<T: PartialEq> PartialEq for Line<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: Eq> Eq for Line<T> {}

impl<T: Hash> Hash for Line<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.sorted.len() + self.recent.len());
        self.iter().for_each(|entry| entry.hash(state));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_as_a_sorted_map() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut line, mut model) = (Line::default(), BTreeMap::new());
        for turn in 0..20_000u64 {
            let earlier = turn - rng.u64(..=turn.min(8));
            match rng.u8(..8) {
                0..3 => drop((line.insert(turn, turn), model.insert(turn, turn))),
                3 if !model.contains_key(&earlier) => drop((line.insert(earlier, turn), model.insert(earlier, turn))),
                4 => assert_eq!(line.remove(earlier), model.remove(&earlier)),
                5 => {
                    let expected: Vec<_> =
                        model.extract_if(.., |_, item| *item % 7 == 0).map(|entry| entry.1).collect();
                    assert_eq!(line.extract(|item| item % 7 == 0), expected);
                }
                _ => assert_eq!(line.pop_front(), model.pop_first().map(|entry| entry.1)),
            }
            assert!(line.iter().eq(model.iter()) && line.is_empty() == model.is_empty());
            assert_eq!(line.front(), model.first_key_value().map(|(number, item)| (*number, item)));
        }
    }
}
