//! The conformance suite on this machine's RDMA ports, or those of `WIREUP_RDMA_DEVICES`.

use wireup_core::InterfaceFilter;
use wireup_verbs::VerbsTransport;

fn open() -> VerbsTransport {
    let builder = VerbsTransport::builder().interfaces(InterfaceFilter::loopback());
    match std::env::var("WIREUP_RDMA_DEVICES") {
        Ok(devices) => builder.devices(&devices).build().unwrap(),
        Err(_) => builder.build().unwrap(),
    }
}

wireup_sim::conformance_tests!(
    #[ignore = "needs an RDMA device"]
    open
);

mod encrypted {
    wireup_sim::conformance_tests!(
        #[ignore = "needs an RDMA device"]
        || wireup_secure::Secure::new(super::open(), &wireup_core::Secret::new("sixteen bytes or more")).unwrap()
    );
}
