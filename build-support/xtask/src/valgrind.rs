//! `cargo xtask valgrind`.

use crate::bundle::build;
use crate::shell::{self, command};
use crate::workspace::TORCH;
use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct Options {
    /// Check only this crate. May be repeated
    #[arg(long, short, value_name = "CRATE")]
    package: Vec<String>,
    /// Run the tests whose names have this. Valgrind's processor has no AVX-512
    #[arg(long, default_value = "cpu-")]
    filter: String,
}

/// A wide load that is partly outside its buffer counts, although valgrind would let it pass. Leaks do not.
const MEMCHECK: [&str; 5] =
    ["--quiet", "--error-exitcode=1", "--partial-loads-ok=no", "--redzone-size=128", "--leak-check=no"];

pub fn run(options: &Options) -> Result<()> {
    ensure!(shell::works(&mut command("valgrind", &["--version"])), "valgrind is not on PATH");
    let mut arguments = vec!["test", "--no-run"];
    arguments.extend(options.package.iter().flat_map(|name| ["--package", name]));
    if options.package.is_empty() {
        arguments.extend(["--workspace", "--exclude", TORCH]);
    }
    let mut failed = Vec::new();
    for (name, program) in build(&arguments, "test")? {
        if shell::run(command("valgrind", &MEMCHECK).arg(program).args(["--quiet", &options.filter])).is_err() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these test programs failed: {}", failed.join(", "));
    Ok(())
}
