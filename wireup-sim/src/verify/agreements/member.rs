//! One process round the production [`Agreement`], and the table that runs each of its steps only once.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use wireup_core::{Rank, RankSet};
use wireup_job::{Agreement, AgreementAction, Note, Rules, Verdict, Wish};

/// A set of seats, as bits.
pub type Seats = u8;

pub fn has(seats: Seats, seat: u8) -> bool {
    seats >> seat & 1 == 1
}

pub fn each(seats: Seats) -> impl Iterator<Item = u8> + Clone {
    (0..8).filter(move |&seat| has(seats, seat))
}

/// What the processes are there to do. They are numbered by seat, and a joiner has the last.
#[derive(Clone, Copy, Debug)]
pub struct Cast {
    pub size: u8,
    pub rules: Rules,
    /// The members first ask for an answer, to which this one says no, if there is such a member.
    pub answer: Option<u8>,
    /// A process waits at the last member. The generation that admits it is shrunk in turn.
    pub joiner: bool,
}

/// What the checker sees of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// The number of its state, from which all else here follows.
    id: u32,
    /// The members of each generation that it has been in.
    pub lists: [Seats; 3],
    pub generation: Option<u8>,
    pub answer: Option<bool>,
    pub suspects: Seats,
    pub proofs: Seats,
    pub is_inside: bool,
    pub has_quorum: bool,
}

impl Hash for Member {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// It becomes a member of this generation, without having been in the one before.
    Begin(u8, Seats),
    Enter,
    /// From this seat.
    Note(u8, Letter),
    /// With whether there is proof.
    Suspect(u8, bool),
    /// It takes no further part, and only remembers what it has been told.
    Retire,
}

/// A note of some generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Letter {
    pub generation: u8,
    id: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Process {
    seat: u8,
    lists: [Seats; 3],
    parts: BTreeMap<u8, Agreement>,
    answer: Option<bool>,
    suspects: Seats,
    proofs: Seats,
}

impl Process {
    fn begin(&mut self, cast: &Cast, generation: u8, list: Seats) {
        let rank = each(list).position(|seat| seat == self.seat).expect("no verdict reaches one that it leaves out");
        self.lists[usize::from(generation)] = list;
        self.parts.insert(generation, Agreement::new(Rank(rank as u32), list.count_ones(), cast.rules));
    }

    fn ranks(&self, generation: u8, seats: Seats) -> RankSet {
        let members = (0..).zip(each(self.lists[usize::from(generation)]));
        members.filter(|member| has(seats, member.1)).map(|member| Rank(member.0)).collect()
    }

    fn wish(&self, cast: &Cast, generation: u8) -> Wish {
        match cast.answer {
            Some(refuser) if generation == 0 && self.answer.is_none() => Wish::Answer(self.seat != refuser),
            _ if cast.joiner && generation == 0 => {
                let waiting = (self.seat == cast.size - 1).then(|| vec![cast.size].into());
                Wish::Successor(Some(waiting.into_iter().collect()))
            }
            _ => Wish::Successor(None),
        }
    }

    /// Tells its machines whom it suspects, and does what they ask, as the job does. Gives what it sends, and where.
    fn drain(&mut self, cast: &Cast) -> Vec<(u8, u8, Note)> {
        let mut sent = Vec::new();
        while let Some(&latest) = self.parts.keys().next_back() {
            let (gone, proven) = (self.ranks(latest, self.suspects), self.ranks(latest, self.proofs));
            self.parts.entry(latest).and_modify(|part| part.handle_gone(&gone, &proven));
            let next = self.parts.iter_mut().find_map(|(&generation, part)| Some((generation, part.poll_action()?)));
            let Some((generation, action)) = next else { break };
            let members: Vec<u8> = each(self.lists[usize::from(generation)]).collect();
            match action {
                AgreementAction::Send(to, note) => sent.push((members[to.index()], generation, note)),
                AgreementAction::Decided(Verdict::Answer(yes)) => self.answer = Some(yes),
                AgreementAction::Decided(Verdict::Successor { gone, newcomers }) => {
                    let survivors = (0..).zip(members).filter(|it| !gone.contains(Rank(it.0))).map(|it| it.1);
                    let list = survivors.chain(newcomers.iter().map(|it| it[0])).map(|seat| 1 << seat).sum();
                    match has(list, self.seat) {
                        true => self.begin(cast, generation + 1, list),
                        false => {
                            self.lists[usize::from(generation) + 1] = list;
                            self.retire();
                        }
                    }
                }
            }
        }
        sent
    }

    fn retire(&mut self) {
        *self = Process { seat: self.seat, lists: self.lists, answer: self.answer, ..Process::default() };
    }
}

/// The state that a step leads to, and the seat to which each letter goes.
type Step = (Member, Arc<[(u8, Letter)]>);

/// A step depends on nothing but the process's state and its input.
#[derive(Default)]
pub struct Table {
    processes: Vec<Arc<Process>>,
    process_ids: HashMap<Arc<Process>, u32>,
    notes: Vec<Note>,
    note_ids: HashMap<Note, u16>,
    steps: HashMap<(u32, Input), Step>,
}

impl Table {
    /// A process that is in no generation.
    pub fn outsider(&mut self, seat: u8) -> Member {
        self.number(Process { seat, ..Process::default() })
    }

    fn number(&mut self, process: Process) -> Member {
        let Process { lists, answer, suspects, proofs, .. } = process;
        let latest = process.parts.last_key_value();
        let (is_inside, has_quorum) = latest.map_or((false, false), |it| (it.1.is_inside(), it.1.has_quorum()));
        let generation = latest.map(|it| *it.0);
        let id = *self.process_ids.entry(Arc::new(process)).or_insert_with_key(|process| {
            self.processes.push(process.clone());
            self.processes.len() as u32 - 1
        });
        Member { id, lists, generation, answer, suspects, proofs, is_inside, has_quorum }
    }

    pub fn step(&mut self, cast: &Cast, member: &Member, input: Input) -> Step {
        if let Some(step) = self.steps.get(&(member.id, input)) {
            return step.clone();
        }
        let mut process = Process::clone(&self.processes[member.id as usize]);
        match input {
            Input::Begin(generation, list) => process.begin(cast, generation, list),
            Input::Enter => {
                let generation = member.generation.expect("only a member enters");
                let wish = process.wish(cast, generation);
                process.parts.entry(generation).and_modify(|part| part.enter(wish));
            }
            Input::Note(from, Letter { generation, id }) => {
                if let Some(rank) = process.ranks(generation, 1 << from).iter().next() {
                    let note = self.notes[usize::from(id)].clone();
                    process.parts.entry(generation).and_modify(|part| part.handle_note(rank, note));
                }
            }
            Input::Suspect(whom, is_proven) => {
                process.suspects |= 1 << whom;
                process.proofs |= u8::from(is_proven) << whom;
            }
            Input::Retire => process.retire(),
        }
        let letters = process.drain(cast).into_iter().map(|(to, generation, note)| {
            let id = *self.note_ids.entry(note).or_insert_with_key(|note| {
                self.notes.push(note.clone());
                u16::try_from(self.notes.len() - 1).expect("so few members have few things to say")
            });
            (to, Letter { generation, id })
        });
        let letters = letters.collect();
        let step = (self.number(process), letters);
        self.steps.entry((member.id, input)).or_insert(step).clone()
    }
}
