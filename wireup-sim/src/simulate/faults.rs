//! The faults of one run. All but a crash heal, and in time for no peer to be given up.

use std::time::Duration;

use fastrand::Rng;
use wireup_core::Time;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// Some of the host's links are reset.
    Reset,
    /// One rail of the host drops everything, or all do.
    Cut(Option<usize>),
    Mend(Option<usize>),
    /// The process is not scheduled for this long.
    Stall(Duration),
    /// The process is killed.
    Crash,
    /// The process is killed, and its host answers nothing any more.
    PowerOff,
}

/// Faults with their times and hosts, last first. They begin within `window`, while the job is busy.
pub(super) fn plan(rng: &mut Rng, rails: &[usize], window: Duration) -> Vec<(Time, usize, Fault)> {
    let mut faults = Vec::new();
    let moment = |rng: &mut Rng| (Time::ZERO + window.mul_f64(rng.f64()), rng.usize(..rails.len()));
    for _ in 0..rng.usize(..7) {
        let (at, host) = moment(rng);
        let lasts = if rng.bool() { window.mul_f64(rng.f64()) } else { Duration::from_millis(rng.u64(..3000)) };
        match rng.u8(..6) {
            0..=2 => faults.push((at, host, Fault::Reset)),
            3 => faults.push((at, host, Fault::Stall(lasts))),
            kind => {
                let rail = (kind == 4).then(|| rng.usize(..rails[host]));
                faults.extend([(at, host, Fault::Cut(rail)), (at + lasts, host, Fault::Mend(rail))]);
            }
        }
    }
    if rng.u8(..4) == 0 {
        let (at, host) = moment(rng);
        faults.push((at, host, if rng.u8(..4) == 0 { Fault::PowerOff } else { Fault::Crash }));
    }
    faults.sort_by_key(|fault| fault.0);
    faults.reverse();
    faults
}
