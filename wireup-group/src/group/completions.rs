//! Waiting for whichever of many requests ends first.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase};

use super::Group;
use crate::shared::Shared;
use crate::{Event, Request};

/// Tells an event loop which of its requests have ended, and of the group's events. Waiting costs nothing for the requests
/// that are still pending. The loop keeps the requests, which may be of any kind, and of any group of the same job.
///
/// ```
/// # wireup_group::doctest_ranks(3, |group| {
/// use wireup_group::{Rank, Ready, Tag};
///
/// if group.rank() != Rank(0) {
///     return group.send(Rank(0), Tag(0), b"done");
/// }
/// let set = group.completion_set();
/// let mut requests = [1, 2].map(|rank| group.post_recv(Rank(rank), Tag(0), None));
/// for (token, request) in (0..).zip(&mut requests) {
///     set.add(request, token)?;
/// }
/// let mut left = requests.len();
/// while left > 0 {
///     match set.wait(None) {
///         Some(Ready::Request(token)) => left -= requests[token as usize].test()?.iter().count(),
///         other => println!("{other:?}"),
///     }
/// }
/// # Ok(()) });
/// ```
pub struct CompletionSet {
    shared: Arc<Shared>,
    id: u64,
}

/// What a [`CompletionSet`] has for its loop.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ready {
    /// [`test`](Request::test) the request that was added with this token. A send, a receive or a collective has ended. If
    /// a probe or a ping turns out not to have, it stays in the set.
    Request(u64),
    /// An event of the group that made the set. [`Group::poll_event`] will not give it again.
    Event(Event),
}

impl Group {
    /// An empty set.
    pub fn completion_set(&self) -> CompletionSet {
        let id = self.shared.handover.with(|engine| engine.watches.wakers.new_set());
        CompletionSet { shared: self.shared.clone(), id }
    }
}

impl CompletionSet {
    /// Has [`wait`](CompletionSet::wait) give `token` when `request` has ended, which may be at once. The request leaves
    /// the set when it gives its result, is dropped, is added again, or is polled as a future.
    ///
    /// A request of another job is [`ErrorKind::Usage`].
    pub fn add<T>(&self, request: &mut Request<T>, token: u64) -> Result<(), Error> {
        if !request.shares_job(&self.shared) {
            return Err(Error::new(ErrorKind::Usage, Phase::Transfer, "the request belongs to another job"));
        }
        request.enlist(self.id, token);
        Ok(())
    }

    /// The next event or request, if there is one within `timeout`. With `None` it waits for as long as that takes, and
    /// with zero it polls the group once. Requests come in the order in which they ended.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<Ready> {
        self.shared.handover.wait(
            |now| now.checked_add(timeout?),
            |engine| {
                self.shared
                    .next_event(engine)
                    .map(Ready::Event)
                    .or_else(|| engine.next_ready(self.id).map(Ready::Request))
            },
        )
    }
}

impl Drop for CompletionSet {
    fn drop(&mut self) {
        if self.shared.origin.is_forked() {
            // The engine is the parent's. The last reference to it must never go here.
            std::mem::forget(self.shared.clone());
        }
    }
}

impl fmt::Debug for CompletionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionSet").finish_non_exhaustive()
    }
}
