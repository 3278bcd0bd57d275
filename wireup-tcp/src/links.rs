//! The table of links, and the list of those that have work.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use slab::Slab;
use socket2::Socket;
use wireup_core::transport::LinkId;
use wireup_os::unshared::Unshared;

use crate::link::Link;

const _: () = assert!(usize::BITS == 64, "a link's id is its token");

/// An id is a slot in its low bits and a serial number above, so it is found at once and never reused.
const SLOT_BITS: u32 = 24;

#[derive(Default)]
pub(crate) struct Links {
    slots: Slab<Link>,
    serial: u64,
    pub(crate) ready: VecDeque<LinkId>,
}

fn slot(id: LinkId) -> usize {
    (id.0 & ((1 << SLOT_BITS) - 1)) as usize
}

/// The link that a token stands for. The tokens below the first id are left for listeners.
pub(crate) fn link_of(token: Token) -> Option<LinkId> {
    (token.0 >> SLOT_BITS != 0).then_some(LinkId(token.0 as u64))
}

impl Links {
    /// Registers a socket, once and for both directions: events are edge-triggered, so an idle link raises none.
    pub(crate) fn insert(
        &mut self,
        registry: &Registry,
        socket: Unshared<Socket>,
        dialling: Option<SocketAddr>,
        local: bool,
    ) -> io::Result<LinkId> {
        if self.slots.len() >> SLOT_BITS != 0 {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        self.serial += 1;
        let id = LinkId(self.serial << SLOT_BITS | self.slots.vacant_key() as u64);
        let interests = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(id.0 as usize), interests)?;
        self.slots.insert(Link::new(id, socket, dialling, local));
        Ok(id)
    }

    #[inline]
    pub(crate) fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(slot(id)).filter(|link| link.id == id)
    }

    /// The socket of a link that the caller has not closed.
    pub(crate) fn socket(&self, id: LinkId) -> Option<&Socket> {
        self.slots.get(slot(id)).filter(|link| link.id == id && !link.closing).map(|link| &*link.socket)
    }

    /// A link that the caller has not closed.
    #[inline]
    pub(crate) fn open(&mut self, id: LinkId) -> Option<&mut Link> {
        self.get(id).filter(|link| !link.closing)
    }

    /// Closing the descriptor deregisters it. If a forked child keeps it alive, its events name an id that is gone.
    pub(crate) fn remove(&mut self, id: LinkId) -> Option<Link> {
        self.get(id)?;
        self.slots.try_remove(slot(id))
    }

    /// Lists a link for the next poll, if it has work.
    #[inline]
    pub(crate) fn schedule(&mut self, id: LinkId) {
        if let Some(link) = self.get(id).filter(|link| !link.scheduled && link.has_work()) {
            link.scheduled = true;
            self.ready.push_back(id);
        }
    }

    pub(crate) fn ids(&self) -> Vec<LinkId> {
        self.slots.iter().map(|(_, link)| link.id).collect()
    }
}
