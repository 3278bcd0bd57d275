//! Whether this thread gets a processor when it wants one. If not, its timings say little about the links.

use std::time::Duration;

/// How long it has run, and queued to run. The default stands for its birth.
#[derive(Clone, Copy, Default)]
pub struct Load(Duration, Duration);

impl Load {
    pub fn now() -> Load {
        let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
        let mut times = stat.split(' ').map(|nanos| Duration::from_nanos(nanos.parse().unwrap_or(0)));
        Load(times.next().unwrap_or_default(), times.next().unwrap_or_default())
    }

    pub fn is_starved_since(self) -> bool {
        let now = Load::now();
        let (ran, queued) = (now.0.saturating_sub(self.0), now.1.saturating_sub(self.1));
        queued > Duration::from_millis(10) && queued > ran / 2
    }
}
