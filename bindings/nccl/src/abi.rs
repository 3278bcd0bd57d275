//! Versions 10, 11 and 12 of NCCL's interface for network plugins.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;

use crate::calls::{self, Handle, Status};
use crate::devices::Device;
use crate::log::Logger;
use crate::net::{MAX_MESSAGE_BYTES, MAX_RECEIVES};

/// What the versions have in common of a device's properties. One can be made of `FUSED` others.
#[repr(C)]
struct Properties<const FUSED: usize, Later> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    pointer_kinds: c_int,
    is_registration_global: c_int,
    forces_flush: c_int,
    speed_mbps: c_int,
    port: c_int,
    latency_us: f32,
    max_comms: c_int,
    max_receives: c_int,
    offload_kind: c_int,
    offload_version: c_int,
    fused_count: c_int,
    fused: [c_int; FUSED],
    max_p2p_bytes: usize,
    max_collective_bytes: usize,
    later: Later,
}

/// How many requests can be posted as one.
type Since11 = c_int;

/// The same, and the numbers of its rail and its plane.
#[repr(C)]
struct Since12(Since11, i16, i16);

/// # Safety
/// `out` is null or has room for the properties of that version.
unsafe fn describe<const FUSED: usize, Later>(
    index: c_int,
    out: *mut Properties<FUSED, Later>,
    later: Later,
) -> Status {
    let properties = |device: &'static Device| Properties {
        name: device.label.as_ptr(),
        pci_path: device.pci_path.as_ref().map_or(null(), |path| path.as_ptr()),
        guid: index as u64,
        pointer_kinds: calls::HOST_MEMORY,
        is_registration_global: 0,
        forces_flush: 0,
        speed_mbps: device.speed_mbps,
        port: device.port,
        latency_us: 0.0,
        max_comms: 65_536,
        max_receives: MAX_RECEIVES as c_int,
        offload_kind: 0,
        offload_version: 0,
        fused_count: 1,
        fused: std::array::from_fn(|at| if at == 0 { index } else { 0 }),
        max_p2p_bytes: MAX_MESSAGE_BYTES,
        max_collective_bytes: MAX_MESSAGE_BYTES,
        later,
    };
    // SAFETY: the caller's promise.
    unsafe { calls::answer(out, |net| net.device(index).map(properties)) }
}

unsafe extern "C" fn properties_10(index: c_int, out: *mut Properties<4, ()>) -> Status {
    // SAFETY: NCCL passes the properties of this version.
    unsafe { describe(index, out, ()) }
}

unsafe extern "C" fn properties_11(index: c_int, out: *mut Properties<4, Since11>) -> Status {
    // SAFETY: as above.
    unsafe { describe(index, out, 1) }
}

unsafe extern "C" fn properties_12(index: c_int, out: *mut Properties<8, Since12>) -> Status {
    // SAFETY: as above.
    unsafe { describe(index, out, Since12(1, -1, -1)) }
}

extern "C" fn init_10(logger: Option<Logger>, _profiler: *const c_void) -> Status {
    calls::init(logger)
}

unsafe extern "C" fn init_11(
    context: *mut Handle,
    _id: u64,
    _config: *const c_void,
    logger: Option<Logger>,
    _profiler: *const c_void,
) -> Status {
    // SAFETY: NCCL passes a place for the context. All share one endpoint, so any value will do.
    unsafe { context.as_mut() }.into_iter().for_each(|context| *context = 1);
    calls::init(logger)
}

unsafe extern "C" fn listen_11(_context: Handle, device: c_int, address: *mut u8, out: *mut Handle) -> Status {
    // SAFETY: the arguments are NCCL's.
    unsafe { calls::listen(device, address, out) }
}

unsafe extern "C" fn connect_10(
    _device: c_int,
    _config: *const c_void,
    address: *const u8,
    out: *mut Handle,
    _offload: *mut c_void,
) -> Status {
    // SAFETY: as above.
    unsafe { calls::connect(address, out) }
}

unsafe extern "C" fn connect_11(
    _context: Handle,
    _device: c_int,
    address: *const u8,
    out: *mut Handle,
    _offload: *mut c_void,
) -> Status {
    // SAFETY: as above.
    unsafe { calls::connect(address, out) }
}

extern "C" fn set_attributes(_context: Handle, _attributes: *const c_void) -> Status {
    calls::SUCCESS
}

/// An entry of a table. NCCL knows its type, and does not call one that is null.
#[repr(transparent)]
struct Entry(*const c_void);

// SAFETY: it points to code, or to a constant.
unsafe impl Sync for Entry {}

macro_rules! table {
    ($init:ident, $properties:ident, $listen:path, $connect:ident $(, $later:path)*) => {
        table![@
            c"wireup".as_ptr(),
            $init,
            calls::devices,
            $properties,
            $listen,
            $connect,
            calls::accept,
            calls::register,
            null::<c_void>(), // registering a dma-buf
            calls::deregister,
            calls::send,
            calls::receive,
            calls::flush,
            calls::test,
            calls::close, // a comm that sends
            calls::close, // one that receives
            calls::close_listener,
            null::<c_void>(), // two calls for offloading to the GPU
            null::<c_void>(),
            null::<c_void>() // fusing devices
            $(, $later)*
        ]
    };
    (@ $($entry:expr),*) => { [$(Entry($entry as *const c_void)),*] };
}

#[unsafe(export_name = "ncclNetPlugin_v10")]
static VERSION_10: [Entry; 20] = table!(init_10, properties_10, calls::listen, connect_10);

#[unsafe(export_name = "ncclNetPlugin_v11")]
static VERSION_11: [Entry; 22] = table!(init_11, properties_11, listen_11, connect_11, calls::finalize, set_attributes);

#[unsafe(export_name = "ncclNetPlugin_v12")]
static VERSION_12: [Entry; 22] = table!(init_11, properties_12, listen_11, connect_11, calls::finalize, set_attributes);
