//! `cargo xtask`: the development commands.

mod bindings;
mod bundle;
mod checks;
mod python;
mod shell;
mod test;
mod tools;
mod workspace;

use anyhow::Result;
use clap::Parser;

/// The development commands of fbgemm-rs
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run the tests. Checks whose compiler or device is missing are reported as skipped
    Test(test::Options),
    /// Run rustfmt, clippy, ruff, mypy and actionlint
    Lint,
    /// Pack the test and benchmark programs into gpu-bundle/, for a GPU host without cargo
    GpuBundle,
    /// Regenerate the bindings in third_party/
    Bindings(bindings::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Lint => checks::lint(),
        Task::GpuBundle => bundle::run(),
        Task::Bindings(options) => bindings::run(options),
    }
}
