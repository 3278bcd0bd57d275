//! Bulks: the sender offers, the receiver opens the place and grants it, the sender writes, the place is shut.
//!
//! Where either end cannot register its memory, the bytes are copied through slots instead. So a link waits only for
//! its own transfers to free locked memory, never for another link's, whose peer may have stopped.
//! Bulks move in the order that they were offered, which is why grants and data need no label.

use std::collections::VecDeque;

use wireup_core::transport::{Full, LinkErrorKind, LinkId, Sink};
use wireup_core::{Buffer, Payload};

use super::{Link, Shared};
use crate::ffi::{Arrival, SLOT_BYTES, Source, Target, Window};
use crate::locked::Use;
use crate::wire::{Grant, Kind, Offer};

pub(crate) const MAX_BULK_BYTES: usize = 1 << 20;
/// The most bulks on their way in one direction.
const MAX_BULKS: usize = 64;
/// The most memory that is open to the peer at once.
const MAX_GRANTED_BYTES: usize = 4 << 20;
/// The most that is posted for writing at once. Packets wait behind it.
const MAX_WRITING_BYTES: usize = 2 << 20;
/// Up to this size, copying is taken to cost less than a round trip and two registrations.
const MAX_PUSHED_BYTES: usize = 64 << 10;

/// A buffer that has to go back to the protocol unfilled.
pub(crate) struct Lent {
    pub(crate) label: u64,
    pub(crate) buffer: Buffer,
}

struct Outbound {
    offer: Offer,
    payload: Payload,
    grant: Option<Grant>,
    copied_bytes: usize,
}

struct Inbound {
    label: u64,
    len: usize,
    place: Place,
    /// The sender needs nothing more to go ahead.
    granted: bool,
    copied_bytes: usize,
}

enum Place {
    /// Nobody asked for the bulk.
    Nowhere,
    Shut(Buffer),
    Open(Target),
}

#[derive(Default)]
pub(super) struct Bulks {
    outbound: VecDeque<Outbound>,
    /// How many of `outbound` the peer has been told of.
    offered: usize,
    blocked: bool,
    inbound: VecDeque<Inbound>,
    idle_windows: Vec<Window>,
}

impl Inbound {
    /// Takes the memory back from the device. If it will not let go, the place is a fresh buffer.
    fn shut(&mut self, arrival: Option<Arrival>) -> Result<Option<Window>, &'static str> {
        let (place, outcome) = match std::mem::replace(&mut self.place, Place::Nowhere) {
            Place::Open(target) => match target.close(arrival.and_then(|arrival| arrival.invalidated)) {
                Ok((buffer, window)) => (Place::Shut(buffer), Ok(window)),
                Err(()) => (Place::Shut(Buffer::zeroed(self.len)), Err("the device would not release a buffer")),
            },
            place => (place, Ok(None)),
        };
        self.place = place;
        outcome
    }
}

impl Bulks {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty() && !self.blocked
    }

    pub(super) fn take_unblocked(&mut self) -> bool {
        self.outbound.len() < MAX_BULKS && std::mem::take(&mut self.blocked)
    }

    pub(super) fn abandon(self) -> Vec<Lent> {
        let lent = |mut bulk: Inbound| {
            // A failure leaves a fresh buffer, and the link is ending anyway.
            let _ = bulk.shut(None);
            let Place::Shut(buffer) = bulk.place else { return None };
            Some(Lent { label: bulk.label, buffer })
        };
        self.inbound.into_iter().filter_map(lent).collect()
    }

    pub(super) fn receive_offer(
        &mut self,
        link: LinkId,
        bytes: &[u8],
        sink: &mut dyn Sink,
    ) -> Result<(), &'static str> {
        let Offer { label, len, pushed } = Offer::decode(bytes).ok_or("the peer sent a malformed offer")?;
        let len = len as usize;
        if !(1..=MAX_BULK_BYTES).contains(&len) || self.inbound.len() >= MAX_BULKS {
            return Err("the peer offered too much");
        }
        let place = sink.place(link, label, len).map_or(Place::Nowhere, Place::Shut);
        let fits = !matches!(&place, Place::Shut(buffer) if buffer.len() != len);
        self.inbound.push_back(Inbound { label, len, place, granted: pushed, copied_bytes: 0 });
        fits.then_some(()).ok_or("this end lent a buffer of the wrong length")
    }

    pub(super) fn receive_grant(&mut self, bytes: &[u8]) -> Result<(), &'static str> {
        let waiting = self.outbound.iter_mut().take(self.offered).find(|bulk| bulk.grant.is_none());
        let bulk = waiting.ok_or("the peer granted what was not offered")?;
        bulk.grant = Some(Grant::decode(bytes).ok_or("the peer sent a malformed grant")?);
        Ok(())
    }

    pub(super) fn receive_fragment(
        &mut self,
        link: LinkId,
        bytes: &[u8],
        sink: &mut dyn Sink,
    ) -> Result<(), &'static str> {
        let expected = |bulk: &&mut Inbound| bulk.granted && bytes.len() <= bulk.len - bulk.copied_bytes;
        let bulk = self.inbound.front_mut().filter(expected).ok_or("the peer sent a fragment of no bulk")?;
        bulk.shut(None)?;
        if let Place::Shut(buffer) = &mut bulk.place {
            buffer[bulk.copied_bytes..][..bytes.len()].copy_from_slice(bytes);
        }
        bulk.copied_bytes += bytes.len();
        if bulk.copied_bytes == bulk.len {
            self.finish(link, sink);
        }
        Ok(())
    }

    pub(super) fn receive_written(
        &mut self,
        link: LinkId,
        arrival: Arrival,
        sink: &mut dyn Sink,
    ) -> Result<(), &'static str> {
        let expected =
            |bulk: &&mut Inbound| matches!(bulk.place, Place::Open(_)) && (!arrival.written || arrival.len == bulk.len);
        let bulk = self.inbound.front_mut().filter(expected).ok_or("the peer wrote what was not granted")?;
        self.idle_windows.extend(bulk.shut(Some(arrival))?);
        self.finish(link, sink);
        Ok(())
    }

    fn finish(&mut self, link: LinkId, sink: &mut dyn Sink) {
        if let Some(Inbound { label, place: Place::Shut(buffer), .. }) = self.inbound.pop_front() {
            sink.filled(link, label, buffer);
        }
    }
}

impl Link {
    pub(crate) fn send_bulk(&mut self, label: u64, payload: &Payload, shared: &mut Shared) -> Result<(), Full> {
        if !(1..=MAX_BULK_BYTES).contains(&payload.len()) {
            self.fail(LinkErrorKind::Malformed, "this end tried to send a bulk outside the limits");
            return Ok(());
        }
        if self.bulks.outbound.len() >= MAX_BULKS {
            self.bulks.blocked = true;
            return Err(Full);
        }
        let pushed = payload.len() <= MAX_PUSHED_BYTES && shared.allocations.containing(payload).is_none();
        self.bulks.outbound.push_back(Outbound {
            offer: Offer { label, len: payload.len() as u32, pushed },
            payload: payload.clone(),
            grant: pushed.then_some(Grant::Fragments),
            copied_bytes: 0,
        });
        self.pump(shared);
        Ok(())
    }

    pub(super) fn post_offer(&mut self, shared: &mut Shared) -> bool {
        let Some(offer) = self.bulks.outbound.get(self.bulks.offered).map(|bulk| bulk.offer) else { return false };
        let ready = self.can_post(Kind::Offer, Offer::BYTES, 1, shared.rail);
        if ready {
            self.post(Kind::Offer, &[&offer.encode()]);
            self.bulks.offered += 1;
        }
        ready
    }

    pub(super) fn post_grant(&mut self, shared: &mut Shared) -> bool {
        let Some(next) = self.bulks.inbound.iter().position(|bulk| !bulk.granted) else { return false };
        let granted_bytes: usize = self.bulks.inbound.range(..=next).map(|bulk| bulk.len).sum();
        if granted_bytes > MAX_GRANTED_BYTES || !self.can_post(Kind::Grant, Grant::BYTES, 2, shared.rail) {
            return false;
        }
        let bulk = &mut self.bulks.inbound[next];
        let target = match &mut bulk.place {
            Place::Shut(buffer) => open(buffer, &mut self.bulks.idle_windows, self.rail, shared),
            _ => None,
        };
        let (grant, bound) = match target {
            Some(target) => {
                let grant = Grant::Write { address: target.address(), key: target.key(), window: target.is_window() };
                let bound = self.pair.bind(&target);
                bulk.place = Place::Open(target);
                (grant, bound)
            }
            // The end of an earlier bulk may free locked memory, and will bring this link back here.
            None if next > 0 => return false,
            None => (Grant::Fragments, Ok(())),
        };
        bulk.granted = true;
        shared.rail.use_windows &= bound.is_ok();
        self.check(bound);
        if self.failure.is_none() {
            self.post(Kind::Grant, &[&grant.encode()]);
        }
        true
    }

    /// Posts the oldest bulk's write, or its next fragment.
    pub(super) fn post_bulk(&mut self, shared: &mut Shared) -> bool {
        let Some(bulk) = self.bulks.outbound.front().filter(|_| self.bulks.offered > 0) else { return false };
        let Some(grant) = bulk.grant else { return false };
        let rest = bulk.payload.slice(bulk.copied_bytes..);
        let posted_bytes = match grant {
            Grant::Fragments => {
                let len = rest.len().min(SLOT_BYTES);
                if !self.can_post(Kind::Fragment, len, 1, shared.rail) {
                    return false;
                }
                self.post(Kind::Fragment, &[&rest[..len]]);
                len
            }
            Grant::Write { address, key, window } => {
                let writing_bytes = self.pair.writing_bytes();
                if writing_bytes + rest.len() > MAX_WRITING_BYTES || !self.can_post(Kind::Written, 0, 2, shared.rail) {
                    return false;
                }
                let Some(source) = source(&rest, self.rail, shared) else {
                    if writing_bytes == 0 {
                        self.bulks.outbound[0].grant = Some(Grant::Fragments);
                    }
                    return writing_bytes == 0;
                };
                let posted = if window {
                    self.credits.spend_without_header();
                    self.pair.write(source, address, key, None).and_then(|()| self.pair.invalidate(key))
                } else {
                    self.pair.write(source, address, key, Some(self.credits.spend(Kind::Written).encode()))
                };
                self.check(posted);
                rest.len()
            }
        };
        self.bulks.outbound[0].copied_bytes += posted_bytes;
        if posted_bytes == rest.len() {
            self.bulks.outbound.pop_front();
            self.bulks.offered -= 1;
        }
        true
    }
}

fn source(payload: &Payload, port: usize, Shared { rail, allocations }: &Shared) -> Option<Source> {
    match allocations.containing(payload).filter(|allocation| allocation.is_registered(port, &rail.device)) {
        Some(allocation) => Some(allocation.source(port, payload)),
        None => Source::register(&rail.device, payload, rail.allowance.charge(payload.len(), Use::Transfer)?).ok(),
    }
}

/// Takes the buffer, if it can be opened to the peer: by a window where it is registered, else by a region of its own.
fn open(
    buffer: &mut Buffer,
    idle: &mut Vec<Window>,
    port: usize,
    Shared { rail, allocations }: &Shared,
) -> Option<Target> {
    if rail.use_windows
        && let Some(allocation) = allocations.containing(buffer)
        && allocation.is_registered(port, &rail.device)
        && let Some(window) = idle.pop().or_else(|| Window::new(&rail.device).ok())
    {
        return Some(Target::through(window, allocation, port, buffer));
    }
    let charge = rail.allowance.charge(buffer.len(), Use::Transfer)?;
    Target::register(&rail.device, buffer, charge).ok()
}
