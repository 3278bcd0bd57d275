//! Which launchers have left their variables here, and which of them is the innermost.

use crate::environment::Environment;
use crate::slurm;

/// In the order in which they usually nest, innermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// `WIREUP_RANK` and `WIREUP_SIZE`, from `wireup run` or by hand.
    Wireup,
    Torchrun,
    /// `RANK` and `WORLD_SIZE`.
    Plain,
    Pmi,
    Pmix,
    /// An MPI launcher that gives a rank and a size in these variables, but no channel that we speak.
    Mute(&'static str, &'static str),
    Slurm,
    /// A pod of an indexed Kubernetes Job, in which no launcher runs.
    Indexed,
}

const MUTE: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
];

impl Kind {
    /// Variables that this launcher sets anew for each process.
    fn marks(self) -> Vec<&'static str> {
        match self {
            Kind::Wireup => vec!["WIREUP_RANK", "WIREUP_SIZE", "WIREUP_JOB"],
            Kind::Torchrun => vec!["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"],
            Kind::Plain => vec!["RANK", "WORLD_SIZE"],
            Kind::Pmi => vec!["PMI_RANK", "PMI_SIZE", "PMI_FD"],
            Kind::Pmix => vec!["PMIX_RANK", "PMIX_NAMESPACE"],
            Kind::Slurm => vec!["SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID"],
            Kind::Mute(rank, size) => vec![rank, size],
            Kind::Indexed => vec!["JOB_COMPLETION_INDEX"],
        }
    }
}

fn present(env: &Environment) -> Vec<Kind> {
    let ranked = env.has("RANK") && env.has("WORLD_SIZE");
    let elastic = env.has("TORCHELASTIC_RUN_ID") || env.has("TORCHELASTIC_USE_AGENT_STORE");
    let (pmi, pmix) = (env.has("PMI_FD") && env.has("PMI_RANK"), env.has("PMIX_RANK"));
    let mut kinds = vec![
        (Kind::Wireup, env.has("WIREUP_RANK") && env.has("WIREUP_SIZE")),
        (Kind::Torchrun, ranked && elastic),
        (Kind::Plain, ranked && !elastic),
        (Kind::Pmi, pmi),
        (Kind::Pmix, pmix),
    ];
    // Open MPI inside `srun --mpi=pmi2`, unless the PMI variables are Hydra's.
    if env.has("OMPI_COMM_WORLD_RANK") && !env.has("MPI_LOCALRANKID") {
        kinds.swap(3, 4);
    }
    kinds.extend(MUTE.map(|(rank, size)| (Kind::Mute(rank, size), env.has(rank) && env.has(size) && !pmi && !pmix)));
    kinds.push((Kind::Slurm, slurm::is_step(env)));
    let is_alone = kinds.iter().all(|(_, is_present)| !is_present);
    kinds.push((Kind::Indexed, is_alone && env.has("JOB_COMPLETION_INDEX") && env.has("WIREUP_SIZE")));
    kinds.into_iter().filter_map(|(kind, is_present)| is_present.then_some(kind)).collect()
}

/// Every launcher in the environment, innermost first.
///
/// An outer launcher's variables were already there when the inner one started, so more of this process's ancestors
/// have them. Where the ancestors do not tell, the usual order holds, except that a `WORLD_SIZE` of 1, which images and
/// profiles leave lying about, yields to any real launcher.
pub(crate) fn launchers(env: &Environment) -> Vec<Kind> {
    let mut kinds = present(env);
    if kinds.len() > 1 {
        let ancestors = env.ancestors(&kinds.iter().flat_map(|kind| kind.marks()).collect::<Vec<_>>());
        kinds.sort_by_cached_key(|kind| {
            let marks = kind.marks();
            let inherited = |from: &&Environment| marks.iter().all(|mark| from.bytes(mark) == env.bytes(mark));
            let stray = *kind == Kind::Plain && env.text("WORLD_SIZE") == Some("1");
            (ancestors.iter().take_while(inherited).count(), stray)
        });
    }
    kinds
}
