//! `cargo xtask`: the development commands.

mod bindings;
mod bundle;
mod changes;
mod checks;
mod fuzz;
mod installs;
#[cfg(feature = "interface")]
mod interface;
mod kills;
mod python;
mod shell;
mod test;
mod tools;
mod valgrind;
mod workspace;

use anyhow::Result;
use clap::Parser;

/// The development commands of fbgemm-rs
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Build the tests and make their Python environment, side by side. The other commands do either when they need it
    Prepare,
    /// Run the tests. Checks whose compiler or device is missing are reported as skipped
    Test(test::Options),
    /// Run rustfmt, clang-format, clippy, rustdoc, ruff, mypy and actionlint, and compare the crates with interface/rust.txt
    Lint,
    /// Install the packaged crates and the sdist outside the checkout, and run them
    InstallTest(installs::Options),
    /// Rewrite the snapshots in interface/, and the table of operators in docs/compatibility.md
    Interface {
        /// Only compare the crates with their snapshot
        #[arg(long)]
        check: bool,
    },
    /// Pack the test and benchmark programs into gpu-bundle/, for a GPU host without cargo
    GpuBundle,
    /// Train a table of four times the memory limit from the disk, and kill the process at random moments
    KillTest(kills::Options),
    /// Run the CPU tests under valgrind's memcheck
    Valgrind(valgrind::Options),
    /// Fuzz the readers of checkpoints, stores, click logs and benchmark configurations
    Fuzz(fuzz::Options),
    /// Regenerate the bindings in third_party/
    Bindings(bindings::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Prepare => test::prepare(),
        Task::Test(options) => test::run(&options),
        Task::Lint => checks::lint(),
        Task::InstallTest(options) => installs::run(&options),
        #[cfg(feature = "interface")]
        Task::Interface { check } => interface::run(check),
        #[cfg(not(feature = "interface"))]
        Task::Interface { .. } => shell::xtask_with("interface", std::env::args().skip(1)),
        Task::GpuBundle => bundle::run(),
        Task::KillTest(options) => kills::run(&options),
        Task::Valgrind(options) => valgrind::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Bindings(options) => bindings::run(options),
    }
}
