//! The `fbgemm` command.

mod bench;
mod clicks;
mod device;
mod doctor;
mod encoding;
mod guard;
mod inspect;
#[cfg(all(test, feature = "gpu"))]
mod interface;
#[cfg(feature = "gpu")]
mod kernels;
mod model;
mod model_file;
mod quantize;
mod score;
mod table;
mod train;

use clap::{CommandFactory, FromArgMatches, Parser};
use std::io::{Error, ErrorKind, Write};
use std::process::ExitCode;

/// Fast embedding tables for recommendation models
#[derive(Parser)]
#[command(name = "fbgemm", version)]
enum Command {
    /// Train a factorization machine on a click log, and report how well it predicts held-out rows
    Train(train::Options),
    /// Convert the tables of a checkpoint or of any safetensors file to 8, 4 or 2 bits, and report each one's size and error
    Quantize(quantize::Options),
    /// Print the probability of a click for each row of a file, by a model that `train` has saved
    Score(score::Options),
    /// Show what a checkpoint or a store holds, and verify it
    Inspect(inspect::Options),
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

fn run() -> anyhow::Result<()> {
    let matches = Command::command().get_matches();
    guard::check_arguments(&Command::command(), &matches)?;
    let report = match Command::from_arg_matches(&matches)? {
        Command::Train(options) => train::run(&options)?,
        Command::Quantize(options) => quantize::run(&options)?,
        Command::Score(options) => return score::run(&options, &mut std::io::stdout().lock()),
        Command::Inspect(options) => inspect::run(&options)?,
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
    match run() {
        Err(error) if !unread(&error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
