//! Filling in the rank, the size and the way to meet, all from one launcher.

use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, Rank};

use crate::address::RootAddress;
use crate::channel::exchange::Channel;
use crate::channel::failure::Failure;
use crate::channel::pmix;
use crate::channel::wait::Deadline;
use crate::environment::Environment;
use crate::errors::{invalid, malformed};
use crate::launcher::{Launcher, Way};
use crate::nesting::{self, Kind};
use crate::settings::Settings;
use crate::slurm;
use crate::values::{parse_number, parse_size};

/// For asking PMIx the size when `WIREUP_TIMEOUT` is not set.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_LAUNCHER_NAME_BYTES: usize = 128;

/// What a launcher says of this process.
#[derive(Clone, Copy)]
struct Place {
    kind: Kind,
    rank: u32,
    size: u32,
    rank_variable: &'static str,
    size_variable: &'static str,
}

/// Sets what depends on the launcher, keeping the job and attempt that `settings` already has.
pub(crate) fn detect(env: &Environment, settings: &mut Settings) -> Result<(), Error> {
    let kinds = nesting::launchers(env);
    let Some((&innermost, outer)) = kinds.split_first() else { return without_launcher(env, settings) };
    let mut place = place(innermost, env, settings)?;
    let overruled = outer.contains(&Kind::Wireup);
    if !overruled {
        settings.root = RootAddress::from_wireup(env)?;
    }
    let mut way = way(place, env, settings, outer.is_empty())?;
    // A script that copies its launcher's rank and size into other variables leaves that launcher's knowledge valid.
    let is_copy = matches!(innermost, Kind::Wireup | Kind::Plain | Kind::Mute(..));
    let others = outer.iter().filter(|_| is_copy).filter_map(|&kind| quiet_place(kind, env, settings));
    let same: Vec<_> = others.filter(|other| (other.rank, other.size) == (place.rank, place.size)).collect();
    for &other in &same {
        if way == Way::None && settings.root.is_none() {
            (place, way) = (other, self::way(other, env, settings, false)?);
        }
    }
    if same.iter().chain([&place]).any(|other| is_slurm(other.kind, env)) {
        settings.expected_hosts = slurm::expected_hosts(env, place.size).unwrap_or_default();
    }
    let name = name(place.kind, env);
    describe_job(place, env, settings);
    if overruled {
        settings
            .warnings
            .push(format!("WIREUP_RANK, WIREUP_SIZE and WIREUP_ROOT come from outside {name}, and are ignored"));
    } else {
        let own = (place.rank, place.size);
        place = override_place(place, env, settings)?;
        if (place.rank, place.size) != own {
            // The channel and the placement are those of the launcher's ranks.
            settings.expected_hosts.clear();
            if matches!(way, Way::Channel(_)) {
                way = Way::None;
            }
        }
    }
    if place.rank >= place.size {
        let (rank, size) = (env.show(place.rank_variable), place.size);
        return Err(invalid(format!(
            "{rank} is not below the size, {size} ({}); ranks count from 0",
            place.size_variable
        )));
    }
    tracing::debug!(launcher = name, rank = place.rank, size = place.size, ?outer, "found the launcher");
    (settings.rank, settings.size) = (Some(Rank(place.rank)), Some(place.size));
    settings.size_origin = place.size_variable.to_owned();
    let fallback = match way {
        Way::Channel(Channel::Pmi { .. } | Channel::Pmix(_)) if is_slurm(place.kind, env) => {
            slurm::beacon(env, &settings.expected_hosts, settings.listen_ports).ok().flatten()
        }
        _ => None,
    };
    settings.launcher = Launcher { name: Some(name), way, fallback, root_host: None, hint: None };
    Ok(())
}

/// With a size and no rank, the root assigns ranks. Half of a launcher's variables is a mistake.
fn without_launcher(env: &Environment, settings: &mut Settings) -> Result<(), Error> {
    settings.size = env.parse("WIREUP_SIZE", parse_size)?;
    settings.root = RootAddress::from_wireup(env)?;
    if env.parse("WIREUP_RANK", parse_number)?.is_some() {
        env.require("WIREUP_SIZE", "WIREUP_RANK", parse_size)?;
    }
    if settings.size.is_some() {
        settings.size_origin = "WIREUP_SIZE".to_owned();
        return Ok(());
    }
    if env.has("WIREUP_HOSTFILE") {
        settings.local_rank = env.parse("WIREUP_LOCAL_RANK", parse_number)?;
    }
    let several = |name| env.text(name).and_then(|text| text.parse::<u32>().ok()).is_some_and(|size| size > 1);
    let hint = if env.has("PMI_PORT") {
        "PMI_PORT is set, but only PMI_FD is supported: start mpiexec without -pmi-port".to_owned()
    } else if several("WORLD_SIZE") {
        format!("{} is set, but RANK is not", env.show("WORLD_SIZE"))
    } else if env.has("JOB_COMPLETION_INDEX") && env.has("WIREUP_ROOT") && !env.has("WIREUP_HOSTFILE") {
        "this is a pod of an indexed Kubernetes Job: set WIREUP_SIZE to its completions".to_owned()
    } else if several("SLURM_NTASKS") {
        format!("{} is set, but this process is not a task of a step: start it with srun", env.show("SLURM_NTASKS"))
    } else {
        return Ok(());
    };
    settings.warnings.push(hint.clone());
    settings.launcher.hint = Some(hint);
    Ok(())
}

fn override_place(mut place: Place, env: &Environment, settings: &mut Settings) -> Result<Place, Error> {
    if let Some(rank) = env.parse("WIREUP_RANK", parse_number)? {
        (place.rank, place.rank_variable) = (rank, "WIREUP_RANK");
    }
    if let Some(size) = env.parse("WIREUP_SIZE", parse_size)? {
        (place.size, place.size_variable) = (size, "WIREUP_SIZE");
    }
    settings.local_rank = env.parse("WIREUP_LOCAL_RANK", parse_number)?.or(settings.local_rank);
    if place.rank == 0 && env.has("WIREUP_ROOT_FD") {
        env.require("WIREUP_ROOT", "WIREUP_ROOT_FD", |_| Ok(()))?;
        settings.root_fd = env.parse("WIREUP_ROOT_FD", parse_descriptor)?;
    }
    Ok(place)
}

/// Whether the PMI or PMIx server is `slurmstepd`, and not that of an MPI launcher inside a step.
fn is_slurm(kind: Kind, env: &Environment) -> bool {
    slurm::is_step(env)
        && match kind {
            Kind::Pmi => {
                !env.has("MPI_LOCALRANKID")
                    && env.bytes("PMI_RANK") == env.bytes("SLURM_PROCID")
                    && env.has("PMI_JOBID")
            }
            Kind::Pmix => env.text("PMIX_NAMESPACE").is_some_and(|space| space.starts_with("slurm.pmix.")),
            kind => kind == Kind::Slurm,
        }
}

fn name(kind: Kind, env: &Environment) -> &'static str {
    match kind {
        Kind::Wireup => "WIREUP_RANK",
        Kind::Indexed => "Kubernetes",
        Kind::Torchrun => "torchrun",
        Kind::Plain => "RANK and WORLD_SIZE",
        Kind::Pmi if is_slurm(kind, env) => "srun (PMI)",
        Kind::Pmi if env.has("MPI_LOCALRANKID") => "mpiexec (PMI)",
        Kind::Pmi => "PMI",
        Kind::Pmix if is_slurm(kind, env) => "srun (PMIx)",
        Kind::Pmix if env.has("OMPI_COMM_WORLD_SIZE") => "mpirun (PMIx)",
        Kind::Pmix => "PMIx",
        Kind::Mute(rank, _) => rank,
        Kind::Slurm => "srun",
    }
}

fn place(kind: Kind, env: &Environment, settings: &Settings) -> Result<Place, Error> {
    let (rank_variable, size_variable) = match kind {
        Kind::Wireup => ("WIREUP_RANK", "WIREUP_SIZE"),
        Kind::Indexed => ("JOB_COMPLETION_INDEX", "WIREUP_SIZE"),
        Kind::Torchrun | Kind::Plain => ("RANK", "WORLD_SIZE"),
        Kind::Pmi => ("PMI_RANK", "PMI_SIZE"),
        Kind::Pmix if is_slurm(kind, env) => ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
        Kind::Pmix if env.has("OMPI_COMM_WORLD_SIZE") => ("PMIX_RANK", "OMPI_COMM_WORLD_SIZE"),
        Kind::Pmix if env.has("WIREUP_SIZE") => ("PMIX_RANK", "WIREUP_SIZE"),
        Kind::Pmix => ("PMIX_RANK", "PMIx"),
        Kind::Mute(rank, size) => (rank, size),
        Kind::Slurm => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    };
    let rank = env.require(rank_variable, size_variable, parse_number)?;
    let size = match size_variable {
        "PMIx" => ask_pmix_for_size(env, settings.timeout.unwrap_or(DEFAULT_TIMEOUT))?,
        _ => env.require(size_variable, rank_variable, parse_size)?,
    };
    Ok(Place { kind, rank, size, rank_variable, size_variable })
}

/// The place under an outer launcher, if its variables alone tell.
fn quiet_place(kind: Kind, env: &Environment, settings: &Settings) -> Option<Place> {
    let would_ask = name(kind, env) == "PMIx" && !env.has("WIREUP_SIZE");
    if would_ask { None } else { place(kind, env, settings).ok() }
}

fn ask_pmix_for_size(env: &Environment, timeout: Duration) -> Result<u32, Error> {
    pmix::job_size(pmix::Pmix::new(env), Deadline::after(timeout)).map_err(|failure| {
        let (Failure::Launcher(why) | Failure::NoChannel(why) | Failure::NoRoot(why)) = failure;
        let message = format!("{} is set, but the size is not known: {why}", env.show("PMIX_RANK"));
        Error::new(ErrorKind::Launcher, Phase::Setup, message)
    })
}

/// Variables that are not going to be used are not read, so that they cannot be wrong.
fn way(place: Place, env: &Environment, settings: &Settings, is_only_launcher: bool) -> Result<Way, Error> {
    if settings.root.is_some() || place.size == 1 {
        return Ok(Way::None);
    }
    let master = || Ok(RootAddress::from_master(env)?.map_or(Way::None, Way::Address));
    let uses_store =
        env.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|on| on.eq_ignore_ascii_case("true") || on == "1");
    let channel = match place.kind {
        Kind::Torchrun if uses_store => RootAddress::from_master(env)?.map(|address| Channel::Store {
            address,
            run: launcher_text(env, "TORCHELASTIC_RUN_ID").unwrap_or_default().to_owned(),
            restarts: env.parse("TORCHELASTIC_RESTART_COUNT", parse_number).ok().flatten().unwrap_or(0),
        }),
        Kind::Torchrun | Kind::Plain | Kind::Indexed => return master(),
        Kind::Wireup | Kind::Mute(..) if is_only_launcher => return master(),
        Kind::Wireup | Kind::Mute(..) => None,
        Kind::Pmi => Some(Channel::Pmi {
            fd: env.require("PMI_FD", "PMI_RANK", parse_descriptor)?,
            has_name_service: is_slurm(Kind::Pmi, env) || env.has("MPI_LOCALRANKID"),
        }),
        Kind::Pmix => Some(Channel::Pmix(pmix::Pmix::new(env))),
        Kind::Slurm => {
            let placed = slurm::expected_hosts(env, place.size).unwrap_or_default();
            slurm::beacon(env, &placed, settings.listen_ports)?.map(Channel::Beacon)
        }
    };
    Ok(channel.map_or(Way::None, Way::Channel))
}

/// The job's name and attempt, and the local rank and size. None is worth failing for.
fn describe_job(place: Place, env: &Environment, settings: &mut Settings) {
    let named = |prefix, variable| launcher_text(env, variable).map(|name| format!("{prefix}-{name}"));
    let number = |variable| env.parse(variable, parse_number).ok().flatten();
    let (job, local_rank, local_size) = match place.kind {
        kind if is_slurm(kind, env) => {
            settings.attempt = settings.attempt.take().or_else(|| slurm::attempt(env));
            (Some(slurm::job_name(env)), "SLURM_LOCALID", slurm::local_ranks(env).map(|ranks| ranks.len() as u32))
        }
        Kind::Torchrun => (named("torchrun", "TORCHELASTIC_RUN_ID"), "LOCAL_RANK", number("LOCAL_WORLD_SIZE")),
        Kind::Plain => (None, "LOCAL_RANK", number("LOCAL_WORLD_SIZE")),
        Kind::Pmi => (named("pmi", "PMI_KVSNAME"), "MPI_LOCALRANKID", number("MPI_LOCALNRANKS")),
        Kind::Pmix => {
            (named("pmix", "PMIX_NAMESPACE"), "OMPI_COMM_WORLD_LOCAL_RANK", number("OMPI_COMM_WORLD_LOCAL_SIZE"))
        }
        Kind::Wireup | Kind::Mute(..) | Kind::Slurm | Kind::Indexed => return,
    };
    settings.job = settings.job.take().or(job);
    (settings.local_rank, settings.local_size) = (number(local_rank), local_size);
}

fn launcher_text<'a>(env: &'a Environment, variable: &str) -> Option<&'a str> {
    env.text(variable).map(|text| &text[..text.floor_char_boundary(MAX_LAUNCHER_NAME_BYTES)])
}

fn parse_descriptor(text: &str) -> Result<i32, Error> {
    text.parse().ok().filter(|&fd| fd >= 0).ok_or_else(|| malformed(text, "is not the number of a file descriptor"))
}
