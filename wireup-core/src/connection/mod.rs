//! One connection to one peer: its rails and links, its stream, and its life from the first dial to the close.
//!
//! Inputs are the `handle_*` methods, which only change state. [`Connection::service`] then does all that is due, and
//! is the only place where the transport is called.

mod input;
mod link;
mod liveness;
mod outbox;
mod output;
mod rail_info;
mod rails;
mod transfers;
mod verdict;
mod window;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use self::link::Link;
use self::outbox::Outbox;
pub use self::rail_info::{RailInfo, RailState};
pub(crate) use self::rails::FOLLOWER_DELAY;
use self::rails::Path;
use self::transfers::Transfers;
use self::verdict::Verdict;
use crate::advert::{Advert, Identity};
use crate::arena::Key;
use crate::budget::{Ledger, Pool};
use crate::frame::Lane;
use crate::handshake::{Nonces, Purpose};
use crate::mailbox::{Mailbox, Source};
use crate::stream::RecvStream;
use crate::transport::{Capabilities, LinkId};
use crate::{Config, Error, Rail, Time};

/// The longest control message, other than a roster.
pub(crate) const MAX_CONTROL_BYTES: usize = 4 << 20;
/// The longest control message from someone who has dialled in to join or to ask.
pub(crate) const MAX_GUEST_CONTROL_BYTES: usize = 64 << 10;
/// The longest roster.
pub(crate) const MAX_ROSTER_BYTES: usize = 512 << 20;

/// Names a connection. It is never given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) Key);

/// How a connection ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    /// This end closed it, and lost nothing.
    Closed,
    /// The peer closed it. It said `goodbye` in the stream, after all that it had sent, or else only turned a link away.
    Left {
        goodbye: bool,
    },
    Failed(Error),
    /// The peer has given this end up for dead.
    Condemned(Error),
}

/// What a connection tells its owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Notice {
    Ready {
        connector: bool,
    },
    Control(Bytes),
    RailUp(Rail),
    RailDown(Rail, String),
    /// With the error that its unfinished operations got.
    Ended {
        end: End,
        error: Error,
        was_open: bool,
        /// It was never proven, because nothing listens where the peer should be.
        absent: bool,
    },
}

/// What all the connections of one hub share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shared {
    pub config: Config,
    pub me: Identity,
    pub capabilities: Capabilities,
    pub now: Time,
    pub nonces: Nonces,
    pub mailbox: Mailbox,
    pub pools: [Pool; 2],
    /// The size of the copies of borrowed sends.
    pub copied_bytes: usize,
    /// Counts whatever, other than a completion, could end someone's wait.
    pub changes: u64,
    pub notices: VecDeque<(ConnectionId, Purpose, Notice)>,
    pub owners: BTreeMap<LinkId, ConnectionId>,
    /// Links to abort when the transport can next be called.
    pub doomed: Vec<LinkId>,
    pub scratch: Vec<u8>,
}

impl Shared {
    fn release_copy(&mut self, len: usize) {
        self.copied_bytes -= len;
        self.changes += 1;
    }
}

/// What is known of a connection before it has a link.
pub(crate) struct Terms {
    pub purpose: Purpose,
    pub peer: Identity,
    pub serial: u64,
    pub connector: bool,
    /// The addresses that this end may use, if not all.
    pub pinned: Option<Advert>,
    /// How long to let the other end dial before this one does. The end that does not wait leads from then on.
    pub hold_back: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Closing {
    deadline: Time,
    /// The end of the close record, and when it was written.
    said: Option<(u64, Time)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Connection {
    pub id: ConnectionId,
    pub purpose: Purpose,
    pub peer: Identity,
    pub serial: u64,
    pub connector: bool,
    pinned: Option<Advert>,
    leads: bool,
    peer_heartbeats: bool,

    /// Some link has been proven.
    open: bool,
    /// The owner has been told that it is ready.
    ready: bool,
    /// The peer is known to have it too.
    confirmed: bool,
    /// The peer has turned a link away because it is leaving.
    peer_leaving: bool,
    /// Incoming messages are thrown away.
    discards: bool,
    /// The peer has been sent the cause of a failure, which is what its sends should fail with.
    pub excused: bool,
    closing: Option<Closing>,
    verdict: Option<Verdict>,
    /// Set once it has ended. It stays until the transport has given back all that it was lent.
    ended: Option<Error>,

    paths: SmallVec<[Path; 1]>,
    links: SmallVec<[Link; 1]>,
    /// The link that the stream runs on.
    primary: Option<LinkId>,

    started_at: Time,
    timeout: Duration,
    heard_at: Time,
    /// Since when the peer has owed a sign of life.
    doubted_since: Option<Time>,
    /// When to give the peer up, because nothing listens where it did.
    gone_at: Option<Time>,
    /// When a guest that has said nothing is sent away.
    mute_until: Option<Time>,

    pub outbox: Outbox,
    inbound: RecvStream,
    ledgers: [Ledger; 2],
    offers_seen: u64,
    transfers: Transfers,
    max_unacked_bytes: usize,

    /// Whether the hub has it on its list to service.
    pub dirty: bool,
    /// Whether it was [at rest](Connection::is_at_rest) when the hub last looked, and is untouched since.
    pub resting: bool,
    /// When the hub will service it unasked.
    pub wake_at: Time,
}

impl Connection {
    pub fn new(id: ConnectionId, terms: Terms, shared: &mut Shared) -> Connection {
        let Terms { purpose, peer, serial, connector, pinned, hold_back, timeout } = terms;
        let mut connection = Connection {
            id,
            purpose,
            peer,
            serial,
            connector,
            pinned,
            leads: hold_back.is_zero(),
            peer_heartbeats: false,
            open: false,
            ready: false,
            confirmed: false,
            peer_leaving: false,
            discards: false,
            excused: false,
            closing: None,
            verdict: None,
            ended: None,
            paths: SmallVec::new(),
            links: SmallVec::new(),
            primary: None,
            started_at: shared.now,
            timeout,
            heard_at: shared.now,
            doubted_since: None,
            gone_at: None,
            mute_until: None,
            outbox: Outbox::new(),
            inbound: RecvStream::default(),
            ledgers: shared.pools.each_mut().map(Ledger::open),
            offers_seen: 0,
            transfers: Transfers::default(),
            max_unacked_bytes: 32 << 20,
            dirty: false,
            resting: false,
            wake_at: Time::NEVER,
        };
        connection.plan(shared.now + hold_back, shared);
        connection
    }

    #[inline]
    pub fn source(&self) -> Source {
        self.purpose.rank().map_or(Source::Connection(self.id), Source::Rank)
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// The error for a new send, if the connection takes none.
    #[inline]
    pub fn refuses_sends(&self) -> Option<Error> {
        self.ended.clone().or_else(|| self.closing.as_ref().map(|_| self.closed_error()))
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// Whether it has ended, and nothing of it is left with the transport.
    pub fn is_spent(&self) -> bool {
        self.ended.is_some() && self.transfers.is_empty()
    }

    /// Whether the peer has, or is sure to get, all that was sent, so that news of a departure cannot overtake it.
    pub fn is_settled(&self) -> bool {
        self.outbox.is_delivered() || (self.outbox.is_drained() && self.confirmed)
    }

    /// Asks the peer for a sign that it has the connection, if only that keeps it from being settled.
    pub fn seek_confirmation(&mut self) {
        if !self.confirmed && !self.outbox.is_delivered() {
            self.ping();
        }
    }

    /// Whether something that this end has begun will only go on if it is polled.
    pub fn is_unflushed(&self) -> bool {
        self.links.iter().any(|link| link.unflushed)
            || (self.ended.is_none() && !self.outbox.stream.unsent().is_empty())
    }

    /// Whether the peer is waiting for this end, or soon will be.
    pub fn is_busy(&self) -> bool {
        let unfinished = !self.ready || !self.outbox.is_drained() || !self.transfers.is_empty() || self.is_unflushed();
        unfinished && !self.is_spent()
    }

    pub fn is_starved(&self, lane: Lane) -> bool {
        self.ledgers[lane as usize].is_starved()
    }

    /// Queues a control message. A close waits for it only if it is `owed`.
    pub fn send_control(&mut self, bytes: &[u8], owed: bool) {
        if self.closing.as_ref().is_none_or(|closing| closing.said.is_none()) {
            self.max_unacked_bytes = self.max_unacked_bytes.max(bytes.len() + (32 << 20));
            self.outbox.push_control(bytes, owed);
        }
    }

    /// Closes, once what was sent has been delivered (I10).
    pub fn close(&mut self, deadline: Time) {
        self.closing.get_or_insert(Closing { deadline, said: None });
    }

    /// Ends at once, and tells the peer only that it has been given up.
    pub fn kill(&mut self, error: Error) {
        self.verdict.get_or_insert(Verdict::Killed(error));
    }

    fn notify(&self, notice: Notice, shared: &mut Shared) {
        shared.changes += 1;
        shared.notices.push_back((self.id, self.purpose, notice));
    }

    #[inline]
    fn position(&self, link: LinkId) -> Option<usize> {
        self.links.iter().position(|candidate| candidate.id == link)
    }

    #[inline]
    fn has_link(&self) -> bool {
        self.links.iter().any(Link::carries)
    }
}
