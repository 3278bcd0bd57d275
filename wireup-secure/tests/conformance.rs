//! The suite that every transport passes. The crates of verbs and UCX run it over theirs.

use wireup_core::{Secret, Transport};
use wireup_secure::Secure;
use wireup_tcp::TcpTransport;

fn secret() -> Secret {
    Secret::new("sixteen bytes or more")
}

fn secure<T: Transport>(below: T) -> Secure<T> {
    Secure::new(below, &secret()).unwrap()
}

mod over_tcp {
    use super::*;
    wireup_sim::conformance_tests!(|| secure(TcpTransport::loopback().unwrap()));
}

mod over_shared_memory {
    wireup_sim::conformance_tests!(|| super::secure(wireup_shm::ShmTransport::open().unwrap()));
}

mod with_nobody_insisting {
    use super::*;
    wireup_sim::conformance_tests!(|| Secure::on_demand(TcpTransport::loopback().unwrap(), &secret()));
}
