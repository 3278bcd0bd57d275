//! A rank's close (I10), in two steps.
//!
//! First all that it has sent is acknowledged. Only then are the goodbyes said, so that news of the departure cannot
//! overtake a message that is still on its way.
//!
//! In a large group it first waits a moment to see whether all ranks are closing [`together`], which spares both steps.

use std::time::Duration;

use wireup_core::internal::{Countdown, Live, Purpose};
use wireup_core::{ConnectionId, Rank, Time};

use crate::gate::{CONTROL, Hub};
use crate::members::Members;
use crate::together::{self, Together, Word};

/// How long a rank that has failed goes on trying to tell the others why.
pub(crate) const AFTER_FAILURE: Duration = Duration::from_millis(500);
/// How long a rank that closes just after joining waits for a link to say goodbye on.
const WITNESS: Duration = Duration::from_secs(5);
/// The last sweep of a close of all ranks shares the processors with those that exit behind it. A rank that gave it
/// up would dial them again.
const LAST_SWEEP_SLOWNESS: u32 = 4;
/// How many connections are closed between two polls, in a small group.
const GOODBYES_PER_POLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    /// It waits for the next sweep of a close of all ranks, each time for `patience`.
    Together {
        me: Rank,
        patience: Duration,
        until: Time,
    },
    /// It has passed the last sweep on, and hangs up once that has been flushed.
    Going {
        me: Rank,
    },
    /// Until `witness_by`, it also waits for its [`Witnesses`], so that the others can hear that it has left.
    Draining {
        witness_by: Option<Time>,
    },
    /// Some goodbyes are left for the next poll.
    Parting,
    Parted,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Leaving {
    stage: Stage,
    deadline: Countdown,
    size: u32,
    witnesses: Witnesses,
}

/// The links that a close waits for, if they are still being made. One control link is the least.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Witnesses {
    /// Where the group can recover, a quorum may depend on who has left, and one witness may be leaving too.
    pub needs_all: bool,
    /// Those to ranks that may have lost the roster on its way, and can only get it again from this one, the root.
    pub orphans: Vec<ConnectionId>,
}

impl Witnesses {
    fn are_lacking(&self, hub: &Hub) -> bool {
        let may_witness =
            |live: &&Live| live.peer().incarnation != hub.me().incarnation && (live.is_open() || !live.is_refused());
        let is_down = |live: &Live| !live.is_open();
        let mut others = to_members(hub).filter(may_witness).peekable();
        self.orphans.iter().filter_map(|&orphan| hub.get(orphan)).filter(may_witness).any(is_down)
            || if self.needs_all { others.any(is_down) } else { others.peek().is_some() && others.all(is_down) }
    }
}

/// The connections to members, this rank included.
pub(crate) fn to_members(hub: &Hub) -> impl Iterator<Item = &Live> {
    hub.connections().filter(|live| matches!(live.purpose(), Purpose::Member { .. }))
}

/// Does something to every connection to a member.
fn each_member(hubs: &mut [Hub], mut act: impl FnMut(usize, &mut Hub, ConnectionId)) {
    for (side, hub) in hubs.iter_mut().enumerate() {
        to_members(hub).map(Live::id).collect::<Vec<_>>().into_iter().for_each(|connection| act(side, hub, connection));
    }
}

/// Whether a close of all ranks can still come about, as far as `me` knows.
fn may_close_together(me: Rank, members: &Members) -> bool {
    let mut neighbours = together::children(me, members.roster().size()).chain(together::parent(me));
    let (overlay, is_whole) = (members.overlay(), members.roster().shortfall().is_none());
    (is_whole && overlay.left().is_empty() && overlay.failed().is_empty())
        && neighbours.all(|rank| members.connection(CONTROL, rank).is_some())
}

impl Leaving {
    /// Starts to leave a group of `size`. A rank that `has_failed` has told the others so, and needs no witness. One
    /// that has `company`, its rank and how long it can spare, waits to see whether all are closing.
    pub fn start(
        hubs: &mut [Hub],
        patience: Duration,
        size: u32,
        has_failed: bool,
        witnesses: Witnesses,
        company: Option<(Rank, Duration)>,
    ) -> Leaving {
        let now = hubs[CONTROL].now();
        let witness_by = (!has_failed && witnesses.are_lacking(&hubs[CONTROL])).then_some(now + WITNESS);
        let stage = match company.filter(|_| !has_failed && witness_by.is_none()) {
            Some((me, spare)) => {
                let patience = together::patience(size).min(spare.min(patience) / 8);
                Stage::Together { me, patience, until: now + patience }
            }
            None => Stage::Draining { witness_by },
        };
        let leaving = Leaving { stage, deadline: Countdown::timeout(now, patience), size, witnesses };
        for (side, hub) in hubs.iter_mut().enumerate() {
            hub.leave();
            let members = to_members(hub).map(|live| (live.id(), !live.is_delivered() || witness_by.is_some()));
            for (connection, is_needed) in members.collect::<Vec<_>>() {
                if is_needed {
                    hub.hurry(connection);
                }
                leaving.include(side, connection, hub);
            }
        }
        leaving
    }

    /// Goodbyes get a moment even if the deadline has gone on draining.
    fn patience(&self, now: Time) -> Duration {
        self.deadline.left(now).max(AFTER_FAILURE)
    }

    /// Has a connection to a member take part, also one that has become ready since the start.
    pub fn include(&self, side: usize, connection: ConnectionId, hub: &mut Hub) {
        if let Stage::Together { .. } | Stage::Going { .. } = self.stage {
            return hub.decline(connection);
        }
        hub.drain(connection);
        if side != CONTROL || !matches!(self.stage, Stage::Draining { .. }) {
            hub.close(connection, self.patience(hub.now()));
        }
    }

    pub fn next_deadline(&self) -> Time {
        match self.stage {
            Stage::Draining { witness_by } => self.deadline.due().min(witness_by.unwrap_or(Time::NEVER)),
            Stage::Together { until, .. } => until,
            Stage::Going { .. } | Stage::Parting => Time::ZERO,
            Stage::Parted => Time::NEVER,
        }
    }

    /// A connection to a member has ended, so not all ranks will close together.
    pub fn handle_ended(&mut self) {
        if let Stage::Together { until, .. } = &mut self.stage {
            *until = Time::ZERO;
        }
    }

    /// Takes the next steps of a close of all ranks, or gives that up. Says whether there is something to flush.
    pub fn advance_together(&mut self, together: &mut Together, members: &Members, hubs: &mut [Hub]) -> bool {
        let (now, size) = (hubs[CONTROL].now(), self.size);
        let (me, patience, until) = match self.stage {
            Stage::Together { me, patience, until } => (me, patience, until),
            Stage::Going { me } => {
                let below = together::children(me, size).filter_map(|child| members.connection(CONTROL, child));
                below.for_each(|connection| hubs[CONTROL].hang_up(connection, true));
                each_member(hubs, |_, hub, connection| hub.hang_up(connection, false));
                self.part(&mut hubs[CONTROL]);
                return true;
            }
            _ => return false,
        };
        let mut has_spoken = false;
        while let Some(word) = together.poll_word(me, size, || hubs.iter().flat_map(to_members).all(Live::is_unneeded))
        {
            if word == Word::All {
                each_member(hubs, |_, hub, connection| hub.excuse(connection));
            }
            let to = together::children(me, size).filter(|_| !word.goes_up());
            let to = to.chain(together::parent(me).filter(|_| word.goes_up()));
            for connection in to.filter_map(|rank| members.connection(CONTROL, rank)) {
                hubs[CONTROL].send_control(connection, &word.encode(), false);
            }
            has_spoken = true;
            self.stage = match word {
                Word::Go => Stage::Going { me },
                Word::Known => Stage::Together { me, patience, until: now + patience * LAST_SWEEP_SLOWNESS },
                _ => Stage::Together { me, patience, until: now + patience },
            };
        }
        if !has_spoken && (until <= now || !may_close_together(me, members)) {
            self.stage = Stage::Draining { witness_by: None };
            each_member(hubs, |side, hub, connection| self.include(side, connection, hub));
            return true;
        }
        has_spoken
    }

    /// Begins the goodbyes if all is delivered and the rendezvous no longer `lingers`. Says whether it did.
    pub fn advance(&mut self, hubs: &mut [Hub], lingers: bool) -> bool {
        let (Stage::Draining { witness_by }, [control, data @ ..]) = (&mut self.stage, hubs) else { return false };
        witness_by.take_if(|by| *by <= control.now() || !self.witnesses.are_lacking(control));
        let is_drained = || to_members(control).all(Live::is_delivered) && data.iter().all(Hub::is_empty);
        if !self.deadline.advance(control.now()) && (witness_by.is_some() || lingers || !is_drained()) {
            return false;
        }
        self.part(control);
        true
    }

    fn part(&mut self, control: &mut Hub) {
        self.stage = Stage::Parting;
        control.change_gate(|gate| gate.service = Err("it is closing"));
        self.say_goodbyes(control);
    }

    /// Says the next few goodbyes. Between them the peers' own are heard, which then need only an answer.
    pub fn say_goodbyes(&mut self, hub: &mut Hub) {
        if self.stage != Stage::Parting {
            return;
        }
        let open = hub.connections().filter(|live| !live.is_closing()).map(Live::id);
        let most = GOODBYES_PER_POLL.max(self.size as usize / 16);
        let next: Vec<_> = open.take(most).collect();
        if next.len() < most {
            self.stage = Stage::Parted;
        }
        next.into_iter().for_each(|connection| hub.close(connection, self.patience(hub.now())));
    }

    pub fn is_over(&self, hubs: &[Hub]) -> bool {
        matches!(self.stage, Stage::Parting | Stage::Parted) && hubs.iter().all(Hub::is_empty)
    }
}
