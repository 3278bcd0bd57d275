//! Requests for collectives on vectors, which give the caller's memory back.

use std::sync::Arc;

use wireup_collective::Executor;
use wireup_core::{Buffer, Error, ErrorKind, Payload, Phase};
use wireup_job::{Outcome, Vector};

use super::{Extra, Request, Stage};
use crate::handover::Engine as _;
use crate::shared::Shared;
use crate::watch::Subject;

/// The memory of a posted collective, as it is given back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operands<I = Option<Payload>, O = Buffer> {
    /// As it was given.
    pub input: I,
    /// After a success it holds the result.
    pub output: O,
}

/// An owner of any type, with the way to its bytes. Its own type can be named without theirs.
pub(crate) struct Source<I>(pub I, pub fn(&I) -> &[u8]);

/// The same, to be written to.
pub(crate) struct Target<O>(pub O, pub fn(&mut O) -> &mut [u8]);

impl<I> AsRef<[u8]> for Source<I> {
    fn as_ref(&self) -> &[u8] {
        self.1(&self.0)
    }
}

impl<O> AsMut<[u8]> for Target<O> {
    fn as_mut(&mut self) -> &mut [u8] {
        self.1(&mut self.0)
    }
}

impl<I: 'static, O: 'static> Operands<I, O> {
    fn of_memory((input, output): (Payload, Buffer)) -> Option<Operands<I, O>> {
        let (input, output) = (input.into_owner::<Source<I>>().ok()?, output.into_owner::<Target<O>>().ok()?);
        Some(Operands { input: input.0, output: output.0 })
    }
}

impl<I: 'static, O: 'static> Request<Operands<I, O>> {
    /// `memory` is lent by a [`Source`] and a [`Target`].
    pub(crate) fn of_vector(
        shared: &Arc<Shared>,
        executor: Result<Executor, Error>,
        memory: (Payload, Buffer),
    ) -> Self {
        let context = shared.view.context();
        let refused =
            |error, memory| Request::refused(shared, Subject::Collective(context, 0), error).with_extra(memory);
        let vector = match executor {
            Ok(executor) => Box::new(Vector::new(executor, Some(memory))),
            Err(error) => return refused(error, Extra::Operands(Box::new(memory))),
        };
        let posted = shared.handover.with(|engine| {
            engine.collectives.post_vector(&engine.job, context, vector, None).inspect(|_| engine.flush())
        });
        let number = match posted {
            Ok(number) => number,
            Err((error, mut vector)) => return refused(error, Extra::of_memory(&mut vector)),
        };
        Request::new(shared, Subject::Collective(context, number), None, |engine, _, ticket| {
            let Subject::Collective(context, number) = ticket.subject else { return None };
            // This moves the owners, and runs none of their code.
            Some(engine.collectives.take(context, number)?.and_then(Outcome::into_vector).and_then(|mut vector| {
                if let Err(error) = vector.result() {
                    ticket.extra = Extra::of_memory(&mut vector);
                    return Err(error);
                }
                let lost = || Error::new(ErrorKind::Protocol, Phase::Collective, "a transport has kept its memory");
                vector.take_memory().and_then(Operands::of_memory).ok_or_else(lost)
            }))
        })
    }

    /// Ends the collective unless it has ended, and gives its memory back, even if another rank is frozen. That also works
    /// after a failure. It gives `None` if the memory has been given back before.
    ///
    /// If the collective is cut short, its output is unspecified. It and this group's later collectives then fail on
    /// every rank that has not finished them.
    ///
    /// ```
    /// # wireup_group::doctest_ranks(2, |group| {
    /// use wireup_group::{Operation, Rank, Reduction, Tag};
    ///
    /// if group.rank() == Rank(1) {
    ///     return group.recv(Rank(0), Tag(0)).map(drop);
    /// }
    /// let mut lonely = group.post_collective_in_place(&Operation::allreduce(Reduction::Sum), vec![1f32; 1 << 20]);
    /// assert_eq!(lonely.recall().unwrap().output.len(), 1 << 20);
    /// assert!(group.barrier().is_err());
    /// group.send(Rank(1), Tag(0), b"messages still flow")
    /// # });
    /// ```
    pub fn recall(&mut self) -> Option<Operands<I, O>> {
        if let (Stage::Posted, Subject::Collective(_, number)) = (&self.stage, self.ticket.subject) {
            let mut vector = self.shared.recall_vector(number).ok()?;
            let cancelled = || Error::new(ErrorKind::Cancelled, Phase::Collective, "the collective was recalled");
            _ = self.conclude(Err(vector.result().err().unwrap_or_else(cancelled)));
            self.ticket.extra = Extra::of_memory(&mut vector);
        }
        let Extra::Operands(memory) = std::mem::take(&mut self.ticket.extra) else { return None };
        Operands::of_memory(*memory)
    }
}

impl Extra {
    fn of_memory(vector: &mut Vector) -> Extra {
        vector.take_memory().map_or(Extra::None, |memory| Extra::Operands(Box::new(memory)))
    }
}

impl Shared {
    /// Ends this group's collective `number` unless it has ended, and waits until the engine has let go of its memory.
    #[cold]
    pub(crate) fn recall_vector(&self, number: u64) -> Result<Box<Vector>, Error> {
        let (context, mut is_recalled) = (self.view.context(), false);
        loop {
            let ended = self.handover.wait(
                |_| None,
                |engine| {
                    if !std::mem::replace(&mut is_recalled, true)
                        && let Some(unbegun) =
                            engine.act_on_collectives(|drivers, job| drivers.recall(job, context, number))
                    {
                        return Some(Ok(unbegun));
                    }
                    Some(engine.collectives.take(context, number)?.and_then(Outcome::into_vector))
                },
            );
            if let Some(ended) = ended {
                return ended;
            }
        }
    }
}
