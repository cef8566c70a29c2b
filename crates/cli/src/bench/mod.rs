//! `fbgemm bench`.

mod config;
mod fit;
mod flags;
mod inference;
mod memory;
mod module;
mod operators;
mod ops;
mod plot;
mod reference;
mod report;
mod requests;
mod spec;
mod timing;
mod training;

use crate::device::Choice;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time training on tables that are all alike
    Device(training::Options),
    /// Time training on a list of tables, each with its own size and traffic
    DeviceWithSpeclist(training::Options),
    /// Time lookups in quantized tables
    Inference(inference::Options),
    /// Time the operators of the other modules, from jagged tensors to attention
    Ops(ops::Options),
    /// Print the flags that imitate a click log
    Fit(fit::Options),
}

/// How to measure, and where the results go.
#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
struct Common {
    /// Where to run
    #[arg(long, value_enum, default_value_t = Choice::Auto)]
    device: Choice,
    /// Fixes all random input
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
    /// Draw the times beside their floors
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Timed calls
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    bench_iterations: u32,
    /// Batches that the calls take turns at [default: one for each iteration]
    #[arg(long, value_name = "N", default_value_t = -1, hide_default_value = true, allow_negative_numbers = true)]
    bench_num_requests: i64,
    /// Calls before the timed ones. One that checks the result and compiles the kernels is always made
    #[arg(long, value_name = "N", default_value_t = 0)]
    bench_warmup_iterations: u32,
    /// Megabytes to copy before each call, which empties the caches
    #[arg(long, value_name = "MB", default_value_t = 0)]
    bench_flush_gpu_cache_size: u32,
    /// Write the timed calls as a trace for Perfetto
    #[arg(long)]
    bench_export_trace: bool,
    /// The trace's file. With {phase}, each phase has its own
    #[arg(long, value_name = "PATH", default_value = "{emb_op_type}_tbe_{phase}_trace_{ospid}.json")]
    bench_trace_url: String,
}

impl Common {
    fn requests(&self) -> usize {
        let iterations = self.bench_iterations as usize;
        usize::try_from(self.bench_num_requests)
            .ok()
            .filter(|&count| count > 0)
            .map_or(iterations, |count| count.min(iterations))
    }
}

pub fn run(command: &Command) -> Result<String> {
    match command {
        Command::Device(options) | Command::DeviceWithSpeclist(options) => training::run(options),
        Command::Inference(options) => inference::run(options),
        Command::Ops(options) => ops::run(options),
        Command::Fit(options) => fit::run(options),
    }
}
