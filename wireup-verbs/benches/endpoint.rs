//! Two endpoints on this machine's RDMA ports, or those of `WIREUP_RDMA_DEVICES`.

use wireup_core::InterfaceFilter;
use wireup_verbs::VerbsTransport;

fn main() {
    let mut builder = VerbsTransport::builder().interfaces(InterfaceFilter::loopback());
    if let Ok(devices) = std::env::var("WIREUP_RDMA_DEVICES") {
        builder = builder.devices(&devices);
    }
    wireup_sim::timing::run("verbs", || builder.clone().build().unwrap());
}
