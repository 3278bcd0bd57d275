//! Two endpoints over UCX's loopback `tcp`, and over its shared memory.

use wireup_core::InterfaceFilter;
use wireup_ucx::UcxTransport;

fn main() {
    for path in ["tcp", "sm"] {
        let builder = UcxTransport::builder().interfaces(InterfaceFilter::loopback()).option("TLS", path);
        wireup_sim::timing::run(&format!("ucx {path}"), || builder.clone().build().unwrap());
    }
}
