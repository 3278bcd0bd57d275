//! Finding out why a peer is silent: is it there, behind a path that drops full-sized frames?
//!
//! Two links are dialled, one after the other, and neither is confirmed. If the peer welcomes a small hello and not a
//! padded one, its process runs and the path is at fault. A host that is down, or a process that is stopped, answers
//! neither. It needs nothing of the transport, and sees through a proxy.

use std::time::Duration;

use crate::Time;
use crate::link::state::LinkState;
use crate::transport::LinkId;
use crate::types::countdown::Countdown;

/// How long a dial may go unanswered before the next rail is tried.
const DIAL_PATIENCE: Duration = Duration::from_secs(3);
/// How many times as long as the small hello the padded one may take.
const PADDED_SLOWNESS: u32 = 4;
/// How often a sounding that came to nothing is begun again.
const MAX_TRIES: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Question {
    Small {
        asked_at: Time,
    },
    Padded {
        patience: Duration,
    },
    /// The padded hello is overdue. Its link is kept, in case the answer is only late.
    Swallowed,
    /// There is nothing to find.
    Settled,
}

/// The sounding of one silence. The owner dials when [`wants_dial`](Sounding::wants_dial), and aborts each link that it
/// is given back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sounding {
    question: Question,
    pub link: Option<(LinkId, LinkState)>,
    /// With no link, until the next dial. With one, until that is overdue.
    wait: Option<Countdown>,
    /// The least that an answer is waited for.
    pause: Duration,
    pub tries: u8,
}

/// How long a ping may go unanswered before the sounding begins. Both questions fit the shortest silence that counts.
pub(super) fn pause(peer_timeout: Duration) -> Duration {
    (peer_timeout / 8).clamp(Duration::from_millis(250), Duration::from_secs(1))
}

impl Sounding {
    pub fn new(now: Time, pause: Duration) -> Sounding {
        Sounding { question: Question::Small { asked_at: now }, link: None, wait: None, pause, tries: 0 }
    }

    pub fn is_swallowed(&self) -> bool {
        self.question == Question::Swallowed
    }

    pub fn is_padded(&self) -> bool {
        matches!(self.question, Question::Padded { .. })
    }

    pub fn wants_dial(&self) -> bool {
        let is_asking = matches!(self.question, Question::Small { .. } | Question::Padded { .. });
        is_asking && self.link.is_none() && self.wait.is_none()
    }

    pub fn next_deadline(&self) -> Time {
        self.wait.map_or(Time::NEVER, |wait| wait.due())
    }

    pub fn handle_dialled(&mut self, link: LinkId, now: Time) {
        (self.link, self.wait) = (Some((link, LinkState::Dialling)), Some(Countdown::new(now, DIAL_PATIENCE)));
        if let Question::Small { asked_at } = &mut self.question {
            *asked_at = now;
        }
    }

    /// The hello has been sent. A small one waits for as long as the peer is silent.
    pub fn handle_greeted(&mut self, now: Time) {
        self.wait = match self.question {
            Question::Padded { patience } => Some(Countdown::new(now, patience)),
            _ => None,
        };
    }

    /// The peer has answered, with a welcome or otherwise.
    pub fn handle_answer(&mut self, is_welcome: bool, now: Time) -> Option<LinkId> {
        self.wait = None;
        self.question = match self.question {
            Question::Small { asked_at } if is_welcome => {
                Question::Padded { patience: self.pause.max((now - asked_at) * PADDED_SLOWNESS) }
            }
            _ => Question::Settled,
        };
        self.link.take().map(|link| link.0)
    }

    /// The dial has failed, or the link has ended.
    pub fn handle_lost(&mut self, now: Time) -> Option<LinkId> {
        if !self.is_swallowed() {
            self.tries += 1;
            let goes_on = self.tries < MAX_TRIES;
            self.question = if goes_on { Question::Small { asked_at: now } } else { Question::Settled };
            self.wait = goes_on.then(|| Countdown::new(now, self.pause * (1 << self.tries)));
        }
        self.link.take().map(|link| link.0)
    }

    pub fn handle_timeout(&mut self, now: Time) -> Option<LinkId> {
        self.wait.take_if(|wait| wait.advance(now))?;
        if let (_, LinkState::Greeted(_)) = self.link.as_ref()? {
            self.question = Question::Swallowed;
            return None;
        }
        self.handle_lost(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(ms: u64) -> Time {
        Time::ZERO + Duration::from_millis(ms)
    }

    fn greet(sounding: &mut Sounding, ms: u64) {
        assert!(sounding.wants_dial());
        sounding.handle_dialled(LinkId(ms), at(ms));
        sounding.link = Some((LinkId(ms), LinkState::Greeted([0; 32])));
        sounding.handle_greeted(at(ms));
    }

    fn welcomed_after(ms: u64) -> Sounding {
        let mut sounding = Sounding::new(at(0), SECOND);
        greet(&mut sounding, 0);
        assert!(!sounding.is_padded());
        assert_eq!(sounding.handle_answer(true, at(ms)), Some(LinkId(0)));
        assert!(sounding.is_padded());
        sounding
    }

    #[test]
    fn a_padded_hello_is_swallowed_only_until_it_is_answered() {
        let mut sounding = welcomed_after(1);
        greet(&mut sounding, 1);
        assert_eq!((sounding.handle_timeout(at(1001)), sounding.is_swallowed()), (None, true));
        assert_eq!(sounding.handle_answer(true, at(2000)), Some(LinkId(1)));
        assert!(!sounding.is_swallowed() && !sounding.wants_dial());
    }

    #[test]
    fn a_slow_path_gets_longer() {
        let mut sounding = welcomed_after(900);
        greet(&mut sounding, 900);
        assert_eq!(sounding.next_deadline(), at(4500));
    }

    #[test]
    fn a_stopped_process_and_a_host_that_goes_down_swallow_nothing() {
        let mut stopped = Sounding::new(at(0), SECOND);
        greet(&mut stopped, 0);
        assert_eq!(stopped.next_deadline(), Time::NEVER);

        let mut down = welcomed_after(1);
        down.handle_dialled(LinkId(1), at(1));
        assert_eq!(down.handle_timeout(at(3001)), Some(LinkId(1)));
        assert!(!down.is_swallowed() && !down.is_padded());
    }
}
