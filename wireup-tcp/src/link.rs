//! One socket: connecting, reading, writing, and ending without loss.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use socket2::Socket;
use wireup_core::transport::{LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::errors::link_error;
use wireup_os::unshared::Unshared;

use crate::inbox::Inbox;
use crate::outbox::{MAX_SLICES, Outbox};
use crate::pool::Pool;
use crate::sys;

/// Reads that a link gets before the next link has its turn.
const READS_PER_TURN: usize = 4;
/// What is read into the scratch when a bulk is likely to follow, since its bytes would have to be copied out again.
const PEEK_BYTES: usize = 1024;
/// Reads grow from this as a link is used, so that a process which only starts up touches little of the scratch.
const FIRST_READ_BYTES: usize = 16 << 10;
/// A local link that has written this much is worth a system call to tune. Most links of a mesh never do.
const TUNE_AFTER_BYTES: usize = 4096;

/// Within a host there is no congestion to control, and BBR's pacing only costs time. Reno is always allowed.
pub(crate) fn stop_pacing(socket: &Socket) {
    let _ = socket.set_tcp_congestion(b"reno");
}

/// Every step of a handshake is answered, so the kernel's own acknowledgements can ride on the answers. It goes back to
/// prompt ones by itself as soon as one has had to be sent alone.
pub(crate) fn delay_acknowledgements(socket: &Socket) {
    let _ = socket.set_tcp_quickack(false);
}

pub(crate) struct Link {
    pub(crate) id: LinkId,
    pub(crate) socket: Unshared<Socket>,
    pub(crate) inbox: Inbox,
    pub(crate) outbox: Outbox,
    /// Where it is connecting to, until that has succeeded.
    pub(crate) dialling: Option<SocketAddr>,
    /// The caller has closed it, and is told nothing more.
    pub(crate) closing: bool,
    fin_sent: bool,
    /// Both ends are in one network stack.
    local: bool,
    written_bytes: usize,
    read_bytes: usize,
    /// It is in the list of links that have work.
    pub(crate) scheduled: bool,
    readable: bool,
    writable: bool,
    /// An end or an error lies behind the data. No further event will come, so a short read does not mean "drained".
    hung_up: bool,
    was_reset: bool,
    /// Why writing failed. It is reported once all that had arrived has been read.
    failure: Option<LinkError>,
    /// The caller is owed a `writable` when there is room, or when the queue has drained.
    pub(crate) awaits_room: bool,
    pub(crate) awaits_drain: bool,
}

impl Link {
    pub(crate) fn new(id: LinkId, socket: Unshared<Socket>, dialling: Option<SocketAddr>, local: bool) -> Link {
        Link {
            id,
            socket,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            dialling,
            closing: false,
            fin_sent: false,
            local,
            written_bytes: 0,
            read_bytes: 0,
            scheduled: false,
            readable: false,
            writable: dialling.is_none(),
            hung_up: false,
            was_reset: false,
            failure: None,
            awaits_room: false,
            awaits_drain: false,
        }
    }

    pub(crate) fn note(&mut self, event: &mio::event::Event) {
        self.hung_up |= event.is_read_closed() || event.is_error();
        self.was_reset |= event.is_error();
        self.readable |= event.is_readable() || self.hung_up;
        self.writable |= event.is_writable() || event.is_error();
    }

    /// Makes the next [`Link::serve`] read, although no event has said so.
    pub(crate) fn assume_readable(&mut self) {
        self.readable = true;
    }

    /// Whether the peer has closed or reset the link, and so reads nothing more.
    pub(crate) fn is_hung_up(&self) -> bool {
        self.hung_up
    }

    /// Whether closing the descriptor sends nothing, now that the link has ended with `error`.
    pub(crate) fn is_over(&self, error: &LinkError) -> bool {
        error.kind == LinkErrorKind::Reset && (self.fin_sent || self.was_reset)
    }

    pub(crate) fn is_local(&self) -> bool {
        self.local
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether a caller that spins should ask the socket itself. That takes its lock, which holds up a flow of bulks.
    pub(crate) fn suits_spinning(&self) -> bool {
        self.dialling.is_none() && self.outbox.is_empty() && !self.inbox.is_in_bulks()
    }

    /// Whether [`Link::serve`] has something to do now.
    pub(crate) fn has_work(&self) -> bool {
        self.readable || self.owes_writable() || self.writable && (self.dialling.is_some() || !self.outbox.is_empty())
    }

    fn owes_writable(&self) -> bool {
        let has_room = self.outbox.takes_packet() && self.outbox.takes_bulk();
        (self.awaits_room && has_room || self.awaits_drain && self.outbox.is_empty()) && !self.has_failed()
    }

    /// Takes one turn. An error means that the link has ended.
    pub(crate) fn serve(&mut self, scratch: &mut [u8], pool: &mut Pool, sink: &mut dyn Sink) -> Result<(), LinkError> {
        if let Some(peer) = self.dialling {
            if !self.writable {
                return Ok(());
            }
            self.finish_dial(peer)?;
            if !self.closing {
                sink.connected(self.id);
            }
        }
        self.write(pool);
        for _ in 0..READS_PER_TURN {
            if self.readable {
                self.read(scratch, pool, sink)?;
            }
        }
        if self.owes_writable() {
            self.awaits_room = false;
            self.awaits_drain &= !self.outbox.is_empty();
            sink.writable(self.id);
        }
        Ok(())
    }

    fn finish_dial(&mut self, peer: SocketAddr) -> Result<(), LinkError> {
        // The event has already said whether the dial failed, so success takes no system call.
        if self.hung_up
            && let Ok(Some(error)) | Err(error) = self.socket.take_error()
        {
            let error = link_error(&error);
            if error.kind != LinkErrorKind::Reset {
                return Err(error);
            }
            self.fail(error);
        }
        // Dialling a local port at which nothing listens can be given that very port, and connect to itself.
        if self.local && self.socket.local_addr().is_ok_and(|address| address.as_socket() == Some(peer)) {
            return Err(link_error(&io::Error::from_raw_os_error(libc::ECONNREFUSED)));
        }
        self.dialling = None;
        Ok(())
    }

    pub(crate) fn fail(&mut self, error: LinkError) {
        self.failure.get_or_insert(error);
        self.outbox = Outbox::default();
        (self.readable, self.hung_up) = (true, true);
    }

    /// Gives the kernel as much of the queue as it takes, and the FIN after that if the link is closing.
    pub(crate) fn write(&mut self, pool: &mut Pool) {
        if self.dialling.is_some() {
            return;
        }
        if self.writable && !self.outbox.is_empty() {
            match self.send_queue() {
                Ok(len) => self.outbox.advance(len, pool),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return self.write(pool),
                Err(error) => self.fail(link_error(&error)),
            }
            // All was offered, so anything left means that the kernel is full and will send an event.
            self.writable = self.outbox.is_empty();
        }
        if self.closing && self.outbox.is_empty() && !std::mem::replace(&mut self.fin_sent, true) {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    fn send_queue(&mut self) -> io::Result<usize> {
        // MSG_MORE holds the last packet back for the FIN, so that the peer wakes once for both.
        let flags = libc::MSG_NOSIGNAL | if self.closing { libc::MSG_MORE } else { 0 };
        let len = if let Some(bytes) = self.outbox.contiguous() {
            self.socket.send_with_flags(bytes, flags)?
        } else {
            let mut slices = [IoSlice::new(&[]); MAX_SLICES];
            let count = self.outbox.gather(&mut slices);
            self.socket.send_vectored_with_flags(&slices[..count], flags)?
        };
        if self.local && self.written_bytes < TUNE_AFTER_BYTES {
            self.written_bytes += len;
            if self.written_bytes >= TUNE_AFTER_BYTES {
                stop_pacing(&self.socket);
            }
        }
        Ok(len)
    }

    fn read(&mut self, scratch: &mut [u8], pool: &mut Pool, sink: &mut dyn Sink) -> Result<(), LinkError> {
        let peeks = self.inbox.expects_bulk() && !self.closing;
        let (result, direct, offered) = if let Some(place) = self.inbox.place() {
            let direct = place.len();
            let mut slices = [IoSliceMut::new(place), IoSliceMut::new(&mut scratch[..PEEK_BYTES])];
            ((&*self.socket).read_vectored(&mut slices), direct, direct + PEEK_BYTES)
        } else {
            let offered = if peeks { PEEK_BYTES } else { (self.read_bytes / 8).clamp(FIRST_READ_BYTES, scratch.len()) };
            ((&*self.socket).read(&mut scratch[..offered]), 0, offered)
        };
        let len = match result {
            Ok(0) => {
                let closed = LinkError::new(LinkErrorKind::Reset, "the other end closed the connection");
                return Err(self.failure.take().unwrap_or(closed));
            }
            Ok(len) => len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                return self.failure.take().map_or(Ok(()), Err);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            Err(error) => return Err(link_error(&error)),
        };
        self.read_bytes = self.read_bytes.saturating_add(len);
        self.readable = len == offered || self.hung_up;
        if self.closing {
            return Ok(());
        }
        if direct > 0 {
            self.inbox.advance(len.min(direct), self.id, sink);
        }
        let fed = self.inbox.feed(&scratch[..len.saturating_sub(direct)], self.id, pool, sink);
        fed.map_err(|garbage| LinkError::new(LinkErrorKind::Malformed, garbage.to_string()))
    }

    /// Whether every byte has left this host, although the network may yet lose it.
    pub(crate) fn has_sent_all(&self) -> bool {
        self.fin_sent && sys::unsent_bytes(&self.socket) <= 1
    }

    /// Whether closing the descriptor can lose nothing. Until then, data from the peer would provoke a reset that
    /// discards what the kernel still holds.
    pub(crate) fn has_delivered_all(&self) -> bool {
        if self.local || self.has_failed() {
            self.has_failed() || self.has_sent_all()
        } else {
            self.fin_sent && sys::unacknowledged_bytes(&self.socket) <= 1
        }
    }

    pub(crate) fn reset(&self) {
        if sys::disconnect(&self.socket).is_err() {
            let _ = self.socket.set_linger(Some(Duration::ZERO));
        }
    }
}
