//! The job's latest events, which each of its groups reads at its own pace and in its own ranks.

use std::collections::VecDeque;

use wireup_job::View;

use crate::Event;

/// How many events are kept for a program that does not ask. The oldest go first.
const MAX_EVENTS: usize = 1024;

#[derive(Default)]
pub(crate) struct Events {
    latest: VecDeque<Event>,
    /// How many there have been.
    pub count: u64,
}

impl Events {
    pub(crate) fn push(&mut self, event: Event) {
        if self.latest.len() == MAX_EVENTS {
            self.latest.pop_front();
        }
        self.latest.push_back(event);
        self.count += 1;
    }

    /// The first event after `seen` others that concerns `view`, and how many come before it.
    pub(crate) fn next_for(&self, view: &View, seen: u64) -> (u64, Option<Event>) {
        let dropped = self.count - self.latest.len() as u64;
        let first = seen.max(dropped);
        let mut unseen = (first..).zip(self.latest.range((first - dropped) as usize..));
        unseen.find_map(|(at, event)| Some((at, Some(localize(event.clone(), view)?)))).unwrap_or((self.count, None))
    }
}

fn localize(mut event: Event, view: &View) -> Option<Event> {
    match &mut event {
        Event::PeerLeft { rank } | Event::RailUp { rank, .. } | Event::RailDown { rank, .. } => {
            *rank = view.inner(*rank)?
        }
        Event::Waiting { .. } => {}
        Event::PeerFailed { error } if view.inner_set(error.blamed()).is_empty() => return None,
        Event::PeerFailed { error } | Event::GroupFailed { error } => *error = view.localize(error.clone()),
    }
    Some(event)
}
