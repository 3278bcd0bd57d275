//! Steps that need no real time, run beside the tests, which mostly wait.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Context, Result, ensure};

use crate::shell;

/// Steps that run in a process of their own, and yield the processors to the others.
pub struct Lane {
    pub steps: &'static [&'static str],
    /// The step before which it starts, and the one before which it has to have ended.
    pub from: &'static str,
    pub until: Option<&'static str>,
    niceness: &'static str,
    /// Cargo locks the folder that it builds in.
    has_own_folder: bool,
}

pub const LANES: [Lane; 2] = [
    Lane {
        steps: &["clippy", "features", "api", "doc", "verify", "simulate"],
        from: "fmt",
        until: None,
        niceness: "19",
        has_own_folder: true,
    },
    // The guests keep a time of their own. They run the programs that `build` makes, and `package` replaces.
    Lane { steps: &["hw-test"], from: "tests", until: Some("package"), niceness: "10", has_own_folder: false },
];

pub struct Aside {
    pub lane: &'static Lane,
    child: Child,
    log: PathBuf,
}

impl Aside {
    pub fn start(lane: &'static Lane, bless: bool) -> Result<Aside> {
        let folder = shell::target_dir().join("aside");
        fs::create_dir_all(&folder)?;
        let log = folder.join(format!("{}.log", lane.from));
        let (file, mut command) = (File::create(&log)?, shell::command("nice"));
        command.args(["-n", lane.niceness]).arg(std::env::current_exe()?);
        command.args(["test", "--only", &lane.steps.join(",")]).args(bless.then_some("--bless"));
        command.envs(lane.has_own_folder.then_some(("CARGO_TARGET_DIR", folder)));
        let child = command.stdout(file.try_clone()?).stderr(file).spawn().context("cannot start nice")?;
        Ok(Aside { lane, child, log })
    }

    /// Waits for its steps, and prints their output.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        let output = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
        print!("{output}");
        ensure!(status.success(), "{}", output.lines().last().unwrap_or_default());
        Ok(())
    }
}
