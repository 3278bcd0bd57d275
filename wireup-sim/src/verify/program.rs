//! A process that makes a list of calls on an endpoint or a rank, and checks all that comes back.

use std::hash::{DefaultHasher, Hash};
use std::sync::Arc;

use wireup_barrier::Barrier;
use wireup_core::internal::Lane;
use wireup_core::{Buffer, Completion, Error, ErrorKind, OpId, RailState, Rank, Tag, Time};

use super::invariant::Invariant;
use super::process::{Activity, Process, View};
use super::scenario::{Role, Start};
use super::stack::{Setup, Stack};
use super::wire::Wire;

pub const SMALL: usize = 8;
/// More than a new connection has credit for, so it is announced and pulled.
pub const PULLED: usize = 9 << 10;
const TAG: Tag = Tag(7);

/// One call. Peers are ranks; the two endpoints are 0, which connects, and 1, which accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// Waits for the group to form.
    Join,
    /// Starts to connect.
    Connect(u8),
    /// Waits for that.
    Connected(u8),
    /// Waits for a connection.
    Accept,
    /// Waits until so many rails are ready.
    Rails(usize),
    /// Posts a send of so many bytes, and does not flush.
    Send(u8, usize),
    /// The same, borrowed.
    Lend(u8, usize),
    /// Posts a receive for the next message, which has so many bytes.
    Recv(u8, usize),
    /// Posts a receive that has to fail, because the peer has left and all that it sent has been received.
    RecvNothing(u8),
    /// Waits for all that was posted.
    Wait,
    Barrier,
    Abort,
    /// Lets any number of steps go by.
    Pause,
    /// Never polls again.
    Stop,
    /// Closes, waits for that, and exits. A program also comes here after an error.
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Posted {
    Send { number: u8, len: usize },
    Recv { from: u8, number: u8, len: usize },
    Nothing,
    Signal(u32),
}

#[derive(Clone, Hash)]
struct Program {
    stack: Stack,
    me: u8,
    calls: Arc<[Call]>,
    next: usize,
    /// The call at `next` has been made, and is being waited for.
    begun: bool,
    posted: Vec<(OpId, Posted)>,
    sent: [u8; super::MAX_RANKS as usize],
    received: [u8; super::MAX_RANKS as usize],
    accepted: bool,
    /// Whether it has come in the place of a process that died, so that no connection is meant for it.
    successor: bool,
    barrier: Option<Barrier>,
    view: View,
}

fn role(name: String, me: u8, rank: Option<u32>, calls: &[Call], setup: Setup) -> Role {
    let calls: Arc<[Call]> = calls.into();
    let culprit = calls.contains(&Call::Abort);
    let make = move |process: u8, now| {
        let stack = if rank.is_some() { Stack::job } else { Stack::endpoint }(setup, process, me, now);
        let barrier = rank.and_then(|rank| Barrier::new(rank, setup.size).ok());
        let (next, begun, posted, sent, received, accepted, view) = Default::default();
        let (calls, successor) = (calls.clone(), process != me);
        Box::new(Program { stack, me, calls, next, begun, posted, sent, received, accepted, successor, barrier, view })
            as Box<dyn Process>
    };
    Role { name, host: me, rank, start: Start::First, culprit, make: Box::new(make) }
}

pub fn endpoint(me: u8, setup: Setup, calls: &[Call]) -> Role {
    role(["connector", "acceptor"][usize::from(me)].into(), me, None, calls, setup)
}

pub fn rank(me: u8, setup: Setup, calls: &[Call]) -> Role {
    role(format!("rank {me}"), me, Some(me.into()), calls, setup)
}

/// Every header and every payload differs, and no piece of a payload is like another.
fn message(from: u8, number: u8, len: usize) -> ([u8; 3], Vec<u8>) {
    ([b'h', from, number], (0..len).map(|at| (at % 251) as u8 ^ (from << 4 | number)).collect())
}

fn count(counter: &mut u8) -> u8 {
    *counter += 1;
    *counter
}

impl Program {
    fn run(&mut self) {
        let mut flushed = false;
        loop {
            self.observe();
            if !matches!(self.view.activity, Activity::Waiting) {
                return;
            }
            let call = if self.view.error.is_some() { Some(Call::Close) } else { self.calls.get(self.next).copied() };
            let Some(call) = call else { return self.view.activity = Activity::Finished };
            let first = !std::mem::replace(&mut self.begun, true);
            match self.call(call, first) {
                Ok(true) => (self.next, self.begun, flushed) = (self.next + 1, false, false),
                Ok(false) if flushed => return,
                Ok(false) => {
                    self.stack.flush();
                    flushed = true;
                }
                Err(error) => self.fail(error),
            }
        }
    }

    fn fail(&mut self, error: Error) {
        if self.view.error.is_none() {
            self.stack.wire().note(format!("gets an error: {error}"));
            // As in `wireup-group`, a collective that fails takes the group with it.
            if self.view.entered > self.view.passed && self.stack.group().failure().is_none() {
                self.stack.group().fail(error.clone());
            }
            self.begun &= self.calls.get(self.next) == Some(&Call::Close);
            self.view.failed_in_close = self.begun;
            self.view.error = Some(error);
        }
    }

    /// Makes a call or looks at it again, and says whether it is over.
    fn call(&mut self, call: Call, first: bool) -> Result<bool, Error> {
        let note = match call {
            Call::Join if self.stack.group().poll_join()? => {
                let job = self.stack.group();
                self.view.joined = job.rank().zip(job.epoch()).map(|(rank, epoch)| (rank.0, epoch.get()));
                "has joined".into()
            }
            Call::Connect(peer) => {
                self.stack.connect(peer);
                return Ok(true);
            }
            Call::Connected(peer) if self.stack.poll_connect(peer)? => "connect yields".into(),
            Call::Accept if self.accepted => "accept yields".into(),
            Call::Rails(n) if self.stack.rails().iter().filter(|rail| rail.state == RailState::Ready).count() == n => {
                format!("has {n} rails ready")
            }
            Call::Send(to, len) => {
                let number = count(&mut self.sent[usize::from(to)]);
                let (header, payload) = message(self.me, number, len);
                self.posted
                    .push((self.stack.post_send(to, TAG, &header, payload.into()), Posted::Send { number, len }));
                format!("posts message {number}, with header {header:?}")
            }
            Call::Lend(to, len) => {
                let (header, payload) = message(self.me, self.sent[usize::from(to)] + 1, len);
                if !self.stack.group().try_send(Lane::User, Rank(to.into()), TAG, &header, &payload)? {
                    return Ok(false);
                }
                format!("lends message {}, with header {header:?}", count(&mut self.sent[usize::from(to)]))
            }
            Call::Recv(from, len) => {
                let number = count(&mut self.received[usize::from(from)]);
                self.posted
                    .push((self.stack.post_recv(from, TAG, Buffer::zeroed(len)), Posted::Recv { from, number, len }));
                return Ok(true);
            }
            Call::RecvNothing(from) => {
                self.posted.push((self.stack.post_recv(from, TAG, Buffer::zeroed(PULLED)), Posted::Nothing));
                return Ok(true);
            }
            Call::Wait => return Ok(self.posted.is_empty()),
            Call::Barrier => return self.barrier(first),
            Call::Abort => {
                self.stack.group().abort("the model says so");
                return Err(self.stack.group().failure().expect("an abort is a failure").clone());
            }
            Call::Pause => {
                self.view.activity = Activity::Paused;
                return Ok(true);
            }
            Call::Stop => {
                self.view.activity = Activity::Stopped;
                "never polls again".into()
            }
            Call::Close => return Ok(self.close(first)),
            Call::Join | Call::Connected(_) | Call::Accept | Call::Rails(_) => return Ok(false),
        };
        self.stack.wire().note(note);
        Ok(true)
    }

    fn close(&mut self, first: bool) -> bool {
        if first {
            self.stack.wire().note("calls close");
            self.stack.close();
        }
        self.observe();
        let Some(outcome) = self.stack.poll_close() else { return false };
        self.stack.wire().note("has closed, and exits");
        outcome.unwrap_or_else(|error| self.fail(error));
        let kept = self.posted.len();
        self.view.require(kept == 0, Invariant::I5, || format!("{kept} operations never give their buffers back"));
        self.view.activity = Activity::Exited;
        true
    }

    fn barrier(&mut self, first: bool) -> Result<bool, Error> {
        let (job, barrier) = (self.stack.group(), self.barrier.as_mut().expect("it is a rank"));
        if first {
            self.view.entered = barrier.enter().expect("it has left the last one");
            job.control_mut().note("enters a barrier");
            job.enter_collective(self.view.entered, None);
            for from in barrier.awaited() {
                self.posted
                    .push((job.post_recv(Lane::Collective, Some(Rank(from)), TAG, None, None), Posted::Signal(from)));
            }
        }
        while let Some(signal) = barrier.poll_signal() {
            let taken = job.try_send(Lane::Collective, Rank(signal.to), TAG, &[signal.number as u8], &[])?;
            assert!(taken, "a model sends too little to fill a queue");
        }
        self.view.passed = barrier.passed();
        if self.view.passed == self.view.entered {
            job.control_mut().note("leaves the barrier");
            job.finish_collective(self.view.passed, true);
        }
        Ok(self.view.passed == self.view.entered)
    }

    /// Takes events, connections and completions.
    fn observe(&mut self) {
        if self.stack.take_events() {
            self.stack.wire().note("is told that a rail is down");
            self.view.lost_a_rail = true;
        }
        while self.stack.accept() {
            self.view.require(!self.successor, Invariant::I1, || "it accepts what was meant for another".into());
            self.view.require(!self.accepted, Invariant::I7, || "one connect is accepted twice".into());
            self.accepted = true;
        }
        for rail in self.stack.rails().into_iter().filter(|rail| rail.state == RailState::Ready) {
            let proven = self.stack.wire().has_round_trip(&rail.device);
            self.view.require(proven, Invariant::I1, || format!("{} is ready before a round trip", rail.device));
        }
        for (op, posted) in std::mem::take(&mut self.posted) {
            match self.stack.take(op) {
                Some(completion) => self.check(posted, completion),
                None => self.posted.push((op, posted)),
            }
        }
    }

    fn check(&mut self, posted: Posted, completion: Completion) {
        let lost = || "a buffer does not come back as it was lent".into();
        match (posted, completion) {
            (Posted::Send { number, len }, Completion::Sent(payload)) => {
                self.stack.wire().note(format!("the send of message {number} completes"));
                self.view.require(*payload == message(self.me, number, len).1, Invariant::I5, lost);
            }
            (Posted::Send { number, len }, Completion::SendFailed(error, payload)) => {
                self.view.require(*payload == message(self.me, number, len).1, Invariant::I5, lost);
                self.fail(error);
            }
            (Posted::Recv { from, number, len }, Completion::Received(got)) => {
                self.stack.wire().note(format!("receive {number} completes"));
                let (header, payload) = message(from, number, len);
                self.view.require(**got.payload() == payload, Invariant::I6, || {
                    format!("receive {number} gets another payload than that of message {number}")
                });
                self.view.require(got.header() == header, Invariant::I5, || {
                    format!("message {number} was sent with header {header:?}, and arrives with {:?}", got.header())
                });
            }
            (Posted::Recv { len, .. }, Completion::RecvFailed(error, buffer)) => {
                self.view.require(buffer.is_some_and(|buffer| buffer.capacity() == len), Invariant::I5, lost);
                self.fail(error);
            }
            (Posted::Nothing, Completion::RecvFailed(error, _)) if error.kind() == ErrorKind::PeerLeft => {
                self.stack.wire().note("learns that the peer has left");
            }
            (Posted::Signal(from), Completion::Received(got)) => {
                let taken = self.barrier.as_mut().map(|barrier| barrier.handle_signal(from, got.header()[0].into()));
                self.view.require(matches!(taken, Some(Ok(()))), Invariant::I8, || "a signal is out of turn".into());
            }
            (_, Completion::RecvFailed(error, _)) => self.fail(error),
            (posted, completion) => {
                self.view.require(false, Invariant::I6, || format!("{posted:?} completes as {completion:?}"));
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

    fn wire(&mut self) -> &mut Wire {
        self.stack.wire()
    }

    fn poll(&mut self) {
        self.stack.poll();
        self.run();
    }

    fn resume(&mut self) {
        self.view.activity = Activity::Waiting;
        self.run();
    }

    fn deadline(&mut self) -> Time {
        self.stack.prepare_wait().map_or(Time::NEVER, |wait| self.stack.wire().now + wait)
    }

    fn view(&self) -> &View {
        &self.view
    }

    fn describe(&self, packet: &[u8]) -> String {
        super::trace::describe_packet(packet)
    }
}
