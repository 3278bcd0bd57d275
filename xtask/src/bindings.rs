//! The C library and the NCCL plugin, installed as users install them, and used from C.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::debian::Packages;
use crate::report::all;
use crate::{outside, shell};

pub const PACKAGES: Packages = &["cmake", "g++", "openmpi-bin", "pkg-config", "valgrind"];
const LIMIT_SECONDS: u32 = 300;
const STRICT: [&str; 5] = ["-g", "-std=c11", "-Wall", "-Wextra", "-Werror"];
const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --leak-check=full --fair-sched=yes \
    --errors-for-leak-kinds=definite,indirect --show-leak-kinds=definite,indirect \
    --suppressions=bindings/c/tests/libpmix.supp";

/// Where the two have been installed, with the harness of the plugin.
pub struct Installed {
    pub prefix: PathBuf,
    pub harness: PathBuf,
    pub plugin: PathBuf,
}

pub fn install(prefix: PathBuf) -> Result<Installed> {
    // With the features of the tests, so that nothing below them is compiled again. This program must stay as it is.
    shell::run(&mut shell::cargo("build --workspace --all-features --lib --tests"))?;
    shell::run(shell::command("bindings/c/install").arg(&prefix).arg(shell::target_dir().join("debug")))?;
    let (harness, plugin) = (prefix.join("harness"), prefix.join("lib/libnccl-net-wireup.so"));
    shell::run(shell::command("cc").args(STRICT).args(["bindings/nccl/tests/harness.c", "-ldl", "-o"]).arg(&harness))?;
    Ok(Installed { prefix, harness, plugin })
}

pub fn ci() -> Result<()> {
    let Installed { prefix, harness, plugin } = install(outside::scratch("bindings")?)?;
    let mut scenes = shell::with_hosts(3, 2, "timeout");
    scenes.args(["--foreground", &LIMIT_SECONDS.to_string(), "bindings/nccl/tests/scenes"]).args([harness, plugin]);
    all([shell::run(&mut scenes), with_pkg_config(&prefix), with_cmake(&prefix)])
}

fn with_pkg_config(prefix: &Path) -> Result<()> {
    let mut query = shell::command("pkg-config");
    let flags = shell::output(
        query.args(["--cflags", "--libs", "wireup"]).env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")),
    )?;
    for (source, wrapper, words) in [("examples/sum.c", "", "the sum is 3"), ("tests/groups.c", VALGRIND, "has passed")]
    {
        let (mut compile, program) = (shell::command("cc"), prefix.join("program"));
        compile.args(STRICT).arg("-Wpedantic").arg(Path::new("bindings/c").join(source)).arg("-o").arg(&program);
        shell::run(compile.args(flags.split_whitespace()))?;
        launch(prefix, wrapper, &program, words)?;
    }
    Ok(())
}

fn with_cmake(prefix: &Path) -> Result<()> {
    let folder = prefix.join("cmake");
    shell::output(
        shell::command("cmake").args(["-S", "bindings/c/tests", "-B"]).arg(&folder).env("CMAKE_PREFIX_PATH", prefix),
    )?;
    shell::output(shell::command("cmake").arg("--build").arg(&folder))?;
    launch(prefix, VALGRIND, &folder.join("agents"), "has passed")?;
    launch(prefix, "", &folder.join("agents-static"), "has passed")
}

/// Runs three ranks under Open MPI's launcher. Each has to say `words`.
fn launch(prefix: &Path, wrapper: &str, program: &Path, words: &str) -> Result<()> {
    let mut job = shell::with_hosts(1, 1, "ip");
    job.args(["netns", "exec", "h0", "timeout", "--foreground", &LIMIT_SECONDS.to_string(), "mpirun.openmpi"]);
    job.args("--allow-run-as-root --oversubscribe --bind-to none -n 3".split(' ').chain(wrapper.split_whitespace()));
    job.arg(program).env("LD_LIBRARY_PATH", prefix.join("lib"));
    println!("$ {}", shell::describe(&job));
    let output = shell::output(&mut job)?;
    ensure!(output.matches(words).count() == 3, "not every rank has said {words:?}:\n{output}");
    Ok(())
}
