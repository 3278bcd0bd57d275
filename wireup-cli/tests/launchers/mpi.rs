//! Open MPI's `mpirun` (PMIx) and MPICH's `mpiexec` (PMI-1).

use std::process::Command;

use serde_json::json;

use crate::common::{Hosts, Launch, PATIENCE, WIREUP, within};
use crate::{assert_named, assert_passed, check_without, groups};

const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none";
const MPIEXEC: &str = "mpiexec.mpich -launcher fork";
/// Otherwise `mpirun` ends the job when a rank exits without having used and finalised PMIx.
const TOLERANT: &str = "OMPI_MCA_orte_allowed_exit_without_sync=1";
const BOTH: [(&str, &str, &str); 2] = [(MPIRUN, "mpirun (PMIx)", "PMIX_RANK"), (MPIEXEC, "mpiexec (PMI)", "PMI_RANK")];

/// The words of `line` in a pid namespace that has its own `/proc`, and leaves nothing behind. `then` follows them.
fn launch_then(hosts: &Hosts, line: &str, then: &str) -> Command {
    let script = format!("TMPDIR=$(mktemp -d -p /run/netns) env \"$@\"; {then}");
    let mut command = hosts.command(0, "unshare");
    command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", &script, "sh"]).args(line.split(' '));
    command
}

fn launch(hosts: &Hosts, line: &str) -> Command {
    launch_then(hosts, line, "exit $?")
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn check_passes() {
    let hosts = Hosts::new(1, 1);
    for (launcher, name, _) in BOTH {
        assert_passed(launch(&hosts, &format!("{launcher} -n 8 {WIREUP} check --json")).finish(), 1, 8, name);
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn a_rank_that_never_comes_is_named() {
    let hosts = Hosts::new(1, 1);
    let cases = BOTH.into_iter().flat_map(|launcher| [(launcher, 0), (launcher, 2)]);
    let start = |((launcher, _, variable), absent)| {
        (
            absent,
            launch(&hosts, &format!("{TOLERANT} {launcher} -n 3 sh -c")).arg(check_without(variable, absent)).start(),
        )
    };
    for (absent, job) in cases.map(start).collect::<Vec<_>>() {
        assert_named(job.finish(), 3, absent, &format!("rank {absent} did not join"));
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn the_innermost_launcher_wins() {
    let hosts = Hosts::new(1, 1);
    let run = format!("{WIREUP} run");
    let launchers = [(MPIRUN, "", "mpirun (PMIx)"), (MPIEXEC, "", "mpiexec (PMI)"), (&run, " --", "WIREUP_RANK")];
    for (inner, inner_end, name) in launchers {
        let outers =
            launchers.iter().filter(|outer| outer.0 != inner).map(|(outer, end, _)| format!("{outer} -n 1{end}"));
        for outer in outers.chain(["RANK=0 WORLD_SIZE=1".to_owned()]) {
            let line = format!("{outer} {inner} -n 3{inner_end} {WIREUP} check --json");
            assert_passed(launch(&hosts, &line).finish(), 1, 3, name);
        }
    }
}

#[test]
#[ignore = "needs root and Open MPI"]
fn pmix_is_asked_for_a_size_that_no_variable_gives() {
    let line = format!("{MPIRUN} -n 3 env -u OMPI_COMM_WORLD_SIZE {WIREUP} check --json");
    assert_passed(launch(&Hosts::new(1, 1), &line).finish(), 1, 3, "PMIx");
}

#[test]
#[ignore = "needs root and MPICH"]
fn a_pmi_server_that_is_not_recognised_is_used_through_its_barrier() {
    let line = format!("{MPIEXEC} -n 3 env -u MPI_LOCALRANKID {WIREUP} check --json");
    assert_passed(launch(&Hosts::new(1, 1), &line).finish(), 1, 3, "PMI");
}

#[test]
#[ignore = "needs root and Open MPI"]
fn a_missing_libpmix_is_explained() {
    let line = format!("WIREUP_PMIX_LIBRARY=/nowhere/libpmix.so {TOLERANT} {MPIRUN} -n 2 sh -c");
    let hosts = Hosts::new(1, 1);
    launch(&hosts, &line).arg(check_without("PMIX_RANK", 0)).finish().says("libpmix cannot be loaded (/nowhere/");
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn a_launcher_that_stops_or_dies_gives_an_error_by_the_deadline() {
    let hosts = Hosts::new(1, 1);
    for ((launcher, _, variable), signal) in BOTH.into_iter().flat_map(|it| [(it, "STOP"), (it, "KILL")]) {
        // Rank 1 signals its own server, and reports to a file because its output goes through that server. Its parent
        // may be killed along with the server, so it runs in a session of its own.
        let folder = tempfile::tempdir().unwrap();
        let rank = format!("kill -{signal} $0; WIREUP_TIMEOUT=1s {WIREUP} check --json >out; echo $? >code");
        let script = format!("test ${variable} = 0 || setsid -fw sh -c '{rank}' $PPID 2>/dev/null");
        let line = format!("-C {} {launcher} -n 2 sh -c", folder.path().display());
        let job = launch_then(&hosts, &line, "sleep 600").arg(script).start();
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        assert!(within(PATIENCE, || !read("code").is_empty()), "{launcher} {signal}: {}", job.stderr());
        let line: serde_json::Value = serde_json::from_str(&read("out")).unwrap();
        assert_eq!(json!([read("code").trim(), line["code"]]), json!(["1", "launcher"]), "{launcher} {signal}: {line}");
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn one_process_makes_several_groups() {
    groups::under(3, |run| {
        let hosts = Hosts::new(1, 1);
        BOTH.into_iter().for_each(|(launcher, ..)| run(launch(&hosts, &format!("{launcher} -n 3"))));
    });
}
