//! The suite that every transport passes, on loopback.

use wireup_tcp::TcpTransport;

wireup_sim::conformance_tests!(|| TcpTransport::loopback().unwrap());
