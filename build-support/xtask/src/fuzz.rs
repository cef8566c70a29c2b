//! `cargo xtask fuzz`.

use crate::shell::{self, cargo, root};
use anyhow::{Result, ensure};

/// Each target in `fuzz/`, with the folder of files that it starts from.
const TARGETS: [(&str, &str); 5] = [
    ("training_checkpoint", "crates/fbgemm/tests/releases"),
    ("quantized_checkpoint", "crates/fbgemm/tests/releases"),
    ("click_log", "fuzz/seeds/click_log"),
    ("bench_config", "fuzz/seeds/bench_config"),
    ("store_directory", "fuzz/seeds/store_directory"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Run only this target
    #[arg(value_parser = TARGETS.map(|target| target.0))]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(shell::works(&mut cargo(&["fuzz", "--version"])), "this needs `cargo install --locked cargo-fuzz`");
    for (name, seeds) in TARGETS.into_iter().filter(|(name, _)| options.target.as_ref().is_none_or(|own| own == name)) {
        let corpus = format!("fuzz/corpus/{name}");
        std::fs::create_dir_all(root().join(&corpus))?;
        // Sanitizers need a nightly compiler. Debug assertions catch overflows.
        let mut fuzz = cargo(&["fuzz", "run", "--sanitizer=none", "--release", "--debug-assertions", name]);
        let time = format!("-max_total_time={}", options.seconds);
        shell::run(fuzz.args([&corpus, seeds, "--", "-max_len=4096", "-len_control=0", "-timeout=20", &time]))?;
    }
    Ok(())
}
