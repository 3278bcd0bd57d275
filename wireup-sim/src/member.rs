//! One rank, as the models and the simulator drive it: the production [`Job`] and its driver of collectives.

use wireup_collective::{ElementType, Executor};
use wireup_core::internal::{Context, Lane, Taking, Topic};
use wireup_core::{Buffer, EAGER_BYTES, Error, FailurePolicy, OpId, Payload, Rank, Tag, Transport};
use wireup_job::{Drivers, Job, JobConfig, Outcome, Shortcut, Vector};

use crate::oracle::blame::{check_isolation, same_cause};
use crate::oracle::collective::Collective;
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I5, I11, I13};
use crate::oracle::vector::{Arguments, Vectors};

#[derive(Clone, Hash)]
pub struct Member<T> {
    pub job: Job<T>,
    collectives: Drivers,
    has_opened: bool,
    size: u32,
    policy: FailurePolicy,
    /// Whether some rank of its group calls a collective, as far as is known.
    pub has_collectives: bool,
    /// The group's failure, as it was first seen.
    failure: Option<Error>,
    /// Whether it has ever polled as a caller that spins, which then takes shortcuts too.
    spins: bool,
    /// The collective that it is spinning for, with its vector if it is no barrier.
    dash: Option<(Shortcut, Option<Box<Vector>>)>,
    /// The same once it is over.
    dashed: Option<Option<Box<Vector>>>,
    pub has_dashed: bool,
}

impl<T: Transport> Member<T> {
    pub fn new(control: T, data: Option<T>, config: JobConfig, root: Vec<u8>) -> Member<T> {
        let (size, policy) = (config.size, config.policy);
        let mut job = Job::new(control, data, config).expect("the settings are valid");
        job.set_root(vec![root]);
        Member {
            job,
            collectives: Drivers::default(),
            has_opened: false,
            size,
            policy,
            has_collectives: false,
            failure: None,
            spins: false,
            dash: None,
            dashed: None,
            has_dashed: false,
        }
    }

    /// With `hot`, as a caller that spins does.
    pub fn poll(&mut self, hot: bool) {
        self.spins |= hot;
        if hot && self.dash.is_some() {
            return self.take_turn();
        }
        self.give_up_dash();
        if hot {
            self.job.poll_hot()
        } else {
            self.job.poll()
        }
        self.advance();
    }

    /// One turn of a shortcut, as `wireup-group` takes it.
    fn take_turn(&mut self) {
        let taking = match &mut self.dash {
            Some((shortcut, None)) => self.collectives.cut_barrier(&mut self.job, Context(0), shortcut),
            Some((shortcut, Some(vector))) => self.collectives.cut_vector(&mut self.job, Context(0), shortcut, vector),
            None => return,
        };
        if self.job.wants_progress() {
            self.job.flush();
        }
        match taking {
            Taking::Taken => (self.dashed, self.has_dashed) = (self.dash.take().map(|dash| dash.1), true),
            Taking::Nothing if !self.job.wants_progress() && self.job.failure().is_none() => {}
            Taking::Nothing | Taking::Declined => self.give_up_dash(),
        }
    }

    fn give_up_dash(&mut self) {
        let posted = match self.dash.take() {
            Some((shortcut, None)) => self.collectives.post(&self.job, Context(0), shortcut.into_barrier(), None).ok(),
            Some((_, Some(vector))) => self.collectives.post_vector(&self.job, Context(0), vector, None).ok(),
            None => return,
        };
        assert!(posted.is_some(), "a collective that has begun is refused");
        self.advance();
    }

    fn begin_dash(&mut self, vector: Option<Box<Vector>>) {
        self.dash = Some((Shortcut::default(), vector));
        self.take_turn();
    }

    /// The header and payload of the next message, if it can be taken with no operation.
    pub fn take_now(&mut self, from: Rank, tag: Tag) -> Option<(Vec<u8>, Vec<u8>)> {
        let (expected, mut taken) = (self.job.expect(Topic::new(Lane::User, tag), from)?, None);
        self.job.take_now(&expected, |header, payload| taken.replace((header.to_vec(), payload.to_vec())).is_none());
        if self.job.wants_progress() {
            self.flush();
        }
        taken
    }

    pub fn flush(&mut self) {
        self.job.flush();
        self.advance();
    }

    fn advance(&mut self) {
        self.collectives.advance(&mut self.job);
        while self.collectives.has_more() {
            self.collectives.advance(&mut self.job);
        }
    }

    pub fn post_send(&mut self, to: Rank, tag: Tag, header: &[u8], payload: Payload) -> OpId {
        self.job.post_send(Topic::new(Lane::User, tag), to, header, payload)
    }

    /// A borrowed send. With `at_once` it goes as a blocking one does in `wireup-group`: by the fast path, or copied by
    /// the caller. False means that there is no room yet.
    pub fn lend(&mut self, to: Rank, tag: Tag, header: &[u8], payload: &[u8], at_once: bool) -> Result<bool, Error> {
        let topic = Topic::new(Lane::User, tag);
        if !at_once {
            self.job.try_send(topic, to, header, payload)
        } else if payload.len() <= EAGER_BYTES {
            self.job.send_now(topic, to, header, payload)
        } else if self.job.reserve_copy(to, payload.len())? {
            self.job.send_copy(topic, to, header, Payload::copy_from_slice(payload)).map(|()| true)
        } else {
            Ok(false)
        }
    }

    pub fn post_recv(&mut self, from: Option<Rank>, tag: Tag, buffer: Option<Buffer>) -> OpId {
        self.job.post_recv(Topic::new(Lane::User, tag), from, buffer, None)
    }

    /// Posts `call`, which is this rank's collective `number`.
    pub fn enter(&mut self, call: Collective, number: u64) -> Result<(), Error> {
        let given = call.given(self.job.rank().expect("it has joined").0, number);
        let collective = match call {
            Collective::Barrier => wireup_job::Collective::barrier(),
            Collective::Broadcast(root, _) => wireup_job::Collective::broadcast(Rank(root), &given)?,
            Collective::Allgather(_) => wireup_job::Collective::allgather(&given, usize::MAX)?,
            Collective::Vector(vectors) => return self.enter_vector(vectors, number),
        };
        self.has_collectives = true;
        self.open_first();
        if self.spins && call == Collective::Barrier && self.job.first_view().is_some() {
            self.begin_dash(None);
            return Ok(());
        }
        assert_eq!(self.collectives.post(&self.job, Context(0), collective, None)?, number);
        self.advance();
        Ok(())
    }

    fn enter_vector(&mut self, call: Vectors, number: u64) -> Result<(), Error> {
        self.has_collectives = true;
        self.open_first();
        let seat = self.collectives.seat(&self.job, Context(0))?.with_max_message_bytes(call.max_message_bytes);
        let seat = seat.expect("the limit is valid");
        let Arguments { operation, input, output } = call.arguments(seat.rank(), self.size, number);
        let executor = Executor::new(&seat, &operation, ElementType::U32, input.as_deref(), &output);
        let executor = executor.expect("the arguments fit");
        if self.spins && executor.is_small() {
            self.begin_dash(Some(Vector::new(executor, None).into()));
            return Ok(());
        }
        let memory = (Payload::from_numbers(input.unwrap_or_default()), Buffer::from_owner(output));
        let vector = Box::new(Vector::new(executor, Some(memory)));
        assert_eq!(self.collectives.post_vector(&self.job, Context(0), vector, None).map_err(|it| it.0)?, number);
        self.advance();
        Ok(())
    }

    /// Demands that all its memory is back, however it has ended.
    fn check_vector(&self, call: Vectors, number: u64, mut vector: Box<Vector>) -> Result<Result<(), Breach>, Error> {
        let me = self.job.rank().expect("it has joined").0;
        let (expected, mut output) =
            (call.expected(me, self.size, number), vector.take_memory().map(|memory| memory.1));
        if output.is_none() && self.spins && vector.result()?.is_small() {
            vector.result()?.finish(output.insert(call.arguments(me, self.size, number).output.into()));
        }
        let Some(output) = output.filter(|output| output.len() == expected.len()) else {
            return Ok(Err(I5.broken(format!("collective {number}, {}, has not given its output back", call.name()))));
        };
        vector.result()?;
        Ok(I13.require(*output == expected, || format!("collective {number}, {}, gives wrong bytes", call.name())))
    }

    /// Once that collective has finished, whether its result is right.
    pub fn poll_collective(&mut self, call: Collective, number: u64) -> Result<Option<Result<(), Breach>>, Error> {
        let dashed = self.dashed.take().map(|vector| Ok(vector.map_or(Outcome::Passed, Outcome::Vector)));
        let Some(outcome) = dashed.or_else(|| self.collectives.take(Context(0), number)).transpose()? else {
            return Ok(None);
        };
        let parts = match call {
            Collective::Barrier => Vec::new(),
            Collective::Broadcast(..) => vec![outcome.into_bytes()?],
            Collective::Allgather(_) => outcome.into_shares()?,
            Collective::Vector(vectors) => return self.check_vector(vectors, number, outcome.into_vector()?).map(Some),
        };
        Ok(Some(call.check_result(self.size, number, &parts)))
    }

    pub fn close(&mut self) {
        self.give_up_dash();
        self.open_first();
        if self.job.first_view().is_none() {
            self.job.close();
        }
        self.collectives.close(&mut self.job, Context(0));
    }

    fn open_first(&mut self) {
        if !std::mem::replace(&mut self.has_opened, true) {
            self.job.first_view().into_iter().for_each(|view| self.collectives.open(view));
        }
    }

    /// Demands that the group fails only if its policy says so, once, and that all later calls give that cause.
    pub fn check_failure(&mut self) -> Result<(), Breach> {
        if let Some(first) = &self.failure {
            let closed = self.job.poll_close().map(Result::err);
            let holds = self.job.failure() == Some(first)
                && closed.is_none_or(|error| error.is_some_and(|error| same_cause(&error, first)));
            return I11.require(holds, || format!("its failure or its close no longer gives the first cause: {first}"));
        }
        self.failure = self.job.failure().cloned();
        let Some((failure, me)) = self.failure.clone().zip(self.job.rank().filter(|_| self.job.epoch().is_some()))
        else {
            return Ok(());
        };
        for rank in (0..self.size).map(Rank) {
            let refused = self.lend(rank, Tag(u64::MAX), &[], &[], true);
            I11.require(refused.as_ref().is_err_and(|error| same_cause(error, &failure)), || {
                format!("a send to rank {rank} gives {refused:?}, although the group has failed: {failure}")
            })?;
        }
        check_isolation(self.policy, me, &failure, self.has_collectives)
    }
}
