//! Collectives on vectors: the posted forms, which take owners and give them back.

use bytemuck::Pod;
use wireup_collective::{Element, ElementType, Operation};
use wireup_core::{Buffer, Error, ErrorKind, Payload, Phase};

use super::Group;
use crate::request::operands::{Source, Target};
use crate::{Operands, Request};

fn bytes_of<T: Pod, O: AsMut<[T]>>(owner: &mut O) -> &mut [u8] {
    bytemuck::cast_slice_mut(owner.as_mut())
}

/// # Posted collectives on vectors
///
/// Up to 4,096 may be posted. They run and end in the order of their posts, and nothing is copied on the way in or out.
/// If a request is dropped, its collective goes on, and the memory is dropped once that has ended. After a failure,
/// [`recall`](Request::recall) gives the memory back.
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use wireup_group::{Operation, Reduction};
///
/// let average = Operation::allreduce(Reduction::Average);
/// let buckets = [1000, 50_000].map(|len| vec![group.rank().0 as f32; len]);
/// for mut request in buckets.map(|bucket| group.post_collective_in_place(&average, bucket)) {
///     assert!(request.wait()?.output.iter().all(|&mean| mean == 0.5));
/// }
/// # Ok(()) });
/// ```
impl Group {
    /// The posted form of [`collective`](Group::collective). Post `bool` as [bytes](Group::post_collective_bytes).
    pub fn post_collective<T, I, O>(&self, operation: &Operation, input: I, output: O) -> Request<Operands<I, O>>
    where
        T: Element + Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let input = Source(input, |input| bytemuck::cast_slice(input.as_ref()));
        self.post_lent(operation, Ok(T::TYPE), false, input, Target(output, bytes_of))
    }

    /// The posted form of [`collective_in_place`](Group::collective_in_place).
    pub fn post_collective_in_place<T, O>(&self, operation: &Operation, data: O) -> Request<Operands<(), O>>
    where
        T: Element + Pod,
        O: AsMut<[T]> + Send + 'static,
    {
        self.post_lent(operation, Ok(T::TYPE), true, Source((), |()| &[]), Target(data, bytes_of))
    }

    /// The posted form of [`collective_bytes`](Group::collective_bytes), on the bytes that `output` has in use. Neither
    /// it nor `input` may be vectored.
    pub fn post_collective_bytes(
        &self,
        operation: &Operation,
        element: ElementType,
        input: Option<Payload>,
        output: Buffer,
    ) -> Request<Operands> {
        let is_plain = output.total_len() == output.len() && input.iter().all(|input| input.total_len() == input.len());
        let vectored = || Error::new(ErrorKind::Usage, Phase::Collective, "a collective's memory cannot be vectored");
        let (element, is_in_place) = (is_plain.then_some(element).ok_or_else(vectored), input.is_none());
        let input = Source(input, |input| input.as_deref().unwrap_or_default());
        self.post_lent(operation, element, is_in_place, input, Target(output, |output| output))
    }

    fn post_lent<I: Send + 'static, O: Send + 'static>(
        &self,
        operation: &Operation,
        element: Result<ElementType, Error>,
        is_in_place: bool,
        input: Source<I>,
        output: Target<O>,
    ) -> Request<Operands<I, O>> {
        let (input, output) = (Payload::from_numbers(input), Buffer::from_owner(output));
        let apart = (!is_in_place).then_some(&input[..]);
        let executor = element.and_then(|element| self.executor(operation, element, apart, &output));
        Request::of_vector(&self.shared, executor, (input, output))
    }
}
