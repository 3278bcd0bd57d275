#![doc = include_str!("../README.md")]

#[cfg(not(target_os = "linux"))]
compile_error!("wireup supports Linux only");

#[doc(hidden)]
pub mod descriptors;
#[doc(hidden)]
pub mod errors;
#[doc(hidden)]
pub mod fork;
#[doc(hidden)]
pub mod host;
#[doc(hidden)]
pub mod interfaces;
#[doc(hidden)]
pub mod library;
#[doc(hidden)]
pub mod netlink;
#[doc(hidden)]
pub mod random;
#[doc(hidden)]
pub mod rdma;
#[doc(hidden)]
pub mod side;
#[doc(hidden)]
pub mod tcp;
#[doc(hidden)]
pub mod threads;
#[doc(hidden)]
pub mod unshared;
#[doc(hidden)]
pub mod wiring;
