//! What a port's links ask of the fabric and the device: pure functions over the settings.

use std::time::Duration;

use wireup_os::rdma::{MAX_PRIORITY, Tuning};

use crate::choice::Fabric;

/// Soft-RoCE takes 7 to mean for ever.
pub(crate) const RETRIES: u8 = 6;
/// With [`RETRIES`], about 2 s. Giving up costs only a new dial.
const DEFAULT_ACK_TIMEOUT: u8 = 16;
const MICROSOFT: u32 = 0x1414;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Service {
    pub(crate) traffic_class: u8,
    pub(crate) level: u8,
    /// Each try waits 4.096 µs × 2 to this power.
    pub(crate) ack_timeout: u8,
    /// How long a new link waits for its first acknowledgement, if not for as long as the device does. A hint must not
    /// make a path that never worked outlast the handshake, which would then fail without knowing why.
    pub(crate) first_answer: Option<Duration>,
}

fn retry_time(ack_timeout: u8) -> Duration {
    Duration::from_nanos(4096 << ack_timeout) * (u32::from(RETRIES) + 1)
}

fn nearest_ack_timeout(time: Duration) -> u8 {
    (1..=31).min_by_key(|&timeout| retry_time(timeout).abs_diff(time)).unwrap_or(DEFAULT_ACK_TIMEOUT)
}

impl Service {
    pub(crate) fn new(fabric: Fabric, tuning: &Tuning) -> Service {
        let (hints, ethernet) = (&tuning.hints, fabric != Fabric::InfiniBand);
        let level = tuning.service_level.or(hints.service_level);
        let hinted = hints.retry_time.map(nearest_ack_timeout).filter(|&timeout| timeout > DEFAULT_ACK_TIMEOUT);
        Service {
            traffic_class: tuning.traffic_class.or(hints.traffic_class.filter(|_| ethernet)).unwrap_or(0),
            level: level.filter(|&level| !ethernet || level <= MAX_PRIORITY).unwrap_or(0),
            ack_timeout: tuning.retry_time.map(nearest_ack_timeout).or(hinted).unwrap_or(DEFAULT_ACK_TIMEOUT),
            first_answer: (tuning.retry_time.is_none() && hinted.is_some()).then(|| retry_time(DEFAULT_ACK_TIMEOUT)),
        }
    }

    pub(crate) fn has_other_retry_time(self) -> bool {
        self.ack_timeout != DEFAULT_ACK_TIMEOUT
    }

    /// How long the device resends a packet.
    pub(crate) fn retry_time(self) -> Duration {
        retry_time(self.ack_timeout)
    }
}

/// Memory is read only after a completion, which relaxed ordering does not overtake.
pub(crate) fn relaxes_ordering(tuning: &Tuning) -> bool {
    tuning.relaxed_ordering.or(tuning.hints.relaxed_ordering).unwrap_or(true)
}

/// How much a queue pair can send inline. Omni-Path and hns grant less than was asked, and say so. Azure's `mana` takes
/// any size, and then ignores the flag.
pub(crate) fn inline_bytes((device, vendor): (&str, u32), asked: usize, granted: u32) -> usize {
    if vendor == MICROSOFT || device.starts_with("mana") { 0 } else { asked.min(granted as usize) }
}

#[cfg(test)]
mod tests {
    use wireup_os::rdma::Hints;

    use super::*;

    #[test]
    fn settings_come_before_hints_and_each_applies_where_it_can() {
        let classes = |tuning: &Tuning| {
            [Fabric::RoceV2, Fabric::InfiniBand]
                .map(|fabric| Service::new(fabric, tuning))
                .map(|it| (it.traffic_class, it.level))
        };
        let mut tuning = Tuning::default();
        assert_eq!(classes(&tuning), [(0, 0), (0, 0)]);
        tuning.hints = Hints { traffic_class: Some(106), service_level: Some(9), ..Hints::default() };
        assert_eq!(classes(&tuning), [(106, 0), (0, 9)]);
        (tuning.traffic_class, tuning.service_level) = (Some(41), Some(0));
        assert_eq!(classes(&tuning), [(41, 0), (41, 0)]);
    }

    #[test]
    fn a_hint_only_lengthens_the_retry_time_and_not_that_of_a_new_link() {
        let chosen = |ours: Option<f64>, hinted: Option<f64>| {
            let hints = Hints { retry_time: hinted.map(Duration::from_secs_f64), ..Hints::default() };
            let tuning = Tuning { retry_time: ours.map(Duration::from_secs_f64), hints, ..Tuning::default() };
            let service = Service::new(Fabric::RoceV2, &tuning);
            (service.ack_timeout, service.first_answer.is_some())
        };
        assert_eq!(chosen(None, None), (16, false));
        assert_eq!(chosen(Some(30.0), None), (20, false));
        assert_eq!(chosen(Some(0.5), Some(137.4)), (14, false));
        assert_eq!(chosen(None, Some(137.4)), (22, true));
        assert_eq!(chosen(None, Some(0.001)), (16, false));
        assert_eq!([chosen(Some(1e-9), None), chosen(Some(1e9), None)], [(1, false), (31, false)]);
    }

    #[test]
    fn no_more_is_sent_inline_than_the_device_takes() {
        assert_eq!(inline_bytes(("mlx5_0", 0x2c9), 220, 316), 220);
        assert_eq!(inline_bytes(("hfi1_0", 0x1175), 220, 0), 0);
        assert_eq!(inline_bytes(("hns_0", 0x19e5), 220, 32), 32);
        assert_eq!([("mana_0", 0), ("rocep0s1", MICROSOFT)].map(|mana| inline_bytes(mana, 220, 220)), [0, 0]);
    }
}
