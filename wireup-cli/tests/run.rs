//! `wireup run`, with shell scripts for ranks.

mod common;

use std::collections::HashSet;
use std::process::Command;

use common::{Launch, PATIENCE, WIREUP, clean, wireup, within};

fn run(ranks: u32, script: &str) -> Command {
    let mut command = wireup(&format!("run -n {ranks} --grace 1 -- sh -c"));
    command.arg(script);
    command
}

/// Whether the process exists, other than as a zombie.
fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn each_rank_has_its_number_and_all_share_a_fresh_job() {
    let job = || {
        let script = "echo $WIREUP_RANK $WIREUP_SIZE $WIREUP_ROOT $WIREUP_JOB $WIREUP_SECRET";
        let stdout = run(3, script).env("WIREUP_JOB", "outer").env("WIREUP_SECRET", "outer").finish().expect(0).stdout;
        let (mut ranks, shared): (Vec<_>, HashSet<_>) = stdout.lines().map(|l| l.split_once(' ').unwrap()).unzip();
        ranks.sort_unstable();
        assert_eq!((ranks, shared.len()), (vec!["0", "1", "2"], 1), "{stdout}");
        shared.into_iter().next().unwrap().split(' ').map(str::to_owned).collect::<Vec<_>>()
    };
    let (first, second) = (job(), job());
    assert_eq!(first[0], "3");
    assert!(first[1].starts_with("127.0.0.1:"));
    assert!(first[2] != second[2] && first[3] != second[3], "{first:?} and {second:?}");
}

#[test]
fn an_outer_job_does_not_leak_in() {
    let outer = ["PMI_FD", "PMIX_RANK", "SLURM_PROCID", "RANK", "MASTER_PORT", "WIREUP_ATTEMPT", "WIREUP_ROOT_FD"];
    let done = run(2, "env").envs(outer.map(|name| (name, "outer"))).env("RANKING", "kept").finish().expect(0);
    assert!(!done.stdout.contains("=outer"), "{}", done.stdout);
    assert_eq!(done.stdout.matches("RANKING=kept").count(), 2);
}

#[test]
fn only_rank_0_inherits_the_listener() {
    let script = "echo $WIREUP_RANK $(ls -l /proc/$$/fd/ | grep -c socket:) ${WIREUP_ROOT_FD:+named}";
    let done = run(2, script).finish().expect(0);
    assert_eq!(done.stdout.lines().collect::<HashSet<_>>(), HashSet::from(["0 1 named", "1 0"]));
}

#[test]
fn the_first_failure_ends_the_rest_and_gives_the_status() {
    let done = run(4, "[ $WIREUP_RANK != 2 ] || exit 7; trap '' TERM; echo $$; exec sleep 1000").finish().expect(7);
    done.says("rank 2 (pid");
    assert!(!done.stdout.lines().any(is_alive));
}

#[test]
fn a_rank_killed_by_a_signal_gives_the_shells_status() {
    run(2, "[ $WIREUP_RANK = 0 ] || kill -9 $$; exec sleep 1000").finish().expect(137).says("SIGKILL");
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'echo usr1 $WIREUP_RANK' USR1; trap 'echo term $WIREUP_RANK; exit 0' TERM
                  echo up $WIREUP_RANK; for i in $(seq 2000); do sleep 0.1; done";
    let mut job = wireup("run -n 2 --grace 100 -- sh -c").arg(script).start();
    for (written, signal) in [("up", libc::SIGUSR1), ("usr1", libc::SIGTERM)] {
        (0..2).for_each(|rank| job.wait_for(&format!("{written} {rank}")));
        job.signal(signal);
    }
    job.finish().expect(0).says("term 0").says("term 1");
}

#[test]
fn what_ranks_leave_running_is_ended() {
    let done = run(2, "(trap '' TERM; sleep 1000 & echo $!; wait) & sleep 1000 & echo $!").finish().expect(0);
    assert!(done.stdout.lines().count() >= 2 && !done.stdout.lines().any(is_alive), "{}", done.stdout);
}

#[test]
fn a_child_from_before_the_launch_is_left_alone() {
    let script = format!("(sleep 2; echo survived) & exec {WIREUP} run -n 1 --grace 0 -- true");
    clean("sh").args(["-c", &script]).start().wait_for("survived");
}

#[test]
fn ranks_die_with_a_killed_launcher() {
    let mut job = run(3, "echo $$; exec sleep 1000").start();
    assert!(within(PATIENCE, || job.stdout().lines().count() == 3));
    job.signal(libc::SIGKILL);
    assert!(within(PATIENCE, || !job.stdout().lines().any(is_alive)));
}

#[test]
fn the_launcher_needs_no_descriptor_for_each_rank_and_raises_the_soft_limit() {
    let script = format!("ulimit -n 24; ulimit -Sn 16; exec {WIREUP} run -n 40 -- sh -c 'ulimit -Sn'");
    assert_eq!(clean("sh").args(["-c", &script]).finish().expect(0).stdout, "24\n".repeat(40));
}

#[test]
fn wrong_usage_is_status_2() {
    for args in ["", "run -n 0 -- true", "run -n 2", "run -- true", "check -n x", "bench", "bench nothing"] {
        assert_eq!(wireup(args).finish().expect(2).stdout, "", "{args}");
    }
    wireup("run -n 2 -- /no/such/program").finish().expect(2).says("/no/such/program");
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        wireup(&format!("completions {shell}")).finish().expect(0).says("bandwidth").says("devices");
    }
}
