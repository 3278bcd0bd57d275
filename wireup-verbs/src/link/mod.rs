//! One link: a queue pair, the packets that wait for it, and the side channel that says when its peer has gone.

mod bulk;

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Sink};
use wireup_os::random;

use self::bulk::Bulks;
pub(crate) use self::bulk::{Lent, MAX_BULK_BYTES};
use crate::allocations::Allocations;
use crate::choice::{End, Fabric, choose_path, label};
use crate::credits::Credits;
use crate::ffi::{Arrival, Completion, QueuePair, SEND_DEPTH, SLOT_BYTES, Slot};
use crate::rail::{Rail, failure};
use crate::service::Service;
use crate::side::SideChannel;
use crate::wire::{Header, Kind};

/// The most packets that wait, in ordinary memory, for credits: 256 KiB at most.
const MAX_BACKLOG_PACKETS: usize = 32;

/// What a link borrows from its transport while it works.
pub(crate) struct Shared<'a> {
    pub(crate) rail: &'a mut Rail,
    pub(crate) allocations: &'a Allocations,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// This end has dialled, and waits for the acceptor's half of the queue pair.
    AwaitingReply,
    /// This end has accepted, and can receive. The dialler may not be able to yet.
    AwaitingReady,
    Open,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Closing {
    No,
    Draining,
    SaidGoodbye,
}

pub(crate) struct Link {
    pub(crate) id: LinkId,
    pub(crate) rail: usize,
    pub(crate) side: SideChannel,
    pub(crate) stage: Stage,
    pub(crate) ours: End,
    /// Both ports, for errors.
    route: String,
    mtu_bytes: u32,
    partition_key: Option<u16>,
    service: Service,
    /// When the first message was posted, and whether anything has completed since.
    first_sent: Option<Instant>,
    answered: bool,
    seat: usize,
    pair: QueuePair,
    credits: Credits,
    /// The slot that is this link's own, so that it never waits for another link's sends.
    spare: Option<Slot>,
    backlog: VecDeque<Vec<u8>>,
    bulks: Bulks,
    /// The protocol has been turned away, and waits to hear that the link is writable.
    blocked: bool,
    closing: Closing,
    /// The first reason why the link has to end.
    pub(crate) failure: Option<LinkError>,
    /// A completion has failed or broken the rules, so later ones mean nothing.
    deaf: bool,
}

impl Link {
    /// A link whose receives are posted, and whose queue pair is not connected yet.
    pub(crate) fn new(
        id: LinkId,
        (index, rail): (usize, &mut Rail),
        peer: &str,
        side: &mut Option<SideChannel>,
    ) -> Result<Link, LinkError> {
        let route = format!("{} to {peer}", rail.label());
        let unreachable = |why: String| LinkError::new(LinkErrorKind::Unreachable, format!("{route}: {why}"));
        let mut ours = rail.end().map_err(unreachable)?;
        // A random first sequence number keeps packets meant for an earlier queue pair of the same number out.
        ours.psn = random::bytes().map(u32::from_le_bytes).map_err(|error| unreachable(error.message().into()))? >> 8;
        let (seat, queue) = rail.take_seat()?;
        let made = (|| {
            let mut pair = QueuePair::new(&queue, rail.number, rail.key_index(ours.keys.first().copied()), id.0)
                .map_err(|error| failure(&rail.name, "create a queue pair", &error))?;
            let mut slots = rail.link_slots()?;
            let spare = slots.pop();
            (slots.into_iter().try_for_each(|slot| pair.post_receive(slot)))
                .map_err(|error| failure(&rail.name, "post a receive", &error))?;
            Ok((pair, spare, side.take().ok_or_else(|| unreachable("the side channel has closed".into()))?))
        })();
        let (pair, spare, side) = made.inspect_err(|_| rail.vacate_seat(seat))?;
        ours.queue_pair = pair.number();
        Ok(Link {
            id,
            rail: index,
            side,
            stage: Stage::AwaitingReply,
            mtu_bytes: ours.mtu_bytes,
            partition_key: None,
            service: rail.service,
            first_sent: None,
            answered: false,
            ours,
            route,
            seat,
            pair,
            credits: Credits::new(),
            spare,
            backlog: VecDeque::new(),
            bulks: Bulks::default(),
            blocked: false,
            closing: Closing::No,
            failure: None,
            deaf: false,
        })
    }

    pub(crate) fn connect(&mut self, rail: &Rail, theirs: &End) -> Result<(), LinkError> {
        self.route = format!("{} to {}", rail.label(), label(&theirs.name, theirs.gid));
        let path = choose_path(&self.ours, rail.entry.index as u8, theirs)
            .map_err(|why| self.error(LinkErrorKind::Unreachable, &why))?;
        self.mtu_bytes = path.mtu_bytes;
        self.partition_key = path.key.map(|place| self.ours.keys[place]);
        self.pair.connect(&path, rail.key_index(self.partition_key), self.service).map_err(|error| {
            let why = format!("cannot connect the queue pair: {error}; check that there is a route between the GIDs");
            self.error(LinkErrorKind::Unreachable, &why)
        })
    }

    pub(crate) fn detail(&self) -> String {
        let Service { traffic_class, level, .. } = self.service;
        let settings = [
            self.partition_key.map(|key| format!(", P_Key {key:#06x}")),
            (traffic_class != 0).then(|| format!(", traffic class {traffic_class}")),
            (level != 0).then(|| format!(", service level {level}")),
            self.service.has_other_retry_time().then(|| format!(", retries for {:.1?}", self.service.retry_time())),
        ];
        let settings: String = settings.into_iter().flatten().collect();
        format!("{}, {}, MTU {}{settings}", self.route, self.ours.fabric.name(), self.mtu_bytes)
    }

    /// Fails the link if its first message has waited too long: see [`Service::first_answer`]. Otherwise, when to ask
    /// again. The completions up to `now` must have been handled.
    pub(crate) fn await_first_answer(&mut self, now: Instant) -> Option<Instant> {
        let patience = self.service.first_answer.filter(|_| !self.answered)?;
        let due = self.first_sent.unwrap_or(now) + patience;
        if now >= due {
            let why = self.explain_silence(&format!("no acknowledgement within {patience:.1?}"));
            self.fail(LinkErrorKind::Unreachable, &why);
        }
        Some(due).filter(|&due| now < due)
    }

    pub(crate) fn error(&self, kind: LinkErrorKind, why: &str) -> LinkError {
        LinkError::new(kind, format!("{}: {why}", self.route))
    }

    pub(crate) fn fail(&mut self, kind: LinkErrorKind, why: &str) {
        if self.failure.is_none() {
            self.failure = Some(self.error(kind, why));
        }
    }

    fn check(&mut self, posted: io::Result<()>) {
        if let Err(error) = posted {
            self.fail(LinkErrorKind::Unreachable, &format!("the device refused a request: {error}"));
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing != Closing::No
    }

    /// Whether it has failed, or the peer's device has acknowledged everything up to the goodbye.
    pub(crate) fn is_over(&self) -> bool {
        self.failure.is_some() || (self.closing == Closing::SaidGoodbye && self.pair.room() == SEND_DEPTH)
    }

    pub(crate) fn close(&mut self, shared: &mut Shared) {
        self.closing = Closing::Draining;
        self.pump(shared);
    }

    /// Stops the device, and then frees what it was using. Returns the buffers that the protocol had lent.
    pub(crate) fn destroy(mut self, rail: &mut Rail) -> Vec<Lent> {
        self.pair.halt();
        // Windows go first, since a queue pair cannot be destroyed while one is bound to it.
        let lent = self.bulks.abandon();
        self.pair.destroy(|slot| rail.release(slot));
        self.spare.into_iter().for_each(|slot| rail.release(slot));
        rail.vacate_seat(self.seat);
        lent
    }

    pub(crate) fn send(&mut self, parts: &[&[u8]], shared: &mut Shared) -> Result<(), Full> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len > SLOT_BYTES {
            self.fail(LinkErrorKind::Malformed, "this end tried to send a packet over the limit");
        } else if self.backlog.len() >= MAX_BACKLOG_PACKETS {
            self.blocked = true;
            return Err(Full);
        } else if self.backlog.is_empty() && self.can_post(Kind::Packet, len, 1, shared.rail) {
            self.post(Kind::Packet, parts);
        } else {
            self.backlog.push_back(parts.concat());
        }
        Ok(())
    }

    /// Whatever has been posted is the device's to deliver, and the peer has a receive for it.
    pub(crate) fn flush(&mut self) -> bool {
        self.blocked |= !self.backlog.is_empty();
        self.backlog.is_empty()
    }

    /// Whether a message of `len` bytes can be posted now, as the last of `requests` requests.
    fn can_post(&mut self, kind: Kind, len: usize, requests: usize, rail: &mut Rail) -> bool {
        let may = self.stage == Stage::Open && self.failure.is_none() && self.credits.allow(kind);
        if !may || self.pair.room() < requests {
            return false;
        }
        if len > self.pair.inline_bytes() && self.spare.is_none() {
            self.spare = rail.extra_slot();
            return self.spare.is_some();
        }
        true
    }

    /// Posts a message for which [`can_post`](Link::can_post) has said yes.
    fn post(&mut self, kind: Kind, parts: &[&[u8]]) {
        let header = self.credits.spend(kind).encode();
        self.first_sent.get_or_insert_with(Instant::now);
        let inline = parts.iter().map(|part| part.len()).sum::<usize>() <= self.pair.inline_bytes();
        let posted = match self.spare.take_if(|_| !inline) {
            Some(slot) => self.pair.send_slot(header, parts, slot),
            None => self.pair.send_inline(header, parts, kind == Kind::Goodbye),
        };
        self.check(posted);
    }

    fn post_packet(&mut self, rail: &mut Rail) -> bool {
        let ready = self.backlog.front().map(Vec::len).is_some_and(|len| self.can_post(Kind::Packet, len, 1, rail));
        self.backlog.pop_front_if(|_| ready).map(|packet| self.post(Kind::Packet, &[&packet])).is_some()
    }

    /// Posts all that credits and the send queue allow. Packets and bulks take turns.
    pub(crate) fn pump(&mut self, shared: &mut Shared) {
        match self.closing {
            Closing::No => {
                while self.post_grant(shared) || self.post_offer(shared) {}
                while self.post_packet(shared.rail) | self.post_bulk(shared) {}
            }
            Closing::Draining => {
                while self.post_packet(shared.rail) {}
                if self.backlog.is_empty() && self.can_post(Kind::Goodbye, 0, 1, shared.rail) {
                    self.post(Kind::Goodbye, &[self.pair.padding()]);
                    self.closing = Closing::SaidGoodbye;
                }
            }
            Closing::SaidGoodbye => return,
        }
        if self.closing != Closing::SaidGoodbye && self.can_post(Kind::Credit, 0, 1, shared.rail) {
            self.post(Kind::Credit, &[self.pair.padding()]);
        }
    }

    /// Pumps, and tells the protocol if that has made room.
    pub(crate) fn advance(&mut self, shared: &mut Shared, sink: &mut dyn Sink) {
        self.pump(shared);
        let drained = self.backlog.is_empty() && std::mem::take(&mut self.blocked);
        if (drained | self.bulks.take_unblocked()) && !self.is_closing() && self.failure.is_none() {
            sink.writable(self.id);
        }
    }

    pub(crate) fn complete(&mut self, completion: Completion, shared: &mut Shared, sink: &mut dyn Sink) {
        if self.deaf {
            return;
        }
        if let Some(fault) = completion.fault() {
            shared.rail.use_windows &= !fault.window_refused;
            self.deaf = true;
            let why = if fault.unanswered { self.explain_silence(&fault.text) } else { fault.text };
            return self.fail(LinkErrorKind::Unreachable, &why);
        }
        self.answered = true;
        if !completion.is_receive() {
            let spare = &mut self.spare;
            self.pair
                .sent(completion, |slot| spare.replace(slot).into_iter().for_each(|slot| shared.rail.release(slot)));
        } else if let Some((slot, arrival)) = self.pair.received(completion) {
            // The dialler's first message can overtake its word on the side channel, and means the same.
            if self.stage == Stage::AwaitingReady {
                self.stage = Stage::Open;
            }
            let handled = self.receive(&slot, arrival, shared.rail, sink);
            let posted = self.pair.post_receive(slot);
            self.check(posted);
            if let Err(why) = handled {
                self.deaf = true;
                self.fail(LinkErrorKind::Malformed, why);
            }
        }
        let waits = !self.backlog.is_empty() || self.blocked || !self.bulks.is_idle() || self.is_closing();
        if waits || self.credits.allow(Kind::Credit) {
            self.advance(shared, sink);
        }
    }

    fn explain_silence(&self, sign: &str) -> String {
        let advice = match self.ours.fabric {
            Fabric::RoceV2 => "the cable, the MTU of the switches, and that UDP port 4791 is let through",
            Fabric::RoceV1 => "the cable, and that both ports are on one Ethernet segment",
            Fabric::InfiniBand => "the cable, and that both ports are in one fabric and partition",
        };
        format!("RDMA traffic does not pass ({sign}); check {advice}")
    }

    fn receive(
        &mut self,
        slot: &Slot,
        arrival: Arrival,
        rail: &mut Rail,
        sink: &mut dyn Sink,
    ) -> Result<(), &'static str> {
        let header = match arrival.immediate {
            None if arrival.invalidated.is_some() => Some(Header { kind: Kind::Written, credits: 0, starved: false }),
            immediate => {
                immediate.and_then(Header::decode).filter(|header| arrival.written == (header.kind == Kind::Written))
            }
        };
        let header = header.ok_or("the peer sent a message of no known kind")?;
        if !self.credits.receive(header) {
            return Err("the peer miscounted its credits");
        }
        if header.starved {
            for slot in (0..self.credits.growth()).map_while(|_| rail.extra_slot()) {
                let posted = self.pair.post_receive(slot);
                self.check(posted);
                self.credits.grow();
            }
        }
        let bytes = slot.bytes.get(..arrival.len).unwrap_or_default();
        match header.kind {
            Kind::Goodbye => self.fail(LinkErrorKind::Reset, "the peer closed the link"),
            Kind::Credit => {}
            _ if self.is_closing() => {}
            Kind::Packet if bytes.is_empty() => return Err("the peer sent an empty packet"),
            Kind::Packet => sink.packet(self.id, bytes),
            Kind::Offer => self.bulks.receive_offer(self.id, bytes, sink)?,
            Kind::Grant => self.bulks.receive_grant(bytes)?,
            Kind::Fragment => self.bulks.receive_fragment(self.id, bytes, sink)?,
            Kind::Written => self.bulks.receive_written(self.id, arrival, sink)?,
        }
        Ok(())
    }
}
