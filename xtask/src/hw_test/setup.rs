//! What `hw-test` was asked for, and what this machine has to run it on.

use std::path::Path;

use crate::shell;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    #[default]
    Verbs,
    Ucx,
}

#[derive(Default, clap::Args)]
pub struct Args {
    /// What to test.
    #[arg(long, value_enum, default_value_t)]
    pub transport: Transport,
    /// Use only this RDMA device, written `NAME[:PORT]`.
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// Also run jobs across machines, started by this command, such as "srun -N2 -n2". They must share this checkout.
    #[arg(long, value_name = "COMMAND")]
    pub launcher: Option<String>,
    /// Use the Soft-RoCE guest even if this machine has devices, or a launcher is given.
    #[arg(long)]
    pub guest: bool,
    /// Also run the tests that take minutes in the guest.
    #[arg(long)]
    pub slow: bool,
    /// Run only the steps whose names contain this.
    #[arg(long, value_name = "TEXT")]
    pub only: Option<String>,
    /// Test nothing, and compare a release build with ib_send_lat and ib_write_bw on this machine or in the guest.
    #[arg(long, conflicts_with_all = ["transport", "launcher", "slow", "only"])]
    pub measure: bool,
    /// How this program tells its copy in the guest what to run.
    #[arg(long, hide = true)]
    pub inside: Option<String>,
}

/// Where the steps run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Here,
    Guest,
    /// This machine has no device, as a login node may not, but the launcher's machines do.
    LauncherOnly,
}

/// The names of the devices that programs can open.
pub fn devices() -> Vec<String> {
    let nodes = shell::files_in(Path::new("/sys/class/infiniband_verbs")).unwrap_or_default();
    let present = |node: &&std::path::PathBuf| {
        node.file_name().is_some_and(|name| Path::new("/dev/infiniband").join(name).exists())
    };
    let name = |node: &std::path::PathBuf| Some(std::fs::read_to_string(node.join("ibdev")).ok()?.trim().to_owned());
    nodes.iter().filter(present).filter_map(name).collect()
}
