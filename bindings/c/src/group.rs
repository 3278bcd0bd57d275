//! Joining a job, its messages, its sub-groups, and leaving it.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use wireup_group::{Buffer, Group, Payload, Rank, Tag};

use crate::options::{group_builder, wireup_options_t};
use crate::pointers::{boxed, give, handle, lend, list, list_mut, offer, span, take, text};
use crate::request::{Posted, wireup_envelope_t, wireup_request_t};
use crate::status::guard;

/// In a receive: whichever rank has a message. In a split: no colour. As a result: no rank.
pub const WIREUP_ANY: u32 = 0xffff_ffff;

/// The ranks of a job, or some of them.
pub struct wireup_group_t(pub(crate) Group);

pub(crate) fn adopt(group: Group) -> *mut wireup_group_t {
    boxed(wireup_group_t(group))
}

fn source(from: u32) -> Option<Rank> {
    (from != WIREUP_ANY).then_some(Rank(from))
}

/// Joins the job that the launcher, the WIREUP_ variables and `options` describe, and waits until every rank has.
/// `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_join(options: *const wireup_options_t, group: *mut *mut wireup_group_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(group, || group_builder(options)?.join().map(adopt)) })
}

/// This process's rank in the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_rank(group: *const wireup_group_t, rank: *mut u32) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(rank, || Ok(handle(group)?.0.rank().0)) })
}

/// How many ranks it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_size(group: *const wireup_group_t, size: *mut u32) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(size, || Ok(handle(group)?.0.size())) })
}

/// This rank's place among those of its host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_local_rank(group: *const wireup_group_t, rank: *mut u32) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(rank, || Ok(handle(group)?.0.local_rank())) })
}

/// The ranks of each colour become a group, in order of `key`. With the colour WIREUP_ANY, `part` becomes null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_split(
    group: *const wireup_group_t,
    colour: u32,
    key: i64,
    part: *mut *mut wireup_group_t,
) -> c_int {
    let colour = (colour != WIREUP_ANY).then_some(colour);
    // SAFETY: the header's terms.
    guard(|| unsafe { give(part, || Ok(handle(group)?.0.split(colour, key)?.map_or(null_mut(), adopt))) })
}

/// The group of `ranks`, in that order. Only those call it, and it waits for nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_subgroup(
    group: *const wireup_group_t,
    ranks: *const u32,
    count: usize,
    part: *mut *mut wireup_group_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let ranks: Vec<Rank> = list(ranks, count)?.iter().copied().map(Rank).collect();
        give(part, || handle(group)?.0.subgroup(&ranks).map(adopt))
    })
}

/// Moves a group that has the option "manual", for up to `timeout`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_progress(group: *const wireup_group_t, timeout: f64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { handle(group) }.and_then(|group| span(timeout).map(|timeout| group.0.progress(timeout))))
}

/// Fails the whole job, on every rank, with WIREUP_ABORTED and this reason. The group has still to be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_abort(group: *const wireup_group_t, reason: *const c_char) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { handle(group).and_then(|group| text(reason).map(|reason| group.0.abort(&reason))) })
}

/// Delivers what was sent, leaves, and frees the group, also if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_group_close(group: *mut wireup_group_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(group) }?.0.close())
}

/// Sends a message from the caller's memory. One over 32 KiB ends only once it has been received. If `request` is null it
/// blocks, and otherwise it is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_send(
    group: *const wireup_group_t,
    to: u32,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    request: *mut *mut wireup_request_t,
) -> c_int {
    // SAFETY: the header's terms. The memory of a request is lent until that has been recalled.
    guard(|| unsafe {
        let (group, to, tag) = (&handle(group)?.0, Rank(to), Tag(tag));
        match request.is_null() {
            true => group.send_slice(to, tag, list(data.cast::<u8>(), bytes)?),
            false => give(request, || {
                Ok(Posted::Send(group.post_send(to, tag, Payload::from_numbers(lend(data, bytes)?))).into())
            }),
        }
    })
}

/// Receives the next message with `tag` from a rank, or from WIREUP_ANY. If `request` is null it blocks, and fills in
/// `envelope`, which may be null. Otherwise it is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_recv(
    group: *const wireup_group_t,
    from: u32,
    tag: u64,
    data: *mut c_void,
    capacity: usize,
    envelope: *mut wireup_envelope_t,
    request: *mut *mut wireup_request_t,
) -> c_int {
    // SAFETY: as for a send.
    guard(|| unsafe {
        let (group, from, tag) = (&handle(group)?.0, source(from), Tag(tag));
        match request.is_null() {
            true => {
                group.recv_slice(from, tag, list_mut(data.cast::<u8>(), capacity)?).map(|it| offer(envelope, it.into()))
            }
            false => give(request, || {
                Ok(Posted::Receive(group.post_recv(from, tag, Buffer::from_owner(lend(data, capacity)?))).into())
            }),
        }
    })
}

/// Waits for a message with `tag`, and leaves it for a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_probe(
    group: *const wireup_group_t,
    from: u32,
    tag: u64,
    timeout: f64,
    envelope: *mut wireup_envelope_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        give(envelope, || Ok(handle(group)?.0.within(span(timeout)?).probe(source(from), Tag(tag))?.into()))
    })
}

/// Ends once every rank has entered it. If `request` is null it blocks, and otherwise it is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_barrier(group: *const wireup_group_t, request: *mut *mut wireup_request_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let group = &handle(group)?.0;
        if request.is_null() {
            group.barrier()
        } else {
            give(request, || Ok(Posted::Barrier(group.post_barrier()).into()))
        }
    })
}
