#![doc = include_str!("../README.md")]

mod action;
mod call;
mod element;
mod error;
mod executor;
mod kernels;
mod memory;
mod operation;
mod pipeline;
mod plan;
mod round;
mod schedule;
mod seat;

pub use action::{Action, Area, Compute, Span, Ticket, Transfer};
pub use call::Call;
pub use element::{Element, ElementType, Reduction};
pub use error::Error;
pub use executor::Executor;
pub use half::{bf16, f16};
pub use kernels::Kernels;
pub use memory::Slices;
pub use operation::Operation;
pub use seat::Seat;
