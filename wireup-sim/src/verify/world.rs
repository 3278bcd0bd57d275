//! Processes, the network between them and the clock, as a stateright model.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use stateright::{Model, Property};
use wireup_core::Time;

use super::invariant::{Breach, Invariant, check_always, check_end, waiter};
use super::process::{Activity, ArrivalId, CONNECTED, FINISHED, Input, REFUSED, RESET, Table};
use super::scenario::{Fault, Scenario, Start};
use super::wire::{End, Output};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Life {
    Unborn,
    Running,
    /// By its own program.
    Stopped,
    Exited,
    /// By a fault.
    Frozen,
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub life: Life,
    pub local: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The dialler's.
    pub end: End,
    /// The dialler and the acceptor, while they have it open.
    pub owners: [Option<u8>; 2],
    /// It carries nothing more.
    broken: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub now: Time,
    pub nodes: Vec<Node>,
    /// Sorted.
    pub links: Vec<Link>,
    /// What is on its way to each end, and whose that is. Sorted by end, and then oldest first.
    pub flying: Vec<(End, u8, ArrivalId)>,
    cut: Option<u8>,
    pub faults: u8,
    pub delays: u8,
    detours: u8,
    pub breach: Option<Arc<Breach>>,
    over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start(u8),
    Resume(u8),
    /// A poll that finds nothing, for a deadline or for what the transport holds.
    Wake(u8),
    Deliver(End),
    DeliverAll(u8),
    /// The clock jumps, and nothing is on its way.
    Idle(Time),
    /// The clock jumps, although something is.
    Delay(Time),
    Reset(End),
    Cut(u8),
    Kill(u8),
    Freeze(u8),
    Finish,
}

impl World {
    pub fn is_cut(&self, end: End) -> bool {
        self.cut == Some(end.rail)
    }

    fn find(&self, end: End) -> Result<usize, usize> {
        self.links.binary_search_by_key(&End { accepts: false, ..end }, |link| link.end)
    }

    pub fn owner(&self, end: End) -> Option<u8> {
        self.links[self.find(end).ok()?].owners[usize::from(end.accepts)]
    }

    fn send_to(&mut self, end: End, arrival: ArrivalId) {
        let Some(link) = self.find(end).ok().map(|at| self.links[at]) else { return };
        let polled = |owner: &u8| self.nodes[usize::from(*owner)].life == Life::Running;
        if let Some(owner) = link.owners[usize::from(end.accepts)].filter(polled)
            && !link.broken
            && !self.is_cut(end)
        {
            self.flying.insert(self.flying.partition_point(|item| item.0 <= end), (end, owner, arrival));
        }
    }

    /// What has left this end still arrives. Only a reset or a cut loses it.
    fn shut(&mut self, end: End, last: ArrivalId) {
        let Ok(at) = self.find(end) else { return };
        self.send_to(end.other(), last);
        self.flying.retain(|item| item.0 != end);
        self.links[at].broken = true;
        self.links[at].owners[usize::from(end.accepts)] = None;
        if self.links[at].owners == [None; 2] {
            self.links.remove(at);
        }
    }

    fn end_life(&mut self, process: u8, life: Life) {
        self.nodes[usize::from(process)].life = life;
        self.flying.retain(|item| item.1 != process);
        if matches!(life, Life::Exited | Life::Killed) {
            let ends = self.links.iter().flat_map(|link| [link.end, link.end.other()]);
            for end in ends.filter(|&end| self.owner(end) == Some(process)).collect::<Vec<_>>() {
                self.shut(end, RESET);
            }
        }
    }
}

pub struct Explorer {
    pub scenario: Scenario,
    pub table: Arc<Mutex<Table>>,
}

impl Explorer {
    pub fn new(scenario: Scenario) -> Explorer {
        Explorer { scenario, table: Arc::new(Mutex::new(Table::new())) }
    }

    /// The steps that take no time and no fault. Arrivals come first, so a run without detours is a prompt one.
    fn steps(&self, world: &World, table: &Table, out: &mut Vec<Action>) {
        out.extend(world.flying.chunk_by(|a, b| a.0 == b.0).map(|queue| Action::Deliver(queue[0].0)));
        for (process, node) in (0..).zip(&world.nodes) {
            match (node.life, node.local.map(|local| table.local(local))) {
                (Life::Running, Some(local)) => {
                    out.extend((local.deadline <= world.now).then_some(Action::Wake(process)));
                    out.extend((local.view.activity == Activity::Paused).then_some(Action::Resume(process)));
                    if self.scenario.batches && world.flying.iter().filter(|item| item.1 == process).count() > 1 {
                        out.push(Action::DeliverAll(process));
                    }
                }
                _ if self.start_time(world, process) <= world.now => out.push(Action::Start(process)),
                _ => {}
            }
        }
    }

    fn start_time(&self, world: &World, process: u8) -> Time {
        match self.scenario.cast[usize::from(process)].start {
            _ if world.nodes[usize::from(process)].local.is_some() => Time::NEVER,
            Start::First => Time::ZERO,
            Start::After(pause) => Time::ZERO + pause,
            Start::Replacing(other) if world.nodes[usize::from(other)].life == Life::Killed => world.now,
            Start::Replacing(_) => Time::NEVER,
        }
    }

    fn next_deadline(&self, world: &World, table: &Table) -> Time {
        let deadlines = (0..).zip(&world.nodes).map(|(process, node)| match (node.life, node.local) {
            (Life::Running, Some(local)) => table.local(local).deadline,
            _ => self.start_time(world, process),
        });
        deadlines.fold(Time::NEVER, Time::min)
    }

    fn faults(&self, world: &World, out: &mut Vec<Action>) {
        let running = |process: u8| world.nodes[usize::from(process)].life == Life::Running;
        for &fault in &self.scenario.faults {
            match fault {
                Fault::Reset => {
                    // A link whose other end has closed it may still lose what it holds.
                    let holds = |end: End| world.flying.iter().any(|item| item.0 == end && item.2 > REFUSED);
                    let exposed = |link: &&Link| !link.broken || holds(link.end) || holds(link.end.other());
                    let links = world.links.iter().filter(exposed).filter(|link| !world.is_cut(link.end));
                    out.extend(links.map(|link| Action::Reset(link.end)));
                }
                Fault::Cut if world.cut.is_none() => out.extend([Action::Cut(0), Action::Cut(1)]),
                Fault::Kill(process) if running(process) => out.push(Action::Kill(process)),
                Fault::Freeze(process) if running(process) => out.push(Action::Freeze(process)),
                _ => {}
            }
        }
    }

    /// Takes one action, and tells `watch` what the process does in it.
    pub fn apply(&self, world: &mut World, table: &mut Table, action: Action, watch: &mut dyn FnMut(&Output)) {
        let (process, input) = match action {
            Action::Start(process) => {
                let local = table.births.get(&(process, world.now)).copied().unwrap_or_else(|| {
                    let local = table.insert((self.scenario.cast[usize::from(process)].make)(process, world.now));
                    *table.births.entry((process, world.now)).or_insert(local)
                });
                world.nodes[usize::from(process)] = Node { life: Life::Running, local: Some(local) };
                (process, Input::Resume)
            }
            Action::Resume(process) => (process, Input::Resume),
            Action::Wake(process) => (process, Input::Poll(Vec::new())),
            Action::Deliver(end) => {
                let (_, process, arrival) = world.flying.remove(world.flying.partition_point(|item| item.0 < end));
                (process, Input::Poll(vec![(end, arrival)]))
            }
            Action::DeliverAll(process) => {
                let all = world.flying.extract_if(.., |item| item.1 == process);
                (process, Input::Poll(all.map(|item| (item.0, item.2)).collect()))
            }
            Action::Idle(time) => return world.now = time,
            Action::Delay(time) => return (world.now, world.delays) = (time, world.delays + 1),
            Action::Finish => return world.over = true,
            fault => return Self::strike(world, fault),
        };
        let node = &mut world.nodes[usize::from(process)];
        let (local, outputs) = table.step(node.local.expect("it has started"), world.now, input);
        node.local = Some(local);
        for (output, arrival) in outputs.iter() {
            watch(output);
            match *output {
                Output::Dial(end, reported) => self.dial(world, end, reported),
                Output::Put(end, _) => world.send_to(end.other(), *arrival),
                Output::Shut(end, orderly) => world.shut(end, if orderly { FINISHED } else { RESET }),
                Output::Note(_) => {}
            }
        }
        match table.local(local).view.activity {
            Activity::Stopped => world.end_life(process, Life::Stopped),
            Activity::Exited => world.end_life(process, Life::Exited),
            _ => {}
        }
    }

    /// As with TCP, the host answers, whether or not its process is being polled.
    fn dial(&self, world: &mut World, end: End, reported: bool) {
        let listens = |process: &u8| {
            let life = world.nodes[usize::from(*process)].life;
            self.scenario.cast[usize::from(*process)].host == end.host
                && matches!(life, Life::Running | Life::Stopped | Life::Frozen)
        };
        let acceptor = (0..world.nodes.len() as u8).find(listens).filter(|_| !world.is_cut(end));
        let at = world.find(end).expect_err("a link's number is used once");
        world.links.insert(at, Link { end, owners: [Some(end.dialler), acceptor], broken: false });
        if acceptor.is_none() {
            world.shut(end.other(), REFUSED);
        } else if reported {
            world.send_to(end, CONNECTED);
        }
    }

    fn strike(world: &mut World, fault: Action) {
        world.faults += 1;
        match fault {
            Action::Reset(end) => {
                let at = world.find(end).expect("it was offered");
                world.flying.retain(|item| item.0 != end && item.0 != end.other());
                world.links[at].broken = false;
                [end, end.other()].into_iter().for_each(|end| world.send_to(end, RESET));
                world.links[at].broken = true;
            }
            Action::Cut(rail) => {
                world.cut = Some(rail);
                world.flying.retain(|item| item.0.rail != rail);
            }
            Action::Kill(process) => world.end_life(process, Life::Killed),
            Action::Freeze(process) => world.end_life(process, Life::Frozen),
            _ => unreachable!("{fault:?} is no fault"),
        }
    }

    /// The world before anything has started, and the one run that leads from there to where exploration begins.
    pub fn prologue(&self, table: &mut Table) -> (World, Vec<Action>, World) {
        // Those that are there from the first all listen before any of them dials.
        let life = |start| if start == Start::First { Life::Running } else { Life::Unborn };
        let nodes = self.scenario.cast.iter().map(|role| Node { life: life(role.start), local: None }).collect();
        let void = World { nodes, ..World::default() };
        let (mut world, mut taken) = (void.clone(), Vec::new());
        loop {
            let mut steps = Vec::new();
            self.steps(&world, table, &mut steps);
            let first = |step: &&Action| matches!(step, Action::Start(process) if self.scenario.cast[usize::from(*process)].start == Start::First);
            let warms = |step: &&Action| self.scenario.warm && matches!(step, Action::Deliver(_) | Action::Wake(_));
            let Some(&step) = steps.iter().find(first).or(steps.iter().find(warms)) else { break };
            self.apply(&mut world, table, step, &mut |_| ());
            taken.push(step);
            if let Err(breach) = check_always(&self.scenario, &world, table) {
                world.breach = Some(breach.into());
                break;
            }
        }
        (void, taken, world)
    }
}

/// One property for each invariant, and two to show that the model does what it is meant to.
macro_rules! properties {
    ($($invariant:ident)*) => {
        vec![
            $(Property::always(Invariant::$invariant.name(), |_, world: &World| {
                world.breach.as_ref().is_none_or(|breach| breach.invariant != Invariant::$invariant)
            }),)*
            Property::sometimes("a run ends with every fault used", |model: &Explorer, world: &World| {
                world.over && world.faults == model.scenario.max_faults
            }),
            Property::sometimes("a run ends with every delay used", |model: &Explorer, world: &World| {
                world.over && world.delays == model.scenario.max_delays
            }),
        ]
    };
}

impl Model for Explorer {
    type State = World;
    /// With whether it is a detour.
    type Action = (Action, bool);

    fn init_states(&self) -> Vec<World> {
        vec![self.prologue(&mut self.table.lock().unwrap()).2]
    }

    fn actions(&self, world: &World, out: &mut Vec<(Action, bool)>) {
        let (scenario, table, mut actions) = (&self.scenario, self.table.lock().unwrap(), Vec::new());
        if world.over || world.breach.is_some() {
            return;
        }
        self.steps(world, &table, &mut actions);
        if scenario.max_detours == Some(world.detours) {
            actions.truncate(1);
        }
        out.extend(actions.iter().enumerate().map(|(at, &step)| (step, at > 0 && scenario.max_detours.is_some())));

        let (quiet, next) = (actions.is_empty(), self.next_deadline(world, &table));
        let (span, in_time) = (next - world.now, next <= Time::ZERO + scenario.within);
        actions.clear();
        if quiet {
            let to_start = (0..world.nodes.len() as u8).any(|process| self.start_time(world, process) < Time::NEVER);
            let goes_on = in_time && (to_start || waiter(world, &table).is_some());
            actions.push(if goes_on { Action::Idle(next) } else { Action::Finish });
        } else if world.delays < scenario.max_delays && span > Duration::ZERO && span <= scenario.longest_delay {
            actions.push(Action::Delay(next));
        }
        if world.faults < scenario.max_faults {
            self.faults(world, &mut actions);
        }
        out.extend(actions.into_iter().map(|action| (action, false)));
    }

    fn next_state(&self, before: &World, (action, detour): (Action, bool)) -> Option<World> {
        let (mut world, mut table) = (before.clone(), self.table.lock().unwrap());
        world.detours += u8::from(detour);
        table.starved = false;
        self.apply(&mut world, &mut table, action, &mut |_| ());
        if table.starved {
            return None;
        }
        let check = if world.over { check_end } else { check_always };
        world.breach = check(&self.scenario, &world, &table).err().map(Arc::new);
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        properties!(I1 I2 I3 I4 I5 I6 I7 I8 I9 I10)
    }
}
