//! Virtual network, model checking and the Transport conformance suite for wireup.

pub mod conformance;
#[cfg(feature = "tools")]
mod member;
#[cfg(feature = "tools")]
mod oracle;
#[cfg(feature = "tools")]
#[doc(hidden)]
pub mod simulate;
#[cfg(feature = "timing")]
#[doc(hidden)]
pub mod timing;
#[cfg(feature = "tools")]
#[doc(hidden)]
pub mod verify;
