//! `fbgemm kernels`.

use anyhow::{Context, Result};
use fbgemm_codegen::Target;
use fbgemm_gpu::{cache, compiler};
use indicatif::ProgressBar;
use std::sync::Mutex;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compile the common kernels into the disk cache. No GPU is needed
    Warm {
        /// The architectures, such as sm_80, sm_90a or gfx942
        #[arg(long, required = true, value_delimiter = ',', value_name = "ARCH,...")]
        arch: Vec<Target>,
    },
}

pub fn run(Command::Warm { arch }: &Command) -> Result<String> {
    let folder =
        cache::default_folder().with_context(|| format!("there is no cache folder: set {}", cache::VARIABLE))?;
    let mut lines = Vec::new();
    for target in arch {
        let compiler = compiler::find(target)?;
        let kernels: Vec<_> = fbgemm::CATALOGS.iter().flat_map(|catalog| catalog.ahead_of_time(target)).collect();
        let (progress, outcomes) = (ProgressBar::new(kernels.len() as u64), Mutex::new(Vec::new()));
        fbgemm::Context::cpu().parallel_for(kernels.len(), &|i| {
            let outcome = cache::warm(&folder, &*compiler, &kernels[i], target);
            outcomes.lock().expect("no task panics").push(outcome);
            progress.inc(1);
        });
        progress.finish_and_clear();
        let outcomes = outcomes.into_inner()?.into_iter().collect::<Result<Vec<_>, _>>()?;
        let compiled = outcomes.into_iter().filter(|&compiled| compiled).count();
        lines.push(format!("{target}: {} kernels in {}, {compiled} of them new", kernels.len(), folder.display()));
    }
    Ok(lines.join("\n"))
}
