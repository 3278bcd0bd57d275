//! Shared memory where the kernel refuses, a peer dies or scribbles, or a stranger calls.
//!
//! Some tests look at all of the process's segments, so they take turns.

mod endpoints;
mod links;
mod processes;
mod support;
