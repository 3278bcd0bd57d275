//! The suite on this machine's RDMA ports. `cargo xtask hw-test` runs it.

#![cfg(feature = "verbs")]

#[macro_use]
mod suite;

use wireup_agent::{Builder, TransportKind};

fn verbs() -> Builder {
    let builder = suite::loopback().shared_memory(false).transport(TransportKind::Verbs);
    std::env::var("WIREUP_RDMA_DEVICES").into_iter().fold(builder, Builder::rdma_devices)
}

suite!(#[ignore = "needs an RDMA device"] device: verbs());
