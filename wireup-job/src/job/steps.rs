//! Passing notices and news among a job's parts.

use bytes::Bytes;
use wireup_core::internal::{Cause, Notice, Purpose};
use wireup_core::{ConnectionId, Error, Rank, RankSet, Transport, printable};

use super::event::JobEvent;
use super::{Job, MAX_EVENTS};
use crate::gate::CONTROL;
use crate::generations::Lineage;
use crate::generations::messages::RecoveryMessage;
use crate::joining::JoinNews;
use crate::leaving::{AFTER_FAILURE, Leaving, to_members};
use crate::members::{MemberNews, Need};
use crate::overlay::news_of;
use crate::roster::Entry;
use crate::survey::Surveys;
use crate::together::Word;
use crate::tree::{Placement, Tree};
use crate::views::messages::ViewMessage;

impl<T: Transport> Job<T> {
    /// Goes on, and flushes, until no part has more to say.
    pub(super) fn settle(&mut self) {
        if self.revisions != self.hubs.iter().map(|hub| u64::from(hub.me().advert.revision)).sum() {
            self.handle_own_moved();
        }
        loop {
            for side in 0..self.hubs.len() {
                while let Some((connection, purpose, notice)) = self.hubs[side].poll_notice() {
                    self.handle_notice(side, connection, purpose, notice);
                }
                if let Some(warning) = self.hubs[side].poll_warning() {
                    self.push_event(JobEvent::Warning(warning));
                }
            }
            self.pass_news();
            self.hubs.iter_mut().zip(&mut self.transports).for_each(|(hub, transport)| hub.flush(transport));
            if !self.views.owed.is_empty() {
                self.pay_view_notices();
            }
            if self.hubs.iter().any(|hub| hub.has_notices()) {
                continue;
            }
            let Some(leaving) = &mut self.leaving else { return };
            let members = self.members.as_ref();
            if !members.is_some_and(|members| leaving.advance_together(&mut self.together, members, &mut self.hubs))
                && !leaving.advance(&mut self.hubs, self.joining.rendezvous.lingers_until().is_some())
            {
                return;
            }
        }
    }

    #[cold]
    fn handle_own_moved(&mut self) {
        self.revisions = self.hubs.iter().map(|hub| u64::from(hub.me().advert.revision)).sum();
        let hub = &self.hubs[CONTROL];
        let entry = Entry { identity: hub.me().clone(), data: self.hubs.get(1).map(|hub| hub.me().advert.clone()) };
        self.joining.rendezvous.handle_own_moved(entry, hub.now());
        self.members.iter_mut().for_each(|members| members.handle_own_adverts(&self.hubs));
    }

    #[cold]
    fn handle_notice(&mut self, side: usize, connection: ConnectionId, purpose: Purpose, notice: Notice) {
        let has_ended = matches!(notice, Notice::Ended(_));
        let mut error = None;
        match (purpose, notice) {
            (Purpose::Member { peer, .. }, Notice::Control(bytes)) if ViewMessage::is_one(&bytes) => {
                self.handle_view_message(side, Rank(peer), &bytes)
            }
            (Purpose::Member { peer, .. }, Notice::Control(bytes)) if RecoveryMessage::is_one(&bytes) => {
                self.handle_recovery_message(Rank(peer), &bytes)
            }
            (Purpose::Member { peer, .. }, Notice::Control(bytes)) if Surveys::is_message(&bytes) => {
                self.handle_survey_message(Rank(peer), &bytes)
            }
            (Purpose::Member { peer, .. }, notice) => error = self.handle_member(side, connection, Rank(peer), notice),
            (Purpose::Status, Notice::Ready { .. }) => self.handle_question(connection),
            (Purpose::Join, notice) if self.handle_admission(connection, &notice) => {}
            (Purpose::Join, notice) => self.joining.handle_notice(connection, notice, &mut self.hubs[side]),
            (Purpose::Status | Purpose::Listener(_), _) => {}
        }
        self.pass_news();
        // Only now is it known whether the group has failed, which is then what every operation reports (I11).
        if has_ended {
            let error = self.failure().cloned().or(error).unwrap_or_else(super::closed);
            self.hubs[side].release(connection, &error);
            if matches!(purpose, Purpose::Member { .. }) {
                self.review_views();
            }
        }
    }

    /// Gives the error for the operations of a connection that has ended.
    fn handle_member(&mut self, side: usize, connection: ConnectionId, rank: Rank, notice: Notice) -> Option<Error> {
        let carries_data = side == self.hubs.len() - 1;
        let loss = matches!(notice, Notice::Declined).then(|| self.generation_loss()).flatten();
        let members = self.members.as_mut()?;
        if members.is_far_end(side, rank, connection) {
            // The receives of what this rank sends to itself are here, and must not be told that it has closed.
            let Notice::Ended(ending) = notice else { return None };
            return Some(ending.error(&members.describe(&rank.into())).blaming(rank));
        }
        match notice {
            Notice::Ready { .. } => {
                members.handle_ready(side, rank, connection, &mut self.hubs);
                self.part_in_failure(side, connection);
                self.leaving.iter().for_each(|leaving| leaving.include(side, connection, &mut self.hubs[side]));
            }
            Notice::Control(bytes) => match Word::decode(&bytes).zip(self.joining.rendezvous.rank()) {
                Some((word, me)) => self.together.handle_word(me, rank, word),
                None => members.handle_control(rank, &bytes, &mut self.hubs),
            },
            Notice::Refused => members.handle_refused(side, rank, &mut self.hubs),
            Notice::Swallowed(why) => {
                let text = format!("{} is cut off: {why}", members.describe(&rank.into()));
                self.push_event(JobEvent::Warning(printable(&text)))
            }
            Notice::RailUp(rail) if carries_data => self.push_event(JobEvent::RailUp(rank, rail)),
            Notice::RailDown(rail, why) if carries_data => {
                self.push_event(JobEvent::RailDown(rank, rail, printable(&why)))
            }
            // A wait for a rank that does not poll warns by itself.
            Notice::RailUp(_) | Notice::RailDown(..) | Notice::Unresponsive => {}
            Notice::Declined => {
                self.hubs[side].fail_declined(connection, &loss.unwrap_or_else(|| members.left_error(rank)))
            }
            Notice::Ended(ending) => {
                self.leaving.iter_mut().for_each(Leaving::handle_ended);
                if side == CONTROL && !carries_data && ending.cause == Cause::Goodbye {
                    members.handle_crossed_goodbye(rank, self.hubs[side].now());
                }
                return Some(members.handle_ended(side, rank, &ending, &mut self.hubs));
            }
        }
        None
    }

    #[inline]
    fn pass_news(&mut self) {
        loop {
            if let Some(news) = self.members.as_mut().and_then(|members| members.poll(&mut self.hubs)) {
                self.handle_member_news(news);
            } else if !self.is_late
                && let Some(news) = self.joining.poll(&mut self.hubs[CONTROL], self.failure.is_some())
            {
                self.handle_join_news(news);
            } else {
                return;
            }
        }
    }

    #[cold]
    fn handle_member_news(&mut self, news: MemberNews) {
        self.changes += 1;
        match news {
            MemberNews::Linked => self.joining.rendezvous.release(),
            MemberNews::Left(ranks) => {
                ranks.iter().take(MAX_EVENTS).for_each(|rank| self.push_event(JobEvent::PeerLeft(rank)))
            }
            MemberNews::PeerFailed(error) => self.push_event(JobEvent::PeerFailed(error)),
            MemberNews::GroupFailed(error, news) => self.handle_group_failed(error, news),
            MemberNews::Proven => {}
        }
        self.review_views();
        self.review_generation();
    }

    #[cold]
    fn handle_join_news(&mut self, news: JoinNews) {
        match news {
            JoinNews::Progress(missing) => self.push_event(JobEvent::Progress { missing }),
            JoinNews::Joined(roster, rank) => {
                self.take_seat(roster, rank, RankSet::new().complement(self.size), Lineage::default());
                if !self.hubs[CONTROL].config().heartbeats {
                    self.link_tree(rank);
                }
            }
            JoinNews::Failed(error) => self.report(error),
            JoinNews::Suspect(rank) => {
                if let Ok(connection) = self.link(CONTROL, rank, Need::Suspicion) {
                    self.hubs[CONTROL].hurry(connection);
                }
            }
        }
    }

    /// Starts the links on which this rank's collectives signal.
    fn link_tree(&mut self, me: Rank) {
        let tree = Tree::new(me, &Placement::new(me, (0..self.size).map(|rank| self.host_key(Rank(rank)))));
        for rank in tree.neighbours() {
            if self.link(CONTROL, rank, Need::Control).is_ok() {
                self.tree_links.push(rank);
            }
        }
    }

    /// Fails the group, and tells every rank that can still be told.
    pub(super) fn report(&mut self, error: Error) {
        match &mut self.members {
            Some(members) if self.leaving.is_none() => members.handle_fatal(error, self.hubs[CONTROL].now()),
            // Ranks that did get the roster may be dialling this one, and should hear why it has none.
            None if !error.blamed().is_empty() => self.handle_group_failed(error.clone(), news_of(&error, true)),
            _ => self.handle_group_failed(error, Bytes::new()),
        }
    }

    fn handle_group_failed(&mut self, error: Error, news: Bytes) {
        if self.failure.is_some() {
            return;
        }
        let error = self.own_view_of(error);
        self.failure = Some((error.clone(), news.clone()));
        self.sponsor.stop(&mut self.hubs[CONTROL]);
        // Whatever travels along the start-up tree fails every rank that still hangs in it.
        match self.members.as_ref().is_some_and(|members| members.overlay().has_failed_alone()) {
            true => self.joining.rendezvous.close(),
            false => self.joining.rendezvous.fail(error.clone()),
        }
        for side in 0..self.hubs.len() {
            self.hubs[side].gate_mut().last_words = news.clone();
            for connection in to_members(&self.hubs[side]).map(|live| live.id()).collect::<Vec<_>>() {
                self.part_in_failure(side, connection);
            }
            self.hubs[side].stop_receiving(None, &error);
        }
        self.members.iter_mut().for_each(|members| members.handle_group_failed(&error, &mut self.hubs));
        self.push_event(JobEvent::GroupFailed(error));
    }

    /// Puts the cause ahead of the goodbye, so that no peer blames a rank that only gave up.
    fn part_in_failure(&mut self, side: usize, connection: ConnectionId) {
        let (Some((error, news)), Some(members), hub) = (&self.failure, &self.members, &mut self.hubs[side]) else {
            return;
        };
        let is_awaited = hub.get(connection).is_some_and(|live| match live.purpose() {
            Purpose::Member { peer, .. } => {
                side == CONTROL && !live.is_open() && members.overlay().is_neighbour(Rank(peer))
            }
            _ => false,
        });
        hub.give_up(connection, error);
        if !news.is_empty() {
            hub.send_control(connection, news, is_awaited);
        }
        hub.hurry(connection);
        hub.close(connection, AFTER_FAILURE);
    }
}
