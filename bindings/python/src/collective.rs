//! From the arguments of a collective to an operation and its memory.

use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use wireup_group::{Buffer, ElementType, Group, Operands, Operation, Payload, Reduction, Request};

use crate::memory::{Array, Items};

/// What to do. Counts are in the arrays' items.
pub struct Call<'a> {
    pub name: &'a str,
    pub reduction: Option<&'a str>,
    pub root: u32,
    pub counts: Option<Vec<usize>>,
    pub receive_counts: Option<Vec<usize>>,
}

impl Call<'_> {
    /// A rank's array that the collective has no use for is not looked at.
    pub fn post(
        self,
        group: &Group,
        data: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Request<Operands>> {
        let is_root = self.root == group.rank().0;
        let (input, output) = match (self.name, out) {
            ("scatter", Some(out)) if !is_root => (None, Some(Array::writable(out)?)),
            ("reduce" | "gather", _) if !is_root => (Some(Array::of(data)?), None),
            ("broadcast", _) if is_root => (None, Some(Array::of(data)?)),
            ("allreduce" | "reduce" | "broadcast", None) => (None, Some(Array::writable(data)?)),
            (_, Some(out)) => (Some(Array::of(data)?), Some(Array::writable(out)?)),
            (name, None) => return Err(PyTypeError::new_err(format!("this rank's {name} needs an array for `out`"))),
        };
        let items = match (&input, &output) {
            (Some(input), Some(output)) if input.items != output.items => {
                let problem = format!("`data` holds {}, and `out` holds {}", input.items, output.items);
                return Err(PyTypeError::new_err(problem));
            }
            _ => input.as_ref().or(output.as_ref()).map_or(Items::Real(ElementType::U8), |array| array.items),
        };
        let operation = self.operation(items)?;
        let input = match (input, &output) {
            (Some(input), Some(output)) => self.apart(group, input, output.addresses())?,
            (input, _) => input.map(Array::into_payload),
        };
        let output = output.map_or_else(|| Ok(Buffer::default()), Array::into_buffer_or_copy)?;
        Ok(group.post_collective_bytes(&operation, items.elements().0, input, output))
    }

    /// wireup takes no input that overlaps the output. `None` if it lies where the form in place expects it.
    fn apart(&self, group: &Group, input: Array, output: Range<usize>) -> PyResult<Option<Payload>> {
        let at = input.addresses();
        if !input.overlaps(&output) {
            return Ok(Some(input.into_payload()));
        }
        let is_in_place = match self.name {
            "allreduce" => at == output,
            "allgather"
                if self.counts.is_none() && at.len().checked_mul(group.size() as usize) == Some(output.len()) =>
            {
                at.start == output.start + at.len() * group.rank().index()
            }
            _ => false,
        };
        if is_in_place { Ok(None) } else { input.copy().map(|copy| Some(copy.into())) }
    }

    fn operation(&self, items: Items) -> PyResult<Operation> {
        let scale = |counts: &Vec<usize>| counts.iter().map(|count| count.saturating_mul(items.elements().1)).collect();
        let counts: Option<Vec<usize>> = self.counts.as_ref().map(scale);
        let receive_counts: Option<Vec<usize>> = self.receive_counts.as_ref().map(scale);
        let (root, reduction) = (self.root, || reduction(self.reduction.unwrap_or_default(), items));
        Ok(match (self.name, &counts, &receive_counts) {
            ("allreduce", ..) => Operation::allreduce(reduction()?),
            ("reduce", ..) => Operation::reduce(root, reduction()?),
            ("reduce_scatter", None, _) => Operation::reduce_scatter(reduction()?),
            ("reduce_scatter", Some(counts), _) => Operation::reduce_scatter_uneven(reduction()?, counts),
            ("allgather", None, _) => Operation::allgather(),
            ("allgather", Some(counts), _) => Operation::allgather_uneven(counts),
            ("broadcast", ..) => Operation::broadcast(root),
            ("gather", None, _) => Operation::gather(root),
            ("gather", Some(counts), _) => Operation::gather_uneven(root, counts),
            ("scatter", None, _) => Operation::scatter(root),
            ("scatter", Some(counts), _) => Operation::scatter_uneven(root, counts),
            ("alltoall", None, None) => Operation::alltoall(),
            ("alltoall", Some(send), Some(receive)) => Operation::alltoall_uneven(send, receive),
            ("alltoall", ..) => {
                return Err(PyValueError::new_err("give both `send_counts` and `recv_counts`, or neither"));
            }
            (name, ..) => return Err(PyValueError::new_err(format!("there is no collective {name:?}"))),
        })
    }
}

fn reduction(name: &str, items: Items) -> PyResult<Reduction> {
    let reduction = match name {
        "sum" => Reduction::Sum,
        "product" => Reduction::Product,
        "min" => Reduction::Min,
        "max" => Reduction::Max,
        "average" => Reduction::Average,
        "and" => Reduction::And,
        "or" => Reduction::Or,
        "xor" => Reduction::Xor,
        _ => {
            let known = "sum, product, min, max, average, and, or, xor";
            return Err(PyValueError::new_err(format!("`op` is {name:?}, and must be one of: {known}")));
        }
    };
    match (items, reduction) {
        (Items::Real(_), _) | (Items::Complex(_), Reduction::Sum | Reduction::Average) => Ok(reduction),
        _ => Err(PyTypeError::new_err(format!("cannot reduce {items} by {name:?}"))),
    }
}
