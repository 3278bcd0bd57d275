//! A program that works in steps, recovers when one fails, and admits whoever waits.

use std::time::Duration;

use wireup_core::internal::Lane;
use wireup_core::{Completion, Error, OpId, Rank, Tag, Time};
use wireup_job::{Collective, Drivers, Job, Settled, Step, View};

use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::I14;
use crate::simulate::network::SimTransport;

const SLOW: Duration = Duration::from_secs(1);

enum Stage {
    Joining,
    Idle(Time),
    /// A message goes round the ring, so that survivors wait for each other and not only for the dead.
    /// With when to say that it drags on, as `Group` does.
    Receiving(OpId, Time),
    Gathering(u64),
    Deciding,
    Closing,
}

/// What a worker has come to know, which all that live must know alike.
#[derive(Debug, PartialEq, Eq)]
pub enum Fact {
    /// By incarnation.
    Members(Vec<u32>),
    Answer(bool),
}

pub struct Worker {
    pub job: Job<SimTransport>,
    drivers: Drivers,
    view: View,
    /// Every other step is done in a sub-group of its own, whose ranks are in reverse.
    part: Option<View>,
    stage: Stage,
    pause: Duration,
    /// How many answers it has got in this generation.
    steps: u64,
    /// Each with its generation, and the number of the answer or 0.
    pub facts: Vec<(u64, u64, Fact)>,
    /// When it began the last step that has succeeded everywhere, and the one that is under way.
    pub progressed_from: Option<Time>,
    began: Time,
    pub error: Option<Error>,
}

impl Worker {
    pub fn new(job: Job<SimTransport>, pause: Duration) -> Worker {
        let (drivers, view, part, steps, facts, progressed_from, error) = Default::default();
        Worker {
            job,
            drivers,
            view,
            part,
            stage: Stage::Joining,
            pause,
            steps,
            facts,
            progressed_from,
            began: Time::ZERO,
            error,
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.job.next_deadline().min(if let Stage::Idle(until) | Stage::Receiving(_, until) = self.stage {
            until
        } else {
            Time::NEVER
        })
    }

    /// Leaves on purpose.
    pub fn close(&mut self) {
        if self.drivers.open_count() == 0 {
            self.job.close();
        }
        self.close_part();
        self.drivers.close(&mut self.job, self.view.context());
        self.stage = Stage::Closing;
    }

    fn close_part(&mut self) {
        self.part.take().into_iter().for_each(|part| _ = self.drivers.close(&mut self.job, part.context()));
    }

    fn at_work(&self) -> &View {
        self.part.as_ref().unwrap_or(&self.view)
    }

    fn begin(&mut self) -> Result<Stage, Error> {
        self.close_part();
        self.began = self.job.now();
        if self.steps % 2 == 1 {
            let reversed: Vec<Rank> = (0..self.view.size()).rev().map(Rank).collect();
            let Ok(part) = self.job.open_listed(&self.view, &reversed) else { return self.ask(Step::Agree(false)) };
            self.drivers.open(self.part.insert(part).clone());
        }
        let view = self.at_work().clone();
        let (topic, at) =
            (view.topic(Lane::User, Tag(0)), |step| view.outer(Rank((view.rank().0 + step) % view.size())));
        let send = self.job.post_send(topic, at(1), &[], self.stamp(view.rank()).into());
        self.job.abandon(send);
        Ok(Stage::Receiving(self.job.post_recv(topic, Some(at(view.size() - 1)), None, None), self.began + SLOW))
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing)
    }

    pub fn run(&mut self) -> Result<(), Breach> {
        self.job.poll();
        loop {
            self.drivers.advance(&mut self.job);
            match self.job.failure().cloned().filter(|_| !self.is_closing()).map_or_else(|| self.advance(), Err) {
                Ok(None) => return Ok(()),
                Ok(Some(checked)) => checked?,
                Err(error) => {
                    self.error = Some(error);
                    self.close();
                }
            }
            self.job.flush();
        }
    }

    fn pid(&self, rank: Rank) -> u32 {
        self.job.member(self.at_work().outer(rank)).expect("it is a member").pid
    }

    fn stamp(&self, rank: Rank) -> Vec<u8> {
        [self.at_work().context().0, self.steps, self.pid(rank).into()].map(u64::to_le_bytes).concat()
    }

    fn enter(&mut self, view: View) -> Stage {
        self.close_part();
        self.drivers.open(view.clone());
        let old = std::mem::replace(&mut self.view, view);
        if old.size() > 0 {
            self.drivers.close(&mut self.job, old.context());
        }
        let members = (0..self.view.size()).map(|rank| self.pid(Rank(rank))).collect();
        self.facts.push((self.view.context().0, 0, Fact::Members(members)));
        self.steps = 0;
        Stage::Idle(Time::ZERO)
    }

    fn ask(&mut self, step: Step) -> Result<Stage, Error> {
        self.job.begin_step(&self.view, step).map(|()| Stage::Deciding)
    }

    /// Goes on to the next stage, if it can.
    fn advance(&mut self) -> Result<Option<Result<(), Breach>>, Error> {
        let (me, size, context) = (self.at_work().rank(), self.view.size(), self.at_work().context());
        let (before, mut checked) = (|| Rank((me.0 + size - 1) % size), Ok(()));
        self.stage = match self.stage {
            Stage::Joining if self.job.poll_join()? => self.enter(self.job.first_view().expect("it has joined")),
            Stage::Idle(until) if until <= self.job.now() => self.begin()?,
            Stage::Receiving(op, slow_at) => match self.job.take(op) {
                None if slow_at <= self.job.now() => {
                    self.job.note_slow_wait(context, Some(self.at_work().outer(before())));
                    Stage::Receiving(op, Time::NEVER)
                }
                None => return Ok(None),
                Some(Completion::Received(message)) => {
                    let is_right = message.payload()[..] == self.stamp(before());
                    checked = I14.require(is_right, || "a message has crossed generations or steps".into());
                    let allgather = Collective::allgather(&self.stamp(me), usize::MAX)?;
                    Stage::Gathering(self.drivers.post(&self.job, context, allgather, None)?)
                }
                Some(_) => self.ask(Step::Agree(false))?,
            },
            Stage::Gathering(number) => {
                let Some(outcome) = self.drivers.take(context, number) else { return Ok(None) };
                let shares = outcome.and_then(|outcome| outcome.into_shares());
                let is_right =
                    shares.iter().all(|shares| (0..size).map(|rank| self.stamp(Rank(rank))).eq(shares.clone()));
                checked = I14.require(is_right, || "an allgather does not give the generation's members".into());
                self.ask(Step::Agree(shares.is_ok() && self.job.waiting() == 0))?
            }
            Stage::Deciding => match self.job.poll_step().transpose()? {
                None => return Ok(None),
                Some(Settled::Renewed(view, _)) => self.enter(view),
                Some(Settled::Agreed(yes)) => {
                    self.steps += 1;
                    self.facts.push((self.view.context().0, self.steps, Fact::Answer(yes)));
                    self.progressed_from = if yes { Some(self.began) } else { self.progressed_from };
                    if yes { Stage::Idle(self.job.now() + self.pause) } else { self.ask(Step::Grow)? }
                }
            },
            Stage::Joining | Stage::Idle(_) | Stage::Closing => return Ok(None),
        };
        Ok(Some(checked))
    }
}
