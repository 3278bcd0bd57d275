//! Collectives on vectors in the caller's memory: the blocking and timed forms.

use wireup_collective::{Element, ElementType, Executor, Operation, Reduction, Seat};
use wireup_core::internal::scope;
use wireup_core::{Buffer, Error, ErrorKind, Payload, Phase, Rank};
use wireup_job::{Shortcut, Vector};

use super::{Group, Timed};
use crate::handover::Engine as _;
use crate::watch::Subject;

/// Defines each shorthand on `Group`, and on `Timed`.
macro_rules! shorthands {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) = $form:ident($($given:expr),*);)*) => {
        impl Group {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Element>(&self, $($argument: $type),*) -> Result<(), Error> {
                self.untimed().$name($($argument),*)
            }
        )*}

        impl Timed<'_> {$(
            #[doc = concat!("[`Group::", stringify!($name), "`].")]
            #[inline]
            pub fn $name<T: Element>(self, $($argument: $type),*) -> Result<(), Error> {
                self.$form($($given),*)
            }
        )*}
    };
}

shorthands! {
    /// Gives every rank the reduction of all inputs, element by element.
    ///
    /// ```
    /// # wireup_group::doctest_ranks(3, |group| {
    /// let mut sums = [0.0; 2];
    /// group.allreduce(&[1.0, group.rank().0 as f32], &mut sums, wireup_group::Reduction::Sum)?;
    /// assert_eq!(sums, [3.0, 3.0]);
    /// # Ok(()) });
    /// ```
    fn allreduce(input: &[T], output: &mut [T], reduction: Reduction)
        = collective(&Operation::allreduce(reduction), input, output);
    /// Replaces `data` on every rank with the reduction of all.
    fn allreduce_in_place(data: &mut [T], reduction: Reduction)
        = collective_in_place(&Operation::allreduce(reduction), data);
    /// Gives `root` the reduction of all inputs. The other ranks' outputs are ignored.
    fn reduce(root: Rank, input: &[T], output: &mut [T], reduction: Reduction)
        = collective(&Operation::reduce(root, reduction), input, output);
    /// Cuts the reduction of all inputs into equal blocks, and gives each rank its own.
    fn reduce_scatter(input: &[T], output: &mut [T], reduction: Reduction)
        = collective(&Operation::reduce_scatter(reduction), input, output);
    /// Gives every rank the inputs of all, which are equally long, in order of rank.
    fn allgather_into(input: &[T], output: &mut [T]) = collective(&Operation::allgather(), input, output);
    /// Overwrites `data` on every rank with that of `root`, which is as long.
    fn broadcast_in_place(root: Rank, data: &mut [T]) = collective_in_place(&Operation::broadcast(root), data);
    /// Gives `root` the inputs of all, which are equally long, in order of rank. The other ranks' outputs are ignored.
    fn gather(root: Rank, input: &[T], output: &mut [T]) = collective(&Operation::gather(root), input, output);
    /// Cuts the input of `root` into equal blocks, and gives each rank its own. The other ranks' inputs are ignored.
    fn scatter(root: Rank, input: &[T], output: &mut [T]) = collective(&Operation::scatter(root), input, output);
    /// Cuts every input into equal blocks, and gives each rank its own block of all of them, in order of rank.
    fn alltoall(input: &[T], output: &mut [T]) = collective(&Operation::alltoall(), input, output);
}

/// # Collectives on vectors
///
/// They take their turn with the [other collectives](Group::barrier), work on the caller's memory, and travel over the
/// data transport. None ends before every rank has entered it.
///
/// Arguments that do not fit together are [`Usage`](ErrorKind::Usage), and the collective is then not entered. Ranks that
/// differ in operation, root, type, reduction or a length fail the group with a [`Conflict`](ErrorKind::Conflict) that
/// names both calls, and no output is touched.
///
/// One on slices that [times out](Group::within) is abandoned. Its output is then unspecified, and this group's further
/// collectives fail on every rank. A [posted](Group::post_collective) one can be waited for again instead.
///
/// ```
/// # wireup_group::doctest_ranks(3, |group| {
/// use wireup_group::Operation;
///
/// let (share, mut all) = (vec![group.rank().0; group.rank().index()], [0; 3]);
/// group.collective(&Operation::allgather_uneven(&[0, 1, 2]), &share, &mut all)?;
/// assert_eq!(all, [1, 2, 2]);
/// # Ok(()) });
/// ```
impl Group {
    /// Does any `operation`, from `input` into `output`.
    #[inline]
    pub fn collective<T: Element>(&self, operation: &Operation, input: &[T], output: &mut [T]) -> Result<(), Error> {
        self.untimed().collective(operation, input, output)
    }

    /// Does any `operation` in place. Its constructor says what `data` holds.
    #[inline]
    pub fn collective_in_place<T: Element>(&self, operation: &Operation, data: &mut [T]) -> Result<(), Error> {
        self.untimed().collective_in_place(operation, data)
    }

    /// Does any `operation` on elements whose type is a value. With no `input` it is in place. Nothing need be aligned.
    #[inline]
    pub fn collective_bytes(
        &self,
        operation: &Operation,
        element: ElementType,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        self.untimed().collective_bytes(operation, element, input, output)
    }

    /// Checks the arguments, and copies a small input, without the lock.
    #[inline]
    pub(super) fn executor(
        &self,
        operation: &Operation,
        element: ElementType,
        input: Option<&[u8]>,
        output: &[u8],
    ) -> Result<Executor, Error> {
        let refusal =
            |error: wireup_collective::Error| Error::new(ErrorKind::Usage, Phase::Collective, error.to_string());
        Executor::new(self.seat()?, operation, element, input, output).map_err(refusal)
    }

    #[inline]
    fn seat(&self) -> Result<&Seat, Error> {
        let (handover, context) = (&self.shared.handover, self.shared.view.context());
        let find = || handover.with(|engine| engine.collectives.seat(&engine.job, context));
        self.seat.get_or_init(find).as_ref().map_err(Error::clone)
    }
}

impl Timed<'_> {
    /// [`Group::collective`].
    #[inline]
    pub fn collective<T: Element>(self, operation: &Operation, input: &[T], output: &mut [T]) -> Result<(), Error> {
        self.on_elements(operation, Some(input), output)
    }

    /// [`Group::collective_in_place`].
    #[inline]
    pub fn collective_in_place<T: Element>(self, operation: &Operation, data: &mut [T]) -> Result<(), Error> {
        self.on_elements(operation, None, data)
    }

    #[inline]
    fn on_elements<T: Element>(
        self,
        operation: &Operation,
        input: Option<&[T]>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let input = input.map(bytemuck::cast_slice);
        if let Some(output) = T::writable_bytes(output) {
            return self.collective_bytes(operation, T::TYPE, input, output);
        }
        // A peer could send a byte that is no `bool`.
        let mut staged = Vec::from(Payload::try_copy_from_slice(bytemuck::cast_slice(output))?);
        self.collective_bytes(operation, T::TYPE, input, &mut staged).map(|()| T::overwrite(output, &staged))
    }

    /// [`Group::collective_bytes`].
    pub fn collective_bytes(
        self,
        operation: &Operation,
        element: ElementType,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let executor = self.group.executor(operation, element, input, output)?;
        if executor.is_small() {
            return self.dash_vector(&mut Vector::new(executor, None), output);
        }
        scope(|scope| {
            let memory = (Payload::lent(scope.lend(input.unwrap_or_default())), Buffer::lent(scope.lend_mut(output)));
            self.run_vector(Some(Vector::new(executor, Some(memory)).into()), 0).map(drop)
        })
    }

    /// [`run_vector`](Timed::run_vector) for a small one, which need not be posted if the others are as quick.
    #[inline]
    fn dash_vector(self, vector: &mut Vector, output: &mut [u8]) -> Result<(), Error> {
        let (shared, context) = (&self.group.shared, self.group.shared.view.context());
        let mut shortcut = Shortcut::default();
        let dashed = shared.handover.dash(
            (vector, self.limit.allows_a_dash()),
            |engine, vector| {
                let taking = engine.collectives.cut_vector(&mut engine.job, context, &mut shortcut, vector);
                engine.turn(taking)
            },
            |engine, vector| {
                let vector = Box::new(vector.clone());
                engine.collectives.post_vector(&engine.job, context, vector, self.limit.patience())
            },
        );
        if let Err(posted) = dashed {
            *vector = *self.run_vector(None, posted.map_err(|refusal| shared.view.localize(refusal.0))?)?;
        }
        vector.result().map(|executor| executor.finish(output))
    }

    /// Waits for a vector that is `unposted`, or else has been posted as `number`. Gives it back if it has succeeded. The
    /// engine has let go of its memory in any case.
    #[inline]
    fn run_vector(self, mut unposted: Option<Box<Vector>>, mut number: u64) -> Result<Box<Vector>, Error> {
        let (shared, context) = (&self.group.shared, self.group.shared.view.context());

        // Posted and waited for under one lock: between two, it would look like work left to the standby thread.
        let waited = shared.block(self.limit, Subject::Collective(context, u64::MAX), |engine| {
            if let Some(vector) = unposted.take() {
                match engine.collectives.post_vector(&engine.job, context, vector, self.limit.patience()) {
                    Ok(posted) => number = posted,
                    Err((error, _)) => return Some(Err(error)),
                }
                engine.flush();
            }
            engine.collectives.take(context, number)
        });
        let vector = match waited {
            Ok(outcome) => outcome?.into_vector()?,
            // It may have ended since.
            Err(timeout) => {
                shared.recall_vector(number).ok().filter(|vector| vector.result().is_ok()).ok_or(timeout)?
            }
        };
        vector.result().map_err(|error| shared.view.localize(error))?;
        Ok(vector)
    }
}
