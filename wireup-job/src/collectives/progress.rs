//! How far a [shortcut](super::shortcut) has come.

use wireup_core::internal::{Taking, Topic};
use wireup_core::{Rank, Transport};

use crate::Job;
use crate::job::taking::Expected;
use crate::tree::Signals;

/// The progress of one collective that has not been posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shortcut {
    /// A vector has its own, and these only say that it has begun.
    pub(super) signals: Option<Signals>,
    awaited: Option<(Rank, Expected)>,
}

impl Shortcut {
    /// Polls for the signal of the outer rank `from` if that was missing last time, and shows it to `accept`.
    #[inline]
    pub(super) fn take<T: Transport>(
        &mut self,
        job: &mut Job<T>,
        (topic, from): (Topic, Rank),
        accept: impl FnOnce(&[u8], &[u8]) -> bool,
    ) -> Taking {
        match &self.awaited {
            Some((rank, expected)) if *rank == from => job.poll_expected(expected),
            _ => self.awaited = job.expect(topic, from).map(|expected| (from, expected)),
        }
        self.awaited.as_ref().map_or(Taking::Declined, |(_, expected)| job.take_now(expected, accept))
    }
}
