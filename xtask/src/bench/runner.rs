//! Builds the programs that are compared, and runs one of them once.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result};

use super::rows::{self, Work, Workload};
use crate::{build, conda, shell};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Peer {
    Openmpi,
    Gloo,
    Torch,
    Mpich,
    /// Open MPI's fault tolerance.
    Ulfm,
    Nixl,
    /// Bare sockets with no protocol: what the kernel alone costs. Shown, but never the one to beat.
    Floor,
}

impl Peer {
    pub fn can_run(self, work: &Work) -> bool {
        match self {
            Self::Ulfm => work.workload == Workload::Recover,
            Self::Nixl => work.workload == Workload::Blocks,
            _ if matches!(work.workload, Workload::Start | Workload::Recover | Workload::Blocks) => false,
            Self::Torch => work.workload == Workload::Mesh,
            // Batching and buffer sizes can beat bare sockets at streaming, so they are no floor there.
            Self::Floor => matches!(work.workload, Workload::Mesh | Workload::Latency),
            // It spins, so that with more ranks than cores every step takes whole time slices.
            Self::Mpich => thread::available_parallelism().is_ok_and(|cores| work.ranks as usize <= cores.get()),
            Self::Openmpi | Self::Gloo => true,
        }
    }

    fn has_shared_memory(self) -> bool {
        matches!(self, Self::Openmpi | Self::Mpich | Self::Ulfm | Self::Nixl)
    }
}

/// wireup or a peer, ready to run.
pub struct Runner {
    /// None for wireup.
    pub peer: Option<Peer>,
    pub path: rows::Path,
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
    /// With default settings, and then with TCP alone.
    pub fn wireup() -> Result<[Self; 2]> {
        // A copy, so that another build cannot change what is being measured.
        let copy = programs()?.join("wireup");
        fs::copy(build::release_cli()?.wireup()?, &copy)?;
        let paths =
            [(rows::Path::Default, "wireup", "env"), (rows::Path::Tcp, "wireup, TCP", "env WIREUP_SHARED_MEMORY=off")];
        Ok(paths.map(|(path, name, env)| {
            let before = [words(env), vec![copy.clone().into()]].concat();
            Self { peer: None, path, name, version: None, before, after: Vec::new() }
        }))
    }

    /// One for each path that the peer has.
    pub fn peer(peer: Peer) -> Result<Vec<Self>> {
        let paths = [rows::Path::Default, rows::Path::Tcp].into_iter();
        paths.skip(usize::from(!peer.has_shared_memory())).map(|path| Self::peer_on(peer, path)).collect()
    }

    fn peer_on(peer: Peer, path: rows::Path) -> Result<Self> {
        let is_tcp = path == rows::Path::Tcp;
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
                let (prefix, program) = compile_for_mpi("openmpi", "mpi_peer.c")?;
                let btl = if is_tcp { "tcp,self --mca btl_tcp_if_include lo" } else { "sm,self" };
                let mut before = vec![prefix.join("bin/mpirun").into()];
                before.extend(words(&format!("--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl {btl} -n")));
                let name = if is_tcp { "Open MPI, TCP" } else { "Open MPI" };
                (name, conda_version(&prefix, "openmpi"), before, vec![program])
            }
            Peer::Ulfm => {
                let (prefix, program) = compile_for_mpi("openmpi", "ulfm_peer.c")?;
                // It does not always exit after it has recovered, so its line ends the job.
                let mut before =
                    ["bash", "-c", "grep -am1 ^recover <(\"$@\" 2>&1)", "bash"].map(OsString::from).to_vec();
                before.push(prefix.join("bin/mpirun").into());
                before.extend(words(
                    "--allow-run-as-root --oversubscribe --with-ft ulfm --mca pml ob1 --mca btl sm,self -n",
                ));
                ("ULFM", None, before, vec![program])
            }
            Peer::Nixl => {
                let (python, version) = nixl()?;
                let mut before = words(if is_tcp { "env UCX_TLS=tcp,self UCX_NET_DEVICES=lo" } else { "env" });
                before.extend([python.into(), source("nixl_peer.py").into()]);
                (if is_tcp { "NIXL, TCP" } else { "NIXL" }, Some(version), before, Vec::new())
            }
            Peer::Mpich => {
                let (prefix, program) = compile_for_mpi("mpich", "mpi_peer.c")?;
                let mut before =
                    words(if is_tcp { "env MPIR_CVAR_NOLOCAL=1 UCX_TLS=tcp,self UCX_NET_DEVICES=lo" } else { "env" });
                before.extend([prefix.join("bin/mpiexec").into(), "-n".into()]);
                (if is_tcp { "MPICH, TCP" } else { "MPICH" }, conda_version(&prefix, "mpich"), before, vec![program])
            }
        };
        Ok(Self { peer: Some(peer), path, name, version, before, after })
    }

    /// Whether it is a peer to beat in a row of `work` on `path`.
    pub fn is_rival(&self, work: &Work, path: rows::Path) -> bool {
        let suits = self.path == path || (path == rows::Path::Default && work.workload == Workload::Mesh);
        suits && self.peer.is_some_and(|peer| peer != Peer::Floor && peer.can_run(work))
    }

    /// Runs `work` in a new namespace, for at most `limit_seconds`, and returns its figure.
    pub fn measure(&self, work: &Work, limit_seconds: u32) -> Result<f64> {
        let &Work { workload, ranks, bytes, steps, hosts, rails, settings } = work;
        let mut command = shell::with_hosts(hosts, rails.len() as u32, "timeout");
        command.args(["--verbose", "--foreground", "--signal=KILL", &limit_seconds.to_string()]);
        if hosts > 0 {
            command.arg(shell::script("shaped-job")).args([hosts.to_string(), ranks.to_string(), rails.join(",")]);
        }
        if workload == Workload::Start {
            command.args(["prlimit", "--nofile=1024:1024"]);
        }
        // One clock for all, launcher included. PyTorch keeps its own, which leaves out the time to import it.
        if workload.is_whole_job() && self.peer != Some(Peer::Torch) {
            command.arg(shell::script("wall-time"));
        }
        command.envs(settings.split(' ').filter_map(|setting| setting.split_once('='))).args(&self.before);
        if self.peer.is_some() {
            command.arg(ranks.to_string()).args(&self.after).arg(workload.name());
            command.args(if steps > 0 { words(&format!("{bytes} {steps}")) } else { Vec::new() });
        } else {
            command.args(["bench", workload.name()]);
            // A step on shaped links is long, and two are enough to open the windows.
            let place = if hosts == 0 { ("-n", ranks) } else { ("--warmup", 2) };
            let options = [place, ("--bytes", bytes), ("--steps", steps)];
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
fn compile_for_mpi(mpi: &str, file: &str) -> Result<(PathBuf, OsString)> {
    let prefix = conda::env(mpi, &[&format!("{mpi}=5")])?;
    let at = prefix.display();
    let rpath = format!("-Wl,-rpath,{at}/lib,--allow-shlib-undefined");
    let flags = [format!("-I{at}/include"), format!("-L{at}/lib"), rpath, "-lmpi".to_owned()].map(OsString::from);
    let program = compile("cc", file, &format!("{mpi}-{}", file.trim_end_matches(".c")), &flags)?;
    Ok((prefix, program))
}

/// A Python that has NIXL, and its version. The CUDA build of PyTorch that it asks for is not needed.
fn nixl() -> Result<(PathBuf, String)> {
    let folder = shell::cache_dir().join("nixl");
    let python = folder.join("bin/python");
    if !python.exists() {
        shell::run(shell::command("python3").args(["-m", "venv"]).arg(&folder))?;
    }
    shell::output(
        shell::command(&python).args("-m pip install --only-binary :all: --no-deps numpy nixl-cu12".split(' ')),
    )?;
    let query = "import importlib.metadata as it; print(it.version('nixl-cu12'), end='')";
    Ok((python.clone(), shell::output(shell::command(&python).args(["-c", query]))?))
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
