//! The system packages that the checks need, by their Debian names.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::shell;

pub type Packages = &'static [&'static str];

/// For `scripts/hosts`, and for the faults that tests make on its links.
pub const HOSTS: Packages = &["iproute2", "nftables", "procps"];

/// To compile the features `verbs`, `ucx` and `ucx-system`. The bindgen of ucx1-sys needs libclang 14.
pub const NATIVE: Packages = &[
    "clang-14",
    "cmake",
    "libclang-14-dev",
    "libibverbs-dev",
    "libnl-3-dev",
    "libnl-route-3-dev",
    "libucx-dev",
    "make",
    "pkg-config",
];

/// For `scripts/slurm`, Open MPI's `mpirun` and MPICH's `mpiexec`.
pub const LAUNCHERS: Packages =
    &["libpmix-dev", "libpmix2", "mpich", "munge", "openmpi-bin", "slurm-client", "slurmctld", "slurmd"];

/// For `scripts/rxe-vm`.
pub const GUEST: Packages =
    &["busybox-static", "cpio", "ibverbs-providers", "ibverbs-utils", "kmod", "perftest", "qemu-system-x86"];

/// Those of `packages` that are not installed. On a system without dpkg that cannot be told, and none is returned.
pub fn missing(packages: &[Packages]) -> Result<Vec<&'static str>> {
    if shell::which("dpkg-query").is_none() {
        return Ok(Vec::new());
    }
    let format = "--showformat=${db:Status-Status} ${Package}\n";
    let list = shell::output(shell::command("dpkg-query").args(["--show", format]))?;
    Ok(not_installed(packages, &list))
}

fn not_installed(packages: &[Packages], list: &str) -> Vec<&'static str> {
    let installed: BTreeSet<&str> = list.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let wanted: BTreeSet<&'static str> = packages.concat().into_iter().collect();
    wanted.into_iter().filter(|name| !installed.contains(name)).collect()
}

/// Installs those of `packages` that are missing, and says which.
pub fn install(packages: &[Packages]) -> Result<()> {
    ensure!(
        shell::which("apt-get").is_some(),
        "--install needs apt-get. Install this system's equivalents of these, and leave --install out: {}",
        not_installed(packages, "").join(" ")
    );
    let missing = missing(packages)?;
    if missing.is_empty() {
        println!("no package is missing");
        return Ok(());
    }
    ensure!(shell::is_root(), "--install needs root. Run: sudo apt-get install {}", missing.join(" "));
    println!("installing: {}", missing.join(" "));
    let apt = |words: &str| {
        let mut apt = shell::command("apt-get");
        apt.env("DEBIAN_FRONTEND", "noninteractive");
        apt.args(["-qq", "-o", "Acquire::Retries=3", "-o", "DPkg::Lock::Timeout=120"]).args(words.split(' '));
        apt
    };
    // One unreachable source fails the update, though the others may have all that is needed.
    if let Err(error) = shell::output(&mut apt("update")) {
        println!("warning: {error:#}");
    }
    shell::output(apt("install --yes --no-install-recommends").args(missing)).map(drop)
}

#[test]
fn a_removed_package_is_missing_and_named_once() {
    let list = "installed cmake\nconfig-files munge\ninstalled make\n";
    assert_eq!(not_installed(&[&["munge", "cmake"], &["cpio", "munge"]], list), ["cpio", "munge"]);
}
