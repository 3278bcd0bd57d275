//! The production [`Barrier`] alone, over a network that keeps no order at all.

use std::collections::BTreeSet;

use stateright::{Model, Property};
use wireup_barrier::Barrier;

use crate::oracle::invariant::Invariant;

pub struct Barriers {
    pub size: u32,
    pub rounds: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    /// Each with the last barrier that it has entered.
    ranks: Vec<(Barrier, u64)>,
    /// From, to and number.
    flying: BTreeSet<(u32, u32, u64)>,
    /// A signal was refused, or sent twice.
    upset: bool,
    /// It only grows, so there are no cycles, and a run that ends has shown all that it will do.
    steps: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Enter { rank: u32 },
    Deliver { from: u32, to: u32, number: u64 },
}

impl Model for Barriers {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let ranks = (0..self.size).map(|rank| (Barrier::new(rank, self.size).expect("it is in range"), 0)).collect();
        vec![State { ranks, flying: BTreeSet::new(), upset: false, steps: 0 }]
    }

    fn actions(&self, state: &State, out: &mut Vec<Action>) {
        let outside = (0..).zip(&state.ranks).filter(|(_, (barrier, entered))| barrier.passed() == *entered);
        out.extend(outside.filter(|(_, rank)| rank.1 < self.rounds).map(|(rank, _)| Action::Enter { rank }));
        out.extend(state.flying.iter().map(|&(from, to, number)| Action::Deliver { from, to, number }));
    }

    fn next_state(&self, before: &State, action: Action) -> Option<State> {
        let mut state = State { steps: before.steps + 1, ..before.clone() };
        let (Action::Enter { rank } | Action::Deliver { to: rank, .. }) = action;
        let (barrier, entered) = &mut state.ranks[rank as usize];
        state.upset |= match action {
            Action::Enter { .. } => barrier.enter().map(|number| *entered = number).is_err(),
            Action::Deliver { from, to, number } => {
                state.flying.remove(&(from, to, number));
                barrier.handle_signal(from, number).is_err()
            }
        };
        while let Some(signal) = barrier.poll_signal() {
            state.upset |= !state.flying.insert((rank, signal.to, signal.number));
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(Invariant::I8.name(), |_, state: &State| {
                let passed = state.ranks.iter().map(|rank| rank.0.passed()).max();
                !state.upset && passed <= state.ranks.iter().map(|rank| rank.1).min()
            }),
            Property::always(Invariant::I9.name(), |model: &Barriers, state: &State| {
                let mut actions = Vec::new();
                model.actions(state, &mut actions);
                !actions.is_empty() || state.ranks.iter().all(|rank| rank.0.passed() == model.rounds)
            }),
        ]
    }
}
