//! How a process joins a group that is already running.
//!
//! ```text
//! member                  newcomer
//!    | -- invite ------------> |   on a connection for joining, whichever of them has dialled it
//!    | <------------- apply -- |
//!    |    (the members grow)   |
//!    | -- welcome -----------> |   its seat, the generation, and every member's addresses
//! ```
//!
//! A process cannot tell whether it is late, so it starts the rendezvous like any other. The first invitation takes it
//! out of that for good. A new rank 0 is invited by a member that keeps dialling the root's address, and cannot have
//! sealed a roster before that unless every rank has come new.

pub(crate) mod messages;
pub(crate) mod newcomer;
pub(crate) mod sponsor;
