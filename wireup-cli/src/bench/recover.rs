//! The time from a rank's death until the survivors have finished an all-reduce among themselves.

use std::time::{Duration, SystemTime};

use wireup_group::{Error, ErrorKind, Group, Phase, Rank, Reduction};

use crate::sys;

const WARM_UP: usize = 20;
/// The others are well inside their all-reduce by then.
const DELAY: Duration = Duration::from_millis(300);

/// Ranks on several hosts share no other clock, and the result is only as good as theirs agree.
fn now() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn count(group: &Group) -> Result<(), Error> {
    let mut sum = [1];
    group.allreduce_in_place(&mut sum, Reduction::Sum)?;
    let wrong =
        || Error::new(ErrorKind::Protocol, Phase::Collective, format!("{} ones add up to {}", group.size(), sum[0]));
    (sum == [group.size()]).then_some(()).ok_or_else(wrong)
}

/// In seconds, for the slowest survivor. The last rank does not return, and `group` becomes that of the others.
pub fn recover(group: &mut Group) -> Result<f64, Error> {
    (0..WARM_UP).try_for_each(|_| count(group))?;
    let mut death = [(now() + DELAY).as_nanos() as u64];
    group.broadcast_in_place(Rank::ROOT, &mut death)?;
    let death = Duration::from_nanos(death[0]);
    if group.rank().0 == group.size() - 1 {
        std::thread::sleep(death.saturating_sub(now()));
        sys::kill(std::process::id() as sys::Pid, libc::SIGKILL);
    }
    while count(group).is_ok() {}
    let survivors = group.shrink()?;
    count(&survivors)?;
    let mut took = [now().saturating_sub(death).as_secs_f64()];
    *group = survivors;
    group.allreduce_in_place(&mut took, Reduction::Max)?;
    Ok(took[0])
}
