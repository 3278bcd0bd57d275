//! How the members of one generation agree, step by step, on answers and at last on their successor (I14).
//!
//! Each member has a set of members that it takes to be *gone*. It only grows, and is merged from every message. The
//! set names a round, in which all the others take part, on a tree that follows from it:
//!
//! ```text
//! up    report    what this subtree wishes, and the latest verdict that any of it has accepted
//! down  propose   that verdict, or else one made from the wishes; only if the round has a quorum
//! up    accept    all of this subtree has accepted it
//! down  decide    all have
//! ```
//!
//! A member never returns to a round, and two rounds with a quorum share a member unless all of one have died. So once a
//! round has decided, every later one hears of its verdict and proposes it again. Suspicion may be false: that costs the
//! suspect its place, and at worst the others their quorum. No member is special, and none needs a clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use wireup_core::{Rank, RankSet};

/// The most newcomers that one generation admits. The others wait for the next.
pub(crate) const MAX_NEWCOMERS: usize = 256;

/// What a member, or all of a subtree, brings to a step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Wish {
    /// An answer, to which it contributes this.
    Answer(bool),
    /// The next generation: with no newcomers, or with these and those that others know of.
    Successor(Option<BTreeSet<Bytes>>),
}

impl Wish {
    /// Members that ask for different things get the answer no.
    fn merge(self, other: &Wish) -> Wish {
        match (self, other) {
            (Wish::Successor(mine), Wish::Successor(theirs)) => Wish::Successor(
                mine.zip(theirs.as_ref())
                    .map(|(mine, theirs)| mine.union(theirs).take(MAX_NEWCOMERS).cloned().collect()),
            ),
            (mine, theirs) => Wish::Answer(mine == Wish::Answer(true) && *theirs == Wish::Answer(true)),
        }
    }
}

/// How a step ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// Whether every member of the generation has said yes.
    Answer(bool),
    /// The generation ends.
    Successor {
        /// The members that are not in the next.
        gone: RankSet,
        /// Those who ask to be.
        newcomers: BTreeSet<Bytes>,
    },
}

/// What one member tells another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    /// Only that the sender is in this round. One that has decided answers, as it does any word.
    Here,
    /// With the number of members that were gone in the round in which the verdict was accepted.
    Report(Wish, Option<(u32, Verdict)>),
    /// The verdict of this round.
    Propose(Verdict),
    /// The sender's subtree has accepted it.
    Accept,
    /// The verdict of the step.
    Decide(Verdict),
}

/// A [`Word`], and the round that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    /// How many steps the sender has decided.
    pub step: u64,
    /// Whom it takes to be gone.
    pub gone: RankSet,
    /// What it says.
    pub word: Word,
}

/// What an [`Agreement`] asks its driver to do, or tells it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AgreementAction {
    /// Deliver this, behind all earlier notes for that member. If that cannot be done, report the member as gone.
    Send(Rank, Note),
    /// What this member asked for has been decided. A successor need not hold it.
    Decided(Verdict),
}

/// What all members must be told alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rules {
    /// How many children a member has in the tree.
    pub fanout: u32,
    /// So many members are a quorum in any case. Half of them or fewer waives I14.
    pub quorum: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    New,
    Collecting,
    Reported,
    Accepting,
    Accepted,
}

/// One member's part. Inputs are [`enter`](Self::enter) and `handle_*`; after any, drain [`poll_action`](Self::poll_action).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Agreement {
    me: Rank,
    size: u32,
    rules: Rules,
    gone: RankSet,
    /// Those that are known to take no more part anywhere: they have left, or were seen to exit.
    proven: RankSet,
    step: u64,
    /// While this member is inside a step.
    wish: Option<Wish>,
    stage: Stage,
    accepted: Option<(u32, Verdict)>,
    /// The latest note of each member that has sent one in this step, or already in the next.
    heard: BTreeMap<Rank, Note>,
    /// The verdict of the step before. No member that still counts is further behind.
    last: Option<Verdict>,
    actions: VecDeque<AgreementAction>,
}

impl Agreement {
    /// The part of `me` in a generation of `size`.
    pub fn new(me: Rank, size: u32, rules: Rules) -> Agreement {
        let (gone, proven, step, wish, accepted, heard, last, actions) = Default::default();
        Agreement { me, size, rules, gone, proven, step, wish, stage: Stage::New, accepted, heard, last, actions }
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<AgreementAction> {
        self.actions.pop_front()
    }

    /// The members that this one takes to be gone.
    pub fn gone(&self) -> &RankSet {
        &self.gone
    }

    /// Whether this member has entered a step that is not decided.
    pub fn is_inside(&self) -> bool {
        self.wish.is_some()
    }

    fn has_successor(&self) -> bool {
        matches!(self.last, Some(Verdict::Successor { .. }))
    }

    /// Whether the members that remain may decide. If not, only proof that the others are dead can change that.
    pub fn has_quorum(&self) -> bool {
        self.has_quorum_without(&RankSet::new())
    }

    /// The same, if `others` were gone too.
    pub fn has_quorum_without(&self, others: &RankSet) -> bool {
        let mut gone = self.gone.clone();
        gone.merge(others);
        let left = self.size - gone.len() as u32;
        let is_majority = left * 2 > self.size || (left * 2 == self.size && !gone.contains(Rank::ROOT));
        is_majority || !self.proven.clone().merge(&gone) || self.rules.quorum.is_some_and(|quorum| left >= quorum)
    }

    /// Enters the next step, unless it is inside one. A wish for a successor outlasts steps that end with an answer.
    pub fn enter(&mut self, wish: Wish) {
        if !self.is_inside() && !self.has_successor() {
            (self.wish, self.stage) = (Some(wish), Stage::New);
            self.advance();
        }
    }

    /// These members are suspected, or have left. Those that are `proven` will never take part anywhere again.
    pub fn handle_gone(&mut self, gone: &RankSet, proven: &RankSet) {
        self.proven.merge(proven);
        self.merge_gone(gone);
        self.advance();
    }

    fn merge_gone(&mut self, gone: &RankSet) {
        let mut others = gone.complement(self.size).complement(self.size);
        others.remove(self.me);
        if self.gone.merge(&others) {
            self.stage = Stage::New;
        }
    }

    /// A note has arrived.
    pub fn handle_note(&mut self, from: Rank, note: Note) {
        match (note.step.wrapping_sub(self.step), note.word) {
            (u64::MAX, Word::Decide(_)) => {}
            (u64::MAX, _) => {
                let answer = self.last.clone().map(|last| Note { word: Word::Decide(last), ..note });
                self.actions.extend(answer.map(|answer| AgreementAction::Send(from, answer)));
            }
            (0, Word::Decide(verdict)) if self.is_inside() => self.decide(verdict, from),
            (0 | 1, word) if !self.gone.contains(from) && !note.gone.contains(self.me) && !self.has_successor() => {
                self.merge_gone(&note.gone);
                self.heard.insert(from, Note { word, ..note });
            }
            _ => {}
        }
        self.advance();
    }

    /// The parent and the children in this round's tree, in which the members that remain are numbered in order.
    fn place(&self) -> (Option<Rank>, Vec<Rank>) {
        let runs = self.gone.runs();
        let before: usize = runs.iter().take_while(|run| run.start < self.me.0).map(ExactSizeIterator::len).sum();
        let (mine, fanout) = (u64::from(self.me.0) - before as u64, u64::from(self.rules.fanout));
        let rank_of = |number: u64| {
            let skip = |rank: u64, run: &std::ops::Range<u32>| {
                if u64::from(run.start) <= rank { rank + run.len() as u64 } else { rank }
            };
            Some(runs.iter().fold(number, skip)).filter(|&rank| rank < self.size.into()).map(|rank| Rank(rank as u32))
        };
        let parent = mine.checked_sub(1).and_then(|number| rank_of(number / fanout));
        (parent, (1..=fanout).map_while(|nth| rank_of(mine * fanout + nth)).collect())
    }

    fn said(&self, member: Rank) -> Option<&Word> {
        self.heard.get(&member).filter(|note| note.step == self.step && note.gone == self.gone).map(|note| &note.word)
    }

    /// The members that this one is waiting for. They may only be waiting too.
    pub fn awaited(&self) -> RankSet {
        let (parent, children) = self.place();
        let silent = |has_spoken: fn(&Word) -> bool| {
            children.iter().copied().filter(|&child| !self.said(child).is_some_and(has_spoken)).collect()
        };
        match self.stage {
            _ if !self.is_inside() => RankSet::new(),
            Stage::New | Stage::Collecting => silent(|word| matches!(word, Word::Report(..))),
            Stage::Accepting => silent(|word| *word == Word::Accept),
            Stage::Reported | Stage::Accepted => parent.into_iter().collect(),
        }
    }

    fn send(&mut self, to: impl IntoIterator<Item = Rank>, word: Word) {
        let note = Note { step: self.step, gone: self.gone.clone(), word };
        self.actions.extend(to.into_iter().map(|to| AgreementAction::Send(to, note.clone())));
    }

    fn advance(&mut self) {
        while self.is_inside() && self.take_turn().is_some() {}
    }

    /// Goes from one stage to the next, if it can.
    fn take_turn(&mut self) -> Option<()> {
        let (parent, children) = self.place();
        match self.stage {
            Stage::New => {
                // The others may not know of this round, or may have decided in an earlier one.
                if !self.gone.is_empty() && !children.is_empty() {
                    self.send(children.into_iter().chain(parent), Word::Here);
                }
                self.stage = Stage::Collecting;
            }
            Stage::Collecting => {
                let (mut wish, mut latest) = (self.wish.clone()?, self.accepted.as_ref());
                for &child in &children {
                    let Word::Report(theirs, accepted) = self.said(child)? else { return None };
                    wish = wish.merge(theirs);
                    latest = latest.into_iter().chain(accepted).max_by_key(|accepted| accepted.0);
                }
                let latest = latest.cloned();
                if parent.is_some() {
                    self.send(parent, Word::Report(wish, latest));
                    self.stage = Stage::Reported;
                } else {
                    let verdict = self.has_quorum().then(|| latest.map_or_else(|| self.grant(wish), |it| it.1))?;
                    self.accept(verdict, children);
                }
            }
            Stage::Reported => {
                let Word::Propose(verdict) = self.said(parent?)?.clone() else { return None };
                self.accept(verdict, children);
            }
            Stage::Accepting if children.iter().all(|&child| self.said(child) == Some(&Word::Accept)) => match parent {
                Some(_) => {
                    self.send(parent, Word::Accept);
                    self.stage = Stage::Accepted;
                }
                None => self.decide(self.accepted.clone()?.1, self.me),
            },
            Stage::Accepting | Stage::Accepted => return None,
        }
        Some(())
    }

    fn grant(&self, wish: Wish) -> Verdict {
        match wish {
            Wish::Answer(yes) => Verdict::Answer(yes && self.gone.is_empty()),
            Wish::Successor(newcomers) => {
                Verdict::Successor { gone: self.gone.clone(), newcomers: newcomers.unwrap_or_default() }
            }
        }
    }

    fn accept(&mut self, verdict: Verdict, children: Vec<Rank>) {
        (self.accepted, self.stage) = (Some((self.gone.len() as u32, verdict.clone())), Stage::Accepting);
        self.send(children, Word::Propose(verdict));
    }

    /// Whoever has spoken to this member may be waiting for it, in whichever round. The others will speak.
    fn decide(&mut self, verdict: Verdict, from: Rank) {
        let waiting = self.heard.extract_if(.., |_, note| note.step == self.step).map(|(member, _)| member);
        let mut told: BTreeSet<Rank> = waiting.collect();
        told.retain(|&member| member != from && !self.gone.contains(member));
        self.send(told, Word::Decide(verdict.clone()));
        (self.step, self.stage, self.accepted) = (self.step + 1, Stage::New, None);
        let is_granted = matches!(verdict, Verdict::Successor { .. }) || matches!(self.wish, Some(Wish::Answer(_)));
        if is_granted {
            self.wish = None;
            self.actions.push_back(AgreementAction::Decided(verdict.clone()));
        }
        self.last = Some(verdict);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ranks: &[u32]) -> RankSet {
        ranks.iter().copied().map(Rank).collect()
    }

    fn without(me: u32, size: u32, gone: &[u32], proven: &[u32]) -> Agreement {
        let mut agreement = Agreement::new(Rank(me), size, Rules { fanout: 2, quorum: None });
        agreement.handle_gone(&set(gone), &set(proven));
        agreement
    }

    #[test]
    fn a_quorum_is_a_majority_or_the_half_with_the_lowest_rank_or_all_that_may_be_alive() {
        assert!(without(4, 5, &[0, 1], &[]).has_quorum() && !without(0, 5, &[1, 2, 3], &[]).has_quorum());
        assert!(without(0, 4, &[1, 2], &[]).has_quorum() && !without(1, 4, &[0, 2], &[0]).has_quorum());
        assert!(without(4, 5, &[0, 1, 2, 3], &[0, 1, 2, 3]).has_quorum());
        assert!(!without(4, 5, &[0, 1, 2, 3], &[0, 1, 2]).has_quorum());
    }

    #[test]
    fn the_tree_closes_over_those_that_are_gone() {
        let place = |me| without(me, 9, &[0, 3, 4, 8], &[]).place();
        assert_eq!(place(1), (None, vec![Rank(2), Rank(5)]));
        assert_eq!(place(2), (Some(Rank(1)), vec![Rank(6), Rank(7)]));
        assert_eq!((place(5), place(7)), ((Some(Rank(1)), vec![]), (Some(Rank(2)), vec![])));
    }

    #[test]
    fn a_member_waits_for_others_only_inside_a_step() {
        let mut agreement = without(0, 3, &[], &[]);
        assert_eq!(agreement.awaited(), set(&[]));
        agreement.enter(Wish::Answer(true));
        assert_eq!(agreement.awaited(), set(&[1, 2]));
    }
}
