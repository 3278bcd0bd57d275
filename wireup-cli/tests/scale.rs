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

#[test]
#[allow(unsafe_code)]
fn a_rank_of_a_128_rank_mesh_stays_under_16_mib() {
    #[expect(clippy::zombie_processes, reason = "wait4 collects it")]
    let job = wireup("bench -n 128 mesh").env("WIREUP_PEER_TIMEOUT", "5m").spawn().unwrap();
    // SAFETY: zeroes are a valid `rusage`, and both pointers are to live values.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed());
        libc::wait4(job.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    // The kernel gives the peak of the largest among the process and the children that it has waited for.
    assert_eq!(status, 0);
    assert!(usage.ru_maxrss < 16 << 10, "{} KiB", usage.ru_maxrss);
}
