//! UCP's functions, which [`load`] finds at run time, and their status codes.
//!
//! The bindings make `ucs_status_t` a Rust enum, and a value that is not one of its variants is undefined behaviour.
//! The library that gets loaded may be newer than the bindings, so no value of that type ever exists here.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;

use super::sys;

/// A `ucs_status_t` of any version of UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub(super) i8);

impl Status {
    pub const OK: Status = Status(sys::ucs_status_t::UCS_OK as i8);
    pub const IN_PROGRESS: Status = Status(sys::ucs_status_t::UCS_INPROGRESS as i8);
    pub const NO_MEMORY: Status = Status(sys::ucs_status_t::UCS_ERR_NO_MEMORY as i8);
    pub const INVALID_PARAM: Status = Status(sys::ucs_status_t::UCS_ERR_INVALID_PARAM as i8);
    pub const UNREACHABLE: Status = Status(sys::ucs_status_t::UCS_ERR_UNREACHABLE as i8);
    pub const NO_DEVICE: Status = Status(sys::ucs_status_t::UCS_ERR_NO_DEVICE as i8);
    pub const BUSY: Status = Status(sys::ucs_status_t::UCS_ERR_BUSY as i8);
    pub const CANCELED: Status = Status(sys::ucs_status_t::UCS_ERR_CANCELED as i8);
    pub const TIMED_OUT: Status = Status(sys::ucs_status_t::UCS_ERR_TIMED_OUT as i8);
    pub const REJECTED: Status = Status(sys::ucs_status_t::UCS_ERR_REJECTED as i8);
    pub const NOT_CONNECTED: Status = Status(sys::ucs_status_t::UCS_ERR_NOT_CONNECTED as i8);
    pub const CONNECTION_RESET: Status = Status(sys::ucs_status_t::UCS_ERR_CONNECTION_RESET as i8);
    pub const ENDPOINT_TIMEOUT: Status = Status(sys::ucs_status_t::UCS_ERR_ENDPOINT_TIMEOUT as i8);

    pub fn result(self) -> Result<(), Status> {
        if self == Status::OK { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Status {
    // `ucs_status_string` is in another library, and formats unknown codes in a shared buffer.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self.0 {
            -2 => "out of resources",
            -3 => "input/output error",
            -4 => "out of memory",
            -5 => "invalid parameter",
            -6 => "destination unreachable",
            -7 => "invalid address",
            -12 => "no such element",
            -14 => "no such device",
            -15 => "busy",
            -16 => "cancelled",
            -17 => "shared memory error",
            -20 => "timed out",
            -21 => "limit exceeded",
            -22 => "unsupported",
            -23 => "rejected",
            -24 => "not connected",
            -25 => "connection reset",
            -80 => "endpoint timed out",
            _ => "error",
        };
        write!(f, "{text} (UCX status {})", self.0)
    }
}

/// Reads a `ucs_status_ptr_t`: `None` if the operation is complete, else its request.
#[inline]
pub fn request(pointer: *mut c_void) -> Result<Option<*mut c_void>, Status> {
    match pointer as isize {
        0 => Ok(None),
        code @ -128..0 => Err(Status(code as i8)),
        _ => Ok(Some(pointer)),
    }
}

/// Has the compiler hold each signature against the bindings. The functions of the first list return a [`Status`].
macro_rules! from_libucp {
    (
        { $(fn $fallible:ident($($parameter:ident: $kind:ty),*);)* }
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*
    ) => {
        wireup_os::load_on_first_use! {
            "libucp.so.0":
            $(fn $fallible($($parameter: $kind),*) -> Status;)*
            $(fn $name($($argument: $type),*) $(-> $result)?;)*
        }
        $(const _: unsafe extern "C" fn($($kind),*) -> sys::ucs_status_t = sys::$fallible;)*
        $(const _: unsafe extern "C" fn($($type),*) $(-> $result)? = sys::$name;)*
    };
}

from_libucp! {
    {
        fn ucp_config_read(prefix: *const c_char, file: *const c_char, config: *mut *mut sys::ucp_config_t);
        fn ucp_config_modify(config: *mut sys::ucp_config_t, name: *const c_char, value: *const c_char);
        fn ucp_init_version(major: c_uint, minor: c_uint, params: *const sys::ucp_params_t,
            config: *const sys::ucp_config_t, context: *mut sys::ucp_context_h);
        fn ucp_worker_create(context: sys::ucp_context_h, params: *const sys::ucp_worker_params_t,
            worker: *mut sys::ucp_worker_h);
        fn ucp_worker_query(worker: sys::ucp_worker_h, attributes: *mut sys::ucp_worker_attr_t);
        fn ucp_worker_get_efd(worker: sys::ucp_worker_h, descriptor: *mut c_int);
        fn ucp_worker_arm(worker: sys::ucp_worker_h);
        fn ucp_worker_set_am_recv_handler(worker: sys::ucp_worker_h, params: *const sys::ucp_am_handler_param_t);
        fn ucp_ep_create(worker: sys::ucp_worker_h, params: *const sys::ucp_ep_params_t, endpoint: *mut sys::ucp_ep_h);
        fn ucp_listener_create(worker: sys::ucp_worker_h, params: *const sys::ucp_listener_params_t,
            listener: *mut sys::ucp_listener_h);
        fn ucp_listener_reject(listener: sys::ucp_listener_h, request: sys::ucp_conn_request_h);
        fn ucp_conn_request_query(request: sys::ucp_conn_request_h, attributes: *mut sys::ucp_conn_request_attr_t);
    }
    fn ucp_am_data_release(worker: sys::ucp_worker_h, data: *mut c_void);
    fn ucp_am_recv_data_nbx(worker: sys::ucp_worker_h, data_desc: *mut c_void, buffer: *mut c_void, count: sys::size_t,
        param: *const sys::ucp_request_param_t) -> sys::ucs_status_ptr_t;
    fn ucp_am_send_nbx(ep: sys::ucp_ep_h, id: c_uint, header: *const c_void, header_length: sys::size_t,
        buffer: *const c_void, count: sys::size_t, param: *const sys::ucp_request_param_t) -> sys::ucs_status_ptr_t;
    fn ucp_cleanup(context_p: sys::ucp_context_h);
    fn ucp_config_release(config: *mut sys::ucp_config_t);
    fn ucp_context_print_info(context: sys::ucp_context_h, stream: *mut sys::FILE);
    fn ucp_ep_close_nbx(ep: sys::ucp_ep_h, param: *const sys::ucp_request_param_t) -> sys::ucs_status_ptr_t;
    fn ucp_ep_flush_nbx(ep: sys::ucp_ep_h, param: *const sys::ucp_request_param_t) -> sys::ucs_status_ptr_t;
    fn ucp_ep_print_info(ep: sys::ucp_ep_h, stream: *mut sys::FILE);
    fn ucp_get_version(major_version: *mut c_uint, minor_version: *mut c_uint, release_number: *mut c_uint);
    fn ucp_listener_destroy(listener: sys::ucp_listener_h);
    fn ucp_request_free(request: *mut c_void);
    fn ucp_worker_destroy(worker: sys::ucp_worker_h);
    fn ucp_worker_progress(worker: sys::ucp_worker_h) -> c_uint;
    fn ucp_worker_release_address(worker: sys::ucp_worker_h, address: *mut sys::ucp_address_t);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_the_bindings_lack_is_an_ordinary_error() {
        let status = request(-99_isize as *mut c_void).unwrap_err();
        assert_eq!(status.to_string(), "error (UCX status -99)");
        assert_eq!(status.result(), Err(status));
        assert_eq!(request(std::ptr::null_mut()), Ok(None));
    }
}
