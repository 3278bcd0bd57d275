//! Where things are, and how to run a command.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// Cargo's target directory.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// `~/.cache/wireup`: for downloads that outlive a checkout. It may not exist yet.
pub fn cache_dir() -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("wireup")
}

/// A script of `xtask/scripts`.
pub fn script(name: &str) -> PathBuf {
    root().join("xtask/scripts").join(name)
}

/// Whether this is a CI run, in which a check that cannot run is a failure.
pub fn in_ci() -> bool {
    env::var("CI").is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false"))
}

/// Whether this process has the effective user id 0.
pub fn is_root() -> bool {
    Path::new("/proc/self").metadata().is_ok_and(|process| process.uid() == 0)
}

/// Finds a program on the `PATH`.
pub fn which(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// A command that starts at the top of the checkout, with the environment that builds need.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).stdin(Stdio::null());
    // `cargo run` describes xtask itself in these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    // ucx1-sys: skip its bundled UCX, which takes minutes, and avoid the newer libclang on which its bindgen panics.
    command.env("AUTOCONF", "false");
    if env::var_os("LIBCLANG_PATH").is_none() && Path::new("/usr/lib/llvm-14/lib").is_dir() {
        command.env("LIBCLANG_PATH", "/usr/lib/llvm-14/lib").env("CLANG_PATH", "/usr/lib/llvm-14/bin/clang");
    }
    command
}

/// The cargo that started this program.
pub fn cargo_path() -> PathBuf {
    env::var_os("CARGO").map_or_else(|| "cargo".into(), PathBuf::from)
}

/// `cargo`, with `words` split at spaces as its first arguments.
pub fn cargo(words: &str) -> Command {
    let mut cargo = command(cargo_path());
    cargo.args(words.split_whitespace());
    cargo
}

/// `program` beside test hosts: see `xtask/scripts/hosts`. Needs root.
pub fn with_hosts(hosts: u32, rails: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = command(script("hosts"));
    command.arg(hosts.to_string()).arg(rails.to_string()).arg(program);
    command
}

/// `program` in a namespace that has loopback alone. Whatever it leaves running ends with it. Needs root.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    with_hosts(0, 0, program)
}

/// Like [`isolated`], and killed after `seconds`, so that a hang is a failure.
pub fn isolated_within(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = isolated("timeout");
    command.args(["--verbose", "--foreground", "--kill-after=5", &seconds.to_string()]).arg(program);
    command
}

/// Prints a command and runs it. Any exit status but 0 is an error.
pub fn run(command: &mut Command) -> Result<()> {
    let line = describe(command);
    println!("$ {line}");
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// Runs a command and returns its standard output. An error quotes all that it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let line = describe(command);
    let output = command.output().with_context(|| format!("cannot start `{line}`"))?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "`{line}` failed ({})\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}

/// A command as a person would type it at the top of the checkout.
pub fn describe(command: &Command) -> String {
    let cargo = cargo_path();
    let words = std::iter::once(command.get_program()).chain(command.get_args()).map(Path::new).map(|word| {
        if word == cargo { "cargo".into() } else { word.strip_prefix(root()).unwrap_or(word).to_string_lossy() }
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Fails, saying why, where [`with_hosts`] and [`isolated`] cannot work.
pub fn require_namespaces() -> Result<()> {
    ensure!(is_root(), "needs root, to make network namespaces");
    output(&mut isolated("true")).map(drop).context("cannot make a network namespace (a container needs --privileged)")
}

/// The files of a folder, in order of name.
pub fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = dir.read_dir().with_context(|| format!("cannot list {}", dir.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}
