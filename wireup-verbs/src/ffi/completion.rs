//! Completion queues, and the channel on which to sleep until one has an entry.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ibverbs_sys as sys;

use super::{Device, calls, check, created, provided, set_nonblocking};

/// How many completions one call takes from the device.
const BATCH: usize = 32;

pub(crate) struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the pointer never changes.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    pub(crate) fn new(device: &Arc<Device>) -> io::Result<Arc<Channel>> {
        // SAFETY: the context is live, and the channel keeps it so.
        let raw = created(unsafe { calls::ibv_create_comp_channel(device.context.as_ptr()) })?;
        let channel = Channel { raw, device: device.clone() };
        set_nonblocking(channel.descriptor())?;
        Ok(Arc::new(channel))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        // SAFETY: the channel lives as long as `self`.
        unsafe { (*self.raw.as_ptr()).fd }
    }

    /// The index of the next queue whose arming has fired.
    pub(crate) fn next_fired(&self) -> Option<usize> {
        let (mut queue, mut index) = (null_mut(), null_mut());
        // SAFETY: the queue that an event names cannot be destroyed until the event is acknowledged.
        unsafe {
            check(calls::ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut index)).ok()?;
            calls::ibv_ack_cq_events(queue, 1);
        }
        Some(index.addr())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: every queue on the channel holds an `Arc` of it, so none is left.
            unsafe { calls::ibv_destroy_comp_channel(self.raw.as_ptr()) };
        }
    }
}

pub(crate) struct CompletionQueue {
    pub(super) raw: NonNull<sys::ibv_cq>,
    channel: Arc<Channel>,
}

// SAFETY: libibverbs is thread-safe, and the pointer never changes.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// `index` is what [`Channel::next_fired`] will call this queue.
    pub(crate) fn new(channel: &Arc<Channel>, entries: usize, index: usize) -> io::Result<Arc<CompletionQueue>> {
        let entries = entries.try_into().map_err(io::Error::other)?;
        let (context, index) = (channel.device.context.as_ptr(), std::ptr::without_provenance_mut(index));
        // SAFETY: context and channel are live, and the queue keeps them so. `index` is never dereferenced.
        let raw = created(unsafe { calls::ibv_create_cq(context, entries, index, channel.raw.as_ptr(), 0) })?;
        Ok(Arc::new(CompletionQueue { raw, channel: channel.clone() }))
    }

    pub(super) fn device(&self) -> &Device {
        &self.channel.device
    }

    /// Asks for one event on the channel when the next completion is added.
    pub(crate) fn arm(&self) -> io::Result<()> {
        let notify = provided(self.device().operations().req_notify_cq)?;
        // SAFETY: the queue is live.
        check(unsafe { notify(self.raw.as_ptr(), 0) })
    }

    /// Appends a batch of completions. True if that has emptied the queue.
    pub(crate) fn poll(&self, into: &mut Vec<Completion>) -> io::Result<bool> {
        let poll = provided(self.device().operations().poll_cq)?;
        into.reserve(BATCH);
        // SAFETY: there is room for a batch, and a `Completion` is an `ibv_wc`. A provider leaves some fields of an
        // entry unwritten; the accessors read only those that its status and flags say are set.
        unsafe {
            let count = poll(self.raw.as_ptr(), BATCH as libc::c_int, into.as_mut_ptr().add(into.len()).cast());
            let count = usize::try_from(count).map_err(|_| io::Error::other("polling a completion queue failed"))?;
            into.set_len(into.len() + count);
            Ok(count < BATCH)
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.device().is_inherited() {
            // SAFETY: every queue pair on the queue holds an `Arc` of it, and events are acknowledged as they are read.
            unsafe { calls::ibv_destroy_cq(self.raw.as_ptr()) };
        }
    }
}

/// The end of a work request. It cannot be copied, so it is proof that the device has let go of that request's memory.
#[repr(transparent)]
pub(crate) struct Completion(std::mem::MaybeUninit<Entry>);

/// The layout of `ibv_wc`, whose binding can only be read through a reference to a fully written one.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    id: u64,
    status: u32,
    opcode: u32,
    vendor_error: u32,
    len: u32,
    immediate_or_key: u32,
    queue_pairs: [u32; 2],
    flags: u32,
    addressing: [u16; 4],
}

const _: () = assert!(size_of::<Entry>() == size_of::<sys::ibv_wc>());
const _: () = assert!(std::mem::offset_of!(Entry, flags) == std::mem::offset_of!(sys::ibv_wc, wc_flags));
const _: () = assert!(std::mem::offset_of!(Entry, immediate_or_key) == std::mem::offset_of!(sys::ibv_wc, imm_data));

/// A work request's id is its link, a bit that marks a receive, and 16 bits of its place in its queue.
pub(super) fn request_id(link: u64, receive: bool, sequence: u16) -> u64 {
    link << 17 | u64::from(receive) << 16 | u64::from(sequence)
}

/// Why a work request failed.
pub(crate) struct Fault {
    /// The peer acknowledged nothing, however often it was resent.
    pub(crate) unanswered: bool,
    pub(crate) window_refused: bool,
    pub(crate) text: String,
}

impl Completion {
    fn id(&self) -> u64 {
        // SAFETY: every entry has its id set.
        unsafe { (*self.0.as_ptr()).id }
    }

    pub(crate) fn link(&self) -> u64 {
        self.id() >> 17
    }

    pub(crate) fn is_receive(&self) -> bool {
        self.id() >> 16 & 1 == 1
    }

    pub(super) fn sequence(&self) -> u16 {
        self.id() as u16
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        // SAFETY: every entry has its status set, and a failed one its vendor error. The status's name is static.
        unsafe {
            let status = (*self.0.as_ptr()).status;
            (status != sys::ibv_wc_status::IBV_WC_SUCCESS).then(|| Fault {
                unanswered: status == sys::ibv_wc_status::IBV_WC_RETRY_EXC_ERR,
                window_refused: status == sys::ibv_wc_status::IBV_WC_MW_BIND_ERR,
                text: format!(
                    "{}, status {status}, vendor error {:#x}",
                    CStr::from_ptr(calls::ibv_wc_status_str(status)).to_string_lossy(),
                    (*self.0.as_ptr()).vendor_error
                ),
            })
        }
    }

    /// What a receive brought, unless it failed.
    pub(super) fn arrival(&self) -> Option<Arrival> {
        let entry = self.0.as_ptr();
        // SAFETY: a receive that succeeded has its opcode, length and flags set, and the flags say if there is more.
        unsafe {
            if !self.is_receive() || (*entry).status != sys::ibv_wc_status::IBV_WC_SUCCESS {
                return None;
            }
            let extra = |flag: sys::ibv_wc_flags| ((*entry).flags & flag.0 != 0).then(|| (*entry).immediate_or_key);
            let immediate = extra(sys::ibv_wc_flags::IBV_WC_WITH_IMM).map(u32::from_be);
            // Soft-RoCE passes on the kernel's bit for an invalidation, which here would mean a checksum of a datagram.
            let invalidation = sys::ibv_wc_flags::IBV_WC_WITH_INV | sys::ibv_wc_flags::IBV_WC_IP_CSUM_OK;
            Some(Arrival {
                len: (*entry).len as usize,
                written: (*entry).opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM,
                immediate,
                invalidated: extra(invalidation).filter(|_| immediate.is_none()).map(Invalidated),
            })
        }
    }
}

pub(crate) struct Arrival {
    pub(crate) len: usize,
    /// The bytes were written to a target, and are not in the receive's slot.
    pub(crate) written: bool,
    pub(crate) immediate: Option<u32>,
    pub(crate) invalidated: Option<Invalidated>,
}

/// Proof that the device no longer honours a key.
pub(crate) struct Invalidated(pub(super) u32);
