//! Jobs on test hosts whose networks mislead, fail or are crowded. All traffic stays in namespaces that the tests make.

#![allow(unsafe_code)]

mod addresses;
mod agents;
mod blame;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod delivery;
mod encryption;
mod endpoints;
mod faults;
mod host_program;
mod mapped;
mod moving;
mod mtu;
mod one_way;
mod proxies;
mod rail_speeds;
mod rails;
mod sites;
mod soak;
mod speakers;
mod strangers;
mod support;
