//! One link of a connection, from the dial until it ends.

use std::collections::VecDeque;

use super::window::Window;
use crate::frame::Pull;
use crate::handshake::{Nonce, Proof};
use crate::transport::LinkId;
use crate::{Rail, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LinkState {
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
pub(crate) struct Precedence {
    pub generation: u32,
    pub by_connector: bool,
    pub nonce: Nonce,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Link {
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
    pub confirm: Option<Proof>,
    pub ping: bool,
    pub pong: Option<u64>,
    /// When the ping was sent whose answer has just come.
    pub answered: Option<Time>,
    /// Pulls to send, and the peer's pulls to answer.
    pub pulls: VecDeque<Pull>,
    pub pulled: VecDeque<Pull>,
    pub window: Window,
    /// The transport holds packets that will only leave if it is polled.
    pub unflushed: bool,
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
            confirm: None,
            ping: false,
            pong: None,
            answered: None,
            pulls: VecDeque::new(),
            pulled: VecDeque::new(),
            window: Window::new(),
            unflushed: false,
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
