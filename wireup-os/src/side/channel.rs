//! A side channel that is connected.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;

use mio::net::TcpStream;

use crate::tcp;
use crate::unshared::Unshared;

/// One end of a side channel.
pub struct Channel {
    stream: Unshared<TcpStream>,
    /// What the socket had no room for. An end says a fixed few things, which bounds it.
    unsent: Vec<u8>,
}

impl Channel {
    pub(super) fn new(stream: Unshared<TcpStream>) -> Channel {
        // Without this the exchange is only slower.
        let _ = stream.set_nodelay(true);
        Channel { stream, unsent: Vec::new() }
    }

    /// Sends as much as there is room for, and keeps the rest for [`flush`](Channel::flush).
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.unsent.extend(bytes);
        self.flush()
    }

    /// Goes on sending.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(len) => self.unsent = self.unsent.split_off(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// `None` if nothing has arrived, and zero bytes once the other end has hung up.
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<Option<usize>> {
        loop {
            return match self.stream.read(into) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result.map(Some),
            };
        }
    }

    /// See [`tcp::host_answers`].
    pub fn host_answers(&self) -> Option<bool> {
        tcp::host_answers(&self.stream)
    }

    /// Ends the connection, even if a forked child has a copy of the socket.
    pub fn hang_up(&self) {
        // It only fails if the connection has ended already.
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}
