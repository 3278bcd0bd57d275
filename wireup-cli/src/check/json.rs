//! The line that each rank prints for `check --json`.

use serde::{Serialize, Serializer};
use wireup_group::Error;

use super::report::BadRail;
use super::run::Run;
use super::summary::Summary;
use super::verdict::shorten;

#[derive(Serialize)]
struct Line<'a> {
    rank: Option<u32>,
    size: Option<u32>,
    ok: bool,
    #[serde(flatten)]
    failure: Option<Failure<'a>>,
    host: Option<&'a str>,
    local_rank: Option<u32>,
    launcher: Option<&'a str>,
    transport: &'a str,
    links: Vec<Link<'a>>,
    unusable: &'a [BadRail],
    phases_ms: Phases<'a>,
    /// On rank 0, for the whole job.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Failure<'a> {
    error: &'a str,
    code: &'a str,
    blamed: Vec<u32>,
}

#[derive(Serialize)]
struct Link<'a> {
    peer: u32,
    device: &'a str,
    rtt_us: Option<f64>,
    peer_device: &'a str,
    peer_address: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    mbit_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<&'a str>,
}

struct Phases<'a>(&'a Run);

impl Serialize for Phases<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.phases.iter().map(|(name, took)| (name, tenths(took.as_secs_f64() * 1e3))))
    }
}

pub fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// It is kept short: `srun` mixes the lines of its tasks once they pass 1,024 bytes.
pub fn line(run: &Run, summary: Option<&Summary<'_>>, error: Option<&Error>) -> String {
    let links = run.findings.links.iter().map(|link| Link {
        peer: link.peer.0,
        device: &link.info.device,
        rtt_us: link.rtt.map(|rtt| tenths(rtt.as_secs_f64() * 1e6)),
        peer_device: &link.info.peer_device,
        peer_address: if link.is_within_host() { &link.info.device } else { &link.info.peer_address },
        mbit_s: link.rate.map(|rate| tenths(rate * 8e-6)),
        detail: link.detail(),
    });
    // Settings that were refused as a whole may still say which rank this is.
    let as_set = |name| crate::environment::setting(name)?.parse().ok();
    let line = Line {
        rank: run.rank.map(|rank| rank.0).or_else(|| as_set("WIREUP_RANK")),
        size: run.size.or_else(|| as_set("WIREUP_SIZE")),
        ok: error.is_none(),
        failure: error.map(|error| Failure {
            error: error.message(),
            code: error.kind().code(),
            blamed: error.blamed().iter().map(|rank| rank.0).collect(),
        }),
        host: run.host.as_deref(),
        local_rank: run.local_rank,
        launcher: run.setting.launcher,
        transport: &run.setting.transport,
        links: links.collect(),
        unusable: &run.findings.bad_rails,
        phases_ms: Phases(run),
        warnings: summary.map(|summary| {
            let mut lists = [summary.warnings(), summary.notes(&run.setting).collect()];
            lists.iter_mut().for_each(shorten);
            lists.concat()
        }),
    };
    serde_json::to_string(&line).expect("every key is a string")
}
