//! The functions of libibverbs, which [`load`] finds at run time. Sending and polling need none: they go through the
//! provider's table of operations.

use std::ffi::{c_char, c_int, c_uint, c_void};

use ibverbs_sys as sys;

/// Has the compiler hold each signature against the bindings.
macro_rules! from_libibverbs {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        wireup_os::load_on_first_use! { "libibverbs.so.1": $(fn $name($($argument: $type),*) $(-> $result)?;)* }
        $(const _: unsafe extern "C" fn($($type),*) $(-> $result)? = sys::$name;)*
    };
}

from_libibverbs! {
    fn ibv_ack_async_event(event: *mut sys::ibv_async_event);
    fn ibv_ack_cq_events(cq: *mut sys::ibv_cq, nevents: c_uint);
    fn ibv_alloc_pd(context: *mut sys::ibv_context) -> *mut sys::ibv_pd;
    fn ibv_close_device(context: *mut sys::ibv_context) -> c_int;
    fn ibv_create_comp_channel(context: *mut sys::ibv_context) -> *mut sys::ibv_comp_channel;
    fn ibv_create_cq(context: *mut sys::ibv_context, cqe: c_int, cq_context: *mut c_void,
        channel: *mut sys::ibv_comp_channel, comp_vector: c_int) -> *mut sys::ibv_cq;
    fn ibv_create_qp(pd: *mut sys::ibv_pd, qp_init_attr: *mut sys::ibv_qp_init_attr) -> *mut sys::ibv_qp;
    fn ibv_dealloc_pd(pd: *mut sys::ibv_pd) -> c_int;
    fn ibv_dereg_mr(mr: *mut sys::ibv_mr) -> c_int;
    fn ibv_destroy_comp_channel(channel: *mut sys::ibv_comp_channel) -> c_int;
    fn ibv_destroy_cq(cq: *mut sys::ibv_cq) -> c_int;
    fn ibv_destroy_qp(qp: *mut sys::ibv_qp) -> c_int;
    fn ibv_free_device_list(list: *mut *mut sys::ibv_device);
    fn ibv_get_async_event(context: *mut sys::ibv_context, event: *mut sys::ibv_async_event) -> c_int;
    fn ibv_get_cq_event(channel: *mut sys::ibv_comp_channel, cq: *mut *mut sys::ibv_cq,
        cq_context: *mut *mut c_void) -> c_int;
    fn ibv_get_device_list(num_devices: *mut c_int) -> *mut *mut sys::ibv_device;
    fn ibv_get_device_name(device: *mut sys::ibv_device) -> *const c_char;
    fn ibv_modify_qp(qp: *mut sys::ibv_qp, attr: *mut sys::ibv_qp_attr, attr_mask: c_int) -> c_int;
    fn ibv_open_device(device: *mut sys::ibv_device) -> *mut sys::ibv_context;
    fn ibv_query_device(context: *mut sys::ibv_context, device_attr: *mut sys::ibv_device_attr) -> c_int;
    fn _ibv_query_gid_ex(context: *mut sys::ibv_context, port_num: u32, gid_index: u32, entry: *mut sys::ibv_gid_entry,
        flags: u32, entry_size: usize) -> c_int;
    fn _ibv_query_gid_table(context: *mut sys::ibv_context, entries: *mut sys::ibv_gid_entry, max_entries: usize,
        flags: u32, entry_size: usize) -> isize;
    fn ibv_query_port(context: *mut sys::ibv_context, port_num: u8,
        port_attr: *mut sys::_compat_ibv_port_attr) -> c_int;
    fn ibv_query_pkey(context: *mut sys::ibv_context, port_num: u8, index: c_int, pkey: *mut u16) -> c_int;
    fn ibv_reg_mr_iova2(pd: *mut sys::ibv_pd, addr: *mut c_void, length: usize, iova: u64,
        access: c_uint) -> *mut sys::ibv_mr;
    fn ibv_wc_status_str(status: sys::ibv_wc_status::Type) -> *const c_char;
}
