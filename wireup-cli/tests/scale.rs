//! Large local jobs. They have a test binary to themselves, because they would starve tests that have deadlines.

mod common;

use common::{Launch, PATIENCE, WIREUP, assert_full_mesh, clean, wireup};

/// Each line is longer than a pipe keeps whole, and the reader starts late, so that the writers queue up.
#[test]
fn a_job_of_128_passes_and_its_lines_stay_whole_in_a_pipe() {
    let script = format!("{WIREUP} check --json -n 128 | (read -r first; echo \"$first\"; sleep 1; cat)");
    // Unoptimised ranks on a loaded machine can be slow to answer.
    let patient = [("WIREUP_TIMEOUT", "60m"), ("WIREUP_PEER_TIMEOUT", "5m")];
    let job = clean("bash").args(["-o", "pipefail", "-c", &script]).envs(patient).start();
    let done = job.finish_within(PATIENCE * 3).expect(0);
    assert_full_mesh(&done.json_lines(), 128);
}

#[test]
fn more_ranks_start_than_any_process_has_descriptors() {
    let script = format!("ulimit -n 128; exec {WIREUP} bench -n 256 start");
    clean("sh").args(["-c", &script]).finish().expect(0).says("start");
}

/// A process's peak in KiB, less its code. That is shared, and the kernel maps as much of it as it likes.
fn own_peak(pid: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    Some(field("VmHWM:")?.saturating_sub(field("RssFile:")?))
}

#[test]
fn a_rank_of_a_128_rank_mesh_stays_under_4_mib_beside_its_code() {
    let mut job = wireup("bench -n 128 mesh").env("WIREUP_PEER_TIMEOUT", "5m").start();
    let mut peaks = std::collections::BTreeMap::new();
    common::within(PATIENCE * 3, || {
        let ranks = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid())).unwrap_or_default();
        peaks.extend(ranks.split_whitespace().filter_map(|pid| Some((pid.to_owned(), own_peak(pid)?))));
        !job.is_running()
    });
    job.finish().expect(0);
    assert!(peaks.len() == 128 && peaks.values().all(|&peak| peak < 4 << 10), "{peaks:?}");
}
