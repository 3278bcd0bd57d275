//! A process that makes a list of calls on an endpoint or a rank, and checks all that comes back.

use std::hash::{DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use wireup_core::{Buffer, Completion, Error, ErrorKind, FailurePolicy, OpId, RailState, Rank, Tag, Time};

use super::call::Call;
use super::message::{self, PULLED};
use super::packet::describe_packet;
use super::process::Process;
use super::scenario::{Role, Start};
use super::stack::{PEER_TIMEOUT, Setup, Stack};
use super::view::{Account, Activity, View};
use super::wire::{Arrival, Output, Wire};
use crate::oracle::blame::{Conduct, check_cause};
use crate::oracle::invariant::Invariant::{I1, I5, I6, I7, I11, I15};

const TAG: Tag = Tag(7);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Send {
        number: u8,
        len: usize,
    },
    /// With the capacity of its buffer.
    Recv(Option<usize>),
    /// A receive that finds no message, or any number of them.
    Last {
        may_find: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Posted {
    op: OpId,
    peer: u8,
    kind: Kind,
}

#[derive(Clone, Hash)]
struct Program {
    stack: Stack,
    setup: Setup,
    me: u8,
    calls: Arc<[Call]>,
    next: usize,
    /// The call at `next` has been made, and is being waited for.
    begun: bool,
    idle_until: Option<Time>,
    posted: Vec<Posted>,
    accepted: bool,
    /// Whether it has come in the place of a process that died, or is of another job, so that no connection is meant for it.
    is_stranger: bool,
    /// An operation that has been recalled, and has not ended.
    recalled: Option<Posted>,
    gave_up: bool,
    closing: bool,
    view: View,
}

fn role(name: String, me: u8, rank: Option<u32>, calls: &[Call], setup: Setup) -> Role {
    let calls: Arc<[Call]> = calls.into();
    let make = move |process: u8, now| {
        let stack = if rank.is_some() { Stack::job } else { Stack::endpoint }(setup, process, me, now);
        let (next, begun, idle_until, posted, accepted, gave_up, closing, view) = Default::default();
        let (calls, is_stranger) = (calls.clone(), process != me || setup.foreign.is_some());
        let program = Program {
            stack,
            setup,
            me,
            calls,
            next,
            begun,
            idle_until,
            posted,
            accepted,
            is_stranger,
            recalled: None,
            gave_up,
            closing,
            view,
        };
        Box::new(program) as Box<dyn Process>
    };
    let conduct = Conduct { at_odds: setup.foreign.is_some(), ..Conduct::default() };
    let allowed_pause = setup.heartbeats.then_some(PEER_TIMEOUT);
    Role { name, host: me, rank, start: Start::First, conduct, allowed_pause, make: Box::new(make) }
}

pub fn endpoint(me: u8, setup: Setup, calls: &[Call]) -> Role {
    role(["connector", "acceptor"][usize::from(me)].into(), me, None, calls, setup)
}

pub fn rank(me: u8, setup: Setup, calls: &[Call]) -> Role {
    role(format!("rank {me}"), me, Some(me.into()), calls, setup)
}

impl Program {
    fn run(&mut self) {
        let mut flushed = false;
        loop {
            self.observe();
            if !matches!(self.view.activity, Activity::Waiting) {
                return;
            }
            let call = if self.gave_up { Some(Call::Close) } else { self.calls.get(self.next).copied() };
            let Some(call) = call else { return self.view.activity = Activity::Finished };
            let first = !std::mem::replace(&mut self.begun, true);
            let is_over = self.call(call, first).unwrap_or_else(|error| {
                self.fail(error);
                true
            });
            if is_over {
                (self.next, self.begun, flushed) = (self.next + 1, false, false);
            } else if std::mem::replace(&mut flushed, true) {
                return;
            } else {
                self.stack.flush();
            }
        }
    }

    fn say(&mut self, text: impl Into<String>) {
        self.stack.wire().note(text);
    }

    fn account(&mut self, peer: u8) -> &mut Account {
        &mut self.view.accounts[usize::from(peer)]
    }

    /// Keeps an error to be judged.
    fn record(&mut self, error: Error) {
        if self.view.errors.iter().all(|known| known.0 != error) {
            self.say(format!("gets an error: {error}"));
            self.view.errors.push((error, self.closing));
        }
    }

    fn fail(&mut self, error: Error) {
        self.gave_up |= self.setup.policy != FailurePolicy::Isolate || self.stack.failure().is_some();
        self.record(error);
    }

    fn fail_with(&mut self, peer: u8, error: Error) {
        if self.closing && self.view.conduct.left && error.kind() == ErrorKind::Closed {
            return;
        }
        let rank = matches!(self.stack, Stack::Job(_)).then_some(Rank(peer.into()));
        self.view.note(check_cause(&error, rank, self.stack.failure()));
        self.fail(error);
    }

    fn post_recv(&mut self, peer: u8, kind: Kind) {
        let capacity = if let Kind::Recv(capacity) = kind { capacity } else { Some(PULLED) };
        self.posted.push(Posted { op: self.stack.post_recv(peer, TAG, capacity.map(Buffer::zeroed)), peer, kind });
    }

    /// Makes a call or looks at it again, and says whether it is over.
    fn call(&mut self, call: Call, first: bool) -> Result<bool, Error> {
        let now = self.stack.wire().now;
        match call {
            Call::Join if self.stack.group().job.poll_join()? => {
                let job = &self.stack.group().job;
                self.view.joined = job.rank().zip(job.epoch()).map(|(rank, epoch)| (rank.0, epoch.get()));
                self.say("has joined");
            }
            Call::Connect(peer) => self.stack.connect(peer),
            Call::Connected(peer) if self.stack.poll_connect(peer)? => self.say("connect yields"),
            Call::Accept if self.accepted => self.say("accept yields"),
            Call::Rails(n) if self.stack.rails().iter().filter(|rail| rail.state == RailState::Ready).count() == n => {
                self.say(format!("has {n} rails ready"));
            }
            Call::Join | Call::Connected(_) | Call::Accept | Call::Rails(_) => return Ok(false),
            Call::Send(peer, len) => {
                self.account(peer).posted += 1;
                let (me, number) = (self.me, self.account(peer).posted);
                let (header, payload) = (message::header(me, number, len), message::payload(me, number, len));
                let op = self.stack.post_send(peer, TAG, &header, payload.into());
                self.posted.push(Posted { op, peer, kind: Kind::Send { number, len } });
                self.say(format!("posts message {number}"));
            }
            Call::Lend(peer, len) => return Ok(self.lend(peer, len)),
            Call::Recv(peer, len) => self.post_recv(peer, Kind::Recv(Some(len))),
            Call::Take(peer) => {
                if let Some((header, payload)) = self.stack.group().take_now(Rank(peer.into()), TAG) {
                    self.account(peer).received += 1;
                    let number = self.account(peer).received;
                    self.say(format!("takes message {number}"));
                    self.view.note(message::check(&header, &payload, peer, number));
                    self.view.has_dashed = true;
                }
            }
            Call::RecvBare(peer) => self.post_recv(peer, Kind::Recv(None)),
            Call::RecvNothing(peer) => self.post_recv(peer, Kind::Last { may_find: false }),
            Call::Drain(peer) => self.post_recv(peer, Kind::Last { may_find: true }),
            Call::Wait => return Ok(self.posted.is_empty()),
            Call::Cancel => self.cancel(),
            Call::Abandon => self.abandon(),
            Call::Recall => return Ok(self.recall(first)),
            Call::Together(collective) => {
                if first {
                    self.say(format!("calls {collective:?}"));
                    self.view.entered.push(collective);
                    self.stack.group().enter(collective, self.view.entered.len() as u64)?;
                }
                let number = self.view.entered.len();
                let Some(checked) = self.stack.group().poll_collective(collective, number as u64)? else {
                    return Ok(false);
                };
                self.say(format!("returns from {collective:?}"));
                self.view.note(checked);
                self.view.passed = if collective.waits_for_all() { number } else { self.view.passed };
            }
            Call::Abort => {
                self.view.conduct.aborted = true;
                self.stack.group().job.abort("the model says so");
                return Err(self.stack.failure().expect("an abort is a failure").clone());
            }
            Call::Starve(starved) => {
                self.view.conduct.short = true;
                // Without a descriptor it cannot replace a link, and one that never gets any is rightly given up.
                self.view.conduct.silent |= !self.calls.contains(&Call::Starve(false));
                self.stack.each_wire(&mut |wire| wire.starved = starved);
                self.say(if starved { "has no descriptor free" } else { "has descriptors again" });
            }
            Call::UseUpMemory => self.stack.group().job.deny_allocations_over(1024),
            Call::Pause => self.view.activity = Activity::Paused,
            Call::Idle(ms) => {
                self.idle_until.get_or_insert(now + Duration::from_millis(ms));
                return Ok(self.idle_until.take_if(|until| *until <= now).is_some());
            }
            Call::Doze(ms) => {
                self.view.activity = Activity::Dozing(now + Duration::from_millis(ms));
                self.say(format!("does not poll for {ms} ms"));
            }
            Call::Stop => {
                self.view.activity = Activity::Stopped;
                self.say("never polls again");
            }
            Call::Close => return Ok(self.close()),
        }
        Ok(true)
    }

    fn lend(&mut self, peer: u8, len: usize) -> bool {
        let (me, number) = (self.me, self.account(peer).posted + 1);
        let (header, payload) = (message::header(me, number, len), message::payload(me, number, len));
        let before = self.stack.wire().outputs.len();
        match self.stack.group().lend(Rank(peer.into()), TAG, &header, &payload, self.setup.spins) {
            Ok(true) => {
                self.view.was_fast[0] |= self.stack.wire().outputs.len() > before;
                (self.account(peer).posted, self.account(peer).sent) = (number, number);
                self.say(format!("lends message {number}"));
            }
            Ok(false) => {
                self.view.was_turned_back = true;
                self.stack.flush();
                return false;
            }
            Err(error) => self.fail_with(peer, error),
        }
        true
    }

    fn cancel(&mut self) {
        let Some(Posted { op, peer, kind }) = self.posted.pop_if(|last| self.stack.cancel(last.op)) else { return };
        self.say(format!("cancels {kind:?}"));
        let error = match (kind, self.stack.take(op)) {
            (Kind::Send { number, len }, Some(Completion::SendFailed(error, payload))) => {
                self.account(peer).posted -= 1;
                (*payload == message::payload(self.me, number, len)).then_some(error)
            }
            (Kind::Recv(capacity), Some(Completion::RecvFailed(error, buffer))) => {
                (buffer.map(|buffer| buffer.capacity()) == capacity).then_some(error)
            }
            _ => None,
        };
        let right = error.is_some_and(|error| error.kind() == ErrorKind::Cancelled);
        self.view.require(right, I5, || "what was cancelled does not give its memory back at once".into());
        self.view.was_turned_back = true;
    }

    fn recall(&mut self, first: bool) -> bool {
        if first {
            self.recalled = self.posted.pop();
            let Some(Posted { op, kind, .. }) = self.recalled else { return true };
            self.say(format!("recalls {kind:?}"));
            self.stack.group().job.recall(op);
        }
        let Some(posted @ Posted { op, peer, kind }) = self.recalled else { return true };
        let Some(completion) = self.stack.take(op) else { return false };
        self.recalled = None;
        let came_back = match (kind, completion) {
            (Kind::Send { number, len }, Completion::SendFailed(error, payload))
                if error.kind() == ErrorKind::Cancelled =>
            {
                self.account(peer).posted -= 1;
                *payload == message::payload(self.me, number, len)
            }
            (Kind::Recv(capacity), Completion::RecvFailed(error, buffer)) if error.kind() == ErrorKind::Cancelled => {
                buffer.map(|buffer| buffer.capacity()) == capacity
            }
            (_, completion) => {
                self.check(posted, completion);
                return true;
            }
        };
        self.view.require(came_back, I15, || "what was recalled does not give its memory back".into());
        self.view.was_turned_back = true;
        true
    }

    fn abandon(&mut self) {
        let Some(Posted { op, peer, kind }) = self.posted.pop() else { return };
        self.say(format!("abandons {kind:?}"));
        self.stack.group().job.abandon(op);
        if let Kind::Send { number, .. } = kind {
            self.account(peer).sent = number;
        }
    }

    fn close(&mut self) -> bool {
        if !std::mem::replace(&mut self.closing, true) {
            self.say("calls close");
            (self.view.conduct.left, self.idle_until) = (self.stack.failure().is_none(), None);
            self.stack.close();
        }
        self.observe();
        let Some(outcome) = self.stack.poll_close() else { return false };
        self.say("has closed, and exits");
        self.view.closed_well = outcome.map_err(|error| self.record(error)).is_ok();
        let kept = self.posted.len();
        self.view.require(kept == 0, I5, || format!("{kept} operations never give their buffers back"));
        self.view.activity = Activity::Exited;
        true
    }

    /// Takes events, connections and completions.
    fn observe(&mut self) {
        let (lost_a_rail, errors) = self.stack.take_events();
        if lost_a_rail {
            self.say("is told that a rail is down");
            self.view.lost_a_rail = true;
        }
        errors.into_iter().for_each(|error| self.record(error));
        if let Stack::Job(member) = &mut self.stack {
            self.view.note(member.check_failure());
            self.view.has_dashed |= member.has_dashed;
        }
        while self.stack.accept() {
            self.view.require(!self.accepted, I7, || "one connect is accepted twice".into());
            self.accepted = true;
        }
        if self.is_stranger {
            let welcomes = |output: &Output| matches!(output, Output::Put(_, Arrival::Packet(bytes)) if describe_packet(bytes) == "welcome");
            let is_taken_in = self.accepted || self.stack.wire().outputs.iter().any(welcomes);
            self.view.require(!is_taken_in, I1, || "it welcomes a link that was meant for another".into());
        }
        for rail in self.stack.rails().into_iter().filter(|rail| rail.state == RailState::Ready) {
            let mut proven = false;
            self.stack.each_wire(&mut |wire| proven |= wire.has_round_trip(&rail.device));
            self.view.require(proven, I1, || format!("{} is ready before a round trip", rail.device));
        }
        self.view.was_fast[1] = self.stack.wire().was_hot;

        let mut at = 0;
        while let Some(&posted) = self.posted.get(at) {
            let Some(completion) = self.stack.take(posted.op) else {
                at += 1;
                continue;
            };
            self.posted.remove(at);
            let is_earlier = |other: &Posted| other.peer == posted.peer && !matches!(other.kind, Kind::Send { .. });
            let overtakes = matches!(completion, Completion::Received(_)) && self.posted[..at].iter().any(is_earlier);
            self.view.require(!overtakes, I11, || "a receive gets its message before an earlier one has ended".into());
            self.check(posted, completion);
        }
    }

    fn check(&mut self, Posted { peer, kind, .. }: Posted, completion: Completion) {
        let (me, lost) = (self.me, || "a buffer does not come back as it was lent".into());
        match (kind, completion) {
            (Kind::Send { number, len }, Completion::Sent(payload)) => {
                self.say(format!("the send of message {number} completes"));
                self.account(peer).sent = self.account(peer).sent.max(number);
                self.view.require(*payload == message::payload(me, number, len), I5, lost);
            }
            (Kind::Send { number, len }, Completion::SendFailed(error, payload)) => {
                self.view.require(*payload == message::payload(me, number, len), I5, lost);
                self.fail_with(peer, error);
            }
            (Kind::Recv(_) | Kind::Last { may_find: true }, Completion::Received(got)) => {
                self.account(peer).received += 1;
                let number = self.account(peer).received;
                self.say(format!("receive {number} completes"));
                self.view.note(message::check(got.header(), got.payload(), peer, number));
                if matches!(kind, Kind::Last { .. }) {
                    self.post_recv(peer, kind);
                }
            }
            (Kind::Recv(None), Completion::RecvFailed(error, _))
                if error.kind() == ErrorKind::Exhausted && self.calls.contains(&Call::UseUpMemory) =>
            {
                self.say("a receive finds no memory");
                self.view.was_turned_back = true;
                self.post_recv(peer, Kind::Recv(Some(PULLED)));
            }
            (Kind::Recv(_) | Kind::Last { .. }, Completion::RecvFailed(error, buffer)) => {
                if let Kind::Recv(Some(len)) = kind {
                    self.view.require(buffer.is_some_and(|buffer| buffer.capacity() == len), I5, lost);
                }
                let has_left = error.kind() == ErrorKind::PeerLeft && self.stack.failure().is_none();
                self.account(peer).told_left |= has_left;
                if has_left && matches!(kind, Kind::Last { .. }) {
                    self.say("learns that the peer has left");
                } else {
                    self.fail_with(peer, error);
                }
            }
            (kind, completion) => self.view.require(false, I6, || format!("{kind:?} completes as {completion:?}")),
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
        self.stack.each_wire(visit);
    }

    fn poll(&mut self, has_arrivals: bool) {
        self.stack.each_wire(&mut |wire| {
            let packets = wire
                .inbox
                .iter()
                .filter_map(|item| if let Arrival::Packet(bytes) = &item.1 { Some(bytes) } else { None });
            for bytes in packets.clone() {
                self.view.was_spared[0] |= bytes[0] == 1 && message::headers_in(bytes).next().is_some();
                self.view.was_spared[1] |= bytes.ends_with(&super::packet::GO);
            }
            for (from, number) in packets.flat_map(|bytes| message::headers_in(bytes)) {
                let arrived = &mut self.view.accounts[usize::from(from)].arrived;
                *arrived = number.max(*arrived);
            }
        });
        if matches!(self.view.activity, Activity::Dozing(_)) {
            self.view.activity = Activity::Waiting;
        }
        // What a hot poll leaves waiting is a reason to wake up, and that poll is a full one.
        self.stack.poll(self.setup.spins && has_arrivals);
        self.run();
    }

    fn resume(&mut self) {
        self.view.activity = Activity::Waiting;
        self.run();
    }

    fn deadline(&mut self) -> Time {
        let polled = self.stack.prepare_wait().map_or(Time::NEVER, |wait| self.stack.wire().now + wait);
        polled.min(self.idle_until.unwrap_or(Time::NEVER))
    }

    fn view(&self) -> &View {
        &self.view
    }

    fn describe(&self, packet: &[u8]) -> String {
        describe_packet(packet)
    }
}
