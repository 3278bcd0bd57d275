//! What the driver does for collectives on vectors, whose memory has to come back however they end (I15).

use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, Rank, Transport};

use super::vector::{Setting, Vector};
use super::{Collective, Collectives};
use crate::Job;

impl Collectives {
    /// Like [`post`](Collectives::post). Its outcome is always the vector, and a refusal gives that back too.
    #[inline]
    pub(super) fn post_vector<T: Transport>(
        &mut self,
        job: &Job<T>,
        vector: Box<Vector>,
        patience: Option<Duration>,
    ) -> Result<u64, (Error, Box<Vector>)> {
        match self.post(job, Collective::of_call(vector.call()).resumed(vector.begun), patience) {
            Ok(number) => {
                if let Some(posted) = self.posted.back_mut() {
                    posted.vector = Some(vector);
                }
                Ok(number)
            }
            Err(error) => Err((error, vector)),
        }
    }

    /// Moves the next collective on if it is a vector that has begun, and has it yield once it is done.
    #[inline]
    pub(super) fn step_vector<T: Transport>(&mut self, job: &mut Job<T>) -> Result<(), Error> {
        let begun = self.posted.front_mut().filter(|posted| posted.entry.is_none());
        let Some(vector) = begun.and_then(|posted| posted.vector.as_mut()) else { return Ok(()) };
        if vector.step(job, Setting { scope: &self.scope, number: self.yielded + 1 }, &mut self.budget_bytes)? {
            job.flush();
        }
        if vector.is_done() {
            vector.finish(job);
            self.running.back_mut().into_iter().for_each(super::Run::note_yielded);
            self.yield_next(Ok(super::Outcome::Passed));
        }
        Ok(())
    }

    /// Gives up collective `number` unless it has yielded, and with it all later ones of the view. Gives its vector if it
    /// has not begun. Otherwise that yields within a moment.
    #[cold]
    pub(super) fn recall<T: Transport>(&mut self, job: &mut Job<T>, number: u64) -> Option<Box<Vector>> {
        self.find(number)?;
        let error = self.impatience(job, number);
        job.break_view(&self.scope.view, number, &error, self.dependants(job).into_iter());
        let unbegun = self.find(number).filter(|posted| posted.entry.is_some())?;
        unbegun.wanted = false;
        let mut vector = unbegun.vector.take()?;
        vector.failure = Some(error);
        Some(vector)
    }

    /// The error with which this rank gives up waiting for collective `number`.
    pub(super) fn impatience<T: Transport>(&self, job: &Job<T>, number: u64) -> Error {
        let ((what, late), me) = (self.explain(job, number), job.rank().into_iter().collect());
        let problem = format!("{} gave up waiting for {what}", job.describe(&me));
        Error::new(ErrorKind::Missing, Phase::Collective, problem).blaming(if late.is_empty() { me } else { late })
    }

    /// Those who have to be told that this rank takes no more part. The news travels along the tree, but stops at a rank
    /// that has finished. Any rank may be waiting for a large vector's pieces, so the first to give one up tells all.
    pub(super) fn dependants<T: Transport>(&self, job: &Job<T>) -> Vec<Rank> {
        let view = &self.scope.view;
        let is_large = self.posted.iter().flat_map(|posted| &posted.vector).any(|vector| !vector.is_small());
        if is_large && job.broken(view.context()).is_none() {
            return (0..view.size()).map(Rank).filter(|&rank| rank != view.rank()).collect();
        }
        self.scope.tree.neighbours().collect()
    }

    /// Fails all that are posted with the error that [`fail`](Collectives::fail) has left, once their memory is back.
    #[cold]
    pub(super) fn finish_failing<T: Transport>(&mut self, job: &mut Job<T>) {
        let vector = self.posted.front_mut().and_then(|posted| posted.vector.as_mut());
        if vector.is_none_or(|vector| vector.settle(job))
            && let Some(error) = self.failing.take()
        {
            while !self.posted.is_empty() {
                self.yield_next(Err(error.clone()));
            }
        }
    }
}
