#![doc = include_str!("../README.md")]

mod beside;
#[doc(hidden)]
pub mod fuzz;
mod gauge;
mod inbox;
mod link;
mod links;
mod loan;
mod locator;
mod outbox;
mod peer;
mod pipe;
mod record;
mod ring;
mod segment;
mod socket;
mod transport;

pub use beside::WithSharedMemory;
pub use transport::ShmTransport;
