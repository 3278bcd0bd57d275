//! Listening sockets.

use std::io;
use std::net::SocketAddr;

use socket2::{SockAddr, Socket};
use wireup_core::PortRange;
use wireup_os::unshared::Unshared;

use crate::interfaces::Interface;
use crate::link::{delay_acknowledgements, stop_pacing};
use crate::route::{local_address, new_socket};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

pub(crate) struct Listener {
    pub(crate) socket: Unshared<Socket>,
    pub(crate) address: SocketAddr,
    /// The number of its NIC, if accepted sockets may have to be tied to that.
    pub(crate) steered: Option<usize>,
    /// A second socket at the same address, tied to the interface of this index. It takes the dials that arrive there,
    /// so that they are answered there too.
    pub(crate) tied: Option<(u32, Unshared<Socket>)>,
    /// Whether it was handed over, as the root's is, and so is offered to nobody.
    pub(crate) is_adopted: bool,
    /// Whether connections may be waiting. Events come only on an edge, so this stays until `accept` finds none.
    pub(crate) pending: bool,
}

impl Listener {
    /// Listens on an interface, at any port of `range` but those in `avoided`.
    pub(crate) fn bind(interface: &Interface, range: Option<PortRange>, avoided: &[u16]) -> io::Result<Listener> {
        let Some(range) = range else {
            // Holding an unwanted port makes the kernel choose another.
            let mut unwanted = Vec::new();
            loop {
                let listener = Listener::bind_port(interface, 0)?;
                if !avoided.contains(&listener.address.port()) {
                    return Ok(listener);
                }
                unwanted.push(listener);
            }
        };
        // Ranks that start together begin their search in different places.
        let start = std::process::id() as usize % range.ports().len();
        for port in range.ports().skip(start).chain(range.ports().take(start)).filter(|port| !avoided.contains(port)) {
            match Listener::bind_port(interface, port) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && port < *range.ports().end() => {}
                result => return result,
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    fn bind_port(interface: &Interface, port: u16) -> io::Result<Listener> {
        let address = local_address(interface, port);
        let socket = new_socket(address)?;
        if port != 0 {
            socket.set_reuse_address(true)?;
        }
        socket.bind(&address.into())?;
        Listener::listen(socket)
    }

    /// Opens a socket for [`tied`](Listener::tied). Before Linux 5.7 this takes a privilege.
    pub(crate) fn open_tied(&self, device: &str) -> io::Result<Unshared<Socket>> {
        let socket = new_socket(self.address)?;
        socket.bind_device(Some(device.as_bytes()))?;
        // The port is shared only once it is ours, and other ranks never ask to share, so they still find it taken.
        self.socket.set_reuse_port(true)?;
        socket.set_reuse_port(true)?;
        socket.set_reuse_address(true)?;
        socket.bind(&self.address.into())?;
        Ok(Listener::listen(socket)?.socket)
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = &Unshared<Socket>> {
        self.tied.iter().map(|(_, socket)| socket).chain([&self.socket])
    }

    /// The next connection at either socket.
    pub(crate) fn accept(&self) -> io::Result<(Unshared<Socket>, SockAddr)> {
        let accept =
            |socket: &Unshared<Socket>| Unshared::accept(|| socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC));
        let has_news =
            |result: &io::Result<_>| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.sockets().map(accept).find(has_news).unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()))
    }

    pub(crate) fn adopt(listener: Unshared<std::net::TcpListener>) -> io::Result<Listener> {
        let socket = listener.map(Socket::from);
        socket.set_nonblocking(true)?;
        socket.set_cloexec(true)?;
        Ok(Listener { is_adopted: true, ..Listener::listen(socket)? })
    }

    /// Accepted sockets inherit the options set here, which saves system calls on every link.
    fn listen(socket: Unshared<Socket>) -> io::Result<Listener> {
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        socket.set_tcp_nodelay(true)?;
        if address.ip().is_loopback() {
            stop_pacing(&socket);
        }
        socket.listen(BACKLOG)?;
        delay_acknowledgements(&socket);
        Ok(Listener { socket, address, steered: None, tied: None, is_adopted: false, pending: false })
    }
}
