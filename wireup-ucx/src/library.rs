//! The UCX library, which is loaded on first use.

use wireup_core::{Error, ErrorKind, Phase};

use crate::ffi;

pub(crate) fn load() -> Result<(), Error> {
    ffi::load().map_err(|why| {
        let remedy = "install UCX 1.12 or later, or name its folder in LD_LIBRARY_PATH; or set WIREUP_TRANSPORT=tcp";
        Error::new(ErrorKind::Unavailable, Phase::Setup, format!("there is no UCX here, since {why}: {remedy}"))
    })
}

/// The version of the UCX library that this process uses, which need not be the one it was built with. This loads the
/// library, and gives `absent` if that fails.
///
/// ```
/// assert!(wireup_ucx::version().starts_with("1."));
/// ```
pub fn version() -> String {
    if ffi::load().is_err() {
        return "absent".to_owned();
    }
    let (major, minor, release) = ffi::version();
    format!("{major}.{minor}.{release}")
}
