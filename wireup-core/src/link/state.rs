//! One link of a connection, from the dial until it ends.

use std::collections::VecDeque;
use std::time::Duration;

use super::pace::Pace;
use super::window::Window;
use crate::transport::LinkId;
use crate::wire::frame::Pull;
use crate::wire::handshake::{Nonce, Proof};
use crate::{Rail, Time};

/// How long a rail may stay silent after another has answered. It outlasts a lost packet and its first resend.
const OUTDONE: Duration = Duration::from_millis(800);
/// How often a link that brings the peer's stream, but does not carry ours, shows that it works.
const VOUCH_EVERY: Duration = Duration::from_millis(50);
/// Smaller packets of the stream build no queue that would hold up a ping.
const VOUCHED_BYTES: usize = 4 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LinkState {
    /// The transport is connecting.
    Dialling,
    /// The hello is to be sent.
    Connected,
    /// The hello with this proof awaits its welcome.
    Greeted(Proof),
    /// Proven, and the one link of its rail.
    Ready,
    /// Proven, but beaten by another link of its rail. It is still read, because a peer that has stopped polling may
    /// have sent on it (I2), and is closed once the peer is heard on the winner.
    Beaten,
}

/// Which of two proven links on one rail stays (I7). Both ends know all of it, and so agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Precedence {
    pub generation: u32,
    pub by_connector: bool,
    pub nonce: Nonce,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub id: LinkId,
    pub rail: Rail,
    pub state: LinkState,
    pub precedence: Precedence,
    /// When it was dialled; once proven, when it was last heard.
    pub heard_at: Time,
    /// Since when an answer has been expected, with nothing heard.
    pub expecting_since: Option<Time>,
    /// When it was pinged, with nothing heard since.
    pub probed_at: Option<Time>,
    /// When another rail answered a ping that was sent no earlier.
    pub outdone_at: Option<Time>,
    /// Its hello has been answered with a hold.
    pub is_held: bool,
    pub confirm: Option<Proof>,
    pub ping: bool,
    pub pong: Option<u64>,
    /// When the ping was sent whose answer has just come.
    pub answered: Option<Time>,
    /// Pulls to send, and the peer's pulls to answer.
    pub pulls: VecDeque<Pull>,
    pub pulled: VecDeque<Pull>,
    pub window: Window,
    pub pace: Pace,
    /// An acknowledgement is to be sent, although the stream does not run here.
    pub vouch: bool,
    pub vouch_at: Time,
    /// The transport holds packets that will only leave if it is polled.
    pub unflushed: bool,
    /// The transport has been told that it is proven.
    pub is_declared: bool,
}

impl Link {
    pub fn new(id: LinkId, rail: Rail, state: LinkState, now: Time) -> Link {
        Link {
            id,
            rail,
            state,
            precedence: Precedence::default(),
            heard_at: now,
            expecting_since: None,
            probed_at: None,
            outdone_at: None,
            is_held: false,
            confirm: None,
            ping: false,
            pong: None,
            answered: None,
            pulls: VecDeque::new(),
            pulled: VecDeque::new(),
            window: Window::new(),
            pace: Pace::default(),
            vouch: false,
            vouch_at: Time::ZERO,
            unflushed: false,
            is_declared: false,
        }
    }

    /// Whether traffic may be put on it.
    #[inline]
    pub fn carries(&self) -> bool {
        matches!(self.state, LinkState::Ready)
    }

    #[inline]
    pub fn is_proven(&self) -> bool {
        matches!(self.state, LinkState::Ready | LinkState::Beaten)
    }

    /// Whether it is ready, and neither owes nor awaits anything of its own.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        let owes = self.confirm.is_some() || self.ping || self.pong.is_some() || !self.pulled.is_empty();
        self.carries() && !owes && !self.unflushed && self.probed_at.is_none() && self.answered.is_none()
    }

    /// Something has arrived on it.
    #[inline]
    pub fn handle_heard(&mut self, now: Time) {
        (self.heard_at, self.probed_at, self.outdone_at) = (now, None, None);
        self.expecting_since = self.window.is_busy().then_some(now);
    }

    /// So many bytes of the peer's stream have come, and our acknowledgements go by another link. A slow rail must not
    /// seem silent for that.
    pub fn handle_stream_aside(&mut self, bytes: usize, now: Time) {
        if bytes >= VOUCHED_BYTES && now >= self.vouch_at {
            (self.vouch, self.vouch_at) = (true, now + VOUCH_EVERY);
        }
    }

    /// When it is given up, because it stays silent although another rail has answered.
    pub fn outdone_deadline(&self) -> Time {
        self.outdone_at.filter(|_| self.carries()).map_or(Time::NEVER, |at| at + (OUTDONE + self.window.delay * 2))
    }

    /// A rail that another has outdone is probably dead, and gets no more work while that is settled.
    pub fn can_ask(&self) -> bool {
        self.carries() && self.window.has_room() && self.outdone_at.is_none()
    }

    pub fn ask(&mut self, pull: Pull, now: Time) {
        self.window.handle_asked(pull.len as usize);
        self.pulls.push_back(pull);
        self.expecting_since.get_or_insert(now);
    }
}
