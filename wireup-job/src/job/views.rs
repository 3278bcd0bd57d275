//! Opening and closing views, and what their members tell each other.

use std::time::Duration;

use wireup_core::internal::{Context, Lane, Source};
use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time, Transport};

use super::{Job, closed};
use crate::gate::CONTROL;
use crate::members::Need;
use crate::overlay::{gossip_pause, stall_delay};
use crate::views::messages::ViewMessage;
use crate::views::roll::Roll;
use crate::views::view::View;
use crate::views::{Open, Wait};

/// How many members a slow receive from any of them asks after. In a larger view it asks none.
const MAX_WATCHED: u32 = 32;
/// How many notices of closed views may wait to be sent. Whoever is left out asks again.
const MAX_OWED: usize = 4096;

fn usage(problem: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Usage, Phase::Setup, problem)
}

impl<T: Transport> Job<T> {
    /// The view of the present generation, until it is closed.
    pub fn first_view(&self) -> Option<View> {
        self.views.open.get(&Context(self.lineage().number)).map(|open| open.view.clone())
    }

    /// Opens the view of the `ranks` of `parent`, in that order. It matches the one that each of them makes of that
    /// list as many times before.
    pub fn open_listed(&mut self, parent: &View, ranks: &[Rank]) -> Result<View, Error> {
        let outer = ranks.iter().map(|&rank| parent.check(rank, Phase::Setup)).collect::<Result<Vec<_>, _>>()?;
        let (me, shown) = (parent.rank(), || ranks.iter().copied().collect::<RankSet>());
        if !ranks.contains(&me) {
            return Err(usage(format!("rank {me} cannot make a sub-group that it is not in: [{}]", shown())));
        }
        if shown().len() < ranks.len() {
            return Err(usage(format!("the list of a sub-group names a rank twice: [{}]", shown())));
        }
        let context = self.next_context(parent, ranks)?;
        self.open_view(context, outer)
    }

    /// Opens this rank's part of a split of `parent`. For each split, every member calls this or `skip_part`.
    pub fn open_part(&mut self, parent: &View, ranks: &[Rank]) -> Result<View, Error> {
        let context = self.next_context(parent, &[])?;
        self.open_view(context, ranks.iter().map(|&rank| parent.outer(rank)).collect())
    }

    /// This rank has no part in a split of `parent`.
    pub fn skip_part(&mut self, parent: &View) -> Result<(), Error> {
        self.next_context(parent, &[]).map(|context| self.close_view(context))
    }

    fn next_context(&mut self, parent: &View, list: &[Rank]) -> Result<Context, Error> {
        self.membership()?;
        self.view_ending(parent.context()).map_or(Ok(()), Err)?;
        self.views.open.get_mut(&parent.context()).map(|open| open.next_context(list)).ok_or_else(closed)
    }

    pub(super) fn open_view(&mut self, context: Context, outer: Vec<Rank>) -> Result<View, Error> {
        let view = View::of(context, outer, self.rank().unwrap_or_default());
        let is_fresh = !self.views.open.contains_key(&context) && !self.hubs[CONTROL].is_retired(context);
        let view = view.filter(|_| is_fresh).ok_or_else(|| usage("this group exists already, or lacks this rank"))?;
        self.views.open.insert(context, Open::new(view.clone()));
        self.review_view(context);
        Ok(view)
    }

    /// Closes a view: its receives fail, and its messages are thrown away, now and when they come. Its sends go on.
    pub fn close_view(&mut self, context: Context) {
        self.hubs.iter_mut().for_each(|hub| hub.retire(context, &closed()));
        let askers = self.views.open.remove(&context).into_iter().flat_map(|open| open.askers);
        self.views.owed.extend(askers.map(|(side, rank)| (side, rank, context)));
        self.views.are_troubled = self.views.open.values().any(Open::is_troubled);
        self.changes += 1;
        self.flush();
    }

    /// Ends all that is done in the open views, whose generation is over.
    pub(super) fn end_views(&mut self, cause: &Error) {
        for (&context, open) in self.views.open.iter_mut().filter(|(_, open)| open.ending.is_none()) {
            self.hubs.iter_mut().for_each(|hub| hub.retire(context, cause));
            let (_, first) = open.broken.take().unwrap_or((0, cause.clone()));
            (open.broken, open.ending) = (Some((0, first)), Some(cause.clone()));
        }
        self.views.are_troubled = true;
        self.changes += 1;
    }

    /// Why nothing more can be done in a view, if its generation is over.
    #[inline]
    pub(super) fn view_ending(&self, context: Context) -> Option<Error> {
        if self.views.are_troubled { self.views.open.get(&context)?.ending.clone() } else { None }
    }

    /// Whether a message of that view has still to leave, or to be taken.
    pub fn is_sending(&self, context: Context) -> bool {
        self.hubs.iter().any(|hub| hub.connections().any(|live| live.is_sending(context)))
    }

    /// The first failure through which a message to a member of `view` is unacknowledged.
    pub fn loss_in(&self, view: &View) -> Option<&Error> {
        self.members.as_ref()?.loss_among(|rank| view.inner(rank).is_some())
    }

    /// Whether the collectives of a view can fail without the job.
    #[inline]
    pub(crate) fn contains_failures(&self, context: Context) -> bool {
        context != Context(0) || self.recovery.is_some()
    }

    /// The first collective of a view that cannot finish, and why.
    #[inline]
    pub fn broken(&self, context: Context) -> Option<&(u64, Error)> {
        if self.views.are_troubled { self.views.open.get(&context)?.broken.as_ref() } else { None }
    }

    /// This rank takes no part in the collectives of a view from `number` on. Tells the inner ranks `neighbours`.
    pub(crate) fn break_view(
        &mut self,
        view: &View,
        number: u64,
        error: &Error,
        neighbours: impl Iterator<Item = Rank>,
    ) {
        self.note_broken(view.context(), number, error);
        // The news of a death travels by itself.
        if self.view_ending(view.context()).is_none() && !error.blamed().iter().any(|rank| self.failed().contains(rank))
        {
            let news = ViewMessage::Broken { number, error: error.clone() };
            neighbours.for_each(|rank| self.tell(CONTROL, view.outer(rank), view.context(), &news));
            self.flush();
        }
    }

    fn note_broken(&mut self, context: Context, number: u64, error: &Error) {
        if let Some(open) = self.views.open.get_mut(&context) {
            let broken = open.broken.get_or_insert_with(|| (number, error.clone()));
            broken.0 = broken.0.min(number);
            self.views.are_troubled = true;
            self.changes += 1;
        }
    }

    /// Why nothing more will come in a view from one member or from any, although the job could still bring it.
    #[cold]
    pub(super) fn view_obstacle(&self, side: usize, context: Context, from: Option<Rank>) -> Option<Error> {
        let open = self.views.open.get(&context)?;
        if open.ending.is_some() {
            return open.ending.clone();
        }
        let Some(rank) = from else { return open.alone.clone() };
        open.left[side].contains(rank).then(|| self.left_view_error(rank))
    }

    fn left_view_error(&self, rank: Rank) -> Error {
        let problem = format!("{} has closed this group", self.describe(&rank.into()));
        Error::new(ErrorKind::PeerLeft, Phase::Transfer, problem).blaming(rank)
    }

    /// Ranks have failed or left.
    pub(super) fn review_views(&mut self) {
        if self.membership().is_err() {
            return;
        }
        self.views.open.keys().copied().collect::<Vec<_>>().into_iter().for_each(|context| self.review_view(context));
    }

    fn review_view(&mut self, context: Context) {
        let (Some(open), Some(members)) = (self.views.open.get(&context), &self.members) else { return };
        let (view, side) = (&open.view, self.hubs.len() - 1);
        // The job itself sees to the receives of its first view, unless members have closed only that.
        let is_watched = context != Context(0) || !open.left[side].is_empty();
        if !is_watched && !self.contains_failures(context) {
            return;
        }
        let failed = view.outer_set(&view.inner_set(self.failed()));
        let is_gone = |rank| open.left[side].contains(rank) || members.error_for(side, rank).is_some();
        let is_alone = is_watched
            && open.alone.is_none()
            && view.size() > 1
            && view.members().all(|rank| Some(rank) == self.rank() || is_gone(rank));
        let cause =
            failed.iter().next().filter(|_| self.contains_failures(context)).and_then(|rank| self.peer_error(rank));
        let (is_whole, is_watching) = (open.broken.as_ref().is_none_or(|broken| broken.0 > 0), open.alone.is_none());
        if let Some(cause) = cause.as_ref().filter(|_| is_whole) {
            self.note_broken(context, 0, cause);
        }
        let problem = "every other rank of this group has left or failed";
        let alone = is_alone.then(|| Error::new(ErrorKind::PeerLeft, Phase::Transfer, problem).blaming(failed));
        // Where the group is to recover, the message that a receive from any rank waits for may have been the dead one's.
        let obstacle = cause.filter(|_| self.recovery.is_some() && is_watching).or(alone);
        if let Some((error, open)) = obstacle.zip(self.views.open.get_mut(&context)) {
            self.hubs.iter_mut().for_each(|hub| hub.fail_receives_in(context, Some(Source::Any), &error));
            (open.alone, self.views.are_troubled) = (Some(error), true);
        }
    }

    fn tell(&mut self, side: usize, rank: Rank, context: Context, message: &ViewMessage) {
        if let Ok(connection) = self.link(side, rank, Need::Control) {
            self.hubs[side].send_control(connection, &message.encode(context), false);
        }
    }

    /// Says that a receive from `source` is dragging on. That rank is dialled and asked, so that it would be seen if it
    /// had gone, or closed the view.
    pub fn note_slow_wait(&mut self, context: Context, source: Option<Rank>) {
        let Some(view) = self.views.open.get(&context).map(|open| open.view.clone()) else { return };
        let everyone =
            view.members().filter(|_| source.is_none() && context != Context(0) && view.size() <= MAX_WATCHED);
        for rank in source.into_iter().chain(everyone).filter(|&rank| rank != view.outer(view.rank())) {
            let _ = self.link(CONTROL, rank, Need::Watch);
            self.ask_after(CONTROL, rank, context);
            // A sender that lacked descriptors may have given this rank up on the data transport alone.
            if source.is_some() && self.policy == FailurePolicy::Isolate && self.hubs.len() > 1 {
                let _ = self.link(self.side_of(Lane::User), rank, Need::Watch);
            }
        }
    }

    fn ask_after(&mut self, side: usize, rank: Rank, context: Context) {
        self.tell(side, rank, context, &ViewMessage::Roll { number: 0, entered: RankSet::new(), wants_answer: false });
    }

    pub(super) fn handle_view_message(&mut self, side: usize, from: Rank, bytes: &[u8]) {
        let (context, message) = match ViewMessage::decode(bytes) {
            Ok(decoded) => decoded,
            Err(malformed) => {
                let now = self.hubs[CONTROL].now();
                return self.members.iter_mut().for_each(|members| members.handle_malformed(from, malformed, now));
            }
        };
        let Some(open) = self.views.open.get_mut(&context) else {
            let is_asking = matches!(message, ViewMessage::Roll { .. });
            if is_asking && self.hubs[CONTROL].is_retired(context) && self.views.owed.len() < MAX_OWED {
                self.views.owed.insert((side, from, context));
            }
            return;
        };
        let Some(member) = open.view.inner(from) else { return };
        match message {
            ViewMessage::Broken { number, error } => self.note_broken(context, number, &error),
            ViewMessage::Left => self.handle_left_view(side, from, context),
            ViewMessage::Roll { number, entered, wants_answer } => {
                open.askers.insert((side, from));
                let soon = self.hubs[CONTROL].now() + gossip_pause(open.view.size());
                let entered = match &mut open.wait {
                    Wait::Timed(roll) if roll.number == number => {
                        roll.handle_heard(member, &entered, soon);
                        self.views.due = self.views.due.min(roll.due);
                        roll.entered.clone()
                    }
                    _ => open.view.rank().into(),
                };
                let answer = match open.broken.clone() {
                    _ if !wants_answer => return,
                    Some((number, error)) => ViewMessage::Broken { number, error },
                    None if open.entered >= number => ViewMessage::Roll { number, entered, wants_answer: false },
                    None => return,
                };
                self.tell(side, from, context, &answer);
            }
        }
    }

    fn handle_left_view(&mut self, side: usize, from: Rank, context: Context) {
        if !self.views.open.get_mut(&context).is_some_and(|open| open.left[side].insert(from)) {
            return;
        }
        self.views.are_troubled = true;
        let error = self.left_view_error(from);
        if let Some(incarnation) = self.members.as_ref().and_then(|members| members.roster().incarnation(from)) {
            self.hubs[side].fail_receives_in(context, Some(Source::Member(incarnation)), &error);
        }
        if side + 1 < self.hubs.len() {
            self.ask_after(side + 1, from, context);
        }
        self.review_view(context);
    }

    /// Tells those who have asked of the views that this rank has closed, behind its last message there.
    #[cold]
    pub(super) fn pay_view_notices(&mut self) {
        let Some(members) = &self.members else { return };
        self.views.owed.retain(|&(side, rank, context)| {
            let hub = &mut self.hubs[side];
            let Some(live) = members.connection(side, rank).and_then(|id| hub.get(id)) else { return false };
            let (connection, must_wait) = (live.id(), live.is_sending(context));
            if !must_wait {
                hub.send_control(connection, &ViewMessage::Left.encode(context), false);
            }
            must_wait
        });
    }

    /// Says that this rank has entered collective `number` of a view, counted from 1, and will wait at most `patience`.
    #[inline(always)]
    pub fn enter_collective(&mut self, context: Context, number: u64, patience: Option<Duration>) {
        (self.in_collective, self.views.has_untimed) = (true, true);
        if context == Context(0) {
            let now = self.hubs[CONTROL].now();
            self.members.iter_mut().for_each(|members| members.handle_entered(number, patience, now));
        } else if let Some(open) = self.views.open.get_mut(&context) {
            (open.entered, open.wait, open.has_asked) = (number, Wait::Untimed(patience), false);
        }
    }

    /// Says that this rank is done with collective `number` of a view.
    #[inline(always)]
    pub fn finish_collective(&mut self, context: Context, number: u64, was_barrier: bool) {
        self.in_collective = false;
        if context == Context(0) {
            let now = self.hubs[CONTROL].now();
            self.members.iter_mut().for_each(|members| members.handle_finished(number, was_barrier, now));
        } else if let Some(open) = self.views.open.get_mut(&context).filter(|open| number >= open.entered) {
            open.wait = Wait::None;
        }
    }

    /// The outer ranks that have not entered collective `number` of a view, once it has stalled for long enough to ask.
    pub fn not_entered(&self, context: Context, number: u64) -> Option<RankSet> {
        if context == Context(0) {
            return self.members.as_ref()?.overlay().not_entered(number);
        }
        let open = self.views.open.get(&context).filter(|open| open.has_asked)?;
        let Wait::Timed(roll) = &open.wait else { return None };
        (roll.number == number).then(|| open.view.outer_set(&roll.entered.complement(open.view.size())))
    }

    /// Starts the clock for the collectives that have been entered since the last call, and still wait.
    #[inline]
    pub(super) fn time_waits(&mut self, now: Time) {
        if std::mem::take(&mut self.views.has_untimed) {
            self.members.iter_mut().for_each(|members| members.time_wait(now));
            for Open { view, entered, wait, .. } in self.views.open.values_mut() {
                if let Wait::Untimed(patience) = *wait {
                    let due = now + stall_delay(view.size(), patience);
                    *wait = Wait::Timed(Roll::new(*entered, view.rank(), view.size(), due));
                    self.views.due = self.views.due.min(due);
                }
            }
        }
    }

    /// Holds the rounds of roll calls that are due.
    pub(super) fn call_rolls(&mut self, now: Time) {
        let (mut rounds, mut due) = (Vec::new(), Time::NEVER);
        for Open { view, wait, has_asked, .. } in self.views.open.values_mut() {
            let Wait::Timed(roll) = wait else { continue };
            if roll.due <= now {
                let asked = roll.next_round(view.rank(), view.size(), now, gossip_pause(view.size()));
                let call = ViewMessage::Roll { number: roll.number, entered: roll.entered.clone(), wants_answer: true };
                rounds.push((view.context(), view.outer_set(&asked), call));
                *has_asked = true;
            }
            due = due.min(roll.due);
        }
        self.views.due = due;
        for (context, asked, call) in rounds {
            asked.iter().for_each(|rank| self.tell(CONTROL, rank, context, &call));
        }
    }
}
