//! Generations, for a group that has the policy "recover".

use std::ffi::c_int;

use wireup_group::Rank;

use crate::group::{WIREUP_ANY, adopt, wireup_group_t};
use crate::pointers::{give, handle, list, span};
use crate::status::guard;

/// Whether every member says `ok`. All survivors get the same answer. Like the next two, it needs the option "policy" to
/// be "recover", and can be called again after a timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_agree(
    group: *const wireup_group_t,
    ok: bool,
    timeout: f64,
    answer: *mut bool,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(answer, || handle(group)?.0.within(span(timeout)?).agree(ok)) })
}

/// The next generation, without the members that are gone or that are in `without`. The old group has still to be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_shrink(
    group: *const wireup_group_t,
    without: *const u32,
    count: usize,
    timeout: f64,
    next: *mut *mut wireup_group_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let without: Vec<Rank> = list(without, count)?.iter().copied().map(Rank).collect();
        give(next, || handle(group)?.0.within(span(timeout)?).shrink_without(&without).map(adopt))
    })
}

/// Like wireup_group_shrink(), and admits those who are waiting. They get the highest ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_grow(
    group: *const wireup_group_t,
    timeout: f64,
    next: *mut *mut wireup_group_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(next, || handle(group)?.0.within(span(timeout)?).grow().map(adopt)) })
}

/// How many processes wait to be admitted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_waiting(group: *const wireup_group_t, count: *mut u32) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(count, || Ok(handle(group)?.0.waiting())) })
}

/// How many generations came before this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_generation(group: *const wireup_group_t, generation: *mut u64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(generation, || Ok(handle(group)?.0.generation())) })
}

/// The rank that a member had in the generation before, or WIREUP_ANY for a newcomer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_previous_rank(
    group: *const wireup_group_t,
    rank: u32,
    previous: *mut u32,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(previous, || Ok(handle(group)?.0.previous_rank(Rank(rank)).map_or(WIREUP_ANY, |it| it.0))) })
}
