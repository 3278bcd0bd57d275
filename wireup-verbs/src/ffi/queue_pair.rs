//! A reliable-connected queue pair, which owns the memory of every request posted to it.

use std::collections::VecDeque;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{
    self as sys, ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_qp_state as state, ibv_send_flags as flags,
    ibv_wr_opcode as opcode,
};

use super::completion::request_id;
use super::memory::Opening;
use super::{Arrival, Completion, CompletionQueue, Slot, Source, Target, calls, check, created, provided};
use crate::choice::Path;
use crate::service::{self, RETRIES, Service};

/// The most requests in a send queue.
pub(crate) const SEND_DEPTH: usize = 64;
/// The most requests in a receive queue.
pub(crate) const RECEIVE_DEPTH: usize = 32;
/// Requests that hold no memory ask for a completion only this often, to make room in the send queue. The first does.
const SIGNAL_EVERY: u16 = 16;
/// Devices do not say how much they can send inline, so these are tried in turn. The first fills a 256-byte request.
const INLINE_BYTES: [usize; 3] = [220, 48, 0];
/// Credits see to it that a receive is posted, so these few only cover a device that is slow to find it. With 7, which
/// means for ever, a peer that miscounts would stall the link and not end it.
const RECEIVER_NOT_READY_RETRIES: u8 = 6;
/// What a message carries if only its header counts. Broadcom's devices fail a request that has no room for an element,
/// and their provider leaves none in an empty one.
const PADDING: &[u8] = &[0];

/// What the device may read until a request has completed.
enum Held {
    Slot(Slot),
    Source(Source),
}

pub(crate) struct QueuePair {
    /// Null once it is destroyed, which only `destroy` and `drop` do.
    raw: *mut sys::ibv_qp,
    queue: Arc<CompletionQueue>,
    link: u64,
    port: u8,
    key_index: u16,
    inline_bytes: usize,
    receives: VecDeque<Slot>,
    held: VecDeque<(u16, Held)>,
    /// Counts of send requests, which wrap.
    posted: u16,
    completed: u16,
    writing_bytes: usize,
}

// SAFETY: libibverbs is thread-safe, and the queue pair has one owner.
unsafe impl Send for QueuePair {}

fn element(bytes: &[u8], lkey: u32) -> sys::ibv_sge {
    sys::ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey }
}

/// A device that sends nothing inline is not asked to, even for an empty message.
fn inline_flag(len: usize) -> u32 {
    if len > 0 { flags::IBV_SEND_INLINE.0 } else { 0 }
}

fn request(opcode: opcode::Type, immediate: u32) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
    request.__bindgen_anon_1.imm_data = immediate.to_be();
    request
}

impl QueuePair {
    /// A queue pair that can take receives. No other on `queue` may ever have had the same `link`.
    pub(crate) fn new(queue: &Arc<CompletionQueue>, port: u8, key_index: u16, link: u64) -> io::Result<QueuePair> {
        let device = queue.device();
        let create = |inline_bytes: usize| {
            let mut wanted = sys::ibv_qp_init_attr {
                qp_context: std::ptr::without_provenance_mut(link as usize),
                send_cq: queue.raw.as_ptr(),
                recv_cq: queue.raw.as_ptr(),
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: SEND_DEPTH as u32,
                    max_recv_wr: RECEIVE_DEPTH as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes as u32,
                },
                ..Default::default()
            };
            // SAFETY: domain and queue are live, and the queue pair keeps them so.
            let raw = created(unsafe { calls::ibv_create_qp(device.domain, &mut wanted) })?;
            let granted = wanted.cap.max_inline_data;
            io::Result::Ok((raw, service::inline_bytes((&device.name, device.vendor), inline_bytes, granted)))
        };
        let [most, fewer, none] = INLINE_BYTES;
        let (raw, inline_bytes) = create(most).or_else(|_| create(fewer)).or_else(|_| create(none))?;
        let mut pair = QueuePair {
            raw: raw.as_ptr(),
            queue: queue.clone(),
            link,
            port,
            key_index,
            inline_bytes,
            receives: VecDeque::new(),
            held: VecDeque::new(),
            posted: 0,
            completed: 0,
            writing_bytes: 0,
        };
        let qp_access_flags = access::IBV_ACCESS_REMOTE_WRITE.0;
        pair.modify(
            sys::ibv_qp_attr {
                qp_state: state::IBV_QPS_INIT,
                port_num: port,
                pkey_index: key_index,
                qp_access_flags,
                ..Default::default()
            },
            mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS,
        )?;
        Ok(pair)
    }

    fn modify(&mut self, mut attributes: sys::ibv_qp_attr, fields: mask) -> io::Result<()> {
        // SAFETY: the queue pair is live, and the attributes are plain values.
        check(unsafe {
            calls::ibv_modify_qp(self.raw, &mut attributes, (fields | mask::IBV_QP_STATE).0 as libc::c_int)
        })
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.raw).qp_num }
    }

    /// Makes the queue pair ready to receive, and then to send.
    pub(crate) fn connect(&mut self, path: &Path, key_index: u16, service: Service) -> io::Result<()> {
        let partition = if key_index == self.key_index { mask(0) } else { mask::IBV_QP_PKEY_INDEX };
        let mut address =
            sys::ibv_ah_attr { dlid: path.lid, sl: service.level, port_num: self.port, ..Default::default() };
        if let Some((gid, index)) = path.global {
            address.is_global = 1;
            address.grh.dgid.raw = gid.octets();
            address.grh.sgid_index = index;
            address.grh.hop_limit = 64;
            address.grh.traffic_class = service.traffic_class;
        }
        self.modify(
            sys::ibv_qp_attr {
                qp_state: state::IBV_QPS_RTR,
                ah_attr: address,
                pkey_index: key_index,
                path_mtu: path.mtu_bytes.ilog2() - 7,
                dest_qp_num: path.queue_pair,
                rq_psn: path.receive_psn,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 12,
                ..Default::default()
            },
            partition
                | mask::IBV_QP_AV
                | mask::IBV_QP_PATH_MTU
                | mask::IBV_QP_DEST_QPN
                | mask::IBV_QP_RQ_PSN
                | mask::IBV_QP_MAX_DEST_RD_ATOMIC
                | mask::IBV_QP_MIN_RNR_TIMER,
        )?;
        self.modify(
            sys::ibv_qp_attr {
                qp_state: state::IBV_QPS_RTS,
                timeout: service.ack_timeout,
                retry_cnt: RETRIES,
                rnr_retry: RECEIVER_NOT_READY_RETRIES,
                sq_psn: path.send_psn,
                max_rd_atomic: 1,
                ..Default::default()
            },
            mask::IBV_QP_TIMEOUT
                | mask::IBV_QP_RETRY_CNT
                | mask::IBV_QP_RNR_RETRY
                | mask::IBV_QP_SQ_PSN
                | mask::IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    pub(crate) fn post_receive(&mut self, mut slot: Slot) -> io::Result<()> {
        let post = provided(self.queue.device().operations().post_recv)?;
        let mut element = element(&slot.bytes, slot.region.local_key);
        element.addr = slot.bytes.as_mut_ptr().expose_provenance() as u64;
        let wr_id = request_id(self.link, true, 0);
        let mut request = sys::ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut element, num_sge: 1 };
        // SAFETY: the slot stays in `receives`, untouched, until its completion or the end of the queue pair.
        check(unsafe { post(self.raw, &mut request, &mut null_mut()) })?;
        self.receives.push_back(slot);
        Ok(())
    }

    /// Takes back the slot of a receive that has succeeded. Receives complete in the order that they were posted.
    pub(crate) fn received(&mut self, completion: Completion) -> Option<(Slot, Arrival)> {
        let arrival = completion.arrival().filter(|_| completion.link() == self.link)?;
        Some((self.receives.pop_front()?, arrival))
    }

    /// Releases what a send request and all before it held.
    pub(crate) fn sent(&mut self, completion: Completion, mut release: impl FnMut(Slot)) {
        if completion.link() != self.link || completion.is_receive() {
            return;
        }
        self.completed = completion.sequence();
        let (posted, outstanding) = (self.posted, self.posted.wrapping_sub(self.completed));
        while let Some((_, held)) = self.held.pop_front_if(|(number, _)| posted.wrapping_sub(*number) >= outstanding) {
            match held {
                Held::Slot(slot) => release(slot),
                Held::Source(source) => self.writing_bytes -= source.payload.len(),
            }
        }
    }

    /// How many more requests the send queue takes.
    pub(crate) fn room(&self) -> usize {
        SEND_DEPTH - usize::from(self.posted.wrapping_sub(self.completed))
    }

    /// The bytes of the writes that have not completed.
    pub(crate) fn writing_bytes(&self) -> usize {
        self.writing_bytes
    }

    pub(crate) fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    /// [`PADDING`], or nothing if that cannot be sent inline.
    pub(crate) fn padding(&self) -> &'static [u8] {
        &PADDING[..self.inline_bytes.min(PADDING.len())]
    }

    /// # Safety
    /// The memory of `element` is copied inline or is owned by `held`, and whatever else `request` points to is live.
    unsafe fn post(
        &mut self,
        mut request: sys::ibv_send_wr,
        mut element: sys::ibv_sge,
        held: Option<Held>,
    ) -> io::Result<()> {
        let post = provided(self.queue.device().operations().post_send)?;
        let number = self.posted.wrapping_add(1);
        request.wr_id = request_id(self.link, false, number);
        request.num_sge = (element.length > 0).into();
        request.sg_list = &mut element;
        if held.is_some() || number % SIGNAL_EVERY == 1 {
            request.send_flags |= flags::IBV_SEND_SIGNALED.0;
        }
        // SAFETY: by the caller's promise, and because `held` is kept until this request is known to be complete.
        let result = check(unsafe { post(self.raw, &mut request, &mut null_mut()) });
        // A provider can fail after it has queued the request, so the memory is held either way.
        self.posted = number;
        self.held.extend(held.map(|held| (number, held)));
        result
    }

    /// Sends at most [`inline_bytes`](QueuePair::inline_bytes), which need not be registered.
    pub(crate) fn send_inline(&mut self, immediate: u32, parts: &[&[u8]], signalled: bool) -> io::Result<()> {
        let mut bytes = [0; INLINE_BYTES[0]];
        let len = gather(parts, &mut bytes);
        let mut request = request(opcode::IBV_WR_SEND_WITH_IMM, immediate);
        request.send_flags = inline_flag(len) | if signalled { flags::IBV_SEND_SIGNALED.0 } else { 0 };
        // SAFETY: inline data is copied during the call.
        unsafe { self.post(request, element(&bytes[..len], 0), None) }
    }

    /// Sends at most a slot's worth, by way of `slot`.
    pub(crate) fn send_slot(&mut self, immediate: u32, parts: &[&[u8]], mut slot: Slot) -> io::Result<()> {
        let len = gather(parts, &mut slot.bytes);
        let element = element(&slot.bytes[..len], slot.region.local_key);
        // SAFETY: the slot owns the element's memory.
        unsafe { self.post(request(opcode::IBV_WR_SEND_WITH_IMM, immediate), element, Some(Held::Slot(slot))) }
    }

    /// Writes to the peer's memory. With an immediate, it also takes one of the peer's receives to say so.
    pub(crate) fn write(&mut self, source: Source, address: u64, key: u32, immediate: Option<u32>) -> io::Result<()> {
        let mut request = match immediate {
            Some(immediate) => request(opcode::IBV_WR_RDMA_WRITE_WITH_IMM, immediate),
            None => request(opcode::IBV_WR_RDMA_WRITE, 0),
        };
        request.wr.rdma.remote_addr = address;
        request.wr.rdma.rkey = key;
        self.writing_bytes += source.payload.len();
        let element = element(&source.payload, source.region.local_key);
        // SAFETY: the source owns the element's memory.
        unsafe { self.post(request, element, Some(Held::Source(source))) }
    }

    /// Sends a message that gives up one of the peer's windows, and says nothing else.
    pub(crate) fn invalidate(&mut self, key: u32) -> io::Result<()> {
        let (mut request, padding) = (request(opcode::IBV_WR_SEND_WITH_INV, 0), self.padding());
        request.__bindgen_anon_1.invalidate_rkey = key;
        request.send_flags = inline_flag(padding.len());
        // SAFETY: inline data is copied during the call.
        unsafe { self.post(request, element(padding, 0), None) }
    }

    /// Opens a target's window, if it has one, to this queue pair's peer. Later requests start after that is done.
    pub(crate) fn bind(&mut self, target: &Target) -> io::Result<()> {
        let Some(Opening::Window { window, region }) = &target.opening else { return Ok(()) };
        let mut request = request(opcode::IBV_WR_BIND_MW, 0);
        request.__bindgen_anon_2.bind_mw.mw = window.raw;
        request.__bindgen_anon_2.bind_mw.rkey = window.key;
        request.__bindgen_anon_2.bind_mw.bind_info = sys::ibv_mw_bind_info {
            mr: region.raw,
            addr: target.address(),
            length: target.buffer.len() as u64,
            mw_access_flags: access::IBV_ACCESS_REMOTE_WRITE.0,
        };
        // SAFETY: window and region are live during the call, and the target owns its buffer until the window is shut.
        // The key in the window's structure is its owner's to update, and the next bind names the window by it.
        unsafe { self.post(request, element(&[], 0), None).map(|()| (*window.raw).rkey = window.key) }
    }

    /// Stops all traffic. Outstanding requests complete as flushed.
    pub(crate) fn halt(&mut self) {
        if !self.queue.device().is_inherited() {
            // If this fails the device is gone, or destroying the queue pair will fail too and leak its memory.
            let _ = self.modify(sys::ibv_qp_attr { qp_state: state::IBV_QPS_ERR, ..Default::default() }, mask(0));
        }
    }

    /// Ends the queue pair, and gives back the slots that it held.
    pub(crate) fn destroy(mut self, mut release: impl FnMut(Slot)) {
        self.end();
        self.receives.drain(..).for_each(&mut release);
        for (_, held) in self.held.drain(..) {
            if let Held::Slot(slot) = held {
                release(slot);
            }
        }
    }

    fn end(&mut self) {
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: the pointer was live, and has been forgotten. Events are acknowledged as they are read.
        let destroy = || check(unsafe { calls::ibv_destroy_qp(raw) });
        if !raw.is_null() && !self.queue.device().is_inherited() && destroy().is_err() {
            std::mem::forget((std::mem::take(&mut self.receives), std::mem::take(&mut self.held), self.queue.clone()));
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.end();
    }
}

fn gather(parts: &[&[u8]], into: &mut [u8]) -> usize {
    parts.iter().fold(0, |len, part| {
        into[len..len + part.len()].copy_from_slice(part);
        len + part.len()
    })
}
