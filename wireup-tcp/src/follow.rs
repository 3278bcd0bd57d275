//! When to look at the machine's addresses again. The kernel says so through the transport's epoll set.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use wireup_os::netlink::Watch;

/// Above every listener's token, and below every link's.
pub(crate) const TOKEN: Token = Token(1 << 16);
/// The least time between two looks. Changes come in bursts, and every rank of a host hears each.
const GAP: Duration = Duration::from_millis(50);
/// The pause after a look that lacked a descriptor or a port.
const RETRY: Duration = Duration::from_secs(2);

pub(crate) struct Follower {
    watch: Watch,
    pub(crate) due: Option<Instant>,
    not_before: Instant,
}

impl Follower {
    /// It has to be opened before the first look, so that no change falls between the two.
    pub(crate) fn open(registry: &Registry) -> io::Result<Follower> {
        let watch = Watch::open()?;
        registry.register(&mut SourceFd(&watch.as_raw_fd()), TOKEN, Interest::READABLE)?;
        Ok(Follower { watch, due: None, not_before: Instant::now() })
    }

    pub(crate) fn handle_notified(&mut self) {
        self.due = Some(self.not_before);
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.due.is_some_and(|due| due <= Instant::now())
    }

    /// Whether a look that the kernel has not asked for is worth its cost.
    pub(crate) fn may_look(&self) -> bool {
        self.due.is_some() || self.not_before <= Instant::now()
    }

    /// Runs `look`, which says whether it did all that it should.
    pub(crate) fn look(&mut self, look: impl FnOnce() -> bool) {
        let (is_drained, is_done) = (self.watch.drain(), look());
        self.not_before = Instant::now() + GAP;
        self.due = (!is_drained).then_some(self.not_before).or((!is_done).then(|| Instant::now() + RETRY));
    }
}
