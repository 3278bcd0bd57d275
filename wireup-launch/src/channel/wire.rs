//! A stream socket on which every call has a deadline, and none raises SIGPIPE.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::{Domain, Socket, Type};
use wireup_os::unshared::Unshared;

use super::wait::Deadline;

const MAX_LINE_BYTES: usize = 4096;
const MAX_RESOLVED: usize = 8;

/// It never changes the socket's flags, which an inherited socket shares with other processes.
pub(crate) struct Wire {
    socket: Box<dyn AsFd + Send>,
    unread: Vec<u8>,
}

impl Wire {
    pub(crate) fn new(socket: impl AsFd + Send + 'static) -> Wire {
        Wire { socket: Box::new(socket), unread: Vec::new() }
    }

    pub(crate) fn connect(address: SocketAddr, deadline: Deadline) -> io::Result<Wire> {
        let left = Some(deadline.left()).filter(|left| !left.is_zero()).ok_or(io::ErrorKind::TimedOut)?;
        let stream = Unshared::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        stream.connect_timeout(&address.into(), left)?;
        // Dialling a local port that is not yet bound can connect a socket to itself.
        if stream.local_addr()?.as_socket() == Some(address) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_tcp_nodelay(true)?;
        Ok(Wire::new(stream))
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8], deadline: Deadline) -> io::Result<()> {
        while !bytes.is_empty() {
            match send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN | Errno::INTR) => deadline.poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)])?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub(crate) fn read(&mut self, len: usize, deadline: Deadline) -> io::Result<Vec<u8>> {
        while self.unread.len() < len {
            self.fill(deadline)?;
        }
        Ok(self.unread.drain(..len).collect())
    }

    pub(crate) fn read_line(&mut self, deadline: Deadline) -> io::Result<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(String::from_utf8_lossy(&self.read(end + 1, deadline)?).trim_end().to_owned());
            } else if self.unread.len() > MAX_LINE_BYTES {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent a line with no end"));
            }
            self.fill(deadline)?;
        }
    }

    fn fill(&mut self, deadline: Deadline) -> io::Result<()> {
        let mut chunk = [0; 1024];
        match recv(&self.socket, &mut chunk, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok((len, _)) => self.unread.extend_from_slice(&chunk[..len]),
            Err(Errno::AGAIN | Errno::INTR) => deadline.poll(&mut [PollFd::new(&self.socket, PollFlags::IN)])?,
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }
}

/// Looks `host` up. The system's resolver has no deadline of its own.
pub(crate) fn resolve(host: &str, deadline: Deadline) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![(ip, 0).into()]);
    }
    let host = host.to_owned();
    deadline.run(move || Ok((host, 0).to_socket_addrs()?.take(MAX_RESOLVED).collect()))?
}

/// What happened to the other end, as the rest of a sentence.
pub(crate) fn describe(error: &io::Error) -> String {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
    match error.kind() {
        TimedOut => "did not answer in time".to_owned(),
        UnexpectedEof | BrokenPipe | ConnectionReset => "closed the connection".to_owned(),
        _ => format!("failed: {error}"),
    }
}
