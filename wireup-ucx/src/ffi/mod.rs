//! A safe face on the part of UCP that the transport uses. All of the crate's `unsafe` is in here, but for
//! the one call of [`Worker::connect_worker`], which rests on trust in a peer.

#![allow(unsafe_code)]

mod calls;
mod context;
mod inbox;
mod worker;

#[cfg(feature = "system")]
#[allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
#[path = "bindings.rs"]
mod sys;
#[cfg(not(feature = "system"))]
use ucx1_sys as sys;

pub use calls::{Status, load};
pub use context::{Context, InitError, version};
pub use inbox::{ConnRequest, EndpointId, Event, Inbox, Rendezvous};
pub use worker::{Done, Protocol, Ticket, Worker};
