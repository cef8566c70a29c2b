//! The `fbgemm` command.

mod bench;
mod clicks;
mod device;
mod doctor;
#[cfg(all(test, feature = "gpu"))]
mod interface;
#[cfg(feature = "gpu")]
mod kernels;
mod model;
mod quantize;
mod score;
mod train;

use clap::Parser;
use std::io::{Error, ErrorKind, Write};
use std::process::ExitCode;

/// Fast embedding tables for recommendation models
#[derive(Parser)]
#[command(name = "fbgemm", version)]
enum Command {
    /// Train a factorization machine on a click log, and report how well it predicts held-out rows
    Train(train::Options),
    /// Convert a checkpoint's tables to 8, 4 or 2 bits, and report each one's size and error
    Quantize(quantize::Options),
    /// Print the probability of a click for each row of a file, by a model that `train` has saved
    Score(score::Options),
    /// Time tables and traffic that you describe, against this machine's limit
    #[command(subcommand)]
    Bench(Box<bench::Command>),
    /// Show what this machine has, and how to get what it lacks
    Doctor,
    /// Manage compiled GPU kernels
    #[cfg(feature = "gpu")]
    #[command(subcommand)]
    Kernels(kernels::Command),
}

fn run(command: Command) -> anyhow::Result<()> {
    let report = match command {
        Command::Train(options) => train::run(&options)?,
        Command::Quantize(options) => quantize::run(&options)?,
        Command::Score(options) => return score::run(&options, &mut std::io::stdout().lock()),
        Command::Bench(command) => bench::run(&command)?,
        Command::Doctor => doctor::report(),
        #[cfg(feature = "gpu")]
        Command::Kernels(command) => kernels::run(&command)?,
    };
    Ok(writeln!(std::io::stdout(), "{report}")?)
}

fn main() -> ExitCode {
    // A reader such as `head` may stop early.
    let unread =
        |error: &anyhow::Error| error.downcast_ref::<Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe);
    match run(Command::parse()) {
        Err(error) if !unread(&error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
