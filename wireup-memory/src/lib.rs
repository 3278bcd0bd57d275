#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

mod hold;
mod raw;
mod scope;
mod span;

pub use raw::RawMemory;
#[doc(hidden)]
pub use scope::{Scope, scope};
#[doc(hidden)]
pub use span::{Span, View};
