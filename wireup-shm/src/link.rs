//! One link: a Unix socket, and a ring for each direction that is busy.
//!
//! A ring costs far more to make than a socket, and most links of a mesh carry only a few packets. So records travel on
//! the socket until their reader offers a ring. After that the socket carries the bell, and shows the link's end.

mod reading;
mod rings;

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::Pid;
use wireup_core::Payload;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::unshared::Unshared;

use self::rings::Rings;
use crate::inbox::Inbox;
use crate::locator::Name;
use crate::outbox::Outbox;
use crate::peer::{self, Exit};
use crate::pipe::Pipe;
use crate::record;
use crate::socket::{Socket, link_error};

/// The pause before a dial tries again to get into a listener's queue.
const REDIAL: Duration = Duration::from_millis(5);
/// How long a closed link may take to deliver its last packet.
const LINGER: Duration = Duration::from_secs(3);
/// How long a process whose socket has closed without a word is watched. It is dying, unless it has called `exec`.
const EXIT_WAIT: Duration = Duration::from_millis(200);

/// What the links of one transport have in common.
pub(crate) struct Common {
    pub epoll: Unshared<OwnedFd>,
    /// As long as the longest packet.
    pub packet: Box<[u8]>,
    /// Longer than the longest message on a socket.
    pub message: Box<[u8]>,
    /// The size of all the rings that this end has made.
    pub ring_bytes: usize,
    /// The same for those of its peers that it has mapped.
    pub adopted_bytes: usize,
    /// The shortest bulk that is lent.
    pub lend_from: usize,
    /// Several links are busy, so this processor has better things to do than to copy a bulk into a ring.
    pub has_company: bool,
}

enum Stage {
    /// The listener's queue is full, and is tried again at this time.
    Dialling(Name, Instant),
    /// The owner has yet to be told.
    Connected,
    Open,
    /// The owner has closed it, and it is given up at this time.
    Closing(Instant),
}

/// How a link ends, once all that has arrived is read.
enum End {
    Failed(LinkError),
    /// The peer has closed its socket, and this is why.
    HungUp(LinkError),
    /// The peer's process is watched until this time.
    Watched(Unshared<OwnedFd>, Instant),
}

/// When a link next needs to be served, besides for an event.
pub(crate) enum Due {
    Now,
    At(Instant),
    Never,
}

pub(crate) struct Link {
    pub id: LinkId,
    stage: Stage,
    end: Option<End>,
    pipe: Pipe,
    outbox: Outbox,
    pub inbox: Inbox,
    rings: Rings,
    /// The socket may have something to read.
    pub is_readable: bool,
    /// The last write stopped for want of room.
    is_blocked: bool,
    /// The socket is watched for room.
    watches_room: bool,
    /// The owner has been told `Full`, or that a flush is not through.
    owes_writable: bool,
    is_armed: bool,
    /// Whether it is on the list of those that each poll serves.
    pub is_active: bool,
    /// Whether its ring has brought anything since the last sweep of that list.
    pub is_stirred: bool,
    /// The peer has passed the handshake. No memory is shared with one that has not.
    pub is_proven: bool,
    lender: Option<Result<Pid, &'static str>>,
}

fn reset() -> LinkError {
    LinkError::new(LinkErrorKind::Reset, "the peer has ended the link")
}

fn exited() -> LinkError {
    LinkError::new(LinkErrorKind::Exited, "its process has exited")
}

impl Link {
    pub fn accepted(id: LinkId, socket: Socket, common: &Common) -> Result<Link, LinkError> {
        let link = Link::new(id, socket, Stage::Open);
        link.watch(&link.pipe.socket, common)?;
        Ok(link)
    }

    pub fn dial(id: LinkId, name: Name, common: &Common) -> Result<Link, LinkError> {
        let mut link = Link::new(id, Socket::open().map_err(link_error)?, Stage::Connected);
        link.connect(name, common)?;
        Ok(link)
    }

    fn new(id: LinkId, socket: Socket, stage: Stage) -> Link {
        Link {
            id,
            is_readable: matches!(stage, Stage::Open),
            stage,
            end: None,
            pipe: Pipe { socket, ring: None, next: None },
            outbox: Outbox::default(),
            inbox: Inbox::new(id),
            rings: Rings::default(),
            is_blocked: false,
            watches_room: false,
            owes_writable: false,
            is_armed: false,
            is_active: false,
            is_stirred: false,
            is_proven: false,
            lender: None,
        }
    }

    fn watch(&self, source: impl AsFd, common: &Common) -> Result<(), LinkError> {
        epoll::add(&common.epoll, source, EventData::new_u64(self.id.0), EventFlags::IN).map_err(link_error)
    }

    fn connect(&mut self, name: Name, common: &Common) -> Result<(), LinkError> {
        if self.pipe.socket.connect(name).map_err(link_error)? {
            self.stage = Stage::Connected;
            return self.watch(&self.pipe.socket, common);
        }
        self.stage = Stage::Dialling(name, Instant::now() + REDIAL);
        Ok(())
    }

    pub fn peer(&self) -> peer::Described<'_> {
        peer::Described(self.pipe.socket.as_fd())
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing(_))
    }

    #[inline]
    pub fn has_ring(&self) -> bool {
        self.rings.current.is_some()
    }

    /// Whether only what the peer does can give it work.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        let owes = self.outbox.has_work() || self.owes_writable || self.is_blocked || self.rings.is_due();
        matches!(self.stage, Stage::Open) && self.end.is_none() && !self.is_readable && !owes
    }

    /// Whether it has work, or might get some with no event on its socket.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        !self.is_at_rest() || (self.has_ring() && !self.is_armed)
    }

    /// The owner is about to spin on it.
    #[inline]
    pub fn expect_traffic(&mut self) {
        self.is_readable |= !self.has_ring();
        if self.is_armed {
            self.disarm();
        }
    }

    pub fn fail(&mut self, error: LinkError) {
        self.end.get_or_insert(End::Failed(error));
    }

    #[inline]
    pub fn send(&mut self, parts: &[&[u8]], len: usize, common: &Common) -> Result<(), Full> {
        if !self.outbox.is_held_up() && len <= self.pipe.max_record_bytes() && self.can_write() {
            match self.pipe.put(record::PACKET, parts, len) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => self.fail(error),
            }
        }
        self.queue(common, |outbox| !outbox.has_packet(), |outbox| outbox.push_packet(parts))
    }

    /// Sends and flushes a packet, if nothing is before it and it fits the ring as it is. False means that nothing was done.
    #[inline(always)]
    pub fn send_at_rest(&mut self, head: &[u8], body: &[u8]) -> bool {
        let is_clear = matches!(self.stage, Stage::Open) && self.end.is_none() && !self.outbox.has_work();
        let is_sent =
            is_clear && self.pipe.ring.as_mut().is_some_and(|ring| ring.put_whole(record::PACKET, head, body));
        if is_sent {
            self.pipe.wake_reader();
        }
        is_sent
    }

    pub fn send_bulk(&mut self, label: u64, payload: &Payload, common: &Common) -> Result<(), Full> {
        self.queue(common, Outbox::takes_bulk, |outbox| outbox.push_bulk(label, payload.clone()))
    }

    #[inline(never)]
    fn queue(
        &mut self,
        common: &Common,
        has_room: fn(&Outbox) -> bool,
        push: impl FnOnce(&mut Outbox),
    ) -> Result<(), Full> {
        if !has_room(&self.outbox) {
            self.write(common);
        }
        if !has_room(&self.outbox) {
            self.owes_writable = true;
            return Err(Full);
        }
        if self.end.is_none() {
            push(&mut self.outbox);
        }
        Ok(())
    }

    #[inline]
    fn can_write(&self) -> bool {
        self.end.is_none() && !matches!(self.stage, Stage::Dialling(..))
    }

    #[inline]
    pub fn flush(&mut self, common: &Common) -> bool {
        if self.outbox.has_work() {
            self.write(common);
        }
        self.pipe.wake_reader();
        let is_flushed = !self.outbox.has_packet() && self.end.is_none();
        self.owes_writable |= !is_flushed;
        is_flushed
    }

    fn write(&mut self, common: &Common) {
        if self.can_write() {
            let written = self.outbox.write(&mut self.pipe, common.lend_from, common.has_company);
            self.is_blocked = written.unwrap_or_else(|error| {
                self.fail(error);
                false
            });
            self.pipe.wake_reader();
            // The socket has room nearly always, so it is watched for that only while it has none.
            let wants_room = self.is_blocked && self.pipe.ring.is_none();
            if std::mem::replace(&mut self.watches_room, wants_room) != wants_room {
                let events = if wants_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                let _ = epoll::modify(&common.epoll, &self.pipe.socket, EventData::new_u64(self.id.0), events);
            }
        }
    }

    /// Says whether it has to stay, to deliver a packet.
    pub fn close(&mut self, common: &Common) -> bool {
        self.outbox.drop_bulks();
        if self.outbox.has_packet() {
            self.write(common);
        }
        let stays = self.outbox.has_packet() && self.can_write();
        if stays {
            self.stage = Stage::Closing(Instant::now() + LINGER);
        }
        stays
    }

    /// Follows the last use of a link, in the process that made it.
    pub fn leave(&mut self, common: &mut Common) {
        self.rings.release(common);
        if matches!(self.end, None | Some(End::Failed(_))) {
            self.pipe.socket.say_bye();
        }
    }

    /// Does a bounded amount of what is due. An error is the link's end.
    #[inline]
    pub fn serve(&mut self, common: &mut Common, sink: &mut dyn Sink) -> Result<(), LinkError> {
        if self.is_armed {
            self.disarm();
        }
        if !self.is_at_rest() {
            return self.serve_fully(common, sink);
        }
        self.read_ring(common, sink).map(drop)
    }

    #[inline(never)]
    fn serve_fully(&mut self, common: &mut Common, sink: &mut dyn Sink) -> Result<(), LinkError> {
        if let Stage::Dialling(name, at) = self.stage
            && at <= Instant::now()
        {
            self.connect(name, common)?;
        }
        match self.stage {
            Stage::Dialling(..) => return Ok(()),
            Stage::Connected => {
                self.stage = Stage::Open;
                sink.connected(self.id);
            }
            Stage::Open if self.rings.is_due() && self.end.is_none() => self.rings.offer(&self.pipe.socket, common),
            Stage::Open | Stage::Closing(_) => {}
        }
        if self.is_readable {
            self.read_socket(common, sink)?;
        }
        let is_drained = self.read_ring(common, sink)? && !self.is_readable;
        self.write(common);
        match &self.end {
            Some(_) if !is_drained && !self.is_closing() => return Ok(()),
            Some(End::Failed(error) | End::HungUp(error)) => return Err(error.clone()),
            Some(End::Watched(process, _)) if peer::has_exited(process) => return Err(exited()),
            Some(End::Watched(_, until)) => return if *until <= Instant::now() { Err(reset()) } else { Ok(()) },
            None => {}
        }
        if let Stage::Closing(until) = self.stage {
            return if !self.outbox.has_packet() || until <= Instant::now() { Err(reset()) } else { Ok(()) };
        }
        if !self.outbox.has_packet() && self.outbox.takes_bulk() && std::mem::take(&mut self.owes_writable) {
            sink.writable(self.id);
        }
        Ok(())
    }

    /// The socket has closed with no word of farewell.
    fn handle_silent_end(&mut self, common: &Common) {
        let exit =
            if self.is_proven && !self.is_closing() { peer::watch(self.pipe.socket.as_fd()) } else { Exit::Unknowable };
        self.end = Some(match exit {
            Exit::Seen => End::HungUp(exited()),
            Exit::Watched(process) if self.watch(&process, common).is_ok() => {
                let _ = epoll::delete(&common.epoll, &self.pipe.socket);
                End::Watched(process, Instant::now() + EXIT_WAIT)
            }
            Exit::Watched(_) | Exit::Unknowable => End::HungUp(reset()),
        });
    }

    /// Has the peer ring the bell for whatever this end waits for.
    pub fn arm(&mut self) -> Due {
        self.is_armed = true;
        let reader = self.rings.current.as_mut().map_or(Ok(true), |ring| ring.arm());
        let writer = self.pipe.ring.as_mut().filter(|_| self.is_blocked).map_or(Ok(true), |ring| ring.arm());
        let may_sleep = reader.and_then(|reader| Ok(reader && writer?)).unwrap_or_else(|corrupt| {
            self.fail(corrupt.into());
            false
        });
        let can_go_on = !self.is_blocked && (self.outbox.has_work() || self.is_closing());
        let is_writable = self.owes_writable && !self.outbox.has_packet() && self.outbox.takes_bulk();
        match (&self.stage, &self.end) {
            (Stage::Dialling(_, at), _) => Due::At(*at),
            (_, Some(End::Watched(_, until))) if may_sleep && !self.is_readable => Due::At(*until),
            (Stage::Connected, _) | (_, Some(_)) => Due::Now,
            _ if !may_sleep || can_go_on || self.is_readable => Due::Now,
            (Stage::Closing(until), None) => Due::At(*until),
            (Stage::Open, None) if is_writable || self.rings.is_due() => Due::Now,
            (Stage::Open, None) => Due::Never,
        }
    }

    fn disarm(&mut self) {
        self.is_armed = false;
        self.rings.current.iter_mut().for_each(|ring| ring.disarm());
        self.pipe.ring.iter_mut().filter(|_| self.is_blocked).for_each(|ring| ring.disarm());
    }

    /// What it uses, for people.
    pub fn detail(&self, common: &Common) -> String {
        let way =
            |bytes: Option<usize>| bytes.map_or("the socket".to_owned(), |it| format!("a ring of {} KiB", it >> 10));
        let (out, back) = (self.pipe.ring.as_ref().map(|it| it.len()), self.rings.current.as_ref().map(|it| it.len()));
        let mut text = format!("out by {}, in by {}", way(out), way(back));
        if let Some(problem) = &self.rings.problem {
            text += &format!("; no new ring: {problem}");
        }
        match &self.inbox.refusal {
            Some(why) => text + &format!("; large messages take two copies: {why}"),
            None if self.outbox.is_refused || common.lend_from == usize::MAX => {
                text + "; large messages take two copies"
            }
            None => text,
        }
    }
}
