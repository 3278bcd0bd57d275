#![doc = include_str!("../README.md")]

#[cfg(not(any(feature = "ucx1-sys", feature = "system")))]
compile_error!("wireup-ucx needs one of its features `ucx1-sys` and `system`");

mod builder;
mod ffi;
mod frame;
mod host;
mod locator;
mod order;
mod resources;
mod routes;
mod side;
mod table;
mod transport;

pub use builder::{Addressing, UcxBuilder};
pub use resources::Resource;
pub use transport::UcxTransport;

/// The version of the UCX library that this process has loaded, which need not be the one it was built with.
///
/// ```
/// assert!(wireup_ucx::version().starts_with("1."));
/// ```
pub fn version() -> String {
    let (major, minor, release) = ffi::version();
    format!("{major}.{minor}.{release}")
}
