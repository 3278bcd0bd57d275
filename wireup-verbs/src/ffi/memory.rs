//! Registered memory: slots for packets, and the two ends of an RDMA write.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ibverbs_sys::{self as sys, ibv_access_flags as access};
use wireup_core::{Buffer, Payload};

use super::completion::Invalidated;
use super::{Device, calls, check, created, provided};
use crate::locked::Charge;

/// The size of a slot, and so of the largest packet.
pub(crate) const SLOT_BYTES: usize = wireup_core::transport::MIN_PACKET_BYTES;

/// A registration. Whoever holds one also holds its memory, and drops that last.
pub(super) struct Region {
    /// Null once it is deregistered.
    pub(super) raw: *mut sys::ibv_mr,
    pub(super) local_key: u32,
    device: Arc<Device>,
    _charge: Charge,
}

// SAFETY: libibverbs is thread-safe, and the pointer changes only through `&mut`.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    fn new(device: &Arc<Device>, start: *const u8, len: usize, rights: access, charge: Charge) -> io::Result<Region> {
        // libibverbs drops this flag where the kernel does not know it, and a driver where its device does not.
        let rights = if device.relaxes_ordering { rights | access::IBV_ACCESS_RELAXED_ORDERING } else { rights };
        let (start, address) = (start.cast_mut().cast(), start.addr() as u64);
        // SAFETY: the kernel checks the range and pins its pages. Nothing is read or written until a key is used.
        unsafe {
            let raw = created(calls::ibv_reg_mr_iova2(device.domain, start, len, address, rights.0))?;
            Ok(Region { raw: raw.as_ptr(), local_key: raw.as_ref().lkey, device: device.clone(), _charge: charge })
        }
    }

    /// True if the device can no longer reach this process's memory through the region.
    fn deregister(&mut self) -> bool {
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: the pointer was live, and has been forgotten.
        raw.is_null() || self.device.is_inherited() || check(unsafe { calls::ibv_dereg_mr(raw) }).is_ok()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.deregister();
    }
}

/// Room for one packet in memory that no peer has a key to.
pub(crate) struct Slot {
    pub(super) region: Arc<Region>,
    pub(crate) bytes: BytesMut,
}

impl Slot {
    /// Registers `count` slots together. The registration ends with the last of them.
    pub(crate) fn register(device: &Arc<Device>, count: usize, charge: Charge) -> io::Result<Vec<Slot>> {
        let mut memory = BytesMut::zeroed(count * SLOT_BYTES);
        let rights = access::IBV_ACCESS_LOCAL_WRITE;
        let region = Arc::new(Region::new(device, memory.as_ptr(), memory.len(), rights, charge)?);
        Ok((0..count).map(|_| Slot { region: region.clone(), bytes: memory.split_to(SLOT_BYTES) }).collect())
    }
}

/// The registrations of memory that the application has, one for each port. No peer has a key to it.
pub(crate) struct Allocation {
    regions: Vec<Arc<Region>>,
    addresses: Range<usize>,
    /// The caller's own memory, or else one byte past the end. While it is held the memory is neither freed nor moved, so an address identifies it.
    anchor: Bytes,
}

impl Allocation {
    pub(crate) fn new(devices: Vec<(&Arc<Device>, Charge)>, len: usize) -> io::Result<(Allocation, Buffer)> {
        let mut memory = BytesMut::from(Buffer::try_zeroed(len + 1).map_err(io::Error::other)?);
        let anchor = memory.split_off(len).freeze();
        Ok((Allocation::of(devices, &memory, anchor)?, memory.into()))
    }

    /// Registers `memory`, which `anchor` keeps in place.
    pub(crate) fn of(devices: Vec<(&Arc<Device>, Charge)>, memory: &[u8], anchor: Bytes) -> io::Result<Allocation> {
        let (start, len) = (memory.as_ptr(), memory.len());
        let register = |(device, charge): (&Arc<Device>, Charge)| {
            let windows = if device.has_windows { access::IBV_ACCESS_MW_BIND } else { access(0) };
            Region::new(device, start, len, access::IBV_ACCESS_LOCAL_WRITE | windows, charge).map(Arc::new)
        };
        let regions = devices.into_iter().map(register).collect::<io::Result<_>>()?;
        Ok(Allocation { regions, addresses: start.addr()..start.addr() + len, anchor })
    }

    pub(crate) fn start(&self) -> usize {
        self.addresses.start
    }

    /// Whether the application has dropped every piece.
    pub(crate) fn is_unused(&self) -> bool {
        self.anchor.is_unique()
    }

    pub(crate) fn contains(&self, bytes: &[u8]) -> bool {
        let start = bytes.as_ptr().addr();
        self.addresses.start <= start && start + bytes.len() <= self.addresses.end
    }

    /// False if `port` has been opened anew since this was registered.
    pub(crate) fn is_registered(&self, port: usize, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.regions[port].device, device)
    }

    /// The device checks that the payload lies within the allocation.
    pub(crate) fn source(&self, port: usize, payload: &Payload) -> Source {
        Source { region: self.regions[port].clone(), payload: payload.clone() }
    }
}

/// A payload that the device can read. No peer has a key to it.
pub(crate) struct Source {
    pub(super) region: Arc<Region>,
    pub(super) payload: Payload,
}

impl Source {
    pub(crate) fn register(device: &Arc<Device>, payload: &Payload, charge: Charge) -> io::Result<Source> {
        let region = Region::new(device, payload.as_ptr(), payload.len(), access(0), charge)?;
        Ok(Source { region: Arc::new(region), payload: payload.clone() })
    }
}

/// A memory window of type 2: a key that one queue pair can bind to a range, and its peer give up, with no system call.
pub(crate) struct Window {
    /// Null once it is deallocated.
    pub(super) raw: *mut sys::ibv_mw,
    pub(super) key: u32,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the window has one owner.
unsafe impl Send for Window {}

impl Window {
    pub(crate) fn new(device: &Arc<Device>) -> io::Result<Window> {
        let allocate = provided(device.operations().alloc_mw)?;
        // SAFETY: the domain is live, and the window keeps it so.
        unsafe {
            let raw = created(allocate(device.domain, sys::IBV_MW_TYPE_2))?;
            Ok(Window { raw: raw.as_ptr(), key: raw.as_ref().rkey, device: device.clone() })
        }
    }

    /// True if the device can no longer reach this process's memory through the window.
    fn deallocate(&mut self) -> bool {
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: the pointer was live, and has been forgotten.
        let free = |free: unsafe extern "C" fn(_) -> _| check(unsafe { free(raw) });
        raw.is_null()
            || self.device.is_inherited()
            || provided(self.device.operations().dealloc_mw).and_then(free).is_ok()
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.deallocate();
    }
}

/// A buffer that a peer may write to: exactly those bytes, and only until it is closed. A window is tied to one queue
/// pair; a region is open to any link of the device that knows its key and address.
pub(crate) struct Target {
    pub(super) opening: Option<Opening>,
    pub(super) buffer: Buffer,
}

pub(super) enum Opening {
    Region { region: Region, key: u32 },
    Window { window: Window, region: Arc<Region> },
}

impl Target {
    /// Takes the buffer, if it can be registered.
    pub(crate) fn register(device: &Arc<Device>, buffer: &mut Buffer, charge: Charge) -> io::Result<Target> {
        let rights = access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_REMOTE_WRITE;
        let region = Region::new(device, buffer.as_mut_ptr(), buffer.len(), rights, charge)?;
        // SAFETY: the region has just been made.
        let key = unsafe { (*region.raw).rkey };
        Ok(Target { opening: Some(Opening::Region { region, key }), buffer: std::mem::take(buffer) })
    }

    /// Takes a buffer that lies within `allocation`. It opens when a queue pair binds it.
    pub(crate) fn through(mut window: Window, allocation: &Allocation, port: usize, buffer: &mut Buffer) -> Target {
        // The low byte is the owner's to choose. Changing it keeps the last transfer's key from working again.
        window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
        let opening = Opening::Window { window, region: allocation.regions[port].clone() };
        Target { opening: Some(opening), buffer: std::mem::take(buffer) }
    }

    pub(crate) fn address(&self) -> u64 {
        self.buffer.as_ptr().addr() as u64
    }

    pub(crate) fn key(&self) -> u32 {
        match &self.opening {
            Some(Opening::Region { key, .. } | Opening::Window { window: Window { key, .. }, .. }) => *key,
            None => 0,
        }
    }

    pub(crate) fn is_window(&self) -> bool {
        matches!(self.opening, Some(Opening::Window { .. }))
    }

    /// Gives back the buffer, and the window if the peer has given it up, so that it can be bound again.
    /// `Err` means that the device would not let go, and the buffer has been leaked.
    pub(crate) fn close(mut self, invalidated: Option<Invalidated>) -> Result<(Buffer, Option<Window>), ()> {
        let given_up = invalidated.is_some_and(|key| key.0 == self.key());
        let window = match self.opening.take_if(|opening| given_up && matches!(opening, Opening::Window { .. })) {
            Some(Opening::Window { window, .. }) => Some(window),
            _ => None,
        };
        self.revoke().then(|| (std::mem::take(&mut self.buffer), window)).ok_or(())
    }

    fn revoke(&mut self) -> bool {
        let revoked = match self.opening.take() {
            Some(Opening::Region { mut region, .. }) => region.deregister(),
            Some(Opening::Window { mut window, region: _outlives_the_window }) => window.deallocate(),
            None => true,
        };
        if !revoked {
            std::mem::forget(std::mem::take(&mut self.buffer));
        }
        revoked
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.revoke();
    }
}
