//! Builds the programs that are compared, and runs one of them once.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::rows::{Work, Workload};
use crate::{build, conda, shell};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Peer {
    Openmpi,
    Gloo,
    Torch,
    Mpich,
    /// Bare sockets with no protocol: what the kernel alone costs. Shown, but never the one to beat.
    Floor,
}

impl Peer {
    pub fn can_run(self, workload: Workload) -> bool {
        match self {
            Self::Torch => workload == Workload::Mesh,
            // Batching and buffer sizes can beat bare sockets at streaming, so they are no floor there.
            Self::Floor => matches!(workload, Workload::Mesh | Workload::Latency),
            Self::Openmpi | Self::Gloo | Self::Mpich => workload != Workload::Start,
        }
    }
}

/// wireup or a peer, ready to run.
pub struct Runner {
    /// None for wireup.
    pub peer: Option<Peer>,
    pub name: &'static str,
    pub version: Option<String>,
    /// The words before the number of ranks, and those between it and the workload.
    before: Vec<OsString>,
    after: Vec<OsString>,
}

fn words(text: &str) -> Vec<OsString> {
    text.split(' ').map(OsString::from).collect()
}

impl Runner {
    pub fn wireup() -> Result<Self> {
        // A copy, so that another build cannot change what is being measured.
        let copy = programs()?.join("wireup");
        fs::copy(build::release_cli()?.wireup()?, &copy)?;
        Ok(Self { peer: None, name: "wireup", version: None, before: vec![copy.into()], after: Vec::new() })
    }

    pub fn peer(peer: Peer) -> Result<Self> {
        let (name, version, before, after) = match peer {
            Peer::Floor => ("bare sockets", None, vec![compile("cc", "socket_floor.c", "floor", &[])?], Vec::new()),
            Peer::Gloo => {
                let program = compile("c++", "gloo_peer.cc", "gloo", &words("-std=c++17 -lgloo -pthread"));
                let program = program.context("Gloo needs Debian's libgloo-dev and g++; --install installs them")?;
                let version = shell::output(shell::command("dpkg-query").args(["-Wf", "${Version}", "libgloo-dev"]));
                ("Gloo", version.ok(), vec![program], Vec::new())
            }
            Peer::Torch => {
                let prefix = conda::torch()?;
                let before = vec![prefix.join("bin/python").into(), source("torch_peer.py").into()];
                ("PyTorch", conda_version(&prefix, "pytorch"), before, Vec::new())
            }
            Peer::Openmpi => {
                let (prefix, program) = compile_for_mpi("openmpi")?;
                let tcp = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";
                let mut before = vec![prefix.join("bin/mpirun").into()];
                before.extend(words(&format!("--allow-run-as-root --oversubscribe {tcp} -n")));
                ("Open MPI", conda_version(&prefix, "openmpi"), before, vec![program])
            }
            Peer::Mpich => {
                let (prefix, program) = compile_for_mpi("mpich")?;
                let mut before = words("env MPIR_CVAR_NOLOCAL=1 UCX_TLS=tcp,self UCX_NET_DEVICES=lo");
                before.extend([prefix.join("bin/mpiexec").into(), "-n".into()]);
                ("MPICH", conda_version(&prefix, "mpich"), before, vec![program])
            }
        };
        Ok(Self { peer: Some(peer), name, version, before, after })
    }

    /// Runs `work` in a new namespace, for at most `limit_seconds`, and returns its figure.
    pub fn measure(&self, work: &Work, limit_seconds: u32) -> Result<f64> {
        let &Work { workload, ranks, bytes, steps, rails } = work;
        let mut command = shell::with_hosts(if rails.is_empty() { 0 } else { 2 }, rails.len() as u32, "timeout");
        command.args(["--verbose", "--foreground", "--signal=KILL", &limit_seconds.to_string()]);
        if !rails.is_empty() {
            command.arg(shell::script("shaped-pair")).arg(rails.join(","));
        }
        if workload == Workload::Start {
            command.args(["prlimit", "--nofile=1024:1024"]);
        }
        // One clock for all, launcher included. PyTorch keeps its own, which leaves out the time to import it.
        if workload.is_whole_job() && self.peer != Some(Peer::Torch) {
            command.arg(shell::script("wall-time"));
        }
        command.args(&self.before);
        if self.peer.is_some() {
            command.arg(ranks.to_string()).args(&self.after).arg(workload.name());
            command.args(if steps > 0 { words(&format!("{bytes} {steps}")) } else { Vec::new() });
        } else {
            command.args(["bench", workload.name()]);
            let options = [("-n", if rails.is_empty() { ranks } else { 0 }), ("--bytes", bytes), ("--steps", steps)];
            command.args(options.iter().filter(|it| it.1 > 0).flat_map(|(name, n)| [name.to_string(), n.to_string()]));
        }
        let output = shell::output(&mut command)?;
        figure(&output, workload.unit()).with_context(|| format!("{} printed no figure: {output:?}", self.name))
    }
}

/// The value of the last line of the form `name value unit`.
fn figure(output: &str, unit: &str) -> Option<f64> {
    output.lines().rev().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, value, its_unit] if its_unit == unit => value.parse().ok().filter(|it: &f64| it.is_normal() && *it > 0.0),
        _ => None,
    })
}

fn source(file: &str) -> PathBuf {
    shell::root().join("xtask/peers").join(file)
}

fn programs() -> Result<PathBuf> {
    let folder = shell::target_dir().join("peers");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn compile(compiler: &str, file: &str, name: &str, flags: &[OsString]) -> Result<OsString> {
    let program = programs()?.join(name);
    shell::output(shell::command(compiler).args(["-O2", "-o"]).arg(&program).arg(source(file)).args(flags))?;
    Ok(program.into())
}

/// Returns the prefix of that MPI, and the program.
fn compile_for_mpi(mpi: &str) -> Result<(PathBuf, OsString)> {
    let prefix = conda::env(mpi, &[&format!("{mpi}=5")])?;
    let at = prefix.display();
    let rpath = format!("-Wl,-rpath,{at}/lib,--allow-shlib-undefined");
    let flags = [format!("-I{at}/include"), format!("-L{at}/lib"), rpath, "-lmpi".to_owned()].map(OsString::from);
    let program = compile("cc", "mpi_peer.c", mpi, &flags)?;
    Ok((prefix, program))
}

/// Conda records each package as `NAME-VERSION-BUILD.json`.
fn conda_version(prefix: &Path, package: &str) -> Option<String> {
    shell::files_in(&prefix.join("conda-meta")).ok()?.iter().find_map(|record| {
        let (name, version) = record.file_name()?.to_str()?.rsplit_once('-')?.0.rsplit_once('-')?;
        (name == package).then(|| version.to_owned())
    })
}

#[test]
fn the_last_figure_in_the_right_unit_counts() {
    assert_eq!(figure("mesh 91 ms\nwall 95.250 ms\nsome warning\n", "ms"), Some(95.25));
    assert_eq!(figure("latency 9.5 us\n", "ms"), None);
    assert_eq!(figure("stream inf msg/s\nstream 0 msg/s\n", "msg/s"), None);
}
