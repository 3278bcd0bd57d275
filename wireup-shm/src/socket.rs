//! The Unix sockets on which links are made. Each message is one record: its kind, and then its bytes.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use wireup_core::transport::LinkError;
use wireup_os::unshared::{Unshared, without_forks};

use crate::locator::Name;
use crate::record;

/// The longest record on a socket.
pub(crate) const MAX_RECORD_BYTES: usize = 16 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) fn link_error(errno: Errno) -> LinkError {
    wireup_os::errors::link_error(&errno.into())
}

pub(crate) struct Socket(Unshared<OwnedFd>);

fn address(name: Name) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.abstract_name().as_bytes())
}

impl Socket {
    pub fn open() -> Result<Socket> {
        Unshared::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)).map(Socket)
    }

    pub fn listen(name: Name) -> Result<Socket> {
        let socket = Socket::open()?;
        net::bind(&socket, &address(name)?)?;
        // The kernel cuts it down to net.core.somaxconn.
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> Result<Socket> {
        Unshared::open(|| net::accept_with(self, FLAGS)).map(Socket)
    }

    /// False while the listener's queue is full.
    pub fn connect(&self, name: Name) -> Result<bool> {
        match net::connect(self, &address(name)?) {
            Err(Errno::AGAIN) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Sends a record of up to three parts.
    pub fn send(&self, kind: u8, parts: &[&[u8]]) -> Result<()> {
        self.send_with(kind, parts, &mut SendAncillaryBuffer::default())
    }

    fn send_with(&self, kind: u8, parts: &[&[u8]], control: &mut SendAncillaryBuffer<'_, '_, '_>) -> Result<()> {
        let (kind, joined) = ([kind], if parts.len() > 3 { parts.concat() } else { Vec::new() });
        let mut slices = [&kind[..], &joined, &[], &[]].map(IoSlice::new);
        if parts.len() <= 3 {
            slices[1..].iter_mut().zip(parts).for_each(|(slice, part)| *slice = IoSlice::new(part));
        }
        net::sendmsg(self, &slices, control, SendFlags::NOSIGNAL).map(drop)
    }

    pub fn offer(&self, segment: BorrowedFd<'_>) -> Result<()> {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [segment]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        self.send_with(record::OFFER, &[], &mut control)
    }

    /// If this fails, the peer has something to read already, or has gone.
    pub fn ring(&self) {
        let _ = net::send(self, &[record::BELL], SendFlags::NOSIGNAL);
    }

    /// Tells the peer that it need not watch for this process's exit.
    pub fn say_bye(&self) {
        let say = || net::send(self, &[record::BYE], SendFlags::NOSIGNAL);
        if say() == Err(Errno::AGAIN) {
            // The kernel doubles what it is given.
            let _ = sockopt::socket_send_buffer_size(self)
                .and_then(|bytes| sockopt::set_socket_send_buffer_size(self, bytes))
                .and_then(|()| say());
        }
    }

    /// The length of the next message, which is zero at the end, and its descriptor if one is `welcome`.
    pub fn receive(&self, into: &mut [u8], welcome: bool) -> Result<(usize, Option<Unshared<OwnedFd>>)> {
        if !welcome {
            return net::recv(self, into, RecvFlags::empty()).map(|(len, _)| (len, None));
        }
        without_forks(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let message = net::recvmsg(self, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            Ok((message.bytes, file.map(Unshared::from)))
        })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
