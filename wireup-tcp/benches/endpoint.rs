//! Two endpoints over loopback TCP.

fn main() {
    wireup_sim::timing::run("tcp", || wireup_tcp::TcpTransport::loopback().unwrap());
}
