use wireup_core::Rank;

use super::{environment, read, refusal};
use crate::channel::exchange::Channel;
use crate::launcher::{Rendezvous, Way};
use crate::settings::Settings;

const SRUN: &str = "SLURM_PROCID=1|SLURM_STEP_NUM_TASKS=5|SLURM_JOB_ID=9|SLURM_STEP_ID=3|SLURM_LOCALID=0|\
                    SLURM_STEP_NODELIST=n[01-02]|SLURM_STEP_TASKS_PER_NODE=3,2";
const HYDRA: &str = "PMI_RANK=2|PMI_SIZE=6|PMI_FD=7|MPI_LOCALRANKID=2";
const MPIRUN: &str = "PMIX_RANK=3|PMIX_NAMESPACE=77|OMPI_COMM_WORLD_RANK=3|OMPI_COMM_WORLD_SIZE=7";
const TORCHRUN: &str = "RANK=4|WORLD_SIZE=8|MASTER_ADDR=m|MASTER_PORT=1|TORCHELASTIC_RUN_ID=r|\
                        TORCHELASTIC_USE_AGENT_STORE=True";
const WIREUP: &str = "WIREUP_RANK=5|WIREUP_SIZE=9|WIREUP_ROOT=w:1";
const LAUNCHERS: [(&str, &str, u32, u32); 5] = [
    (SRUN, "srun", 1, 5),
    (HYDRA, "mpiexec (PMI)", 2, 6),
    (MPIRUN, "mpirun (PMIx)", 3, 7),
    (TORCHRUN, "torchrun", 4, 8),
    (WIREUP, "WIREUP_RANK", 5, 9),
];

fn summary(settings: &Settings) -> (&'static str, u32, u32) {
    (settings.launcher.name().unwrap(), settings.rank.unwrap().0, settings.size.unwrap())
}

#[test]
fn the_innermost_launcher_supplies_every_value() {
    for (inner, name, rank, size) in LAUNCHERS {
        let alone = read(inner).unwrap();
        assert_eq!(summary(&alone), (name, rank, size));
        for (outer, ..) in LAUNCHERS.into_iter().filter(|(outer, ..)| *outer != inner) {
            let both = format!("{outer}|{inner}");
            // A wrapper script, the inner launcher, the outer launcher.
            let ancestors = vec![environment(&both), environment(outer), environment("")];
            let nested = Settings::read(&environment(&both).with_ancestors(ancestors)).unwrap();
            assert_eq!(summary(&nested), (name, rank, size), "inside {outer}");
            assert_eq!((&nested.launcher.way, &nested.root), (&alone.launcher.way, &alone.root));
            assert_eq!((&nested.job, &nested.expected_hosts), (&alone.job, &alone.expected_hosts));
            assert_eq!(nested.warnings.len(), usize::from(outer == WIREUP));
        }
    }
}

#[test]
fn with_no_ancestors_to_ask_the_usual_order_holds() {
    let name = |variables: &[&str]| read(&variables.join("|")).unwrap().launcher.name().unwrap();
    assert_eq!(name(&[SRUN, HYDRA, MPIRUN, TORCHRUN, WIREUP]), "WIREUP_RANK");
    assert_eq!(name(&[SRUN, HYDRA, MPIRUN, TORCHRUN]), "torchrun");
    assert_eq!(name(&[SRUN, HYDRA]), "mpiexec (PMI)");
    assert_eq!(name(&[SRUN, "PMI_RANK=1|PMI_SIZE=5|PMI_FD=7|PMI_JOBID=9.3"]), "srun (PMI)");
    assert_eq!(name(&[SRUN, "PMI_RANK=1|PMI_SIZE=5|PMI_FD=7|PMI_JOBID=9.3", MPIRUN]), "mpirun (PMIx)");
    assert_eq!(name(&[SRUN, "PMIX_RANK=1|PMIX_NAMESPACE=slurm.pmix.9.3"]), "srun (PMIx)");
    assert_eq!(name(&[SRUN, "RANK=0|WORLD_SIZE=1"]), "srun");
}

#[test]
fn several_ranks_never_run_alone() {
    for variables in [
        "RANK=0|WORLD_SIZE=4",
        "WIREUP_RANK=0|WIREUP_SIZE=4",
        "OMPI_COMM_WORLD_RANK=0|OMPI_COMM_WORLD_SIZE=4",
        "PMI_RANK=0|PMI_SIZE=4",
        "SLURM_PROCID=0|SLURM_STEP_NUM_TASKS=4",
        &format!("{SRUN}|RANK=0|WORLD_SIZE=4"),
        &format!("{HYDRA}|WIREUP_SIZE=4"),
    ] {
        let settings = read(variables).unwrap();
        assert_eq!(settings.size, Some(4));
        let message = settings.launcher.rendezvous(4).unwrap_err().to_string();
        assert!(message.contains("no way to meet") && message.contains(settings.launcher.name().unwrap()), "{message}");
    }
    let interactive = "SLURM_PROCID=0|SLURM_NTASKS=4|SLURM_STEP_NUM_TASKS=1|SLURM_STEP_ID=4294967290";
    for variables in ["SLURM_PROCID=0|SLURM_NTASKS=4", interactive, "WORLD_SIZE=4", "PMI_PORT=a:1|PMI_ID=0"] {
        let settings = read(variables).unwrap();
        assert_eq!((settings.size, settings.warnings.len()), (None, 1), "{variables}");
    }
    assert!(matches!(read("RANK=0|WORLD_SIZE=1").unwrap().launcher.rendezvous(1), Ok(Rendezvous::Alone)));
}

#[test]
fn a_copy_of_the_launchers_rank_keeps_its_channel() {
    for copy in ["RANK=1|WORLD_SIZE=5", "WIREUP_RANK=1|WIREUP_SIZE=5", "PMI_RANK=1|PMI_SIZE=5"] {
        assert_eq!(read(&format!("{SRUN}|{copy}")).unwrap().launcher.way, read(SRUN).unwrap().launcher.way);
    }
    for copy in ["RANK=1|WORLD_SIZE=5|MASTER_ADDR=m|MASTER_PORT=1", "WIREUP_RANK=1|WIREUP_SIZE=5|WIREUP_ROOT=w:1"] {
        let settings = read(&format!("{SRUN}|{copy}")).unwrap();
        assert!(!matches!(settings.launcher.way, Way::Channel(_)));
        assert_eq!(settings.expected_hosts.len(), 5);
    }
}

#[test]
fn own_variables_go_over_the_launchers() {
    let settings = read(&format!("{SRUN}|SLURM_RESTART_COUNT=2")).unwrap();
    assert_eq!((settings.job.as_deref(), settings.attempt.as_deref()), (Some("slurm-9.3"), Some("2")));
    let settings =
        read(&format!("{SRUN}|SLURM_RESTART_COUNT=2|WIREUP_JOB=j|WIREUP_ATTEMPT=a|WIREUP_ROOT=w:1")).unwrap();
    assert_eq!((settings.job.as_deref(), settings.attempt.as_deref()), (Some("j"), Some("a")));
    assert_eq!((settings.rank, settings.root.unwrap().port, settings.launcher.way), (Some(Rank(1)), 1, Way::None));
    let settings = read("WIREUP_SIZE=3|WIREUP_ROOT=w:1").unwrap();
    assert_eq!((settings.rank, settings.size), (None, Some(3)));
}

#[test]
fn slurm_ranks_are_placed_or_left_unplaced_but_never_misplaced() {
    let placed = |more: &str| read(&format!("{SRUN}|{more}")).unwrap().expected_hosts.join(" ").replace("n0", "");
    assert_eq!(placed("SLURM_GTIDS=0,1,2"), "1 1 1 2 2");
    assert_eq!(placed("SLURM_GTIDS=1,3|SLURM_DISTRIBUTION=cyclic:block"), "1 2 1 2 1");
    assert_eq!(placed("SLURM_GTIDS=0,1,4|SLURM_DISTRIBUTION=plane|SLURM_DIST_PLANESIZE=2"), "1 1 2 2 1");
    assert_eq!(placed("SLURM_GTIDS=1,3"), "");
    assert_eq!(placed("SLURM_GTIDS=0,1,2|SLURMD_NODENAME=n02"), "");
    assert_eq!(placed("SLURM_DISTRIBUTION=arbitrary"), "");
    assert_eq!(placed("SLURM_STEP_TASKS_PER_NODE=2(x99999999999)"), "");
    assert!(refusal(&format!("{SRUN}|SLURM_STEP_NODELIST=n[1-")).starts_with("SLURM_STEP_NODELIST=\"n[1-\" has"));
}

#[test]
fn plain_srun_looks_for_rank_0_where_it_can_be() {
    let beacon = |more: &str| match read(&format!("{SRUN}|{more}")).unwrap().launcher.way {
        Way::Channel(Channel::Beacon(beacon)) => beacon,
        other => panic!("{other:?}"),
    };
    assert_eq!(beacon("SLURM_GTIDS=3,4").hosts, ["n01"]);
    assert_eq!(beacon("SLURM_GTIDS=0,1,2").hosts, ["127.0.0.1"]);
    assert_eq!(beacon("SLURM_GTIDS=1,2,3|SLURM_DISTRIBUTION=arbitrary").hosts, ["n01", "n02"]);
    assert_ne!(beacon("").ports(0), beacon("SLURM_STEP_ID=4").ports(0));
    assert_ne!(beacon("").ports(0), beacon("").ports(1));
    let mut ports = beacon("WIREUP_LISTEN_PORTS=65533-65535").ports(0);
    ports.sort_unstable();
    assert_eq!(ports, [65533, 65534, 65535]);
}

#[test]
fn the_index_of_a_kubernetes_pod_is_its_rank_unless_a_launcher_runs_in_it() {
    let pod = "JOB_COMPLETION_INDEX=2|WIREUP_SIZE=4|WIREUP_ROOT=check-0.check:29400";
    let settings = read(pod).unwrap();
    assert_eq!((settings.rank.map(|rank| rank.0), settings.launcher.name()), (Some(2), Some("Kubernetes")));
    assert_eq!(read(&format!("{pod}|RANK=1|WORLD_SIZE=4")).unwrap().rank.map(|rank| rank.0), Some(1));
    assert!(refusal("JOB_COMPLETION_INDEX=4|WIREUP_SIZE=4").contains("JOB_COMPLETION_INDEX"));
    assert_eq!(read("JOB_COMPLETION_INDEX=4").unwrap().size, None);
}
