//! The drivers of all of one rank's views. The job closes with the last of them.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_collective::Seat;
use wireup_core::internal::Context;
use wireup_core::{Error, ErrorKind, Phase, RankSet, Transport};

use super::{Collective, Collectives, Outcome, Vector};
use crate::{Job, View};

/// One rank's [`Collectives`], by the context of their view.
///
/// Call [`advance`](Drivers::advance) after a post and after every poll or flush of the job, for as long as
/// [`is_busy`](Drivers::is_busy) holds. Close views, and so the job, through [`close`](Drivers::close).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Drivers {
    /// That of a closed view stays until its results have been taken.
    all: BTreeMap<Context, Collectives>,
    /// Those that have work, so that idle views cost nothing.
    busy: Vec<Context>,
    /// How many views are neither closing nor closed.
    open: usize,
    orphans: Vec<Vector>,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, Phase::Collective, "this rank has closed the group")
}

impl Drivers {
    /// Takes on a view that the job has opened.
    pub fn open(&mut self, view: View) {
        self.open += 1;
        self.all.insert(view.context(), Collectives::new(view));
    }

    /// How many views are neither closing nor closed.
    pub fn open_count(&self) -> usize {
        self.open
    }

    /// The driver of one view.
    #[inline]
    pub fn get(&self, context: Context) -> Option<&Collectives> {
        self.all.get(&context)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, context: Context) -> Option<&mut Collectives> {
        self.all.get_mut(&context)
    }

    /// Changes the driver of one view, other than by posting.
    #[inline]
    pub fn with<R>(&mut self, context: Context, change: impl FnOnce(&mut Collectives) -> R) -> Option<R> {
        let driver = self.all.get_mut(&context)?;
        let result = change(driver);
        self.orphans.append(&mut driver.orphans);
        if driver.is_spent() {
            self.all.remove(&context);
        }
        Some(result)
    }

    /// [`Collectives::post`].
    #[inline]
    pub fn post<T: Transport>(
        &mut self,
        job: &Job<T>,
        context: Context,
        collective: Collective,
        patience: Option<Duration>,
    ) -> Result<u64, Error> {
        let driver = self.all.get_mut(&context).ok_or_else(closed)?;
        let was_busy = driver.is_busy();
        let number = driver.post(job, collective, patience)?;
        if !was_busy && driver.is_busy() {
            self.busy.push(context);
        }
        Ok(number)
    }

    /// This rank's seat in a view, for the executors of its collectives on vectors.
    pub fn seat<T: Transport>(&mut self, job: &Job<T>, context: Context) -> Result<Seat, Error> {
        self.all.get_mut(&context).ok_or_else(closed)?.scope.seat(job)
    }

    /// Like [`post`](Drivers::post). Its outcome is always the vector, and a refusal gives that back too.
    #[inline]
    pub fn post_vector<T: Transport>(
        &mut self,
        job: &Job<T>,
        context: Context,
        vector: Box<Vector>,
        patience: Option<Duration>,
    ) -> Result<u64, (Error, Box<Vector>)> {
        let Some(driver) = self.all.get_mut(&context) else { return Err((closed(), vector)) };
        let was_busy = driver.is_busy();
        let number = driver.post_vector(job, vector, patience)?;
        if !was_busy {
            self.busy.push(context);
        }
        Ok(number)
    }

    /// Gives up a collective on vectors unless it has yielded, and with it all later ones of its view. Gives the vector
    /// if it has not begun. Otherwise that yields within a moment.
    pub fn recall<T: Transport>(&mut self, job: &mut Job<T>, context: Context, number: u64) -> Option<Box<Vector>> {
        self.all.get_mut(&context)?.recall(job, number)
    }

    /// An ended vector that nobody will ask for. Dropping its memory may run code of the caller's.
    #[inline]
    pub fn poll_orphan(&mut self) -> Option<Vector> {
        self.orphans.pop()
    }

    /// Whether there is one.
    #[inline]
    pub fn has_orphans(&self) -> bool {
        !self.orphans.is_empty()
    }

    /// Whether some collective on vectors has pieces under way.
    pub fn is_moving_pieces(&self) -> bool {
        let running = |context| self.all.get(context)?.posted.front()?.vector.as_deref();
        self.busy.iter().filter_map(running).any(Vector::has_transfers)
    }

    /// Whether the last [`advance`](Drivers::advance) has left work that needs no message, so that nobody may sleep.
    pub fn has_more(&self) -> bool {
        self.busy.iter().any(|context| self.all.get(context).is_some_and(|driver| driver.budget_bytes == 0))
    }

    /// [`Collectives::take`].
    #[inline]
    pub fn take(&mut self, context: Context, number: u64) -> Option<Result<Outcome, Error>> {
        self.with(context, |driver| driver.take(number))?
    }

    /// Whether a collective of any view has yet to yield, or to be known as agreed.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// The last collective of a view that has yielded its result.
    pub fn yielded(&self, context: Context) -> u64 {
        self.get(context).map_or(u64::MAX, Collectives::yielded)
    }

    /// Moves on as far as is possible, and says whether a collective has yielded or ended.
    #[inline]
    pub fn advance<T: Transport>(&mut self, job: &mut Job<T>) -> bool {
        let mut has_moved = false;
        loop {
            let (before, count) = (job.changes(), self.busy.len());
            for at in (0..count).rev() {
                let context = self.busy[at];
                let Some(driver) = self.all.get_mut(&context) else { continue };
                has_moved |= driver.advance(job);
                self.orphans.append(&mut driver.orphans);
                if !driver.is_busy() {
                    self.busy.swap_remove(at);
                    if driver.is_closing() {
                        self.finish_close(job, context);
                    }
                }
            }
            // What one driver has flushed may have completed an operation of another.
            if count < 2 || job.changes() == before || self.has_more() {
                return has_moved;
            }
        }
    }

    /// What a wait for a collective is waiting for, and the outer ranks that are known not to have entered.
    pub fn explain<T: Transport>(&self, job: &Job<T>, context: Context, number: u64) -> (String, RankSet) {
        self.get(context).map_or(("a collective".into(), RankSet::new()), |driver| driver.explain(job, number))
    }

    /// The collective that holds a wait up, for people, and the outer ranks that are known not to have entered it.
    pub fn awaited<T: Transport>(&self, job: &Job<T>, context: Context) -> Option<(String, RankSet)> {
        self.get(context)?.awaited(job)
    }

    /// Closes a view, now or in the [`advance`](Drivers::advance) after which it is no longer busy. If a wait for one
    /// of its collectives has been given up, so is the collective, and this gives the error.
    pub fn close<T: Transport>(&mut self, job: &mut Job<T>, context: Context) -> Option<Error> {
        let driver = self.all.get_mut(&context).filter(|driver| !driver.is_closing())?;
        self.open -= 1;
        driver.begin_close();
        if !driver.is_busy() {
            self.finish_close(job, context);
        }
        self.advance(job);
        self.get(context).is_some_and(Collectives::is_overdue).then(|| self.give_up(job, context))?
    }

    /// Ends the collectives of a closing view, or of all once none is open. Gives the error, unless all were over.
    pub fn give_up<T: Transport>(&mut self, job: &mut Job<T>, context: Context) -> Option<Error> {
        let picked = self.all.iter_mut().filter(|(other, _)| self.open == 0 || **other == context);
        let error = picked.filter_map(|(_, driver)| driver.give_up(job)).reduce(|first, _| first);
        self.advance(job);
        error
    }

    /// Whether a close of that view still waits for collectives.
    pub fn holds_up_close(&self, context: Context) -> bool {
        if self.open == 0 { self.is_busy() } else { self.busy.contains(&context) }
    }

    #[cold]
    fn finish_close<T: Transport>(&mut self, job: &mut Job<T>, context: Context) {
        if self.open == 0 && self.busy.is_empty() {
            job.close()
        } else {
            job.close_view(context)
        }
        self.with(context, Collectives::finish_close);
    }
}
