//! A barrier or a small vector, done by a caller that spins for it, with no operation and no entry in the driver.
//!
//! It sends and takes the same signals as a posted one. At the first thing out of the ordinary, or when the caller stops
//! spinning, it is posted with the progress that it has made, before any other can be. Only then can it fail.

use wireup_core::internal::{Context, Lane, Taking};
use wireup_core::{Tag, Transport};

use super::progress::Shortcut;
use super::vector::{Setting, Vector};
use super::{Collective, Collectives, Drivers, MAX_POSTED, Standing};
use crate::Job;
use crate::tree::Signals;

impl Shortcut {
    /// The rest of a barrier, to be posted.
    pub fn into_barrier(self) -> Collective {
        Collective::barrier().resumed(self.signals)
    }
}

impl Collectives {
    /// Enters the next collective unless `shortcut` has, or anything stands in its way.
    #[inline(always)]
    fn cut_in<T: Transport>(&mut self, job: &mut Job<T>, shortcut: &mut Shortcut) -> bool {
        if shortcut.signals.is_none() {
            let context = self.scope.view.context();
            let is_idle = !self.is_busy() && self.interrupted.is_none() && self.standing == Standing::Open;
            if !is_idle || self.results.len() >= MAX_POSTED || !job.is_untroubled() || job.broken(context).is_some() {
                return false;
            }
            self.scope.survey(job);
            job.enter_collective(context, self.yielded + 1, None);
            shortcut.signals = Some(Signals::new(&self.scope.tree));
        }
        true
    }

    #[inline(always)]
    fn cut_out<T: Transport>(&mut self, job: &mut Job<T>, taking: Taking) -> Taking {
        if taking == Taking::Taken {
            self.yielded += 1;
            job.finish_collective(self.scope.view.context(), self.yielded, true);
        }
        taking
    }

    #[inline]
    fn signal_barrier<T: Transport>(&self, job: &mut Job<T>, shortcut: &mut Shortcut, signals: &mut Signals) -> Taking {
        let (view, tree) = (&self.scope.view, &self.scope.tree);
        let topic = view.topic(Lane::Collective, Tag(self.yielded + 1));
        loop {
            let mut after = *signals;
            if let Some(to) = after.poll(tree) {
                if !job.send_at_once(topic, view.outer(to), &[], &[]) {
                    return Taking::Declined;
                }
            } else if let Some(from) = signals.awaited(tree) {
                let is_signal = |header: &[u8], _: &[u8]| header.is_empty() && after.handle(tree, from).is_some();
                match shortcut.take(job, (topic, view.outer(from)), is_signal) {
                    Taking::Taken => {}
                    other => return other,
                }
            } else {
                return Taking::Taken;
            }
            *signals = after;
        }
    }
}

impl Drivers {
    /// One turn of a barrier. [`Taken`](Taking::Taken) means that it has passed. Otherwise, call this again while the job
    /// wants no progress, or post [`into_barrier`](Shortcut::into_barrier) before doing anything else with this view.
    #[inline]
    pub fn cut_barrier<T: Transport>(&mut self, job: &mut Job<T>, context: Context, shortcut: &mut Shortcut) -> Taking {
        let Some(driver) = self.get_mut(context) else { return Taking::Declined };
        let (true, Some(mut signals)) = (driver.cut_in(job, shortcut), shortcut.signals) else {
            return Taking::Declined;
        };
        let taking = driver.signal_barrier(job, shortcut, &mut signals);
        shortcut.signals = Some(signals);
        driver.cut_out(job, taking)
    }

    /// The same for a small vector that was given no memory. It keeps its own progress, and is posted as it is.
    #[inline]
    pub fn cut_vector<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        context: Context,
        shortcut: &mut Shortcut,
        vector: &mut Vector,
    ) -> Taking {
        let Some(driver) = self.get_mut(context).filter(|_| job.data().is_none()) else { return Taking::Declined };
        if !driver.cut_in(job, shortcut) {
            return Taking::Declined;
        }
        let taking = vector.cut(job, Setting { scope: &driver.scope, number: driver.yielded + 1 }, shortcut);
        driver.cut_out(job, taking)
    }
}
