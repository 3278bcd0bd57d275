//! One link's state.

use std::net::SocketAddr;
use std::time::Instant;

use wireup_core::Buffer;
use wireup_core::transport::LinkError;
use wireup_os::side::Dials;

use crate::ffi::EndpointId;
use crate::frame::Position;
use crate::locator::Proofs;
use crate::order::Order;
use crate::side::Channel;

pub enum Stage {
    /// This end's dial has not been answered through UCX.
    Dialling(Box<Dial>),
    /// Someone has connected, and the protocol has not been told.
    Accepting { from: String, generation: u32 },
    /// A message has crossed UCX in this direction.
    Up,
    /// This end has closed the link, and waits for the other to take its last packet and hang up.
    Closing { said: bool },
}

pub struct Dial {
    pub proofs: Proofs,
    /// The peer's worker, if the link is made by worker address.
    pub worker: Option<u64>,
    /// The addresses that have not failed, best first.
    pub untried: Vec<SocketAddr>,
    /// Side channels that are connecting. The first to succeed carries the offer.
    pub racing: Dials,
    /// How often a UCP listener at the first of `untried` has reset this dial.
    pub resets: u32,
    /// The most telling failure so far.
    pub error: Option<LinkError>,
}

pub struct Link {
    pub stage: Stage,
    pub channel: Option<Channel>,
    pub endpoint: Option<EndpointId>,
    /// The peer's name for this link.
    pub remote: u64,
    /// Whether the peer is known to share this network stack.
    pub local: bool,
    pub deadline: Option<Instant>,
    /// Why the link will be reported closed at its deadline. Until then it still delivers what arrives.
    pub ending: Option<LinkError>,
    pub order: Order,
    pub outbound: Outbound,
    /// Bulks that are being fetched.
    pub receiving: usize,
    /// Labels and buffers of bulks that failed, to be given back when the link has ended.
    pub spoiled: Vec<(u64, Buffer)>,
}

#[derive(Default)]
pub struct Outbound {
    pub position: Position,
    /// How far the peer is known to have received.
    pub seen: Position,
    /// Frames that UCX has not completed, and their bytes.
    pub frames: usize,
    pub frame_bytes: usize,
    pub bulks: usize,
    /// The position at the last bulk, until the peer has seen a later packet.
    pub bulk_since: Option<Position>,
    /// Whether a packet has been sent since the last flush.
    pub unflushed: bool,
    /// What the protocol is waiting to hear.
    pub wants_room: bool,
    pub wants_bulk_room: bool,
    pub wants_drain: bool,
}

impl Link {
    pub fn new(stage: Stage) -> Link {
        Link {
            stage,
            channel: None,
            endpoint: None,
            remote: 0,
            local: false,
            deadline: None,
            ending: None,
            order: Order::default(),
            outbound: Outbound::default(),
            receiving: 0,
            spoiled: Vec::new(),
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up) && self.ending.is_none()
    }

    /// Ends the side channel, even if a forked child has a copy of it.
    pub fn hang_up(&self) {
        if let Some(channel) = &self.channel {
            channel.socket.hang_up();
        }
    }

    /// Whether the protocol knows of the link, and has not let go of it.
    pub fn is_reported(&self) -> bool {
        matches!(self.stage, Stage::Dialling(_) | Stage::Up)
    }
}
