//! Numbers, durations and names, as people write them.

use std::time::Duration;

use wireup_core::Error;

use crate::errors::malformed;

/// Long enough to mean "never", and short enough to add to any clock.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn parse_number(text: &str) -> Result<u32, Error> {
    text.parse().map_err(|_| malformed(text, "is not a whole number from 0 to 4294967295"))
}

pub(crate) fn parse_switch(text: &str) -> Result<bool, Error> {
    match &*text.to_ascii_lowercase() {
        "on" | "1" | "y" | "yes" | "true" => Ok(true),
        "off" | "0" | "n" | "no" | "false" => Ok(false),
        _ => Err(malformed(text, "is neither on nor off")),
    }
}

pub(crate) fn parse_size(text: &str) -> Result<u32, Error> {
    text.parse().ok().filter(|&size| size > 0).ok_or_else(|| malformed(text, "is not a number of ranks, 1 or more"))
}

/// Reads a positive duration: `30` (seconds), `1.5s`, `500ms`, `10 min`, `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let unreadable = || malformed(text, "is not a duration, such as 30, 30s, 500ms or 10m");
    let lower = text.trim().to_ascii_lowercase();
    let (mut rest, mut seconds) = (lower.as_str(), 0.0);
    loop {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after, |c| c.is_ascii_alphabetic());
        let scale = match unit {
            // In "1m30" the unit of 30 would be a guess.
            "" if number == lower => 1.0,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86400.0,
            _ => return Err(unreadable()),
        };
        seconds += number.parse::<f64>().map_err(|_| unreadable())? * scale;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    match Duration::try_from_secs_f64(seconds) {
        Ok(Duration::ZERO) => Err(malformed(text, "is no time at all; to wait long, write a long time such as 7d")),
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        _ => Err(malformed(text, "is longer than ten years")),
    }
}

/// The leading characters that `keep` accepts, and the rest without its leading blanks.
fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    let (head, tail) = text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()));
    (head, tail.trim_start())
}

/// Checks `name[:port],...`, and returns it without blanks.
pub(crate) fn parse_rdma_devices(text: &str) -> Result<String, Error> {
    let device = |item: &str| {
        let (name, port) = item.split_once(':').map_or((item, None), |(name, port)| (name.trim(), Some(port.trim())));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
            return None;
        }
        match port {
            None => Some(name.to_owned()),
            Some(port) => port.parse::<u8>().ok().filter(|&port| port > 0).map(|port| format!("{name}:{port}")),
        }
    };
    // NCCL_IB_HCA marks exact names with "=", and here they always are.
    let items = text.strip_prefix('=').unwrap_or(text).split(',').map(str::trim).filter(|item| !item.is_empty());
    match items.map(device).collect::<Option<Vec<_>>>() {
        Some(devices) if !devices.is_empty() => Ok(devices.join(",")),
        _ => Err(malformed(text, "is not a list of RDMA devices, such as mlx5_0,mlx5_1:2")),
    }
}
