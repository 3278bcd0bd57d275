//! The settings of an RDMA fabric: ours, which must be right, and NCCL's, which are only hints.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use wireup_core::Error;
use wireup_os::rdma::{Gid, Hints, MAX_SERVICE_LEVEL, PARTITION_BITS, Tuning};

use crate::environment::Environment;
use crate::errors::malformed;
use crate::values::{parse_duration, parse_switch};

/// NCCL's defaults: each try waits 4.096 µs × 2^20, and there are 7 more after the first.
const NCCL_TIMEOUT: u32 = 20;
const NCCL_RETRIES: u32 = 7;
/// The longest that a device can count. To NCCL, 0 and anything above this mean for ever.
const MAX_TIMEOUT: u32 = 31;

/// The settings in this process's environment.
pub fn rdma_tuning() -> Result<Tuning, Error> {
    read(&Environment::of_this_process())
}

pub(crate) fn read(env: &Environment) -> Result<Tuning, Error> {
    Ok(Tuning {
        traffic_class: setting(env, "WIREUP_RDMA_TRAFFIC_CLASS", |text| {
            byte(text).ok_or_else(|| malformed(text, "is not a traffic class from 0 to 255, which is 4 times the DSCP"))
        })?,
        service_level: setting(env, "WIREUP_RDMA_SERVICE_LEVEL", |text| {
            let level = byte(text).filter(|&level| level <= MAX_SERVICE_LEVEL);
            level.ok_or_else(|| malformed(text, "is not a service level from 0 to 15"))
        })?,
        partition_key: setting(env, "WIREUP_RDMA_PKEY", parse_partition_key)?,
        gid: setting(env, "WIREUP_RDMA_GID", |text| {
            let gid = byte(text).map(Gid::Index).or_else(|| subnet(text));
            gid.ok_or_else(|| {
                malformed(text, "is not an index from 0 to 255, an address, or a subnet such as 10.0.0.0/8")
            })
        })?,
        retry_time: setting(env, "WIREUP_RDMA_RETRY_TIME", parse_duration)?,
        relaxed_ordering: setting(env, "WIREUP_RDMA_RELAXED_ORDERING", parse_switch)?,
        hints: hints(env),
    })
}

/// UCX writes `auto` and NCCL `-1` for a setting that is left to them.
fn setting<T>(env: &Environment, name: &str, parse: impl FnOnce(&str) -> Result<T, Error>) -> Result<Option<T>, Error> {
    let is_unset = |text: &str| ["auto", "default", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word));
    Ok(env.parse(name, |text| (!is_unset(text)).then(|| parse(text)).transpose())?.flatten())
}

fn hexadecimal(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

fn byte(text: &str) -> Option<u8> {
    hexadecimal(text).map_or(text.parse(), |digits| u8::from_str_radix(digits, 16)).ok()
}

/// Keys are nearly always written in hexadecimal, and often with no `0x`, as in the interface `ib0.8001`.
fn parse_partition_key(text: &str) -> Result<u16, Error> {
    let readings = match hexadecimal(text) {
        Some(digits) => (u16::from_str_radix(digits, 16).ok(), None),
        None => (u16::from_str_radix(text, 16).ok(), text.parse().ok()),
    };
    match readings {
        (Some(hex), Some(decimal)) if hex != decimal => {
            Err(malformed(text, &format!("could be hexadecimal or decimal; write {hex:#06x} or {decimal:#06x}")))
        }
        (Some(key), _) | (_, Some(key)) if key & PARTITION_BITS != 0 => Ok(key),
        _ => Err(malformed(text, "is not a partition key, such as 0x8001; it is the key itself, and not its index")),
    }
}

/// A subnet, or one address. An IPv4 address may be written as the GID that stands for it.
fn subnet(text: &str) -> Option<Gid> {
    let (address, prefix) = text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let written: IpAddr = address.trim().parse().ok()?;
    let bits = |ip: IpAddr| if ip.is_ipv4() { 32u8 } else { 128 };
    let prefix = prefix.map_or(Some(bits(written)), |prefix| prefix.trim().parse().ok())?;
    let (ip, host_bits) = (written.to_canonical(), bits(written).checked_sub(prefix)?);
    Some(Gid::Within(ip, bits(ip).checked_sub(host_bits)?))
}

/// A number as NCCL reads it, with `strtoll` in base 0: `0x` is hexadecimal, `0` is octal, and the rest is ignored.
fn c_number(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |text| (-1, text));
    let (radix, text) = hexadecimal(text).map_or((if text.starts_with('0') { 8 } else { 10 }, text), |text| (16, text));
    let digits = text.split(|c: char| !c.is_digit(radix)).next()?;
    i64::from_str_radix(digits, radix).ok().map(|number| sign * number)
}

fn hints(env: &Environment) -> Hints {
    let mut ignored = Vec::new();
    let mut number = |name: &str, most: u32| {
        let number = env.has(name).then(|| env.text(name).and_then(c_number)).filter(|&number| number != Some(-1))?;
        let number = number.and_then(|number| u32::try_from(number).ok()).filter(|&number| number <= most);
        if number.is_none() {
            ignored.push(format!("{} is ignored, as it is not a number from 0 to {most}", env.show(name)));
        }
        number
    };
    let (timeout, retries) = (number("NCCL_IB_TIMEOUT", u32::MAX), number("NCCL_IB_RETRY_CNT", u32::MAX));
    let mut hints = Hints {
        traffic_class: number("NCCL_IB_TC", 255).map(|class| class as u8),
        service_level: number("NCCL_IB_SL", MAX_SERVICE_LEVEL.into()).map(|level| level as u8),
        partition_index: number("NCCL_IB_PKEY", u16::MAX.into()).map(|index| index as u16),
        gid: number("NCCL_IB_GID_INDEX", 255).map(|index| Gid::Index(index as u8)),
        retry_time: timeout.or(retries).map(|_| {
            let timeout = timeout.unwrap_or(NCCL_TIMEOUT).wrapping_sub(1).min(MAX_TIMEOUT - 1) + 1;
            Duration::from_nanos(4096 << timeout) * (retries.unwrap_or(NCCL_RETRIES).min(NCCL_RETRIES) + 1)
        }),
        relaxed_ordering: number("NCCL_IB_PCI_RELAXED_ORDERING", 2).map(|mode| mode != 0),
        ignored,
    };
    if hints.gid.is_none() {
        let range = env.text("NCCL_IB_ADDR_RANGE").and_then(subnet);
        if range.is_none() && env.has("NCCL_IB_ADDR_RANGE") {
            hints.ignored.push(format!("{} is ignored, as it is not a subnet", env.show("NCCL_IB_ADDR_RANGE")));
        }
        let any_ipv6 = Gid::Within(Ipv6Addr::UNSPECIFIED.into(), 0);
        hints.gid = range.or((env.text("NCCL_IB_ADDR_FAMILY") == Some("AF_INET6")).then_some(any_ipv6));
    }
    hints
}
