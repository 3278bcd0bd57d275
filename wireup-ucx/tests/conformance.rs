//! The suite for any transport, over each of UCX's paths and for both kinds of endpoint.

mod common;

use common::loopback;
use wireup_ucx::Addressing;

macro_rules! suite {
    ($name:ident: $builder:expr) => {
        mod $name {
            use super::*;
            wireup_sim::conformance_tests!(
                #[ignore = "needs UCX, in a network namespace"]
                || $builder.build().unwrap()
            );
        }
    };
}

suite!(tcp: loopback().option("TLS", "tcp"));
suite!(shared_memory: loopback().option("TLS", "sm"));
suite!(listener_tcp: loopback().option("TLS", "tcp").addressing(Addressing::HostAndPort));
suite!(listener_shared_memory: loopback().option("TLS", "sm,tcp").addressing(Addressing::HostAndPort));
// `cargo xtask hw-test` runs this one, with `UCX_TLS` naming RDMA transports.
suite!(environment: loopback());

mod encrypted {
    fn open() -> wireup_secure::Secure<wireup_ucx::UcxTransport> {
        let below = super::loopback().option("TLS", "tcp").build().unwrap();
        wireup_secure::Secure::new(below, &wireup_core::Secret::new("sixteen bytes or more")).unwrap()
    }

    wireup_sim::conformance_tests!(
        #[ignore = "needs UCX, in a network namespace"]
        open
    );
}
