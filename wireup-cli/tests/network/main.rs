//! Jobs on test hosts whose networks mislead, fail or are crowded. All traffic stays in namespaces that the tests make.

#![allow(unsafe_code)]

mod addresses;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod host_program;
mod rails;
mod sites;
mod soak;
mod strangers;
mod support;
