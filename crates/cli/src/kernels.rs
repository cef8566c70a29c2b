//! `fbgemm kernels`.

use anyhow::{Context, Result, bail};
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
        /// Only the kernels of these modules, such as gpu, tbe-common or jagged [default: all]
        #[arg(long, value_delimiter = ',', value_name = "MODULE,...")]
        module: Vec<String>,
    },
}

pub fn run(Command::Warm { arch, module }: &Command) -> Result<String> {
    let mut templates = fbgemm_codegen::templates();
    let mut known: Vec<_> = templates.iter().map(|template| template.module()).collect();
    known.dedup();
    if let Some(name) = module.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("--module must be among {}, but is `{name}`", known.join(", "));
    }
    templates.retain(|template| module.is_empty() || module.iter().any(|name| name == template.module()));
    let folder =
        cache::default_folder().with_context(|| format!("there is no cache folder: set {}", cache::VARIABLE))?;
    let mut lines = Vec::new();
    for target in arch {
        let compiler = compiler::find(target)?;
        let kernels: Vec<_> = templates.iter().flat_map(|template| template.ahead_of_time(target)).collect();
        let progress = ProgressBar::new(kernels.len() as u64);
        let outcomes = Mutex::new(Vec::new());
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
