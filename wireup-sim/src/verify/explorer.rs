//! The steps and faults that lead from one state of a model to the next, as stateright wants them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use stateright::{Model, Property};
use wireup_core::Time;

use super::checks::{check_always, check_end, has_reached, waiter};
use super::process::{CONNECTED, FINISHED, Input, REFUSED, RESET, Table};
use super::scenario::{Fault, Obstacle, Scenario, Start};
use super::view::Activity;
use super::wire::{Arrival, End, Output};
use super::world::{Action, Life, Link, Node, World};
use crate::oracle::invariant::Invariant;

/// The largest packet that passes [`Obstacle::Narrow`].
const NARROW_BYTES: usize = 1400;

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
        let queues = world.flying.chunk_by(|a, b| a.0 == b.0).map(|queue| queue[0]);
        let awake = queues.filter(|first| world.nodes[usize::from(first.1)].asleep_until.is_none());
        out.extend(awake.map(|first| Action::Deliver(first.0)));
        for (process, node) in (0..).zip(&world.nodes) {
            match (node.life, node.local.map(|local| table.local(local))) {
                (Life::Running, _) if let Some(until) = node.asleep_until => {
                    out.extend((until <= world.now).then_some(Action::Rouse(process)));
                }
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
            (Life::Running, Some(local)) => node.asleep_until.unwrap_or(table.local(local).deadline),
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
                Fault::Cut if world.outage.rail.is_none() => out.extend([Action::Cut(0), Action::Cut(1)]),
                Fault::Move(process) if running(process) && world.outage.moved.is_none() => {
                    out.push(Action::Move(process))
                }
                Fault::Kill(process) if running(process) => out.push(Action::Kill(process)),
                Fault::Freeze(process) if running(process) => out.push(Action::Freeze(process)),
                Fault::PowerOff(process) if running(process) => out.push(Action::PowerOff(process)),
                Fault::Stall(process, ms) if !world.stalled && process.is_none_or(running) => {
                    out.push(Action::Stall(process, Duration::from_millis(ms)));
                }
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
                world.nodes[usize::from(process)] = Node { local: Some(local), ..Node::new(Life::Running) };
                (process, Input::Resume)
            }
            Action::Resume(process) => (process, Input::Resume),
            Action::Wake(process) => (process, Input::Poll(Vec::new())),
            Action::Deliver(end) => {
                let (_, process, arrival) = world.flying.remove(world.flying.partition_point(|item| item.0 < end));
                (process, Input::Poll(vec![(end, arrival)]))
            }
            Action::DeliverAll(process) | Action::Rouse(process) => {
                world.nodes[usize::from(process)].asleep_until = None;
                let all = world.flying.extract_if(.., |item| item.1 == process);
                (process, Input::Poll(all.map(|item| (item.0, item.2)).collect()))
            }
            Action::Move(process) => {
                (world.faults, world.lossy, world.outage.moved) = (world.faults + 1, true, Some(process));
                world.flying.retain(|item| !world.outage.covers(item.0));
                (process, Input::Poll(Vec::new()))
            }
            Action::Idle(time) => return world.now = time,
            Action::Delay(time) => return (world.now, world.delays) = (time, world.delays + 1),
            Action::Finish => return world.over = true,
            fault => return self.strike(world, fault),
        };
        let node = &mut world.nodes[usize::from(process)];
        let (local, outputs) = table.step(node.local.expect("it has started"), world.now, world.outage, input);
        node.local = Some(local);
        for (output, arrival) in outputs.iter() {
            watch(output);
            match *output {
                Output::Dial(end, reported) => self.dial(world, end, reported),
                Output::Put(end, ref put) if self.swallows(end, put) => {
                    world.find(end).into_iter().for_each(|at| world.links[at].broken = true);
                }
                Output::Put(end, _) => world.send_to(end.other(), *arrival),
                Output::Shut(end, orderly) => world.shut(end, if orderly { FINISHED } else { RESET }),
                Output::Note(_) => {}
            }
        }
        match table.local(local).view.activity {
            Activity::Dozing(until) => world.nodes[usize::from(process)].asleep_until = Some(until),
            Activity::Stopped => world.end_life(process, Life::Stopped),
            Activity::Exited => world.end_life(process, Life::Exited),
            _ => {}
        }
    }

    fn swallows(&self, end: End, arrival: &Arrival) -> bool {
        let is_narrow = |host| self.scenario.obstacle == Some((host, Obstacle::Narrow));
        matches!(arrival, Arrival::Packet(bytes) | Arrival::BulkEnd(bytes) if bytes.len() > NARROW_BYTES)
            && (is_narrow(end.host) || is_narrow(end.dialler))
    }

    /// As with TCP, the host answers, whether or not its process is being polled.
    fn dial(&self, world: &mut World, end: End, reported: bool) {
        let listens = |process: &u8| {
            let life = world.nodes[usize::from(*process)].life;
            self.scenario.cast[usize::from(*process)].host == end.host
                && matches!(life, Life::Running | Life::Stopped | Life::Frozen)
        };
        let obstacle = self.scenario.obstacle.filter(|it| it.0 == end.host).map(|it| it.1);
        let is_barred = world.is_cut(end) || matches!(obstacle, Some(Obstacle::Rejects | Obstacle::Drops));
        let acceptor = (0..world.nodes.len() as u8).find(listens).filter(|_| !is_barred);
        let at = world.find(end).expect_err("a link's number is used once");
        world.links.insert(at, Link { end, owners: [Some(end.dialler), acceptor], broken: false });
        if reported && (acceptor.is_some() || obstacle == Some(Obstacle::Proxy)) {
            world.send_to(end, CONNECTED);
        }
        match (acceptor, obstacle) {
            (Some(_), _) | (_, Some(Obstacle::Drops)) => {}
            (_, Some(Obstacle::Proxy)) => world.shut(end.other(), FINISHED),
            _ => world.shut(end.other(), REFUSED),
        }
    }

    fn strike(&self, world: &mut World, fault: Action) {
        world.faults += 1;
        world.lossy |= matches!(fault, Action::Reset(_) | Action::Cut(_));
        match fault {
            Action::Reset(end) => {
                let at = world.find(end).expect("it was offered");
                world.flying.retain(|item| item.0 != end && item.0 != end.other());
                world.links[at].broken = false;
                [end, end.other()].into_iter().for_each(|end| world.send_to(end, RESET));
                world.links[at].broken = true;
            }
            Action::Cut(rail) => {
                world.outage.rail = Some(rail);
                world.flying.retain(|item| item.0.rail != rail);
            }
            Action::Kill(process) => world.end_life(process, Life::Killed),
            Action::Freeze(process) => world.end_life(process, Life::Frozen),
            Action::PowerOff(process) => {
                world.outage.host = Some(process);
                world.flying.retain(|item| !world.outage.covers(item.0));
                world.end_life(process, Life::Killed);
            }
            Action::Stall(who, span) => {
                world.stalled = true;
                for ((process, node), role) in (0..).zip(&mut world.nodes).zip(&self.scenario.cast) {
                    if node.life == Life::Running && who.is_none_or(|who| who == process) {
                        node.asleep_until = node.asleep_until.max(Some(world.now + span));
                        // If all are stopped, none has seen another be silent.
                        node.overslept = who.is_some() && role.allowed_pause.is_some_and(|allowed| span >= allowed);
                    }
                }
            }
            _ => unreachable!("{fault:?} is no fault"),
        }
    }

    /// The world before anything has started, and the one run that leads from there to where exploration begins.
    pub fn prologue(&self, table: &mut Table) -> (World, Vec<Action>, World) {
        // Those that are there from the first all listen before any of them dials.
        let life = |start| if start == Start::First { Life::Running } else { Life::Unborn };
        let nodes = self.scenario.cast.iter().map(|role| Node::new(life(role.start))).collect();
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

/// One property for each invariant, and three to show that the model does what it is meant to.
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
            Property::sometimes("a process comes to what the model is for", |model: &Explorer, world: &World| {
                model.scenario.goal.is_none_or(|goal| has_reached(goal, world, &model.table.lock().unwrap()))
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
            let sleeps = world.nodes.iter().any(|node| node.life == Life::Running && node.asleep_until.is_some());
            let goes_on = in_time && (to_start || sleeps || waiter(world, &table).is_some());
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
        properties!(I1 I2 I3 I4 I5 I6 I7 I8 I9 I10 I11 I12 I13)
    }
}
