//! Remote agents, and the transfers to and from them.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use wireup_agent::{Blob, Block, Direction, Error, Prepared, Remote, RemoteRegion, Transfer};

use crate::agent::{WIREUP_READ, WIREUP_WRITE, wireup_agent_t, wireup_region_t};
use crate::pointers::{boxed, give, handle, list, span, take, usage};
use crate::status::guard;

/// A connection to another agent, with the regions that its blobs have named, numbered from 0.
pub struct wireup_remote_t(Remote, Mutex<Vec<RemoteRegion>>);

/// A list of blocks that can be posted any number of times.
pub struct wireup_prepared_t(Prepared);

/// A posted transfer.
pub struct wireup_transfer_t(Transfer);

/// One stretch of this agent's memory, and one of a remote agent's.
#[repr(C)]
pub struct wireup_block_t {
    pub local: *const wireup_region_t,
    pub local_offset: usize,
    /// The number of the remote's region.
    pub remote: usize,
    pub remote_offset: usize,
    pub bytes: usize,
}

impl wireup_remote_t {
    fn region(&self, number: usize) -> Result<RemoteRegion, Error> {
        let regions = self.1.lock().unwrap_or_else(PoisonError::into_inner);
        regions
            .get(number)
            .copied()
            .ok_or_else(|| usage(format!("the remote has {} regions, and none is number {number}", regions.len())))
    }
}

/// Begins to connect to the agent that exported `blob`, and waits for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_add_remote(
    agent: *const wireup_agent_t,
    blob: *const c_void,
    bytes: usize,
    remote: *mut *mut wireup_remote_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let blob = Blob::from_bytes(list(blob.cast(), bytes)?)?;
        give(remote, || Ok(boxed(wireup_remote_t(handle(agent)?.0.add_remote(&blob)?, blob.regions().to_vec().into()))))
    })
}

/// Adds the regions of a later blob of the same agent's. `first` gets the number of the first of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_remote_add_regions(
    remote: *const wireup_remote_t,
    blob: *const c_void,
    bytes: usize,
    first: *mut usize,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (blob, mut regions) = (
            Blob::from_bytes(list(blob.cast(), bytes)?)?,
            handle(remote)?.1.lock().unwrap_or_else(PoisonError::into_inner),
        );
        if blob.name() != handle(remote)?.0.name() {
            return Err(usage(format!("the blob is of another agent, \"{}\"", blob.name())));
        }
        give(first, || Ok(regions.len())).map(|()| regions.extend(blob.regions()))
    })
}

/// How many bytes one of its regions has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_remote_region_size(
    remote: *const wireup_remote_t,
    region: usize,
    bytes: *mut usize,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(bytes, || Ok(handle(remote)?.region(region)?.size())) })
}

/// Ends the connection, and frees the handle. Its transfers that have not ended fail with WIREUP_CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_remote_remove(remote: *mut wireup_remote_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(remote) }.map(|remote| remote.0.remove()))
}

/// Makes a list of blocks ready to post. An empty one only notifies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_remote_prepare(
    remote: *const wireup_remote_t,
    direction: c_int,
    blocks: *const wireup_block_t,
    count: usize,
    prepared: *mut *mut wireup_prepared_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let direction = match direction {
            WIREUP_READ => Direction::Read,
            WIREUP_WRITE => Direction::Write,
            _ => return Err(usage(format!("there is no direction {direction}"))),
        };
        let remote = handle(remote)?;
        let block = |it: &wireup_block_t| {
            Ok(Block::new(
                handle(it.local)?.0.at(it.local_offset),
                remote.region(it.remote)?.at(it.remote_offset),
                it.bytes,
            ))
        };
        let blocks = list(blocks, count)?.iter().map(block).collect::<Result<Vec<_>, Error>>()?;
        give(prepared, || Ok(boxed(wireup_prepared_t(remote.0.prepare(direction, blocks)?))))
    })
}

/// Starts the transfer. Unless `notification` is null, the remote agent gets it once the transfer has ended there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_prepared_post(
    prepared: *const wireup_prepared_t,
    notification: *const c_void,
    bytes: usize,
    transfer: *mut *mut wireup_transfer_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (prepared, bytes) = (&handle(prepared)?.0, list(notification.cast(), bytes)?);
        let post = || if notification.is_null() { prepared.post() } else { prepared.post_and_notify(bytes) };
        give(transfer, || Ok(boxed(wireup_transfer_t(post()?))))
    })
}

/// Frees it. Its transfers go on. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_prepared_free(prepared: *mut wireup_prepared_t) {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(prepared) }.map(drop).or(Ok(())));
}

/// Waits until every byte is in place. After WIREUP_TIMED_OUT it goes on, so a timeout of 0 tests it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_transfer_wait(transfer: *const wireup_transfer_t, timeout: f64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { handle(transfer) }?.0.wait_timeout(span(timeout)?))
}

/// Frees it. If it has not ended, it goes on. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_transfer_free(transfer: *mut wireup_transfer_t) {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(transfer) }.map(drop).or(Ok(())));
}
