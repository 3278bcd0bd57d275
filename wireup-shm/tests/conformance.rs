//! The suite that every transport passes.

mod alone {
    wireup_sim::conformance_tests!(|| wireup_shm::ShmTransport::open().unwrap());
}

mod with_two_copies {
    wireup_sim::conformance_tests!(|| wireup_shm::ShmTransport::open().unwrap().single_copy(false));
}

/// The cases on bare links dial the first address, which is TCP's. Those on endpoints choose shared memory.
mod beside_tcp {
    wireup_sim::conformance_tests!(|| wireup_shm::WithSharedMemory::new(wireup_tcp::TcpTransport::loopback().unwrap()));
}
