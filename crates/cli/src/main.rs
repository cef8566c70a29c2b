//! The `fbgemm` command.

mod clicks;
mod doctor;
#[cfg(feature = "gpu")]
mod kernels;
mod train;

use clap::Parser;
use std::io::Write;
use std::process::ExitCode;

/// Fast embedding tables for recommendation models
#[derive(Parser)]
#[command(name = "fbgemm", version)]
enum Command {
    /// Train a factorization machine on a click log, and report how well it predicts held-out rows
    Train(train::Options),
    /// Show what this machine has, and how to get what it lacks
    Doctor,
    /// Manage compiled GPU kernels
    #[cfg(feature = "gpu")]
    #[command(subcommand)]
    Kernels(kernels::Command),
}

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Train(options) => train::run(&options),
        Command::Doctor => Ok(doctor::report()),
        #[cfg(feature = "gpu")]
        Command::Kernels(command) => kernels::run(&command),
    };
    match report.and_then(|report| Ok(writeln!(std::io::stdout(), "{report}")?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
