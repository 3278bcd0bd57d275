//! Closing together: ranks that all close at about the same time need no goodbye and no acknowledgement on any link.
//!
//! Four sweeps run over the binomial tree, whose edges are control links:
//!
//! ```text
//! up    closing   this rank and all below it have begun to close, and none of their operations needs a link
//! down  all       so has every rank; whatever is still on its way is declined, and no close can fail by it (I11)
//! up    known     this rank and all below it have heard that
//! down  go        every rank has, so nobody can take a link that ends without a word for a loss
//! ```
//!
//! The last two make it safe for any rank to stop waiting at any moment, and to close link by link. Until it has said
//! *known* nobody hangs up on it, and from then on it needs nothing from anybody.

use std::time::Duration;

use wireup_core::Rank;

const KIND: u8 = 20;

/// One sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Word {
    Closing,
    All,
    Known,
    Go,
}

impl Word {
    pub fn encode(self) -> [u8; 2] {
        [KIND, self as u8]
    }

    /// The word that a control message is, if it is one.
    pub fn decode(bytes: &[u8]) -> Option<Word> {
        [Word::Closing, Word::All, Word::Known, Word::Go].into_iter().find(|word| word.encode() == bytes)
    }

    pub fn goes_up(self) -> bool {
        matches!(self, Word::Closing | Word::Known)
    }
}

/// How long a rank of a group of `size` waits for each sweep. It is what a rank that closes alone loses.
pub(crate) fn patience(size: u32) -> Duration {
    Duration::from_millis(20) + Duration::from_millis(1) * size.min(1000)
}

pub(crate) fn parent(me: Rank) -> Option<Rank> {
    me.0.checked_sub(1).map(|before| Rank(me.0 & before))
}

/// The largest subtree comes first, as it has the longest way to go.
pub(crate) fn children(me: Rank, size: u32) -> impl Iterator<Item = Rank> {
    let bits = me.0.trailing_zeros().min(u32::BITS - size.leading_zeros());
    (0..bits).rev().map(move |bit| Rank(me.0 | 1 << bit)).filter(move |child| child.0 < size)
}

/// What one rank has heard and said. Its children may speak long before it closes itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Together {
    /// The children that have said *closing* and *known*, by the bit in which each differs from this rank.
    closing: u32,
    known: u32,
    from_parent: Option<Word>,
    said: Option<Word>,
}

impl Together {
    /// A word from a rank that is no neighbour in the tree, or on the wrong side, means nothing.
    pub fn handle_word(&mut self, me: Rank, from: Rank, word: Word) {
        match word {
            Word::Closing if parent(from) == Some(me) => self.closing |= from.0 ^ me.0,
            Word::Known if parent(from) == Some(me) => self.known |= from.0 ^ me.0,
            Word::All | Word::Go if parent(me) == Some(from) => self.from_parent = self.from_parent.max(Some(word)),
            _ => {}
        }
    }

    /// What a closing rank says next, to its parent or to its children. It `is_idle` if no operation needs a link.
    pub fn poll_word(&mut self, me: Rank, size: u32, is_idle: impl FnOnce() -> bool) -> Option<Word> {
        let all_of = |heard: u32| children(me, size).all(|child| heard & (child.0 ^ me.0) != 0);
        let is_told = |word| me == Rank::ROOT || self.from_parent >= Some(word);
        let next = match self.said {
            None => (all_of(self.closing) && is_idle()).then_some(Word::Closing),
            Some(Word::Closing) => is_told(Word::All).then_some(Word::All),
            Some(Word::All) => all_of(self.known).then_some(Word::Known),
            Some(Word::Known) => is_told(Word::Go).then_some(Word::Go),
            Some(Word::Go) => None,
        };
        self.said = next.or(self.said);
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last word of each rank, when all but `absent` take part and it stops after saying `last`.
    fn run(size: u32, absent: Rank, last: Option<Word>) -> Vec<Option<Word>> {
        let mut ranks = vec![Together::default(); size as usize];
        for me in (0..size).map(Rank).cycle().take(40 * size as usize) {
            let takes_part = me != absent || ranks[me.index()].said < last;
            let Some(word) = takes_part.then(|| ranks[me.index()].poll_word(me, size, || true)).flatten() else {
                continue;
            };
            let to: Vec<_> =
                if word.goes_up() { parent(me).into_iter().collect() } else { children(me, size).collect() };
            to.into_iter().for_each(|to| ranks[to.index()].handle_word(to, me, word));
        }
        ranks.iter().map(|rank| rank.said).collect()
    }

    #[test]
    fn nobody_goes_unless_everybody_knows_that_everybody_is_closing() {
        for (size, absent) in
            [1, 2, 3, 8, 13, 64].into_iter().flat_map(|size| (0..size).map(move |rank| (size, Rank(rank))))
        {
            assert!(run(size, absent, Some(Word::Go)).iter().all(|&said| said == Some(Word::Go)));
            assert!(run(size, absent, None).iter().all(|&said| said < Some(Word::All)));
            assert!(run(size, absent, Some(Word::All)).iter().all(|&said| said < Some(Word::Go)));
        }
    }

    #[test]
    fn only_its_neighbours_in_the_tree_can_move_a_rank() {
        let (me, mut together) = (Rank(2), Together::default());
        together.handle_word(me, Rank(1), Word::Closing);
        together.handle_word(me, Rank(3), Word::All);
        assert_eq!(together.poll_word(me, 4, || true), None);
        together.handle_word(me, Rank(3), Word::decode(&[20, 0]).unwrap());
        assert_eq!(together.poll_word(me, 4, || false), None);
        assert_eq!([(); 2].map(|()| together.poll_word(me, 4, || true)), [Some(Word::Closing), None]);
    }
}
