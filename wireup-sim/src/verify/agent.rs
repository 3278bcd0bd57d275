//! Two agents. Process 0 posts transfers to the one region of process 1, and both check every byte.

use std::hash::{DefaultHasher, Hash};
use std::sync::Arc;

use wireup_blocks::internal::{Key, Memory, PeerId, Plan, Service, TransferId, place};
use wireup_blocks::{Access, Block, Direction, RemoteRegion};
use wireup_core::{Config, ErrorKind, RailState, Time};

use super::message::{PULLED, payload};
use super::packet::describe_packet;
use super::process::Process;
use super::scenario::{Role, Start};
use super::stack::PEER_TIMEOUT;
use super::view::{Activity, View};
use super::wire::{Pace, Wire};
use crate::oracle::blame::Conduct;
use crate::oracle::invariant::Invariant::I15;

/// A transfer has two blocks of this length: pulled piece by piece, or gathered into one small message.
pub const LARGE: usize = PULLED / 2;
pub const TINY: usize = 4;
const SIZE: usize = 2 * LARGE + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Waits until every rail is ready.
    Rails,
    Pause,
    /// Posts a write of bytes that no other has, with a notification that says which.
    Write(usize),
    Read(usize),
    /// Posts a write whose last byte is out of bounds.
    Trespass,
    Wait,
    /// Deregisters the region, and waits for that.
    Revoke,
}

type Agent = Service<Wire, Vec<u8>>;

#[derive(Clone, Hash)]
struct Program {
    agent: Agent,
    key: Key,
    rails: u8,
    /// The initiator's.
    target: Option<(PeerId, RemoteRegion)>,
    steps: Arc<[Step]>,
    next: usize,
    is_revoking: bool,
    posted: Vec<(TransferId, Step)>,
    /// The number of the last write: that was posted, or that has been notified.
    writes: u8,
    /// What the target's region holds after that write.
    expected: Vec<u8>,
    view: View,
}

fn open(process: u8, rails: u8, now: Time) -> (Agent, Key) {
    let mut config = Config::default();
    (config.timeout, config.peer_timeout) = (2 * PEER_TIMEOUT, PEER_TIMEOUT);
    let mut agent =
        Service::new(Wire::new(process, process, 0..rails, Pace::Eager, now), config, "model").expect("valid");
    let key = agent.mint().expect("it has not closed");
    agent.register(key, payload(process, 0, SIZE), Access::ReadWrite);
    (agent, key)
}

pub fn agents(rails: u8, initiator: &[Step], target: &[Step]) -> Vec<Role> {
    let role = |host: u8, name: &str, steps: Arc<[Step]>| {
        let make = move |process, now| {
            let ((mut agent, key), (twin, far)) = (open(process, rails, now), open(1, rails, now));
            let blob = twin.export([far]).expect("it is registered");
            let target = (process == 0).then(|| (agent.add_peer(&blob).expect("it is open"), blob.regions()[0]));
            let (next, is_revoking, posted, writes, view) = Default::default();
            let (steps, expected) = (steps.clone(), payload(1, 0, SIZE));
            let program =
                Program { agent, key, rails, target, steps, next, is_revoking, posted, writes, expected, view };
            Box::new(program) as Box<dyn Process>
        };
        let (rank, start, conduct, allowed_pause) = (None, Start::First, Conduct::default(), None);
        Role { name: name.into(), host, rank, start, conduct, allowed_pause, make: Box::new(make) }
    };
    vec![role(0, "initiator", initiator.into()), role(1, "target", target.into())]
}

/// The two blocks change places on their way, and leave a byte between them alone.
fn cross(into: &mut [u8], from: &[u8], len: usize) {
    into[..len].copy_from_slice(&from[LARGE + 1..][..len]);
    into[LARGE + 1..][..len].copy_from_slice(&from[..len]);
}

impl Program {
    fn memory(&mut self) -> Option<Vec<u8>> {
        self.agent.memory(self.key).cloned()
    }

    fn post(&mut self, step: Step, direction: Direction, len: usize) {
        let (peer, far) = self.target.expect("only the initiator posts");
        let beyond = usize::from(step == Step::Trespass);
        let blocks = [(LARGE + 1, 0), (0, LARGE + 1 + beyond)]
            .map(|(near, there)| Block::new(place(self.key, near), far.at(there), len));
        if step == Step::Write(len) {
            self.writes += 1;
            let bytes = payload(0, self.writes, SIZE);
            cross(&mut self.expected, &bytes, len);
            self.agent.memory(self.key).expect("it is registered").take_back(0, bytes.into());
        }
        let note = [self.writes, u8::from(len == LARGE)];
        let plan = Plan::new(direction, blocks).expect("it is short");
        let posted = self.agent.post(peer, &plan, (direction == Direction::Write).then_some(&note[..]));
        self.agent.transport().note(format!("posts {step:?}"));
        self.posted.push((posted.expect("it is open"), step));
    }

    /// Says whether it is over.
    fn take(&mut self, step: Step) -> bool {
        match step {
            Step::Rails => {
                let rails = self.target.map(|(peer, _)| self.agent.rails(peer)).unwrap_or_default();
                return rails.iter().filter(|rail| rail.state == RailState::Ready).count() == usize::from(self.rails);
            }
            Step::Pause => self.view.activity = Activity::Paused,
            Step::Write(len) => self.post(step, Direction::Write, len),
            Step::Trespass => self.post(step, Direction::Write, LARGE),
            Step::Read(len) => self.post(step, Direction::Read, len),
            Step::Wait => return self.posted.is_empty(),
            Step::Revoke => {
                if !std::mem::replace(&mut self.is_revoking, true) {
                    self.agent.transport().note("deregisters");
                    self.agent.revoke(self.key);
                }
                // The service would panic if a byte came for it after this.
                return self.agent.take_revoked(self.key).is_some();
            }
        }
        true
    }

    fn observe(&mut self) {
        while let Ok(Some(notification)) = self.agent.poll_notification() {
            self.writes += 1;
            let (number, len) = (notification.bytes[0], if notification.bytes[1] == 1 { LARGE } else { TINY });
            self.view
                .require(number == self.writes, I15, || format!("write {number} is notified out of turn, or twice"));
            cross(&mut self.expected, &payload(0, number, SIZE), len);
            let has_landed = self.memory().is_none_or(|memory| memory == self.expected);
            self.view
                .require(has_landed, I15, || format!("write {number} is notified, and the region holds other bytes"));
        }
        if self.target.is_none() && !self.is_revoking && !self.agent.is_moving() && self.writes > 0 {
            let is_unchanged = self.memory().is_some_and(|memory| memory == self.expected);
            self.view.require(is_unchanged, I15, || "bytes land after their write has been notified".into());
        }
        while let Some((outcome, (id, step))) =
            self.posted.first().and_then(|&it| Some((self.agent.outcome(it.0)?, it)))
        {
            self.posted.remove(0);
            self.agent.forget(id);
            self.agent.transport().note(format!("{step:?} ends: {outcome:?}"));
            match (step, outcome) {
                (Step::Trespass, Ok(())) => self.view.require(false, I15, || "a write out of bounds succeeds".into()),
                (Step::Read(len), Ok(())) => {
                    let mut wanted = self.memory().unwrap_or_default();
                    cross(&mut wanted, &self.expected, len);
                    let is_right = self.memory() == Some(wanted);
                    self.view.require(is_right, I15, || "a read brings other bytes".into());
                }
                (_, Ok(())) => {}
                (_, Err(error)) if error.kind() == ErrorKind::Denied => {
                    let is_due = step == Step::Trespass || error.message().contains("deregistered");
                    self.view.require(is_due, I15, || format!("a sound transfer is denied: {error}"));
                    self.view.was_turned_back = true;
                }
                (_, Err(error)) => self.view.errors.push((error, false)),
            }
        }
    }

    fn run(&mut self) {
        loop {
            self.agent.flush();
            self.observe();
            match self.steps.get(self.next).copied() {
                _ if self.view.activity != Activity::Waiting => return,
                None => return self.view.activity = Activity::Finished,
                Some(step) if self.take(step) => self.next += 1,
                Some(_) => return self.agent.flush(),
            }
        }
    }
}

impl Process for Program {
    fn fork(&self) -> Box<dyn Process> {
        Box::new(self.clone())
    }

    fn digest(&self, hasher: &mut DefaultHasher) {
        self.hash(hasher);
    }

    fn each_wire(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        visit(self.agent.transport());
    }

    fn poll(&mut self, _: bool) {
        self.agent.poll();
        self.run();
    }

    fn resume(&mut self) {
        self.view.activity = Activity::Waiting;
        self.run();
    }

    fn deadline(&mut self) -> Time {
        self.agent.prepare_wait().map_or(Time::NEVER, |wait| self.agent.transport().now + wait)
    }

    fn view(&self) -> &View {
        &self.view
    }

    fn describe(&self, packet: &[u8]) -> String {
        describe_packet(packet)
    }
}
