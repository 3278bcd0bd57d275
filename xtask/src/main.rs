//! Development tasks of the wireup workspace: `cargo xtask --help`.

mod bench;
mod bindings;
mod build;
mod chaos;
mod conda;
mod debian;
mod dist;
mod hw_test;
mod outside;
mod python;
mod report;
mod shell;
mod sim;
mod simulate;
mod stress;
mod test;
mod torchrun;
mod ucx;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks of the wireup workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every check that CI runs.
    Test(test::Args),
    /// Tests on this machine's RDMA devices or, where it has none, in a Soft-RoCE guest.
    HwTest(hw_test::Args),
    /// Runs whole groups on a virtual network: small ones under faults, or one very large one.
    Simulate(simulate::Args),
    /// Model-checks the protocol, and shows that each known race is caught when it is put back.
    Verify(sim::Args),
    /// Measures wireup beside MPI, Gloo and bare sockets.
    Bench(bench::Args),
    /// Measures the PyTorch backend beside Gloo, and the Python module beside Rust.
    BenchPython(python::BenchArgs),
    /// Builds an archive, a Debian package and a wheel for glibc 2.28, in target/dist.
    Dist(dist::Args),
    /// Runs real jobs through kills, stops, resets and shortages, and verifies every byte and every blame.
    Chaos(chaos::Args),
    /// Runs `wireup check` many times with every core kept busy.
    Stress(stress::Args),
    /// Runs the launcher tests under torchrun, from conda-forge or at $WIREUP_TEST_TORCHRUN.
    Torchrun,
    /// Tests the UCX transport on several versions of UCX, or measures it beside ucx_perftest.
    Ucx(ucx::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(args) => test::run(&args),
        Task::HwTest(args) => hw_test::run(&args),
        Task::Verify(args) => sim::verify(&args),
        Task::Simulate(args) => simulate::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::BenchPython(args) => python::bench(&args),
        Task::Dist(args) => dist::run(&args),
        Task::Chaos(args) => chaos::run(&args),
        Task::Stress(args) => stress::run(&args),
        Task::Torchrun => torchrun::run(),
        Task::Ucx(args) => ucx::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
