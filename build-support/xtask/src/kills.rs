//! `cargo xtask kill-test`: the store's crash test, with more kills than the usual tests have time for.

use crate::shell::{self, cargo};
use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// How often the training process is killed
    #[arg(long, default_value_t = 200)]
    kills: u32,
    /// The process's memory limit in MiB. The table is four times that, and lies in the folder for temporary files
    #[arg(long, default_value_t = 32)]
    limit: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let mut test = cargo(&["test", "--package", "fbgemm-cache", "--test", "cache", "--", "host::survives_kills"]);
    shell::run(
        test.env("FBGEMM_RS_KILLS", options.kills.to_string()).env("FBGEMM_RS_KILL_LIMIT", options.limit.to_string()),
    )
}
