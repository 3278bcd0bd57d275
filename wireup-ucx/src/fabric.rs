//! The settings of an RDMA fabric, in UCX's words.

use std::time::Duration;

use wireup_os::rdma::{Gid, MAX_PRIORITY, PARTITION_BITS, Tuning};

use crate::resources::Resource;

/// UCX's own: eight tries of a second.
const TRIES: u32 = 8;
const DEFAULT_RETRY_TIME: Duration = Duration::from_secs(8);

/// The options for `tuning`, less those that `users` names in any of UCX's spellings.
///
/// Hints for the GID and the P_Key are left out, since UCX fails on a port that lacks what it was told to use.
pub fn options(
    tuning: &Tuning,
    resources: &[Resource],
    version: (u32, u32, u32),
    users: &[String],
) -> Result<Vec<(String, String)>, &'static str> {
    let rdma = || resources.iter().filter(|resource| resource.used && resource.is_rdma());
    if rdma().next().is_none() {
        return Ok(Vec::new());
    }
    let hints = &tuning.hints;
    let has_user_set = |prefixes: &[&str], name: &str| {
        let starts =
            users.iter().filter_map(|set| set.strip_suffix(name)).filter(|it| it.is_empty() || it.ends_with('_'));
        starts.into_iter().any(|start| start.is_empty() || prefixes.iter().any(|prefix| start.starts_with(prefix)))
    };
    let mut options = Vec::new();
    let mut set = |prefix: &str, name: &str, value: Option<String>| {
        let prefixes: &[&str] = if prefix == "RC_" { &["RC_", "DC_"] } else { &["IB_", "RC_", "DC_", "UD_", "SRD_"] };
        options.extend(value.filter(|_| !has_user_set(prefixes, name)).map(|value| (format!("{prefix}{name}"), value)));
    };
    // A memory domain's settings go without their prefix until 1.17.
    let domain = if version < (1, 17, 0) { "" } else { "IB_" };

    set("IB_", "TRAFFIC_CLASS", tuning.traffic_class.or(hints.traffic_class).map(|class| class.to_string()));
    // UCX does not say which ports are Ethernet, so a hint has to suit those too.
    let level = tuning.service_level.or(hints.service_level.filter(|&level| level <= MAX_PRIORITY));
    set("IB_", "SL", level.map(|level| level.to_string()));
    set("IB_", "PKEY", tuning.partition_key.map(|key| format!("{:#x}", key & PARTITION_BITS)));
    match tuning.gid {
        Some(Gid::Index(index)) => set(domain, "GID_INDEX", Some(index.to_string())),
        Some(Gid::Within(..)) if version < (1, 18, 0) => {
            return Err("cannot choose a GID by its subnet before 1.18, so WIREUP_RDMA_GID has to be an index");
        }
        Some(Gid::Within(ip, prefix)) => set("IB_", "ROCE_SUBNETS", Some(format!("{ip}/{prefix}"))),
        None => {}
    }
    if rdma().any(|resource| resource.transport.starts_with("rc_") || resource.transport.starts_with("dc_")) {
        let time = tuning.retry_time.or(hints.retry_time.filter(|&time| time > DEFAULT_RETRY_TIME));
        set("RC_", "TIMEOUT", time.map(|time| format!("{}us", (time / TRIES).as_micros().max(1))));
    }
    // UCX decides by the processor where it pays, and newer versions fail if told "yes" where it cannot be had.
    let strict = tuning.relaxed_ordering.or(hints.relaxed_ordering) == Some(false);
    set(domain, "PCI_RELAXED_ORDERING", strict.then(|| "0".to_owned()));
    Ok(options)
}

#[cfg(test)]
mod tests {
    use wireup_os::rdma::Hints;

    use super::*;

    fn said(tuning: &Tuning, resource: &str, minor: u32, users: &[&str]) -> Result<String, &'static str> {
        let (transport, device) = resource.split_once('/').unwrap();
        let resource =
            Resource { transport: transport.into(), device: device.into(), used: true, reason: String::new() };
        let users: Vec<String> = users.iter().map(|name| name.to_string()).collect();
        let options = options(tuning, &[resource], (1, minor, 0), &users)?;
        Ok(options.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn settings_reach_ucx_unless_the_user_has_told_it_directly() {
        let mut tuning = Tuning {
            traffic_class: Some(106),
            service_level: Some(9),
            partition_key: Some(0x8002),
            gid: Some(Gid::Index(3)),
            retry_time: Some(Duration::from_secs(32)),
            ..Tuning::default()
        };
        let all = "IB_TRAFFIC_CLASS=106 IB_SL=9 IB_PKEY=0x2 IB_GID_INDEX=3 RC_TIMEOUT=4000000us";
        assert_eq!(said(&tuning, "rc_mlx5/mlx5_0:1", 18, &["UD_TIMEOUT", "TLS"]).unwrap(), all);
        let users = ["RC_MLX5_TRAFFIC_CLASS", "SL", "IB_PKEY", "RC_TIMEOUT"];
        assert_eq!(said(&tuning, "rc_mlx5/mlx5_0:1", 13, &users).unwrap(), "GID_INDEX=3");
        assert_eq!(said(&tuning, "tcp/eth0", 18, &[]).unwrap(), "");
        tuning.gid = Some(Gid::Within([10, 0, 0, 0].into(), 8));
        assert_eq!(said(&tuning, "srd/rdmap16s27:1", 19, &users[..3]).unwrap(), "IB_ROCE_SUBNETS=10.0.0.0/8");
        assert!(said(&tuning, "rc_mlx5/mlx5_0:1", 17, &[]).unwrap_err().contains("index"));
    }

    #[test]
    fn no_hint_that_could_lose_a_port_reaches_ucx() {
        let hints = Hints {
            traffic_class: Some(106),
            service_level: Some(9),
            partition_index: Some(1),
            gid: Some(Gid::Index(3)),
            retry_time: Some(Duration::from_millis(1)),
            relaxed_ordering: Some(true),
            ignored: Vec::new(),
        };
        let tuning = Tuning { hints, ..Tuning::default() };
        assert_eq!(said(&tuning, "rc_mlx5/mlx5_0:1", 18, &[]).unwrap(), "IB_TRAFFIC_CLASS=106");
    }
}
