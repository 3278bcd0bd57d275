//! A safe face on the part of UCP that the transport uses. All of the crate's `unsafe` is in here.

#![allow(unsafe_code)]

mod calls;
mod context;
mod inbox;
mod worker;

#[cfg(feature = "system")]
#[allow(clashing_extern_declarations, dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
#[path = "bindings.rs"]
mod sys;
#[cfg(not(feature = "system"))]
use ucx1_sys as sys;

pub use calls::Status;
pub use context::{Context, InitError, version};
pub use inbox::{ConnRequest, Event, Inbox, Rendezvous};
pub use worker::{Done, EndpointId, Protocol, Ticket, Worker};
