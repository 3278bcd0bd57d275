//! The collectives on vectors.

use std::ffi::{c_int, c_void};

use wireup_group::{Buffer, ElementType, Error, Operation, Payload, Reduction};

use crate::group::wireup_group_t;
use crate::pointers::{handle, lend, list, usage};
use crate::request::{Posted, wireup_request_t};
use crate::status::guard;

/// The types of elements.
pub const WIREUP_F16: c_int = 1;
pub const WIREUP_BF16: c_int = 2;
pub const WIREUP_F32: c_int = 3;
pub const WIREUP_F64: c_int = 4;
pub const WIREUP_BOOL: c_int = 5;
pub const WIREUP_I8: c_int = 6;
pub const WIREUP_I16: c_int = 7;
pub const WIREUP_I32: c_int = 8;
pub const WIREUP_I64: c_int = 9;
pub const WIREUP_U8: c_int = 10;
pub const WIREUP_U16: c_int = 11;
pub const WIREUP_U32: c_int = 12;
pub const WIREUP_U64: c_int = 13;

/// The reductions.
pub const WIREUP_SUM: c_int = 1;
pub const WIREUP_PRODUCT: c_int = 2;
pub const WIREUP_MIN: c_int = 3;
pub const WIREUP_MAX: c_int = 4;
pub const WIREUP_AVERAGE: c_int = 5;
pub const WIREUP_AND: c_int = 6;
pub const WIREUP_OR: c_int = 7;
pub const WIREUP_XOR: c_int = 8;

const TYPES: [c_int; 13] = [
    WIREUP_F16,
    WIREUP_BF16,
    WIREUP_F32,
    WIREUP_F64,
    WIREUP_BOOL,
    WIREUP_I8,
    WIREUP_I16,
    WIREUP_I32,
    WIREUP_I64,
    WIREUP_U8,
    WIREUP_U16,
    WIREUP_U32,
    WIREUP_U64,
];
const REDUCTIONS: [c_int; 8] =
    [WIREUP_SUM, WIREUP_PRODUCT, WIREUP_MIN, WIREUP_MAX, WIREUP_AVERAGE, WIREUP_AND, WIREUP_OR, WIREUP_XOR];

/// The one of `all` whose place in `numbers` has `number`.
fn named<T: Copy>(number: c_int, numbers: &[c_int], all: &[T], what: &str) -> Result<T, Error> {
    let found = numbers.iter().zip(all).find(|entry| *entry.0 == number);
    found.map(|entry| *entry.1).ok_or_else(|| usage(format!("there is no {what} {number}")))
}

fn reduction_of(number: c_int) -> Result<Reduction, Error> {
    named(number, &REDUCTIONS, Reduction::ALL, "reduction")
}

/// What every collective is given. The counts are of elements.
struct Call {
    group: *const wireup_group_t,
    input: (*const c_void, usize),
    output: (*mut c_void, usize),
    element: c_int,
    request: *mut *mut wireup_request_t,
}

/// A list of counts that may be null, for a group of that size.
type Counts<'a> = &'a dyn Fn(*const usize) -> Result<Option<Vec<usize>>, Error>;

impl Call {
    unsafe fn run(self, operation: impl FnOnce(Counts<'_>) -> Result<Operation, Error>) -> c_int {
        let Call { group, input, output, element, request } = self;
        // SAFETY: the header's terms. The memory of a request is lent until that has been recalled.
        guard(|| unsafe {
            let (group, element) = (&handle(group)?.0, named(element, &TYPES, ElementType::ALL, "type")?);
            let counts = |counts: *const usize| {
                (!counts.is_null()).then(|| Ok(list(counts, group.size() as usize)?.to_vec())).transpose()
            };
            let (operation, is_in_place) = (operation(&counts)?, !input.0.is_null() && input.0 == output.0);
            let [input_bytes, output_bytes] = [input.1, output.1].map(|count| count.saturating_mul(element.bytes()));
            let mut target = lend(output.0, if is_in_place { input_bytes.max(output_bytes) } else { output_bytes })?;
            let source = (!is_in_place).then(|| lend(input.0, input_bytes)).transpose()?;
            let (from, to) = (input.0.addr(), output.0.addr());
            if !is_in_place && input_bytes.min(output_bytes) > 0 && from < to + output_bytes && to < from + input_bytes
            {
                return Err(usage("the input and the output overlap, and do not begin at the same place"));
            }
            match request.as_mut() {
                None => {
                    group.collective_bytes(&operation, element, source.as_ref().map(AsRef::as_ref), target.as_mut())
                }
                Some(request) => {
                    let (input, output) = (source.map(Payload::from_numbers), Buffer::from_owner(target));
                    *request = Posted::Vector(group.post_collective_bytes(&operation, element, input, output)).into();
                    Ok(())
                }
            }
        })
    }
}

/// Gives every rank the reduction of all inputs, element by element.
///
/// For every collective: if `request` is null it blocks, and otherwise it is posted. If `input` is `output` it works in
/// place. `counts` has the length of each rank's block, or is null for equal blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_allreduce(
    group: *const wireup_group_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: c_int,
    reduction: c_int,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, count), output: (output, count), element, request };
    // SAFETY: the header's terms.
    unsafe { call.run(|_| reduction_of(reduction).map(Operation::allreduce)) }
}

/// Gives `root` the reduction of all inputs. The other ranks' `output` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_reduce(
    group: *const wireup_group_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: c_int,
    reduction: c_int,
    root: u32,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call {
        group,
        input: (input, count),
        output: (output, if output.is_null() { 0 } else { count }),
        element,
        request,
    };
    // SAFETY: the header's terms.
    unsafe { call.run(|_| Ok(Operation::reduce(root, reduction_of(reduction)?))) }
}

/// Overwrites `data` on every rank with that of `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_broadcast(
    group: *const wireup_group_t,
    data: *mut c_void,
    count: usize,
    element: c_int,
    root: u32,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (data, count), output: (data, count), element, request };
    // SAFETY: the header's terms.
    unsafe { call.run(|_| Ok(Operation::broadcast(root))) }
}

/// Gives each rank its block of the reduction of all inputs. In place, that replaces its block of the input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_reduce_scatter(
    group: *const wireup_group_t,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
    element: c_int,
    reduction: c_int,
    counts: *const usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, input_count), output: (output, output_count), element, request };
    // SAFETY: the header's terms.
    unsafe {
        call.run(|read| {
            let reduction = reduction_of(reduction)?;
            Ok(read(counts)?
                .map_or(Operation::reduce_scatter(reduction), |it| Operation::reduce_scatter_uneven(reduction, &it)))
        })
    }
}

/// Gives every rank the inputs of all, as blocks. In place, a rank's input is its block of the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_allgather(
    group: *const wireup_group_t,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
    element: c_int,
    counts: *const usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, input_count), output: (output, output_count), element, request };
    // SAFETY: the header's terms.
    unsafe { call.run(|read| Ok(read(counts)?.map_or(Operation::allgather(), |it| Operation::allgather_uneven(&it)))) }
}

/// Gives `root` the inputs of all, as blocks. If any rank has `counts`, all must, though only the root's matter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_gather(
    group: *const wireup_group_t,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
    element: c_int,
    root: u32,
    counts: *const usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, input_count), output: (output, output_count), element, request };
    // SAFETY: the header's terms.
    unsafe {
        call.run(|read| Ok(read(counts)?.map_or(Operation::gather(root), |it| Operation::gather_uneven(root, &it))))
    }
}

/// Gives each rank its block of the input of `root`. `counts` is as for wireup_gather().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_scatter(
    group: *const wireup_group_t,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
    element: c_int,
    root: u32,
    counts: *const usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, input_count), output: (output, output_count), element, request };
    // SAFETY: the header's terms.
    unsafe {
        call.run(|read| Ok(read(counts)?.map_or(Operation::scatter(root), |it| Operation::scatter_uneven(root, &it))))
    }
}

/// Makes block j of rank i's input block i of rank j's output. Both lists of counts are null, or neither is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_alltoall(
    group: *const wireup_group_t,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
    element: c_int,
    send_counts: *const usize,
    receive_counts: *const usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    let call = Call { group, input: (input, input_count), output: (output, output_count), element, request };
    // SAFETY: the header's terms.
    unsafe {
        call.run(|read| match (read(send_counts)?, read(receive_counts)?) {
            (None, None) => Ok(Operation::alltoall()),
            (Some(sent), Some(received)) => Ok(Operation::alltoall_uneven(&sent, &received)),
            _ => Err(usage("one list of counts is null, and the other is not")),
        })
    }
}

#[test]
fn the_numbers_are_those_of_rust() {
    assert_eq!(ElementType::ALL.iter().map(|&it| it as c_int).collect::<Vec<_>>(), TYPES);
    assert_eq!(Reduction::ALL.iter().map(|&it| it as c_int).collect::<Vec<_>>(), REDUCTIONS);
}
