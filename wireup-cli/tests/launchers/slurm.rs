//! A two-node Slurm cluster.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use crate::common::{Launch, PATIENCE, WIREUP, clean, within};
use crate::{assert_named, assert_passed, check_without, groups};

const MODES: [(&str, &str); 3] = [("none", "srun"), ("pmi2", "srun (PMI)"), ("pmix", "srun (PMIx)")];

/// Lasts until it is dropped, and takes its jobs with it.
pub struct Cluster {
    holder: Child,
    folder: tempfile::TempDir,
}

impl Cluster {
    pub fn new() -> Cluster {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/scripts/slurm");
        let mut command = clean(script);
        command.args(["sh", "-c", "echo ready; read _"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut cluster = Cluster { holder: command.spawn().unwrap(), folder: tempfile::tempdir().unwrap() };
        let mut line = String::new();
        BufReader::new(cluster.holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n", "cannot start Slurm: it needs root, slurmd, slurmctld, slurm-client and munge");
        cluster
    }

    /// The words of `line` as a command on `node`, which is 1 or 2.
    pub fn on(&self, node: u32, line: &str) -> Command {
        let namespaces = format!("/proc/{}/ns", self.holder.id());
        let mut command = clean("nsenter");
        command.args([format!("--mount={namespaces}/mnt"), format!("--pid={namespaces}/pid_for_children")]);
        command.args(["nsenter", &format!("--net=/run/netns/h{}", node - 1), "unshare", "--uts"]);
        command.args(["sh", "-c", "hostname node0$0 && exec \"$@\"", &node.to_string()]).args(line.split(' '));
        command.env("SLURM_CONF", "/run/slurm-test/slurm.conf").env("TMPDIR", self.folder.path());
        command
    }

    /// Runs `script` as a step of a new job.
    fn srun(&self, options: &str, script: &str) -> Command {
        let mut command = self.on(1, &format!("srun {options} sh -c"));
        command.arg(script);
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        drop(self.holder.stdin.take());
        let _ = self.holder.wait();
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn check_passes_alone_and_as_two_steps_at_once() {
    let cluster = Cluster::new();
    for (mode, name) in MODES {
        let finished = cluster.on(1, &format!("srun -N2 -n8 --mpi={mode} {WIREUP} check --json")).finish();
        let hosts: Vec<_> =
            finished.json_lines().iter().map(|line| json!([line["host"], line["local_rank"]])).collect();
        assert_passed(finished, 1, 8, name);
        assert_eq!([&hosts[0], &hosts[1]], [&json!(["node01", 0]), &json!(["node01", 1])]);
        assert_eq!(hosts[7][0], "node02");

        // No rank 7 starts before all others of both steps are under way, so the steps are sure to overlap.
        let gate = format!("$TMPDIR/{mode}");
        let rank = format!(
            "if [ $SLURM_PROCID = 7 ]; then until [ $(cat {gate}/*.rank 2>/dev/null | grep -c ^end) = 14 ] || \
             [ -e {gate}.open ]; do sleep 0.05; done; touch {gate}.open; fi; \
             WIREUP_RUNTIME_DIR={gate} exec {WIREUP} check --json"
        );
        let step = format!("srun --overlap -N2 -n8 --mpi={mode} sh -c '{rank}'");
        let mut both = cluster.on(1, "salloc -Q -N2 -n8 sh -c");
        assert_passed(both.arg(format!("{step} & {step} && wait $!")).finish(), 2, 8, name);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_missing_rank_is_named_with_its_node() {
    let cluster = Cluster::new();
    let file = cluster.folder.path().join("hosts");
    std::fs::write(&file, "node02\nnode01\nnode02\nnode01\n").unwrap();
    let mut cases: Vec<_> = MODES.iter().map(|(mode, _)| (format!("-N2 --mpi={mode}"), 2, "node02")).collect();
    cases.extend(MODES.iter().map(|(mode, _)| (format!("-N2 --mpi={mode}"), 0, "node01")));
    cases.extend([("-N2 -m cyclic".to_owned(), 1, "node02"), ("-N2 -m plane=1".to_owned(), 2, "node01")]);
    cases.push((format!("-m arbitrary --nodelist={0} env SLURM_HOSTFILE={0}", file.display()), 3, "node01"));
    // As steps of one job, so that they can all wait for their deadlines at once.
    let step = |(index, (options, absent, _)): (usize, &(String, u32, &str))| {
        let rank = check_without("SLURM_PROCID", *absent);
        format!("srun --overlap -n4 {options} sh -c '{rank}' >$TMPDIR/{index} &\n")
    };
    let script: String = cases.iter().enumerate().map(step).chain(["wait".to_owned()]).collect();
    let job = cluster.on(1, "salloc -Q -N2 --ntasks-per-node=2 sh -c").arg(script).finish().expect(0);
    for (index, (_, absent, node)) in cases.iter().enumerate() {
        let stdout = std::fs::read_to_string(cluster.folder.path().join(index.to_string())).unwrap();
        let finished = crate::common::Finished { stdout, stderr: job.stderr.clone(), ..job };
        assert_named(finished, 4, *absent, &format!("rank {absent} (host {node})"));
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn status_on_either_node_names_the_missing_rank_and_its_node() {
    let cluster = Cluster::new();
    for (mode, _) in MODES {
        let directory = cluster.folder.path().join(mode);
        let late = "until [ $SLURM_PROCID != 5 ] || [ -e $WIREUP_RUNTIME_DIR.go ]; do sleep 0.05; done";
        let script = format!("{late}; exec {WIREUP} check --json");
        let mut srun = cluster.srun(&format!("-N2 --ntasks-per-node=4 --mpi={mode}"), &script);
        let job = srun.env("WIREUP_RUNTIME_DIR", &directory).start();
        for node in [1, 2] {
            let mut lines = Vec::new();
            let settled = within(PATIENCE, || {
                let mut status = cluster.on(node, &format!("{WIREUP} status --json"));
                lines = status.env("WIREUP_RUNTIME_DIR", &directory).finish().json_lines();
                lines.len() == 1 && lines[0]["missing"] == json!([5])
            });
            assert!(settled, "{mode}, node {node}: {lines:?}\n{}", job.stderr());
            assert_eq!(lines[0]["hosts"]["5"], "node02");
        }

        // Only a private channel carries a generated secret.
        let file = std::fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        assert_eq!(std::fs::read_to_string(file).unwrap().contains("\nsecret="), mode != "none");

        std::fs::write(directory.with_extension("go"), "").unwrap();
        assert_eq!(job.finish().expect(0).json_lines().len(), 8);
        assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "needs root, Slurm, Open MPI and MPICH"]
fn unusual_steps_pass() {
    let cluster = Cluster::new();
    let check = format!("{WIREUP} check --json");

    let finished = cluster.srun("-n3 -m arbitrary -w node02,node01,node02", &check).finish();
    assert_eq!(finished.json_lines()[0]["host"], "node02", "rank 0 should not be on the first node");
    assert_passed(finished, 1, 3, "srun");

    let narrow = format!("WIREUP_LISTEN_PORTS=40000-40015 {check}");
    assert_passed(cluster.srun("-N2 -n4", &narrow).finish(), 1, 4, "srun");
    for (mode, name) in MODES {
        let twice = format!("{check} && {check}");
        let finished = cluster.srun(&format!("-N2 -n4 --mpi={mode}"), &twice).finish();
        assert_eq!(finished.stderr.contains("meeting as under plain srun"), mode == "pmi2", "{finished:?}");
        assert_passed(finished, 2, 4, name);
    }

    // Each starts its helpers with srun, whose rank and size must not be taken for the job's.
    for (launcher, name) in
        [("mpirun.openmpi --allow-run-as-root", "mpirun (PMIx)"), ("mpiexec.mpich", "mpiexec (PMI)")]
    {
        assert_passed(cluster.on(1, &format!("salloc -Q -N2 -n5 {launcher} -n 5 {check}")).finish(), 1, 5, name);
    }
    assert_passed(cluster.srun("-N2 -n3", &check).env("RANK", "0").env("WORLD_SIZE", "1").finish(), 1, 3, "srun");
}

#[test]
#[ignore = "needs root and Slurm"]
fn one_process_makes_several_groups() {
    groups::under(4, |run| {
        let cluster = Cluster::new();
        MODES.into_iter().for_each(|(mode, _)| run(cluster.on(1, &format!("srun -N2 -n4 --mpi={mode}"))));
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn node_lists_expand_as_scontrol_expands_them() {
    let range = (0u32..1100, 0u32..4, 0usize..5).prop_map(|(low, more, width)| match more {
        0 => format!("{low:0width$}"),
        _ => format!("{low:0width$}-{:0width$}", low + more),
    });
    let word = "[a-z][a-z0-9.-]{0,5}";
    let part =
        (word, prop::collection::vec(range, 1..3)).prop_map(|(word, ranges)| format!("{word}[{}]", ranges.join(",")));
    let pattern = prop_oneof![word, prop::collection::vec(part, 1..4).prop_map(|parts| parts.concat())];
    let lists = prop::collection::vec(pattern, 1..5).prop_map(|patterns| patterns.join(","));

    let cluster = Cluster::new();
    let config = Config {
        cases: 4,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(lists, 50), |lists| {
        let mut scontrol = cluster.on(1, "sh -ec");
        scontrol.arg("for list; do scontrol show hostnames \"$list\" | paste -s -d ' '; done").arg("sh").args(&lists);
        let theirs = scontrol.finish().expect(0).stdout;
        prop_assert_eq!(theirs.lines().count(), lists.len());
        for (list, theirs) in lists.iter().zip(theirs.lines()) {
            prop_assert_eq!(wireup_group::fuzz::expand_node_list(list).unwrap().join(" "), theirs, "{}", list);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_script_drains_the_node_at_fault_and_no_other() {
    let cluster = Cluster::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/drain-bad-nodes");
    let folder = cluster.folder.path().display();
    let gate = || {
        let line =
            format!("env -C {folder} WIREUP={WIREUP} sbatch --wait -N2 -o log {script} --min-bandwidth 50Mbit/s");
        cluster.on(1, &line).finish()
    };
    let drained = || cluster.on(1, "sinfo --noheader --Node --states=drain --format=%N").finish().expect(0).stdout;
    gate().expect(0);
    assert_eq!(drained(), "");
    cluster.on(2, "tc qdisc add dev rail0 root tbf rate 20mbit burst 64kb latency 20ms").finish().expect(0);
    gate().expect(1);
    assert_eq!(drained(), "node02\n", "{}", std::fs::read_to_string(format!("{folder}/log")).unwrap());
}
