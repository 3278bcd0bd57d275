//! What the checker needs of a process, and the table that lets it run each step of one only once.
//!
//! A step depends on nothing but the process's state and its input. So states are numbered, steps are remembered, and
//! a state of the whole world is a few numbers.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use wireup_core::Time;

use super::view::View;
use super::wire::{Arrival, End, Outage, Output, Wire};
use crate::oracle::invariant::Invariant;

/// The most that a process may send and wake up in one run. Every step uses up something that was sent, a wake-up or
/// a bound of the model, so with this limit there are no cycles, and a run that would never end is a breach of I9.
const MAX_EFFORT: u32 = 600;
/// The most states of processes that one model may have. A model that outgrows it fails, and spares the memory.
const MAX_LOCALS: usize = 60_000;

/// Production code, and a small program that calls it.
pub trait Process: Send {
    fn fork(&self) -> Box<dyn Process>;
    fn digest(&self, hasher: &mut DefaultHasher);
    fn each_wire(&mut self, visit: &mut dyn FnMut(&mut Wire));
    /// Polls, and goes on with the program until that waits or pauses.
    fn poll(&mut self, has_arrivals: bool);
    /// Goes on with the program from its start, or from a pause.
    fn resume(&mut self);
    /// When it has to be polled if nothing arrives.
    fn deadline(&mut self) -> Time;
    fn view(&self) -> &View;
    /// A packet of its kind, for people.
    fn describe(&self, packet: &[u8]) -> String;
}

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The number of an [`Arrival`].
pub type ArrivalId = u32;
pub const CONNECTED: ArrivalId = 0;
pub const FINISHED: ArrivalId = 1;
pub const RESET: ArrivalId = 2;
pub const REFUSED: ArrivalId = 3;
pub const EXITED: ArrivalId = 4;

/// One state of one process.
pub struct Local {
    pub process: Box<dyn Process>,
    pub view: View,
    pub deadline: Time,
    effort: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Input {
    Resume,
    Poll(Vec<(End, ArrivalId)>),
}

/// The state that a step leads to, and its outputs, each with the number of what it sends.
pub type Step = (u32, Arc<[(Output, ArrivalId)]>);

pub struct Table {
    pub locals: Vec<Local>,
    pub arrivals: Vec<Arrival>,
    local_ids: HashMap<u64, u32>,
    arrival_ids: HashMap<Arrival, ArrivalId>,
    steps: HashMap<(u32, Time, Input, Outage), Step>,
    /// A step was not taken, because the table is full.
    pub starved: bool,
    /// The first state of each process, by when it starts.
    pub births: HashMap<(u8, Time), u32>,
}

impl Table {
    pub fn new() -> Table {
        let (locals, local_ids, arrival_ids, steps, births) = Default::default();
        let arrivals = vec![Arrival::Connected, Arrival::Finished, Arrival::Reset, Arrival::Refused, Arrival::Exited];
        Table { locals, arrivals, local_ids, arrival_ids, steps, starved: false, births }
    }

    pub fn is_full(&self) -> bool {
        self.locals.len() >= MAX_LOCALS
    }

    pub fn local(&self, id: u32) -> &Local {
        &self.locals[id as usize]
    }

    pub fn insert(&mut self, process: Box<dyn Process>) -> u32 {
        self.number(process, 0, None)
    }

    fn number(&mut self, mut process: Box<dyn Process>, effort: u32, panic: Option<String>) -> u32 {
        let mut hasher = DefaultHasher::new();
        process.digest(&mut hasher);
        (effort, &panic).hash(&mut hasher);
        *self.local_ids.entry(hasher.finish()).or_insert_with(|| {
            let (mut view, deadline) = (process.view().clone(), process.deadline());
            view.require(panic.is_none(), Invariant::I9, || format!("it panics: {}", panic.unwrap_or_default()));
            view.require(effort <= MAX_EFFORT, Invariant::I9, || "it never comes to rest".into());
            self.locals.push(Local { process, view, deadline, effort });
            self.locals.len() as u32 - 1
        })
    }

    pub fn step(&mut self, from: u32, now: Time, outage: Outage, input: Input) -> Step {
        let key = (from, now, input, outage);
        if let Some(step) = self.steps.get(&key) {
            return step.clone();
        }
        if self.is_full() {
            self.starved = true;
            return (from, [].into());
        }
        let (mut process, mut effort) = (self.local(from).process.fork(), self.local(from).effort);
        process.each_wire(&mut |wire| (wire.now, wire.outage) = (now, outage));
        let outcome = catch_unwind(AssertUnwindSafe(|| match &key.2 {
            Input::Resume => process.resume(),
            Input::Poll(arrivals) => {
                effort += u32::from(arrivals.is_empty());
                for &(end, id) in arrivals {
                    process.each_wire(&mut |wire| {
                        wire.inbox.extend(wire.carries(end).then(|| (end, self.arrivals[id as usize].clone())));
                    });
                }
                process.poll(!arrivals.is_empty());
            }
        }));
        let panic = outcome.err().map(|panic| match panic.downcast::<String>() {
            Ok(text) => *text,
            Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or_default().into(),
        });
        let (mut made, mut outputs) = (Vec::new(), Vec::new());
        process.each_wire(&mut |wire| made.append(&mut wire.outputs));
        for output in made {
            effort += u32::from(matches!(output, Output::Dial(..) | Output::Put(..)));
            let id = match &output {
                Output::Put(_, arrival) => *self.arrival_ids.entry(arrival.clone()).or_insert_with(|| {
                    self.arrivals.push(arrival.clone());
                    self.arrivals.len() as u32 - 1
                }),
                _ => CONNECTED,
            };
            outputs.push((output, id));
        }
        let step = (self.number(process, effort, panic), outputs.into());
        self.steps.entry(key).or_insert(step).clone()
    }
}
