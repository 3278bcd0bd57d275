//! PyTorch's `torchrun`. `cargo xtask torchrun` fetches it and runs these, and so does CI's step `python`.

use std::ffi::OsString;
use std::process::Command;

use crate::common::{Hosts, Launch, WIREUP, finish_all};
use crate::slurm::Cluster;
use crate::{assert_named, assert_passed, assert_wired, check_without, groups};

fn program() -> OsString {
    std::env::var_os("WIREUP_TEST_TORCHRUN").unwrap_or("torchrun".into())
}

/// `torchrun OPTIONS` on `host`, which is named `nodeHOST`, still to be given its program.
fn torchrun(hosts: &Hosts, host: u32, options: &str) -> Command {
    // The agents give each other their host names.
    let names = "printf '127.0.0.1 localhost\\n10.77.0.1 node0\\n10.77.0.2 node1\\n' >/run/netns/names$0";
    let setup = format!("{names} && mount --bind /run/netns/names$0 /etc/hosts && hostname node$0 && exec \"$@\"");
    let mut command = hosts.command(host, "unshare");
    command.args(["--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", &setup, &host.to_string()]);
    command.arg(program());
    command.args(options.split(' ')).arg("--no-python");
    command
}

/// Runs `script` as 2 ranks on each of two hosts, and returns all their lines in order of rank.
fn on_two_hosts(options: impl Fn(u32) -> String, script: &str) -> Vec<serde_json::Value> {
    let hosts = Hosts::new(2, 1);
    let agents = [1, 0].map(|host| {
        let options = format!("--nnodes=2 --nproc-per-node=2 {}", options(host));
        torchrun(&hosts, host, &options).args(["sh", "-c", script]).start()
    });
    let mut lines: Vec<_> = finish_all(agents).into_iter().flat_map(|agent| agent.expect(0).json_lines()).collect();
    lines.sort_by_key(|line| line["rank"].as_u64());
    lines
}

fn fixed(host: u32) -> String {
    format!("--node-rank={host} --master-addr=node0")
}

fn elastic(_: u32) -> String {
    "--rdzv-backend=c10d --rdzv-endpoint=node0:29400 --rdzv-id=test".to_owned()
}

#[test]
#[ignore = "needs root and torchrun"]
fn one_host() {
    let hosts = Hosts::new(1, 1);
    for (options, unshared_store) in [("", "0"), (" --standalone", "0"), (" --standalone", "1")] {
        let mut agent = torchrun(&hosts, 0, &format!("--nproc-per-node=4{options}"));
        agent.args([WIREUP, "check", "--json"]).env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", unshared_store);
        assert_passed(agent.finish(), 1, 4, "torchrun");
    }
}

#[test]
#[ignore = "needs root and torchrun"]
fn two_hosts() {
    for options in [fixed, elastic] {
        let lines = on_two_hosts(options, &format!("exec {WIREUP} check --json"));
        assert_wired(&lines, 4, "torchrun");
        assert_ne!(lines[0]["host"], lines[3]["host"]);
    }
}

#[test]
#[ignore = "needs root, Slurm and torchrun"]
fn inside_srun() {
    let cluster = Cluster::new();
    let mut srun = cluster.on(1, "srun -N2 -n2 --mpi=pmix");
    srun.arg(program()).args("--nnodes=2 --nproc-per-node=3 --rdzv-backend=c10d --rdzv-endpoint=node01".split(' '));
    assert_passed(srun.args(["--no-python", WIREUP, "check", "--json"]).finish(), 1, 6, "torchrun");
}

/// In the first attempt, the job wires up and then the ranks for which `fails` holds fail while the others hang. In the
/// second, rank 0 comes late, so that the others find only what its predecessor left in the store.
fn restarting(folder: &tempfile::TempDir, fails: &str) -> String {
    let folder = folder.path().display();
    format!(
        "if [ -e {folder}/$RANK ]; then [ $RANK != 0 ] || sleep 1; exec {WIREUP} check --json; fi; \
         {WIREUP} check >&2 && touch {folder}/$RANK; until [ $(ls {folder} | wc -l) = 4 ]; do sleep 0.1; done; \
         if {fails}; then exit 1; fi; exec sleep 100"
    )
}

#[test]
#[ignore = "needs root and torchrun"]
fn a_restart_on_one_host() {
    let (hosts, folder) = (Hosts::new(1, 1), tempfile::tempdir().unwrap());
    let mut agent = torchrun(&hosts, 0, "--nproc-per-node=4 --max-restarts=1");
    assert_passed(agent.args(["sh", "-c", &restarting(&folder, "[ $RANK = 2 ]")]).finish(), 1, 4, "torchrun");
}

#[test]
#[ignore = "needs root and torchrun"]
fn a_restart_on_two_hosts() {
    // Under the elastic rendezvous, only the agent of the rank that failed counts the restart.
    for (options, fails) in [(fixed as fn(u32) -> String, "true"), (elastic, "[ $RANK = 3 ]")] {
        let folder = tempfile::tempdir().unwrap();
        let lines = on_two_hosts(|host| format!("{} --max-restarts=1", options(host)), &restarting(&folder, fails));
        assert_wired(&lines, 4, "torchrun");
    }
}

#[test]
#[ignore = "needs root and torchrun"]
fn a_rank_that_never_comes_is_named() {
    let hosts = Hosts::new(1, 1);
    for absent in [0, 2] {
        let mut agent = torchrun(&hosts, 0, "--nproc-per-node=3");
        let finished = agent.args(["sh", "-c", &check_without("RANK", absent)]).finish();
        assert_named(finished, 3, absent, &format!("rank {absent} did not join"));
    }
}

#[test]
#[ignore = "needs root and torchrun"]
fn one_process_makes_several_groups() {
    groups::under(3, |run| run(torchrun(&Hosts::new(1, 1), 0, "--nproc-per-node=3")));
}
