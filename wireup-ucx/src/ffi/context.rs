//! The UCP context and its configuration.

use std::ffi::CString;
use std::{mem, ptr, slice};

use super::calls::{self, Status};
use super::sys;

/// The oldest API that has all that is used here.
const API_VERSION: (u32, u32) = (1, 12);

/// The version of the library. Like all else here, it needs [`calls::load`] to have succeeded.
pub fn version() -> (u32, u32, u32) {
    let (mut major, mut minor, mut release) = (0, 0, 0);
    // SAFETY: it only writes the three numbers.
    unsafe { calls::ucp_get_version(&mut major, &mut minor, &mut release) };
    (major, minor, release)
}

pub enum InitError {
    /// The environment or UCX's configuration file does not parse.
    Environment(Status),
    /// UCX did not take the option of this index.
    Option(usize, Status),
    Init(Status),
}

pub struct Context(pub(super) sys::ucp_context_h);

impl Context {
    /// Opens UCX as the environment configures it, with `options` laid over that.
    pub fn new(options: &[(String, String)]) -> Result<Context, InitError> {
        let mut config = ptr::null_mut();
        // SAFETY: both strings may be null.
        unsafe { calls::ucp_config_read(ptr::null(), ptr::null(), &mut config) }
            .result()
            .map_err(InitError::Environment)?;
        let config = Config(config);
        for (index, (name, value)) in options.iter().enumerate() {
            config.set(name, value).map_err(|status| InitError::Option(index, status))?;
        }

        // SAFETY: UCP's parameter structures are plain data, of which the mask says what is set.
        let mut params: sys::ucp_params_t = unsafe { mem::zeroed() };
        params.field_mask = sys::ucp_params_field::UCP_PARAM_FIELD_FEATURES.0.into();
        params.features = (sys::ucp_feature::UCP_FEATURE_AM | sys::ucp_feature::UCP_FEATURE_WAKEUP).0.into();
        let mut context = ptr::null_mut();
        // SAFETY: the configuration is live, and the context keeps no pointer into it.
        unsafe { calls::ucp_init_version(API_VERSION.0, API_VERSION.1, &params, config.0, &mut context) }
            .result()
            .map_err(InitError::Init)?;
        Ok(Context(context))
    }

    /// UCX's own description of the context, the only place where it lists the transports that it has opened.
    pub fn describe(&self) -> String {
        // SAFETY: the context and the stream are live.
        printed(|stream| unsafe { calls::ucp_context_print_info(self.0, stream.cast()) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a worker owns its context, and has been destroyed by now.
        unsafe { calls::ucp_cleanup(self.0) }
    }
}

struct Config(*mut sys::ucp_config_t);

impl Config {
    fn set(&self, name: &str, value: &str) -> Result<(), Status> {
        let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) else {
            return Err(Status::INVALID_PARAM);
        };
        // SAFETY: the configuration is live, and copies both strings.
        unsafe { calls::ucp_config_modify(self.0, name.as_ptr(), value.as_ptr()) }.result()
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it came from `ucp_config_read`, and is released once.
        unsafe { calls::ucp_config_release(self.0) }
    }
}

/// What `print` writes to a C stream.
pub(super) fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: `text` and `len` outlive the stream. Once it is closed they describe an allocation that is ours to free.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        if text.is_null() {
            return String::new();
        }
        let copy = String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into_owned();
        libc::free(text.cast());
        copy
    }
}
