//! Getting a rank to dial this one when this one cannot dial it, and doing the same for others.
//!
//! [`crate::overlay::calls`] says how a call travels. A rank sends one call for each transport at a time, with a pause
//! between them that grows with the group, and remembers one for each other rank.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::Live;
use wireup_core::{ConnectionId, Rank, RankSet, Time};

use super::outcome::{Need, Refusal, patience};
use super::{Members, Standing};
use crate::gate::{CONTROL, Hub};
use crate::overlay::calls::{Call, CallMessage, MAX_CALLED};

/// How long a peer whose link has been lost has to dial again by itself, before it is called.
const REDIAL: Duration = Duration::from_millis(50);
/// In a larger group only its neighbours call a rank that has lost its links, or each death would flood the group.
const SMALL_GROUP: u32 = 64;
/// With more connections than this lacking a link, a dial that is taken and not answered is put down to load.
const FEW_WANTED: usize = 8;
/// For how many intervals between calls a rank is taken to be alive, once another has vouched for it.
const VOUCHED_INTERVALS: u32 = 4;
/// How often the interval doubles between calls to a rank whose dials are only unanswered.
const MAX_DOUBLINGS: u8 = 6;

/// A connection that has no link, and that the other end may have to dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Wanted {
    call_at: Time,
    tries: u8,
    /// It has said that this rank refuses its dials.
    is_refused_here: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Calling {
    wanted: BTreeMap<(usize, Rank), Wanted>,
    /// No call is due before this.
    due: Time,
    quiet_until: Time,
    serial: u64,
    /// The latest call of each rank, and the rank by which it came.
    heard: BTreeMap<Rank, (u64, Rank)>,
    /// Until when control links may be lacking only because the ranks that can dial them wait for the others to.
    forming_until: Time,
}

impl Calling {
    pub fn new(forming_until: Time) -> Calling {
        let (wanted, heard) = Default::default();
        Calling { wanted, due: Time::NEVER, quiet_until: Time::ZERO, serial: 0, heard, forming_until }
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.due
    }

    fn want(&mut self, side: usize, rank: Rank, call_at: Time) -> &mut Wanted {
        self.due = self.due.min(call_at.max(self.quiet_until));
        let wanted = self.wanted.entry((side, rank)).or_insert(Wanted { call_at, tries: 0, is_refused_here: false });
        wanted.call_at = wanted.call_at.min(call_at);
        wanted
    }

    pub fn forget_callers(&mut self, kept: &RankSet) {
        self.heard.retain(|&caller, _| kept.contains(caller));
    }

    pub fn forget(&mut self, side: usize, rank: Rank) {
        if self.wanted.remove(&(side, rank)).is_some() && self.wanted.is_empty() {
            self.due = Time::NEVER;
        }
    }
}

impl Members {
    /// Between two calls to one rank.
    fn call_interval(&self) -> Duration {
        Duration::from_millis(500) + Duration::from_millis(2) * self.size().min(5000)
    }

    fn live<'a>(&self, side: usize, rank: Rank, hubs: &'a [Hub]) -> Option<&'a Live> {
        hubs.get(side)?.get(self.connection(side, rank)?)
    }

    /// A connection is needed more than it was. Unless it is up soon, the peer is called. If it is `mutual`, the peer
    /// probably dials without that.
    pub(super) fn handle_needed(&mut self, side: usize, rank: Rank, mutual: bool, hubs: &mut [Hub]) {
        let Some(live) = self.live(side, rank, hubs).filter(|live| !live.is_open()) else { return };
        if live.is_refused() {
            return self.handle_refused(side, rank, hubs);
        }
        let head_start = self.peers.head_start();
        let delay = if mutual { head_start * 2 } else { head_start / 2 };
        self.calling.want(side, rank, hubs[side].now() + delay);
    }

    /// The dials to `rank` are refused.
    pub fn handle_refused(&mut self, side: usize, rank: Rank, hubs: &mut [Hub]) {
        let (Some(live), Some(peer)) = (self.live(side, rank, hubs), self.peers.get(rank)) else { return };
        let (now, need) = (hubs[side].now(), peer.contacts[side].need);
        if live.is_open() {
            if self.size() <= SMALL_GROUP || self.overlay.is_neighbour(rank) {
                self.calling.want(side, rank, now + REDIAL);
            }
            return;
        }
        // At the end of a job one stand-in after another is found to have gone. One that has not finds this rank itself.
        let is_stand_in = side == CONTROL && self.overlay.awaits_stand_in(rank);
        if is_stand_in {
            self.overlay.handle_vanished(rank, now);
        }
        if !is_stand_in || need > Need::Control {
            self.calling.want(side, rank, now);
        }
        self.weigh_refusal(side, rank, hubs);
    }

    /// Gives a connection that has never had a link the time that the table allows.
    fn weigh_refusal(&mut self, side: usize, rank: Rank, hubs: &mut [Hub]) {
        let (Some(live), Some(peer)) = (self.live(side, rank, hubs), self.peers.get(rank)) else { return };
        let refusal = Refusal {
            is_moot: self.standing == Standing::Failed || self.overlay.left().contains(rank),
            is_mutual: self.calling.wanted.get(&(side, rank)).is_some_and(|wanted| wanted.is_refused_here),
            need: peer.contacts[side].need,
            forming: self.calling.forming_until - hubs[side].now(),
        };
        if !live.is_open() {
            let connection = live.id();
            hubs[side].reprieve(connection, patience(refusal, self.call_interval()));
        }
    }

    /// A rank that is closing has heard the goodbye of `rank` on their control link, and dials it no longer on any other.
    pub fn handle_crossed_goodbye(&mut self, rank: Rank, now: Time) {
        if self.standing == Standing::Closing && self.peers.get(rank).is_some_and(|peer| peer.parting_cause.is_none()) {
            self.overlay.handle_left(rank, now);
        }
    }

    /// A rank that is closing has heard who has left, and waits no longer for those to dial.
    pub(super) fn stop_calling_the_left(&mut self, hubs: &mut [Hub]) {
        let left = self.calling.wanted.keys().filter(|key| self.overlay.left().contains(key.1));
        for (side, rank) in left.copied().collect::<Vec<_>>() {
            self.weigh_refusal(side, rank, hubs);
        }
    }

    /// Sends the calls that are due.
    pub(super) fn call(&mut self, now: Time, hubs: &mut [Hub]) {
        if now < self.calling.due {
            return;
        }
        let (interval, mut wanted) = (self.call_interval(), std::mem::take(&mut self.calling.wanted));
        let lacks_link = |side, rank| self.live(side, rank, hubs).is_some_and(|live| !live.is_standing());
        wanted.retain(|&(side, rank), _| self.standing != Standing::Failed && lacks_link(side, rank));
        let is_calm = wanted.len() <= FEW_WANTED && hubs[CONTROL].connections().nth(SMALL_GROUP as usize).is_none();
        let mut due: Vec<_> = wanted.iter_mut().filter(|(_, wanted)| wanted.call_at <= now).collect();
        due.sort_by_key(|(_, wanted)| wanted.call_at);
        let mut calls: [(RankSet, RankSet); 2] = Default::default();
        for (&(side, rank), wanted) in due.into_iter().take(MAX_CALLED) {
            let Some(live) = self.live(side, rank, hubs) else { continue };
            let (called, refusing) = &mut calls[side];
            // A host that takes the dial has most likely a busy process behind it, so the first call is left out.
            if live.is_refused() || !live.is_being_heard() || (wanted.tries > 0 && is_calm) {
                called.insert(rank);
            }
            if live.is_refused() {
                refusing.insert(rank);
                wanted.call_at = now + interval;
            } else {
                wanted.tries = MAX_DOUBLINGS.min(wanted.tries + 1);
                wanted.call_at = now + interval * (1 << wanted.tries);
            }
        }
        let is_urgent = calls.iter().any(|(_, refusing)| !refusing.is_empty());
        let pause = self.overlay.pause() * if is_urgent { 1 } else { 4 };
        let calling = &mut self.calling;
        calling.quiet_until = now + pause;
        calling.due = wanted.values().map(|wanted| wanted.call_at).fold(Time::NEVER, Time::min).max(now + pause);
        calling.wanted = wanted;
        for (side, (called, refusing)) in calls.into_iter().enumerate().filter(|(_, call)| !call.0.is_empty()) {
            self.calling.serial += 1;
            let (caller, serial) = (self.peers.me, self.calling.serial);
            self.pass_on(Call { caller, serial, side, called, refusing }, caller, hubs);
        }
    }

    pub(super) fn handle_call_message(&mut self, from: Rank, message: CallMessage, hubs: &mut [Hub]) {
        match message {
            CallMessage::Vouch { caller, alive } => self.vouch(caller, alive, hubs),
            CallMessage::Call(mut call) => {
                let me = self.peers.me;
                if call.caller == me || self.calling.heard.get(&call.caller).is_some_and(|last| last.0 >= call.serial) {
                    return;
                }
                self.calling.heard.insert(call.caller, (call.serial, from));
                if call.called.contains(me) {
                    call.called.remove(me);
                    self.answer(&call, hubs);
                }
                self.pass_on(call, from, hubs);
            }
        }
    }

    /// Dials the caller. Whether that works matters to the caller alone.
    fn answer(&mut self, call: &Call, hubs: &mut [Hub]) {
        let &Call { caller, side, .. } = call;
        if side >= hubs.len() || (self.standing != Standing::Running && self.connection(side, caller).is_none()) {
            return;
        }
        let Ok(connection) = self.link(side, caller, Need::Control, false, hubs) else { return };
        let Some(live) = hubs[side].get(connection) else { return };
        if live.is_open() {
            // The caller has lost a link, and this end finds out when it uses it.
            return hubs[side].ping(connection);
        }
        let is_refused = live.is_refused();
        hubs[side].hurry(connection);
        if call.refusing.contains(self.peers.me) {
            let wanted = self.calling.want(side, caller, if is_refused { hubs[side].now() } else { Time::NEVER });
            if !std::mem::replace(&mut wanted.is_refused_here, true) {
                self.weigh_refusal(side, caller, hubs);
            }
        }
    }

    /// Gives the call to those of its ranks that this one has a link to, and the rest of it to the neighbours.
    fn pass_on(&mut self, mut call: Call, from: Rank, hubs: &mut [Hub]) {
        // In a mesh every rank has a link to every other, and would pass each call to all that it names.
        let is_near = |rank| from == self.peers.me || self.overlay.is_neighbour(rank);
        let is_linked = |&rank: &Rank| is_near(rank) && self.live(CONTROL, rank, hubs).is_some_and(Live::is_standing);
        let alive: RankSet = call.called.iter().filter(is_linked).collect();
        let mut next = alive.clone();
        if alive.len() < call.called.len() {
            next.merge(&self.overlay.neighbours().collect());
        }
        let (all, called) = (call.called.clone(), &mut call.called);
        alive.iter().for_each(|rank| _ = called.remove(rank));
        let rest = CallMessage::Call(call.clone()).encode();
        let whole = CallMessage::Call(Call { called: all, ..call.clone() }).encode();
        for rank in next.iter().filter(|&rank| rank != from && rank != call.caller) {
            // A call cannot travel on the connection that it is about.
            let is_subject = from == self.peers.me && call.side == CONTROL && call.called.contains(rank);
            if let Some(connection) = self.connection(CONTROL, rank).filter(|_| !is_subject) {
                hubs[CONTROL].send_control(connection, if alive.contains(rank) { &whole } else { &rest }, false);
            }
        }
        if !alive.is_empty() {
            self.vouch(call.caller, alive, hubs);
        }
    }

    fn vouch(&mut self, caller: Rank, alive: RankSet, hubs: &mut [Hub]) {
        if caller != self.peers.me {
            let back = self.calling.heard.get(&caller).and_then(|&(_, via)| self.connection(CONTROL, via));
            if let Some(connection) = back {
                hubs[CONTROL].send_control(connection, &CallMessage::Vouch { caller, alive }.encode(), false);
            }
            return;
        }
        for (side, hub) in hubs.iter_mut().enumerate() {
            for connection in alive.iter().filter_map(|rank| self.hopeful_connection(side, rank)) {
                hub.reprieve(connection, self.call_interval() * VOUCHED_INTERVALS);
            }
        }
    }

    /// The connection to a rank that is being called, and may yet dial.
    fn hopeful_connection(&self, side: usize, rank: Rank) -> Option<ConnectionId> {
        self.calling.wanted.get(&(side, rank)).filter(|wanted| !wanted.is_refused_here)?;
        self.connection(side, rank)
    }
}
