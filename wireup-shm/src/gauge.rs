//! Whether copying bulks through a ring pays.
//!
//! Between two cores that share a cache it is three times as fast as the kernel's one copy, and between two that do not,
//! several times slower. Threads move, so the reader times both ways, and has the slower tried again now and then.

use std::time::Duration;

/// A shorter bulk says little.
const TELLING_BYTES: usize = 32 << 10;
/// The most bulks that go one way before the other is tried again.
const MAX_RUN: u64 = 1024;
/// So many loans make a try, since the first finds nothing in the cache.
const TRIED_LOANS: u64 = 4;

/// Picoseconds for a byte.
fn pace(len: usize, took: Duration) -> Option<u128> {
    (len >= TELLING_BYTES).then(|| took.as_nanos() * 1000 / len as u128)
}

#[derive(Default)]
pub(crate) struct Gauge {
    /// Of the quickest in the latest run of loans.
    loan_pace: Option<u128>,
    is_among_loans: bool,
    /// How many loans it asked for last.
    asked: u64,
    /// For how many bulks in a row the ring has been the quicker.
    wins: u64,
}

impl Gauge {
    pub fn handle_loan(&mut self, len: usize, took: Duration) {
        let goes_on = std::mem::replace(&mut self.is_among_loans, true);
        let earlier = self.loan_pace.filter(|_| goes_on);
        self.loan_pace = earlier.into_iter().chain(pace(len, took)).min().or(self.loan_pace);
    }

    /// A bulk `took` this long from its label to its last chunk, which counts the writer's copy too. Gives how many of the
    /// next should be lent.
    pub fn handle_chunked(&mut self, len: usize, took: Duration) -> u64 {
        let Some((ring, loan)) = pace(len, took).zip(self.loan_pace) else { return 0 };
        self.is_among_loans = false;
        if ring <= loan {
            (self.asked, self.wins) = (self.asked / 4, self.wins + 1);
            let tries_loans = [4, 32, 256].contains(&self.wins) || self.wins.is_multiple_of(MAX_RUN);
            return if tries_loans { TRIED_LOANS } else { 0 };
        }
        (self.asked, self.wins) = ((self.asked * 2).clamp(TRIED_LOANS, MAX_RUN), 0);
        self.asked
    }
}

#[test]
fn the_slower_way_is_tried_ever_more_rarely() {
    let (mut gauge, micros) = (Gauge::default(), Duration::from_micros);
    [900, 96, 300].into_iter().for_each(|took| gauge.handle_loan(1 << 20, micros(took)));
    let mut loans_after = |took| gauge.handle_chunked(64 << 10, micros(took));
    assert_eq!([(); 10].map(|()| loans_after(7)), [4, 8, 16, 32, 64, 128, 256, 512, 1024, 1024]);
    assert_eq!([loans_after(5), loans_after(5), loans_after(7)], [0, 0, 128]);
    assert_eq!((0..2100).filter(|_| loans_after(5) > 0).count(), 5);
    gauge.handle_loan(1 << 20, micros(200));
    assert_eq!(gauge.handle_chunked(64 << 10, micros(7)), 0);
}
