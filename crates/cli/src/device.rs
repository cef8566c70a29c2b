//! The `--device` option.

use fbgemm::tbe::{Batch, EmbeddingBags, Plan};
use fbgemm::{Context, Device, Result};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Choice {
    /// The first GPU that works, else the CPU
    Auto,
    Cpu,
    Cuda,
    Rocm,
}

/// Fails if the device cannot run kernels, as when its compiler is missing.
fn probe(context: &Context) -> Result<()> {
    let bags = EmbeddingBags::builder(Plan::builder().table(1, 16).build()?).build(context)?;
    bags.lookup(&Batch::new(&context.copy(&[0i32])?, &context.copy(&[0i32, 1])?)).and_then(|_| context.check())
}

impl Choice {
    pub fn open(self) -> Result<Context> {
        match self {
            Self::Cpu => Ok(Context::cpu()),
            Self::Cuda => fbgemm::open(Device::Cuda(0)),
            Self::Rocm => fbgemm::open(Device::Rocm(0)),
            Self::Auto => {
                let usable = |context: &Context| {
                    probe(context).inspect_err(|error| eprintln!("Not using {}: {error}", context.device())).is_ok()
                };
                Ok([Self::Cuda, Self::Rocm]
                    .into_iter()
                    .filter_map(|gpu| gpu.open().ok())
                    .find(usable)
                    .unwrap_or_default())
            }
        }
    }
}
