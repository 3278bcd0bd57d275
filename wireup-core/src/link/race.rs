//! Finding the rail on which the stream goes fastest.
//!
//! A receiver drops the bytes of the stream that it has seen. So now and then the stream is sent on every link at once,
//! which gives it the speed of the best for as long as that lasts. At the end of each heat every link is pinged, behind
//! the same byte. If the holder is clearly beaten in every heat, the winner of the last takes the stream over. The holder
//! has a head start, so it keeps the stream among equals.

use std::time::Duration;

use crate::Time;
use crate::transport::LinkId;

/// The length of a heat, and of the stream before the first race.
const HEAT_BYTES: u64 = 128 << 10;
/// What a packet counts for at least, so that small messages are soon raced, and not for long.
const MIN_PACKET_WEIGHT: u64 = 2 << 10;
const HEATS: u8 = 3;
/// A challenger has to be ahead by this, and by a quarter of its own time.
const LEAD: Duration = Duration::from_micros(200);
/// Both have to pass between two races. They double each time, so many times.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_BYTES: u64 = 4 << 20;
const DOUBLINGS: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Runner {
    pub link: LinkId,
    /// How far it has been given the stream.
    pub sent: u64,
    pinged_at: Option<Time>,
    answered_at: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Race {
    /// The holder, and then its challengers. There is none between races.
    runners: Vec<Runner>,
    /// Where this heat began.
    from: u64,
    /// Where this heat ends, and since when that is known.
    finish: Option<(u64, Time)>,
    heats: u8,
    /// What the holder has sent in this heat, or since the last race.
    weight: u64,
    races: u8,
    not_before: Time,
}

impl Race {
    #[inline]
    pub fn is_on(&self) -> bool {
        !self.runners.is_empty()
    }

    #[inline]
    pub fn is_due(&self, now: Time) -> bool {
        let pause_bytes = self.races.checked_sub(1).map_or(HEAT_BYTES, |doublings| PAUSE_BYTES << doublings);
        !self.is_on() && self.weight >= pause_bytes && now >= self.not_before
    }

    /// The stream's link has been given a packet with so many of its bytes.
    #[inline]
    pub fn handle_sent(&mut self, bytes: usize) {
        self.weight += (bytes as u64).max(MIN_PACKET_WEIGHT);
    }

    /// There is a new link, or the stream has changed links, so the last result no longer holds.
    pub fn reset(&mut self) {
        *self = Race { weight: self.weight, ..Race::default() };
    }

    /// The holder has been given `sent`. The challengers start from `acked`, as only so much is known to have arrived.
    pub fn start(&mut self, holder: LinkId, challengers: impl Iterator<Item = LinkId>, acked: u64, sent: u64) {
        self.from = sent;
        let runner = |link| Runner { link, sent: acked, pinged_at: None, answered_at: None };
        (self.runners, self.weight) = ([holder].into_iter().chain(challengers).map(runner).collect(), 0);
    }

    pub fn challengers(&mut self) -> &mut [Runner] {
        self.runners.get_mut(1..).unwrap_or_default()
    }

    /// The next link that has been given the whole heat, and is to be pinged. The holder has been given `sent`.
    pub fn poll_ping(&mut self, sent: u64, now: Time) -> Option<LinkId> {
        self.runners.first_mut()?.sent = sent;
        let lead = self.runners.iter().map(|runner| runner.sent).max()?;
        if self.finish.is_none() && self.weight.max(lead.saturating_sub(self.from)) >= HEAT_BYTES {
            self.finish = Some((lead, now));
        }
        let (finish, _) = self.finish?;
        let runner = self.runners.iter_mut().find(|runner| runner.pinged_at.is_none() && runner.sent >= finish)?;
        runner.pinged_at = Some(now);
        Some(runner.link)
    }

    pub fn handle_pong(&mut self, link: LinkId, pinged_at: Time, now: Time) {
        let answers = |runner: &&mut Runner| runner.link == link && runner.pinged_at.is_some_and(|at| at <= pinged_at);
        if let Some(runner) = self.runners.iter_mut().find(answers) {
            runner.answered_at.get_or_insert(now);
        }
    }

    /// Ends a heat once the holder has answered, or is beaten. Gives the challenger that has won the race, if any.
    pub fn judge(&mut self, works: impl Fn(LinkId) -> bool, now: Time) -> Option<Runner> {
        let holder = self.runners.first()?.clone();
        self.runners.retain(|runner| runner.link == holder.link || works(runner.link));
        let (finish, start) = self.finish.unwrap_or((self.from, now));
        let is_ahead = |at: Time| at + (at - start) / 4 + LEAD < holder.answered_at.unwrap_or(now);
        let first = self.runners[1..].iter().filter(|runner| runner.answered_at.is_some_and(is_ahead));
        let winner = first.min_by_key(|runner| runner.answered_at).cloned();
        if winner.is_some() && self.heats + 1 < HEATS {
            (self.from, self.finish, self.heats, self.weight) = (finish, None, self.heats + 1, 0);
            self.runners.iter_mut().for_each(|runner| (runner.pinged_at, runner.answered_at) = (None, None));
            return None;
        }
        if winner.is_none() && holder.answered_at.is_none() && self.runners.len() > 1 {
            return None;
        }
        let doublings = self.races.min(DOUBLINGS);
        *self = Race { races: doublings + 1, not_before: now + PAUSE * (1 << doublings), ..Race::default() };
        winner
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a race in which each heat takes each link so many microseconds. Link 0 holds the stream.
    fn run(race: &mut Race, heats: &[[u64; 3]]) -> Option<u64> {
        race.start(LinkId(0), [LinkId(1), LinkId(2)].into_iter(), 0, 0);
        let mut winner = None;
        for (number, times) in (1..).zip(heats) {
            assert!(race.is_on() && winner.is_none());
            let (start, sent) = (Time::ZERO + Duration::from_secs(number), number * HEAT_BYTES);
            assert_eq!(race.poll_ping(sent - 1, start), None);
            race.challengers().iter_mut().for_each(|runner| runner.sent = sent);
            while let Some(link) = race.poll_ping(sent, start) {
                race.handle_pong(link, Time::ZERO, start);
                race.handle_pong(link, start, start + Duration::from_micros(times[link.0 as usize]));
            }
            winner = race.judge(|_| true, start);
        }
        assert!(!race.is_on());
        winner.map(|runner| runner.link.0)
    }

    #[test]
    fn the_fastest_challenger_wins_if_the_holder_is_clearly_beaten_in_every_heat() {
        assert_eq!(run(&mut Race::default(), &[[20_000, 5000, 1000]; 3]), Some(2));
        assert_eq!(run(&mut Race::default(), &[[20_000, 1000, 30_000]; 3]), Some(1));
        assert_eq!(run(&mut Race::default(), &[[20_000, 19_000, 17_000]]), None);
        assert_eq!(run(&mut Race::default(), &[[150, 20, 20]]), None);
        assert_eq!(run(&mut Race::default(), &[[9000, 100, 100], [9000, 100, 100], [100, 100, 100]]), None);
    }

    #[test]
    fn a_holder_that_is_far_behind_is_not_waited_for() {
        let (mut race, at) = (Race::default(), |millis| Time::ZERO + Duration::from_millis(millis));
        race.start(LinkId(0), [LinkId(1)].into_iter(), 0, 0);
        let winners = [1, 2, 3].map(|heat| {
            race.challengers()[0].sent = heat * HEAT_BYTES;
            assert_eq!(race.poll_ping(0, at(10 * heat)), Some(LinkId(1)));
            race.handle_pong(LinkId(1), at(10 * heat), at(10 * heat + 4));
            assert_eq!(race.judge(|_| true, at(10 * heat + 5)), None);
            race.judge(|_| true, at(10 * heat + 6)).map(|runner| runner.sent)
        });
        assert_eq!(winners, [None, None, Some(3 * HEAT_BYTES)]);
    }

    #[test]
    fn races_grow_rare_until_the_links_change() {
        let (mut race, at) = (Race::default(), |seconds| Time::ZERO + Duration::from_secs(seconds));
        assert!(!race.is_due(Time::NEVER));
        for (seconds, mebibytes) in [(1, 4), (2, 8), (4, 16), (8, 32), (16, 64), (16, 64)] {
            run(&mut race, &[[100; 3]]);
            (1..mebibytes).for_each(|_| race.handle_sent(1 << 20));
            assert!(!race.is_due(Time::NEVER));
            race.handle_sent(1 << 20);
            assert!(!race.is_due(at(seconds)) && race.is_due(at(1 + seconds)));
        }
        race.reset();
        assert!(race.is_due(Time::ZERO));
    }
}
