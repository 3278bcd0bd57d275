//! The faults of one run: some that heal in time for no peer to be given up, and at most one ordeal.

use std::time::Duration;

use fastrand::Rng;
use wireup_core::Time;

pub(super) const PEER_TIMEOUT: Duration = Duration::from_secs(20);
/// A pause that outlasts the peer timeout.
const LONG_PAUSE: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// Some of the host's links are reset.
    Reset,
    /// One rail of the host drops everything, or all do.
    Cut(Option<usize>),
    Mend(Option<usize>),
    /// The process is not scheduled for this long.
    Stall(Duration),
    /// The process has no descriptor free.
    Starve,
    Relieve,
    /// The process has no memory for large receives, or has some again.
    Memory(bool),
    Ordeal(Ordeal),
}

/// What lasts, or outlasts the peer timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ordeal {
    /// The process is killed.
    Crash,
    /// The process is killed, and its host answers nothing any more.
    PowerOff,
    /// The process is stopped for this long, although it has promised heartbeats.
    Coma(Duration),
    /// The process never has a free descriptor again, and its links are reset.
    Famine,
    Abort,
    /// Every process is stopped for this long.
    Suspension(Duration),
    /// The process promises no heartbeats, and polls only twice in three such spans.
    RarePolls(Duration),
    /// The host's last rail drops everything from now on.
    DeadRail,
}

/// Faults with their times and hosts, last first. They begin within `window`, while the job is busy.
pub(super) fn plan(rng: &mut Rng, rails: &[usize], window: Duration, with_ordeal: bool) -> Vec<(Time, usize, Fault)> {
    let mut faults = Vec::new();
    let moment = |rng: &mut Rng| (Time::ZERO + window.mul_f64(rng.f64()), rng.usize(..rails.len()));
    for _ in 0..rng.usize(..9).saturating_sub(2) {
        let (at, host) = moment(rng);
        let longest = if rng.bool() { window } else { Duration::MAX }.min(Duration::from_secs(3));
        let lasts = longest.mul_f64(rng.f64());
        let mut for_a_while = |begin, end| faults.extend([(at, host, begin), (at + lasts, host, end)]);
        match rng.u8(..9) {
            0 => for_a_while(Fault::Cut(None), Fault::Mend(None)),
            1 => {
                let rail = Some(rng.usize(..rails[host]));
                for_a_while(Fault::Cut(rail), Fault::Mend(rail));
            }
            2 => for_a_while(Fault::Memory(false), Fault::Memory(true)),
            3 => for_a_while(Fault::Starve, Fault::Relieve),
            4 => {
                for_a_while(Fault::Starve, Fault::Relieve);
                faults.push((at, host, Fault::Reset));
            }
            5 => faults.push((at, host, Fault::Stall(lasts))),
            _ => faults.push((at, host, Fault::Reset)),
        }
    }
    let (at, host) = moment(rng);
    let ordeal = match rng.u8(..18) {
        0..=2 => Some(Ordeal::Crash),
        3 => Some(Ordeal::PowerOff),
        4 => Some(Ordeal::Coma(LONG_PAUSE)),
        5 => Some(Ordeal::Famine),
        6 => Some(Ordeal::Abort),
        7 => Some(Ordeal::Suspension(LONG_PAUSE)),
        8 => Some(Ordeal::RarePolls(LONG_PAUSE)),
        9 if rails[host] > 1 => Some(Ordeal::DeadRail),
        _ => None,
    };
    faults.extend(ordeal.filter(|_| with_ordeal).map(|ordeal| (at, host, Fault::Ordeal(ordeal))));
    faults.sort_by_key(|fault| fault.0);
    faults.reverse();
    faults
}
