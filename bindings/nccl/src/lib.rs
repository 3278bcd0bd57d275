//! A NCCL network plugin, on host memory. `docs/nccl.md` is its manual.
//!
//! `abi` has the tables that NCCL looks up, `calls` turns its pointers into values, and `net` does the work, on one
//! endpoint for the whole process.

mod abi;
mod calls;
mod devices;
mod log;
mod net;
mod progress;
