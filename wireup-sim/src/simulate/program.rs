//! What each simulated rank does: join, then rounds of messages and a barrier, then close. It checks all that it gets.

use fastrand::Rng;
use wireup_barrier::Barrier;
use wireup_core::internal::{Job, Lane};
use wireup_core::{Buffer, Completion, Epoch, Error, ErrorKind, OpId, Payload, Rank, Tag};

use super::network::SimTransport;

/// One message of the plan that all ranks share.
pub(super) struct Planned {
    round: u64,
    from: u32,
    to: u32,
    tag: u64,
    payload: Payload,
}

pub(super) struct Plan {
    pub size: u32,
    rounds: u64,
    connects_all: bool,
    /// Whether the last round ends without a barrier, so that ranks leave while others still talk.
    leaves_early: bool,
    messages: Vec<Planned>,
}

impl Plan {
    pub fn new(rng: &mut Rng, size: u32) -> Plan {
        let rounds = rng.u64(1..4);
        let message = |_| {
            let mut bytes = vec![0; [0, 8, 1500, 5000, 40_000, 200_000][rng.usize(..6)]];
            rng.fill(&mut bytes);
            Planned {
                round: rng.u64(1..=rounds),
                from: rng.u32(..size),
                to: rng.u32(..size),
                tag: rng.u64(..2),
                payload: bytes.into(),
            }
        };
        let messages = (0..6 * size).map(message).collect();
        Plan { size, rounds, connects_all: rng.bool(), leaves_early: rng.bool(), messages }
    }
}

/// What the checks share among ranks.
#[derive(Default)]
pub(super) struct Witness {
    epoch: Option<Epoch>,
    /// How many ranks have entered each barrier.
    entered: [u32; 4],
}

enum Step {
    Joining,
    /// Waiting for these operations, with the index of each in the plan.
    Exchanging(Vec<(usize, OpId)>),
    /// Waiting for the signals of these ranks.
    InBarrier(Vec<(u32, OpId)>),
    Closing,
}

pub(super) struct Program {
    pub job: Job<SimTransport>,
    step: Step,
    round: u64,
    barrier: Option<Barrier>,
    error: Option<Error>,
}

/// Why a program stopped short.
enum Stop {
    Failed(Error),
    /// An invariant does not hold.
    Violation(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Stop {
        Stop::Failed(error)
    }
}

impl From<wireup_barrier::Error> for Stop {
    fn from(error: wireup_barrier::Error) -> Stop {
        Stop::Violation(format!("I8: {error}"))
    }
}

impl Program {
    pub fn new(job: Job<SimTransport>) -> Program {
        Program { job, step: Step::Joining, round: 0, barrier: None, error: None }
    }

    /// Polls, and goes as far as it can. Gives the rank's result once it has closed, or a broken invariant.
    pub fn run(&mut self, plan: &Plan, witness: &mut Witness) -> Result<Option<Result<(), Error>>, String> {
        self.job.poll();
        loop {
            let before = self.job.changes();
            match self.advance(plan, witness) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(Stop::Violation(text)) => return Err(text),
                Err(Stop::Failed(error)) => {
                    // As a program that cannot go on would, it tells the others why.
                    if !matches!(self.step, Step::Joining) {
                        self.job.fail(error.clone());
                    }
                    (self.error, self.step) = (Some(error), Step::Closing);
                    self.job.close();
                }
            }
            self.job.flush();
            if self.job.changes() == before {
                return Ok(self.job.poll_close().map(|closed| self.error.take().map_or(closed, Err)));
            }
        }
    }

    /// Takes one step, and says whether it did.
    fn advance(&mut self, plan: &Plan, witness: &mut Witness) -> Result<bool, Stop> {
        if let (Some(error), false) = (self.job.failure(), matches!(self.step, Step::Closing)) {
            return Err(error.clone().into());
        }
        match &mut self.step {
            Step::Joining if self.job.poll_join()? => {
                if *witness.epoch.get_or_insert(self.job.epoch().expect("it has joined"))
                    != self.job.epoch().expect("it has joined")
                {
                    return Err(Stop::Violation("I4: two ranks have different epochs".into()));
                }
                self.barrier = Some(Barrier::new(self.me(), plan.size)?);
                if plan.connects_all {
                    self.job.connect_all();
                }
                self.start_round(plan);
            }
            Step::Exchanging(ops) => {
                let Some(at) = ops.iter().position(|op| self.job.is_done(op.1)) else {
                    return if ops.is_empty() { self.end_round(plan, witness).map(|()| true) } else { Ok(false) };
                };
                let (index, op) = ops.swap_remove(at);
                check(self.job.take(op), index, &plan.messages[index])?;
            }
            Step::InBarrier(_) => return self.advance_barrier(plan, witness),
            Step::Joining | Step::Closing => return Ok(false),
        }
        Ok(true)
    }

    fn me(&self) -> u32 {
        self.job.rank().map_or(0, |rank| rank.0)
    }

    fn start_round(&mut self, plan: &Plan) {
        self.round += 1;
        let (me, mut ops) = (self.me(), Vec::new());
        let messages = || plan.messages.iter().enumerate().filter(|(_, message)| message.round == self.round);
        for (index, message) in messages().filter(|(_, message)| message.from == me) {
            let (to, tag, header) = (Rank(message.to), Tag(message.tag), index.to_le_bytes());
            if index % 2 == 0 || self.job.try_send(Lane::User, to, tag, &header, &message.payload) != Ok(true) {
                ops.push((index, self.job.post_send(Lane::User, to, tag, &header, message.payload.clone())));
            }
        }
        for (index, message) in messages().filter(|(_, message)| message.to == me) {
            let (from, tag) = (Some(Rank(message.from)), Tag(message.tag));
            if index % 5 == 0 {
                // A receive that is given up must lose nothing.
                let abandoned = self.job.post_recv(Lane::User, from, tag, None, None);
                self.job.abandon(abandoned);
            }
            let buffer = (index % 3 == 0).then(|| Buffer::zeroed(message.payload.len() + index % 2));
            ops.push((index, self.job.post_recv(Lane::User, from, tag, buffer, None)));
            self.job.note_slow_wait(from.filter(|_| index % 4 == 0 || plan.leaves_early));
        }
        self.step = Step::Exchanging(ops);
    }

    fn end_round(&mut self, plan: &Plan, witness: &mut Witness) -> Result<(), Stop> {
        if self.round == plan.rounds && plan.leaves_early {
            self.leave();
        } else if let Some(barrier) = &mut self.barrier {
            witness.entered[self.round as usize] += 1;
            self.job.enter_collective(barrier.enter()?, None);
            self.step = Step::InBarrier(Vec::new());
        }
        Ok(())
    }

    fn leave(&mut self) {
        self.step = Step::Closing;
        self.job.close();
    }

    fn advance_barrier(&mut self, plan: &Plan, witness: &mut Witness) -> Result<bool, Stop> {
        let (Some(barrier), Step::InBarrier(posted)) = (&mut self.barrier, &mut self.step) else { return Ok(false) };
        while let Some(signal) = barrier.poll_signal() {
            self.job.try_send(Lane::Collective, Rank(signal.to), Tag(signal.number), &[], &[])?;
        }
        if barrier.passed() == self.round {
            if witness.entered[self.round as usize] < plan.size {
                return Err(Stop::Violation(format!("I8: barrier {} was left before all had entered it", self.round)));
            }
            self.job.finish_collective(self.round, true);
            if self.round == plan.rounds {
                self.leave()
            } else {
                self.start_round(plan)
            }
            return Ok(true);
        }
        for from in barrier.awaited() {
            if posted.iter().all(|op| op.0 != from) {
                posted
                    .push((from, self.job.post_recv(Lane::Collective, Some(Rank(from)), Tag(self.round), None, None)));
                self.job.note_slow_wait(Some(Rank(from)));
            }
        }
        let Some(at) = posted.iter().position(|op| self.job.is_done(op.1)) else { return Ok(false) };
        let (from, op) = posted.swap_remove(at);
        if let Some(Completion::RecvFailed(error, _)) = self.job.take(op) {
            return Err(error.into());
        }
        barrier.handle_signal(from, self.round)?;
        Ok(true)
    }
}

fn check(completion: Option<Completion>, index: usize, planned: &Planned) -> Result<(), Stop> {
    match completion {
        Some(Completion::Sent(payload)) if payload == planned.payload => Ok(()),
        Some(Completion::Received(got))
            if got.header() == index.to_le_bytes() && **got.payload() == *planned.payload =>
        {
            Ok(())
        }
        // The receiver has it, and has left before this end heard so.
        Some(Completion::SendFailed(error, _)) if error.kind() == ErrorKind::PeerLeft => Ok(()),
        Some(Completion::SendFailed(error, _) | Completion::RecvFailed(error, _)) => Err(error.into()),
        other => Err(Stop::Violation(format!("I6: message {index} of the plan came out as {other:?}"))),
    }
}
