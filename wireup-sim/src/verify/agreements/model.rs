//! The network and the faults round the members, and what is demanded of them.

use std::sync::Mutex;

use stateright::{Model, Property};

use super::member::{Cast, Input, Letter, Member, Seats, Table, each, has};
use crate::oracle::invariant::Invariant;

const MAX_SEATS: usize = 5;

/// One model.
#[derive(Clone, Copy, Debug)]
pub struct Agreements {
    pub(super) cast: Cast,
    pub(super) deaths: u8,
    /// Whether a death may be proven.
    pub(super) proofs: bool,
    pub(super) partition: Option<Wall>,
    pub(super) suspicions: u8,
    /// How often a run may depart from one fixed order. Faults cost nothing.
    pub(super) detours: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wall {
    /// The other side is suspected at some later time.
    Drops,
    /// Whoever sends across also suspects the receiver at once.
    Rejects,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    members: [Member; MAX_SEATS],
    /// By sender and receiver, and then in the order of sending.
    flying: Vec<(u8, u8, Letter)>,
    dead: Seats,
    /// They live, and have resigned or learnt that they were left out.
    retired: Seats,
    seen_to_exit: Seats,
    accused: Seats,
    cut_off: Seats,
    detours: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Enter(u8),
    Deliver {
        from: u8,
        to: u8,
    },
    Detect {
        by: u8,
        whom: u8,
        is_proven: bool,
    },
    Welcome {
        by: u8,
    },
    LearnExclusion(u8),
    /// It lacks a quorum, and says that it gives up its place, which is proof.
    Resign(u8),
    Kill {
        whom: u8,
        is_seen: bool,
        loses_last_words: bool,
    },
    Partition(Seats),
    Suspect {
        by: u8,
        whom: u8,
    },
}

impl State {
    fn member(&self, seat: u8) -> &Member {
        &self.members[usize::from(seat)]
    }

    fn runs(&self, seat: u8) -> bool {
        !has(self.dead | self.retired, seat)
    }

    fn reaches(&self, from: u8, to: u8) -> bool {
        has(self.cut_off, from) == has(self.cut_off, to)
    }

    /// The place of the next letter on one link. The job keeps a note of a later generation until that has begun.
    fn next_letter(&self, from: u8, to: u8) -> Option<usize> {
        let generation = self.member(to).generation?;
        self.flying.iter().position(|it| (it.0, it.1) == (from, to) && it.2.generation <= generation)
    }

    /// Whether the living agree on what they know of something. The dead know nothing.
    fn is_unanimous<T: PartialEq>(&self, on: impl Fn(&Member) -> Option<T>) -> bool {
        let mut known = self.members.iter().filter_map(on);
        known.next().is_none_or(|first| known.all(|other| other == first))
    }
}

impl Agreements {
    pub fn bounds(&self) -> String {
        let faults = self.deaths + self.suspicions + u8::from(self.partition.is_some());
        format!("{faults} faults, {}", self.detours.map_or("every order".into(), |most| format!("{most} detours")))
    }

    #[cfg(test)]
    pub fn with_fewer_detours(self) -> Agreements {
        Agreements { detours: self.detours.map(|_| 0), ..self }
    }

    pub fn search(self) -> Search {
        Search { bounds: self, table: Mutex::default() }
    }

    fn seats(&self) -> std::ops::Range<u8> {
        0..self.cast.size + u8::from(self.cast.joiner)
    }

    fn last_generation(&self) -> u8 {
        1 + u8::from(self.cast.joiner)
    }

    /// What can happen without a further fault. The fixed order takes the first.
    fn steps(&self, state: &State, offer: &mut impl FnMut(Event)) {
        let working = self.seats().filter(|&me| state.runs(me)).filter_map(|me| {
            let member = state.member(me);
            Some((me, member, member.generation?))
        });
        let joiner = self.cast.size;
        let is_awaited = self.cast.joiner && state.runs(joiner) && state.member(joiner).generation.is_none();
        for (me, member, generation) in working.clone() {
            if generation < self.last_generation() && !member.is_inside {
                offer(Event::Enter(me));
            }
            if is_awaited && has(member.lists[usize::from(generation)], joiner) && state.reaches(me, joiner) {
                offer(Event::Welcome { by: me });
            }
        }
        for link in state.flying.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (from, to, _) = link[0];
            state.next_letter(from, to).into_iter().for_each(|_| offer(Event::Deliver { from, to }));
        }
        for (by, member, generation) in working {
            let list = if generation < self.last_generation() { member.lists[usize::from(generation)] } else { 0 };
            for whom in each(list & !(1 << by)) {
                if has(state.seen_to_exit & !member.proofs, whom) && state.reaches(by, whom) {
                    offer(Event::Detect { by, whom, is_proven: true });
                }
                let is_gone = !state.runs(whom) || !state.reaches(by, whom) || has(state.accused, whom);
                if is_gone && !has(member.suspects, whom) {
                    offer(Event::Detect { by, whom, is_proven: false });
                }
            }
            if has(state.accused, by) {
                offer(Event::LearnExclusion(by));
            }
            if member.is_inside && !member.has_quorum {
                offer(Event::Resign(by));
            }
        }
    }

    fn faults(&self, state: &State, offer: &mut impl FnMut(Event)) {
        let running = self.seats().filter(|&seat| state.runs(seat));
        for whom in running.clone().filter(|_| state.dead.count_ones() < self.deaths.into()) {
            // Among all orders are those in which its last words come only after the news of its death, and are not read.
            let may_lose = self.detours.is_some() && state.flying.iter().any(|it| it.0 == whom);
            for (is_seen, loses_last_words) in [(false, false), (false, true), (true, false), (true, true)] {
                if (self.proofs || !is_seen) && (may_lose || !loses_last_words) {
                    offer(Event::Kill { whom, is_seen, loses_last_words });
                }
            }
        }
        if state.accused.count_ones() < self.suspicions.into() {
            for whom in running.clone().filter(|&whom| !has(state.accused, whom)) {
                running.clone().filter(|&by| by != whom).for_each(|by| offer(Event::Suspect { by, whom }));
            }
        }
        if self.partition.is_some() && state.cut_off == 0 {
            // Seat 0 names its side.
            (1..1 << (self.seats().end - 1)).for_each(|side| offer(Event::Partition(side << 1)));
        }
    }

    fn is_at_rest(&self, state: &State) -> bool {
        let mut is_at_rest = true;
        self.steps(state, &mut |_| is_at_rest = false);
        is_at_rest
    }
}

/// A model, with what has been learnt of its processes.
pub struct Search {
    bounds: Agreements,
    table: Mutex<Table>,
}

impl Search {
    fn give(&self, state: &mut State, me: u8, input: Input) {
        let (member, letters) = self.table.lock().unwrap().step(&self.bounds.cast, state.member(me), input);
        state.members[usize::from(me)] = member;
        // A successor that lacks it tells it that it was left out.
        state.retired |= u8::from(member.generation.is_none() && member.lists != [0; 3]) << me;
        for &(to, letter) in letters.iter() {
            let at = state.flying.partition_point(|it| (it.0, it.1) <= (me, to));
            state.flying.insert(at, (me, to, letter));
        }
        for &(to, _) in letters.iter().filter(|_| self.bounds.partition == Some(Wall::Rejects)) {
            if !state.reaches(me, to) && state.runs(me) {
                self.give(state, me, Input::Suspect(to, false));
            }
        }
    }
}

impl Model for Search {
    type State = State;
    /// With whether it is a detour.
    type Action = (Event, bool);

    fn init_states(&self) -> Vec<State> {
        let (mut state, size) = (State::default(), self.bounds.cast.size);
        // The first is what is left of the dead.
        self.table.lock().unwrap().outsider(u8::MAX);
        for seat in self.bounds.seats() {
            state.members[usize::from(seat)] = self.table.lock().unwrap().outsider(seat);
        }
        (0..size).for_each(|seat| self.give(&mut state, seat, Input::Begin(0, (1 << size) - 1)));
        vec![state]
    }

    fn actions(&self, state: &State, out: &mut Vec<(Event, bool)>) {
        let (detours, mut count) = (self.bounds.detours, 0);
        self.bounds.steps(state, &mut |step| {
            if count == 0 || detours != Some(state.detours) {
                out.push((step, count > 0 && detours.is_some()));
            }
            count += 1;
        });
        if count > 0 {
            self.bounds.faults(state, &mut |fault| out.push((fault, false)));
        }
    }

    fn next_state(&self, before: &State, (event, is_detour): (Event, bool)) -> Option<State> {
        let mut next = State { detours: before.detours + u8::from(is_detour), ..before.clone() };
        let state = &mut next;
        match event {
            Event::Enter(me) => self.give(state, me, Input::Enter),
            Event::Deliver { from, to } => {
                let (.., letter) = state.flying.remove(before.next_letter(from, to)?);
                self.give(state, to, Input::Note(from, letter));
            }
            Event::Detect { by, whom, is_proven } => self.give(state, by, Input::Suspect(whom, is_proven)),
            Event::Suspect { by, whom } => {
                state.accused |= 1 << whom;
                self.give(state, by, Input::Suspect(whom, false));
            }
            Event::Welcome { by } => {
                let (generation, lists) = (before.member(by).generation?, before.member(by).lists);
                self.give(state, self.bounds.cast.size, Input::Begin(generation, lists[usize::from(generation)]));
            }
            Event::LearnExclusion(me) | Event::Resign(me) => {
                state.seen_to_exit |= u8::from(event == Event::Resign(me)) << me;
                state.retired |= 1 << me;
                self.give(state, me, Input::Retire);
            }
            Event::Kill { whom, is_seen, loses_last_words } => {
                state.dead |= 1 << whom;
                state.seen_to_exit |= u8::from(is_seen) << whom;
                state.flying.retain(|it| it.0 != whom || !loses_last_words);
                state.members[usize::from(whom)] = Member::default();
            }
            Event::Partition(side) => state.cut_off = side,
        }
        // The job reads nothing from a rank that it knows to have failed.
        let mut flying = std::mem::take(&mut state.flying);
        flying.retain(|&(from, to, _)| {
            state.runs(to) && state.reaches(from, to) && !has(state.member(to).suspects, from)
        });
        Some(State { flying, ..next })
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always(Invariant::I14.name(), |search: &Search, state: &State| {
                let Cast { answer, size, .. } = search.bounds.cast;
                let is_refused = answer.is_some_and(|refuser| refuser < size);
                (1..3).all(|generation| state.is_unanimous(|it| Some(it.lists[generation]).filter(|&list| list != 0)))
                    && state.is_unanimous(|it| it.answer)
                    && !(is_refused && state.members.iter().any(|it| it.answer == Some(true)))
            }),
            // One that lacks a quorum is not at rest before it has resigned.
            Property::always(Invariant::I9.name(), |Search { bounds, .. }: &Search, state: &State| {
                let is_over = |member: &Member| member.generation.is_none_or(|it| it == bounds.last_generation());
                state.members.iter().all(is_over) || !bounds.is_at_rest(state)
            }),
            Property::sometimes(
                "the last generation lacks a member",
                |Search { bounds, .. }: &Search, state: &State| {
                    let lists = state.members.iter().map(|member| member.lists[usize::from(bounds.last_generation())]);
                    lists.into_iter().any(|list| (1..bounds.seats().len() as u32).contains(&list.count_ones()))
                },
            ),
        ];
        if self.bounds.partition.is_some() {
            properties.push(Property::sometimes("a side lacks a quorum", |_, state: &State| {
                state.members.iter().any(|member| member.is_inside && !member.has_quorum)
            }));
        }
        if self.bounds.cast.joiner {
            properties.push(Property::sometimes("the joiner dies half admitted", |search: &Search, state: &State| {
                let joiner = search.bounds.cast.size;
                let knows = |seat: u8| has(state.member(seat).lists[1], joiner);
                let running = (0..joiner).filter(|&seat| state.runs(seat));
                has(state.dead, joiner) && running.clone().any(knows) && !running.clone().all(knows)
            }));
        }
        properties
    }
}
