//! The one driver of collectives, of which each view has its own. They begin one after another, in the order posted.
//!
//! Every collective sends signals up and down one [tree](crate::tree), whatever else it does, and each message names its
//! call. The tree is the same for all calls, so ranks that differ anywhere meet on one of its edges, and the group fails
//! with both calls (I13). A barrier is those signals and nothing more, and an allgather's bytes ride on them. A
//! broadcast's bytes take a tree of their own, so it yields as soon as they have passed, and its signals go on behind
//! it. Barriers, allgathers and the close wait for all earlier signals. A collective on [vectors](vector) begins with the
//! signals, and sends its data once they have shown that all agree.

mod call;
mod drivers;
mod errors;
mod memory;
mod operands;
mod progress;
mod run;
mod scope;
mod shortcut;
mod table;
mod values;
mod vector;
mod vectors;

use std::collections::VecDeque;
use std::time::Duration;

use wireup_core::internal::Lane;
use wireup_core::{Error, ErrorKind, Phase, RankSet, Transport};

use self::call::Call;
pub use self::drivers::Drivers;
pub use self::progress::Shortcut;
use self::run::{Ops, Run};
use self::scope::Scope;
pub use self::values::{Collective, Outcome};
pub use self::vector::Vector;
use crate::{Job, View};

/// The most collectives that may be posted and not yet taken.
const MAX_POSTED: usize = 4096;
/// The most collectives that may have begun and not be known to be agreed. The next one waits.
const MAX_RUNNING: usize = 32;
/// How much one [`advance`](Collectives::advance) copies or reduces, so that its caller can soon let go of its lock.
const BYTES_PER_ADVANCE: usize = 1 << 20;

/// A collective that has not yielded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Posted {
    /// Until it begins.
    entry: Option<Collective>,
    vector: Option<Box<Vector>>,
    patience: Option<Duration>,
    /// Whether anyone will ask for the result.
    wanted: bool,
    /// Whether a wait for it has been given up.
    overdue: bool,
}

/// A blocking call that timed out. Calling it again takes this up, and does not begin another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Interrupted {
    number: u64,
    call: Call,
    digest: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Standing {
    #[default]
    Open,
    /// The view is to be closed as soon as nothing is left here.
    Closing,
    Closed,
}

/// One rank's collectives in one view, which are numbered from 1 and yield in that order. [`Drivers`] runs it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Collectives {
    scope: Scope,
    /// Those after the last that has yielded.
    posted: VecDeque<Posted>,
    yielded: u64,
    /// Broadcasts that have yielded and still signal, and then the first of `posted` if it has begun.
    running: VecDeque<Run>,
    spare: Ops,
    /// In order of number.
    results: VecDeque<(u64, Result<Outcome, Error>)>,
    interrupted: Option<Interrupted>,
    /// The collective that the job has been told this rank is waiting in.
    waits_in: Option<u64>,
    standing: Standing,
    advanced_at: Option<u64>,
    /// What is left of [`BYTES_PER_ADVANCE`]. With none, there is more to do at once.
    budget_bytes: usize,
    /// The error for all that are posted, while the first one's memory is still on its way back.
    failing: Option<Error>,
    /// Ended vectors that nobody will ask for. Their memory is the caller's to drop.
    orphans: Vec<Vector>,
}

impl Collectives {
    fn new(view: View) -> Collectives {
        Collectives { scope: Scope::new(view), ..Collectives::default() }
    }

    /// Gives the collective's number. It begins at the next [`advance`](Collectives::advance), and its caller will
    /// wait at most `patience`. After an error, nothing has been posted.
    #[inline]
    pub fn post<T: Transport>(
        &mut self,
        job: &Job<T>,
        mut collective: Collective,
        patience: Option<Duration>,
    ) -> Result<u64, Error> {
        let refusal = |kind, problem: String| Err(Error::new(kind, Phase::Collective, problem));
        if let Call::Broadcast { root } = collective.call {
            let (size, len, limit) = (self.scope.view.size(), collective.given.len(), job.max_message_bytes());
            if root.0 >= size {
                return refusal(ErrorKind::Usage, format!("there is no rank {root} in a group of {size}"));
            }
            if len > limit && self.scope.view.rank() == root {
                return refusal(ErrorKind::TooLarge, format!("the message has {len} bytes, and the limit is {limit}"));
            }
        }
        if matches!(collective.call, Call::Allgather | Call::Split)
            && job.max_message_bytes() == 0
            && self.scope.view.size() > 1
        {
            return refusal(ErrorKind::TooLarge, "an allgather sends lengths, and the limit is 0 bytes".into());
        }
        match self.interrupted.take() {
            Some(earlier) if earlier.call != collective.call => self.abandon(earlier.number),
            Some(earlier) if earlier.digest == collective.digest() => return Ok(earlier.number),
            Some(earlier) => {
                let call = self.interrupted.insert(earlier).call;
                let problem = format!("{call} has timed out, and can only be called again with the same bytes");
                return refusal(ErrorKind::Usage, problem);
            }
            None => {}
        }
        if self.posted.len() + self.results.len() >= MAX_POSTED {
            let problem = format!("{MAX_POSTED} collectives are posted and not yet taken, which is the limit");
            return refusal(ErrorKind::Exhausted, problem);
        }
        self.posted.push_back(Posted { entry: Some(collective), vector: None, patience, wanted: true, overdue: false });
        self.advanced_at = None;
        Ok(self.yielded + self.posted.len() as u64)
    }

    /// Whether a collective has yet to yield, or to be known as agreed.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.posted.is_empty() || !self.running.is_empty()
    }

    /// The last collective that has yielded its result.
    #[inline]
    pub fn yielded(&self) -> u64 {
        self.yielded
    }

    /// The result of collective `number`, once.
    #[inline]
    pub fn take(&mut self, number: u64) -> Option<Result<Outcome, Error>> {
        if self.results.front()?.0 == number {
            return self.results.pop_front().map(|result| result.1);
        }
        let at = self.results.binary_search_by_key(&number, |result| result.0).ok()?;
        self.results.remove(at).map(|result| result.1)
    }

    fn find(&mut self, number: u64) -> Option<&mut Posted> {
        self.posted.get_mut(number.checked_sub(self.yielded + 1)?.try_into().ok()?)
    }

    /// The other ranks count on this one, so the collective goes on; only its result is dropped.
    pub fn abandon(&mut self, number: u64) {
        if let Some(Ok(Outcome::Vector(vector))) = self.take(number) {
            self.orphans.push(*vector);
        }
        self.find(number).into_iter().for_each(|posted| posted.wanted = false);
    }

    /// A wait for collective `number` has been given up, so a close will not wait for it either.
    pub fn note_impatience(&mut self, number: u64) {
        self.find(number).into_iter().for_each(|posted| posted.overdue = true);
    }

    /// A blocking call of `collective` has timed out. If it is the next to be posted, it gets `number` again.
    pub fn interrupt(&mut self, number: u64, mut collective: Collective) {
        self.note_impatience(number);
        let interrupted = Interrupted { number, call: collective.call, digest: collective.digest() };
        if let Some(earlier) = self.interrupted.replace(interrupted) {
            self.abandon(earlier.number);
        }
    }

    /// Whether the next post may need its [digest](Collective::digest).
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.is_some()
    }

    /// Moves on as far as is possible, and says whether a collective has yielded or ended.
    #[inline]
    pub fn advance<T: Transport>(&mut self, job: &mut Job<T>) -> bool {
        let before = (self.yielded, self.running.len());
        self.budget_bytes = BYTES_PER_ADVANCE;
        while self.is_busy() && self.budget_bytes > 0 && self.advanced_at.replace(job.changes()) != Some(job.changes())
        {
            if self.failing.is_some() {
                self.finish_failing(job);
            } else if let Err(error) = job.failure().cloned().map_or_else(|| self.step(job), Err) {
                self.fail(job, error);
            }
        }
        if self.budget_bytes == 0 {
            self.advanced_at = None;
        }
        self.budget_bytes = self.budget_bytes.min(1);
        self.tell_wait(job);
        before != (self.yielded, self.running.len())
    }

    fn step<T: Transport>(&mut self, job: &mut Job<T>) -> Result<(), Error> {
        let (has_begun, context) = (self.begin_next(job)?, self.scope.view.context());
        if let Some((number, cause)) = job.broken(context).cloned() {
            self.handle_broken(job, number, &cause)?;
        } else if !job.contains_failures(context) && !job.failed().is_empty() {
            self.handle_death(job, has_begun)?;
        }
        let mut wants_flush = false;
        for run in &mut self.running {
            run.step(job, &self.scope)?;
            wants_flush |= std::mem::take(&mut run.wants_flush);
        }
        if wants_flush {
            job.flush();
        }
        self.step_vector(job)?;
        self.retire(job);
        let is_oldest = self.running.len() == 1;
        if let Some(outcome) = self.running.back_mut().and_then(|run| run.poll_outcome(&self.scope, is_oldest)) {
            self.yield_next(Ok(outcome));
            self.retire(job);
        }
        Ok(())
    }

    fn begin_next<T: Transport>(&mut self, job: &mut Job<T>) -> Result<bool, Error> {
        let Some(posted) = self.posted.front_mut().filter(|_| self.running.len() < MAX_RUNNING) else {
            return Ok(false);
        };
        let Some(entry) = posted.entry.take() else { return Ok(false) };
        let number = self.yielded + 1;
        job.enter_collective(self.scope.view.context(), number, posted.patience);
        self.waits_in = Some(number);
        if let Some((_, cause)) = job.broken(self.scope.view.context()).filter(|broken| broken.0 <= number) {
            return Err(errors::ended(number, entry.call, &self.scope, cause));
        }
        self.scope.survey(job);
        if let (Call::Broadcast { .. } | Call::Vector(_), Some(previous)) = (entry.call, self.running.back_mut()) {
            previous.send_early_word(job, &self.scope);
        }
        let is_new = entry.begun.is_none();
        self.running.push_back(Run::enter(job, &self.scope, number, entry, std::mem::take(&mut self.spare))?);
        Ok(is_new)
    }

    /// The view's collectives cannot finish from `number` on. Broadcasts that have yielded do without their signals.
    #[cold]
    fn handle_broken<T: Transport>(&mut self, job: &mut Job<T>, number: u64, cause: &Error) -> Result<(), Error> {
        let Some(last) = self.running.back().filter(|last| last.number >= number) else { return Ok(()) };
        if !last.has_yielded() {
            return Err(last.ended_by(&self.scope, cause));
        }
        self.contain(job, cause);
        Ok(())
    }

    /// Takes no more part in the view's collectives, and says so to those who would wait for this rank.
    fn contain<T: Transport>(&mut self, job: &mut Job<T>, error: &Error) {
        let oldest = self.running.front().map_or(self.yielded + 1, |run| run.number);
        let cause = job.broken(self.scope.view.context()).map_or(error, |broken| &broken.1).clone();
        self.end_runs(job);
        job.break_view(&self.scope.view, oldest, &cause, self.dependants(job).into_iter());
    }

    /// A rank has failed and the group goes on, so signals may never come. Broadcasts that have yielded do without
    /// them, as no later collective can succeed. A barrier or an allgather that is under way may yet end.
    #[cold]
    fn handle_death<T: Transport>(&mut self, job: &mut Job<T>, has_just_begun: bool) -> Result<(), Error> {
        let Some(last) = self.running.back() else { return Ok(()) };
        if last.has_yielded() {
            self.end_runs(job);
        } else if has_just_begun || (matches!(last.call, Call::Broadcast { .. }) && !last.is_agreed()) {
            let failed = job.failed();
            let cause = failed.iter().next().and_then(|rank| job.peer_error(rank)).unwrap_or_else(|| {
                let problem = format!("{} has failed", job.describe(failed));
                Error::new(ErrorKind::PeerFailed, Phase::Collective, problem).blaming(failed.clone())
            });
            return Err(last.ended_by(&self.scope, &cause));
        }
        Ok(())
    }

    /// Drops the oldest runs while they are over.
    fn retire<T: Transport>(&mut self, job: &mut Job<T>) {
        while let Some(run) = self.running.pop_front_if(|run| run.has_yielded() && run.is_over()) {
            if self.waits_in.take_if(|number| *number == run.number).is_some() {
                job.finish_collective(self.scope.view.context(), run.number, true);
            }
            (self.spare, self.advanced_at) = (run.end(job), None);
        }
    }

    fn end_runs<T: Transport>(&mut self, job: &mut Job<T>) {
        self.running.drain(..).for_each(|run| drop(run.end(job)));
        self.advanced_at = None;
    }

    fn yield_next(&mut self, result: Result<Outcome, Error>) {
        (self.yielded, self.advanced_at) = (self.yielded + 1, None);
        let Some(Posted { vector, wanted, .. }) = self.posted.pop_front() else { return };
        match vector {
            None if wanted => self.results.push_back((self.yielded, result)),
            None => {}
            Some(mut vector) if wanted => {
                vector.failure = result.err();
                self.results.push_back((self.yielded, Ok(Outcome::Vector(vector))));
            }
            Some(vector) => self.orphans.push(*vector),
        }
    }

    /// Whoever waits for this rank would wait for ever, so a failure here is the whole job's. Only the loss of a member
    /// is kept to its view, if that is allowed, and a collective that a member has recalled.
    #[cold]
    fn fail<T: Transport>(&mut self, job: &mut Job<T>, error: Error) {
        use ErrorKind::{Closed, Missing, PeerFailed, PeerLeft, Unreachable};
        let context = self.scope.view.context();
        let is_loss = matches!(error.kind(), Missing | PeerFailed | PeerLeft | Unreachable);
        match job.failure() {
            None if (is_loss && job.contains_failures(context)) || job.broken(context).is_some() => {
                self.contain(job, &error)
            }
            None if error.kind() != Closed => job.fail(error.clone()),
            _ => {}
        }
        self.end_runs(job);
        if self.failing.is_none() {
            self.failing = Some(job.failure().cloned().unwrap_or(error));
            self.posted.front_mut().and_then(|posted| posted.vector.as_mut()).into_iter().for_each(|it| it.recall(job));
        }
        self.finish_failing(job);
    }

    /// The job looks for the ranks that are late only while this one is held up, which mere signals do not do.
    fn tell_wait<T: Transport>(&mut self, job: &mut Job<T>) {
        let is_held_up = self.is_closing() || !self.posted.is_empty();
        let context = self.scope.view.context();
        let waits_in = self.running.back().filter(|_| is_held_up).map(|run| run.number);
        match (std::mem::replace(&mut self.waits_in, waits_in), waits_in) {
            (Some(number), None) => job.finish_collective(context, number, false),
            (None, Some(number)) => {
                job.enter_collective(context, number, self.posted.front().and_then(|next| next.patience))
            }
            _ => {}
        }
    }

    /// The first running collective that some ranks are known not to have entered, or else the last.
    fn awaited<T: Transport>(&self, job: &Job<T>) -> Option<(String, RankSet)> {
        let late = |run: &Run| job.not_entered(self.scope.view.context(), run.number).unwrap_or_default();
        let run = self.running.iter().find(|run| !late(run).is_empty()).or(self.running.back())?;
        Some((format!("collective {}, {}", run.number, run.call), late(run)))
    }

    /// What a wait for `number` is waiting for, and the outer ranks that are known not to have entered.
    pub fn explain<T: Transport>(&self, job: &Job<T>, number: u64) -> (String, RankSet) {
        let Some(last) = self.running.back().filter(|_| number > self.yielded) else {
            return ("a collective".into(), RankSet::new());
        };
        if let Some((what, late)) = self.awaited(job).filter(|(_, late)| !late.is_empty()) {
            return (format!("{} to enter {what}", job.describe(&late)), late);
        }
        // The neighbours that this rank has not heard from are usually only waiting too, so they are not named.
        let of_vector =
            self.posted.front().and_then(|posted| posted.vector.as_deref()).into_iter().flat_map(Vector::peers);
        let mut peers =
            self.running.iter().flat_map(Run::peers).chain(of_vector).map(|peer| self.scope.view.outer(peer));
        let stuck = peers.find_map(|peer| job.explain_wait(Lane::Collective, Some(peer)));
        let why = stuck.unwrap_or("no rank is known to be late".into());
        (format!("collective {}, {}: {why}", last.number, last.call), RankSet::new())
    }

    fn begin_close(&mut self) {
        self.standing = Standing::Closing;
    }

    #[inline]
    fn is_closing(&self) -> bool {
        self.standing != Standing::Open
    }

    /// Nobody will call again for a collective that has timed out.
    fn finish_close(&mut self) {
        self.standing = Standing::Closed;
        self.interrupted.take().into_iter().for_each(|interrupted| self.abandon(interrupted.number));
    }

    #[inline]
    fn is_spent(&self) -> bool {
        self.standing == Standing::Closed && self.results.is_empty()
    }

    /// Whether a wait for a collective that has not yielded has been given up.
    fn is_overdue(&self) -> bool {
        self.posted.iter().any(|posted| posted.overdue)
    }

    /// Fails the collectives unless all are over. If this rank just left, the others would blame it and not the rank
    /// that it was waiting for.
    fn give_up<T: Transport>(&mut self, job: &mut Job<T>) -> Option<Error> {
        let error = self.is_busy().then(|| self.impatience(job, u64::MAX))?;
        self.fail(job, error.clone());
        Some(error)
    }
}
