#![doc = include_str!("../README.md")]

#[cfg(not(any(feature = "ucx1-sys", feature = "system")))]
compile_error!("wireup-ucx needs one of its features `ucx1-sys` and `system`");

mod builder;
mod fabric;
mod ffi;
mod frame;
mod host;
mod library;
mod locator;
mod order;
mod resources;
mod routes;
mod side;
mod table;
mod transport;

pub use builder::UcxBuilder;
pub use library::version;
pub use locator::Addressing;
pub use resources::Resource;
pub use transport::UcxTransport;
