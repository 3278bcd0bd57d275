//! NCCL's own log.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_ulong};
use std::sync::OnceLock;

/// Its arguments: the level, the subsystems, a place in the source, and those of `printf`.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

const WARN: c_int = 2;
const INFO: c_int = 3;
const INIT_AND_NET: c_ulong = 0x11;

static LOGGER: OnceLock<Logger> = OnceLock::new();

pub fn set(logger: Option<Logger>) {
    logger.map(|logger| LOGGER.set(logger));
}

fn log(level: c_int, subsystems: c_ulong, text: &str) {
    if let (Some(logger), Ok(text)) = (LOGGER.get(), CString::new(text)) {
        // SAFETY: the strings end in a zero, and the format takes just the one that follows it.
        unsafe { logger(level, subsystems, c"wireup".as_ptr(), 0, c"NET/wireup: %s".as_ptr(), text.as_ptr()) };
    }
}

pub fn warn(text: &str) {
    log(WARN, c_ulong::MAX, text);
}

pub fn info(text: &str) {
    log(INFO, INIT_AND_NET, text);
}
