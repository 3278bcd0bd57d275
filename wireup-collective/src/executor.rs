//! One rank's part in one collective.

use std::ops::Deref;

use crate::action::{Action, Ticket};
use crate::call::Call;
use crate::element::ElementType;
use crate::error::Error;
use crate::operation::Operation;
use crate::pipeline::Pipeline;
use crate::plan::Plan;
use crate::round::{Cargo, Round};
use crate::seat::Seat;

/// One rank's part in one collective. It holds none of the caller's memory, and does no I/O.
///
/// Do all that [`poll_action`](Executor::poll_action) gives. When it gives nothing, wait for a transfer to end or for
/// the signal of the [`awaited`](Executor::awaited) rank, tell the executor, and poll again. Once it
/// [`is_done`](Executor::is_done), call [`finish`](Executor::finish). A group's collectives run one after another.
///
/// Every collective begins with a round of signals, in which the ranks prove that they have made the same call. Nothing
/// is written to the output, or sent from the caller's memory, until then. A small collective needs nothing more.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Executor {
    plan: Plan,
    round: Round,
    stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Round,
    Pipeline(Box<Pipeline>),
    /// Some counts differ, so each sender tells each receiver its count. These are the next ranks to look at.
    Audit {
        to: u32,
        from: u32,
    },
    Done,
}

impl Executor {
    /// Checks the arguments, and copies the input if it is small. With no `input`, the collective is in place.
    #[inline]
    pub fn new(
        seat: &Seat,
        operation: &Operation,
        element: ElementType,
        input: Option<&[u8]>,
        output: &[u8],
    ) -> Result<Executor, Error> {
        let plan = Plan::new(seat, operation, element, input.map(<[u8]>::len), output.len())?;
        Ok(Executor { round: Round::new(&plan, input.unwrap_or(output)), plan, stage: Stage::Round })
    }

    /// What all ranks have to agree on.
    #[inline]
    pub fn call(&self) -> Call {
        self.plan.call
    }

    /// Whether it sends signals alone, so that no action has a span.
    #[inline]
    pub fn is_small(&self) -> bool {
        self.round.cargo == Cargo::Data
    }

    /// The next thing to do. After an error, the executor is of no more use.
    #[inline]
    pub fn poll_action(&mut self) -> Result<Option<Action>, Error> {
        if matches!(self.stage, Stage::Round) {
            if let Some(to) = self.round.poll_signal(&self.plan) {
                return Ok(Some(Action::Signal { to }));
            } else if !self.round.is_over() {
                return Ok(None);
            } else if self.is_small() {
                self.stage = Stage::Done;
                return Ok(None);
            }
        }
        self.poll_after_round()
    }

    fn poll_after_round(&mut self) -> Result<Option<Action>, Error> {
        let (plan, me, size) = (&self.plan, self.plan.seat.rank(), self.plan.seat.size());
        match &mut self.stage {
            Stage::Round => {
                self.stage = match self.round.tally.iter().all(|&byte| byte == 0) {
                    true => Stage::Pipeline(Box::new(Pipeline::new(plan))),
                    false => Stage::Audit { to: 0, from: 0 },
                };
                self.poll_after_round()
            }
            Stage::Pipeline(pipeline) => {
                let action = pipeline.poll_action(plan);
                if action.is_none() && pipeline.is_over() {
                    self.stage = Stage::Done;
                }
                Ok(action)
            }
            Stage::Audit { to: next, .. } => match (*next..size).find(|&to| plan.is_pair(me, to)) {
                Some(to) => {
                    *next = to + 1;
                    let count = plan.outgoing.of(to).len() / plan.call.element.bytes();
                    self.round.tally = (count as u64).to_le_bytes()[..].into();
                    Ok(Some(Action::Signal { to }))
                }
                None => self.awaited().map(|_| None).ok_or(Error::CountsElsewhere),
            },
            Stage::Done => Ok(None),
        }
    }

    /// The header of every signal.
    #[inline]
    pub fn header(&self) -> impl Deref<Target = [u8]> + use<> {
        self.plan.call.header()
    }

    /// The payload of the [`Action::Signal`] that has just been given. It has at most 32 KiB.
    #[inline]
    pub fn signal(&self) -> &[u8] {
        &self.round.tally
    }

    /// The rank whose next signal is needed. Those of others have to be kept until it is their turn.
    #[inline]
    pub fn awaited(&self) -> Option<u32> {
        match self.stage {
            Stage::Round => self.round.awaited(&self.plan),
            Stage::Audit { from, .. } => {
                (from..self.plan.seat.size()).find(|&from| self.plan.is_pair(from, self.plan.seat.rank()))
            }
            _ => None,
        }
    }

    /// Takes in the next signal of the [awaited](Executor::awaited) rank.
    #[inline]
    pub fn handle_signal(&mut self, peer: u32, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        if *header != *self.header() {
            return Err(Error::Conflict { peer, theirs: Call::of_header(header), ours: self.plan.call });
        }
        if self.awaited() != Some(peer) {
            return Err(Error::Malformed { peer });
        }
        let Stage::Audit { from, .. } = &mut self.stage else {
            return self.round.handle_tally(&self.plan, peer, payload);
        };
        *from = peer + 1;
        let sent = u64::from_le_bytes(payload.try_into().map_err(|_| Error::Malformed { peer })?);
        let expected = (self.plan.incoming.of(peer).len() / self.plan.call.element.bytes()) as u64;
        if sent == expected { Ok(()) } else { Err(Error::Counts { peer, sent, expected }) }
    }

    /// A send has ended.
    pub fn handle_sent(&mut self, ticket: Ticket) {
        if let Stage::Pipeline(pipeline) = &mut self.stage {
            pipeline.handle_done(ticket);
        }
    }

    /// A receive has ended, and its message had `len` bytes.
    pub fn handle_received(&mut self, ticket: Ticket, len: usize) -> Result<(), Error> {
        let Stage::Pipeline(pipeline) = &mut self.stage else { return Ok(()) };
        match pipeline.handle_done(ticket) {
            Some(transfer) if transfer.span.len != len => Err(Error::Malformed { peer: transfer.peer }),
            _ => Ok(()),
        }
    }

    /// Whether [`poll_action`](Executor::poll_action) has found nothing left to do or to wait for.
    #[inline]
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    /// Completes the output: that of a small collective is written only now.
    ///
    /// # Panics
    /// If it is not [done](Executor::is_done), or `output` is shorter than it was.
    #[inline]
    pub fn finish(&self, output: &mut [u8]) {
        assert!(self.is_done(), "the collective is not done");
        if self.is_small() {
            self.round.store(&self.plan, output);
        }
    }
}
