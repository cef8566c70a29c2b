//! Trainable tables behind one interface, wherever they live.

use super::reference::read;
use anyhow::{Context as _, Result, bail};
use fbgemm::cache::{Pending, StoredBags};
use fbgemm::tbe::{Batch, EmbeddingBags, Optimizer, Plan, Saved, ops};
use fbgemm::{Context, Tensor, View};
use std::path::Path;
use tempfile::TempDir;

/// The learning rate and `eps` of FBGEMM's benchmarks.
pub const LEARNING_RATE: f32 = 0.1;

#[derive(Clone, Copy)]
pub enum Placement<'a> {
    Device,
    /// On the device, with a gradient instead of an optimizer.
    Dense,
    /// In host memory, with room on the GPU for this share of the rows, if any.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    Host(Option<f64>),
    /// In a new directory whose name starts with `prefix`, behind a cache in RAM.
    Ssd {
        prefix: &'a Path,
        cache_bytes: usize,
    },
}

#[allow(clippy::large_enum_variant, reason = "a run has one")]
pub enum Module {
    InMemory { bags: EmbeddingBags, dense: bool },
    Stored { bags: StoredBags, _directory: TempDir },
}

/// What a forward call leaves for its backward call.
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum ForBackward {
    Saved(Saved<'static>),
    Pending(Pending),
}

impl Module {
    pub fn new(
        context: &Context,
        plan: Plan,
        optimizer: Optimizer,
        seed: u64,
        placement: Placement<'_>,
    ) -> Result<Self> {
        if let Placement::Ssd { prefix, cache_bytes } = placement {
            let directory = if prefix.is_dir() {
                TempDir::with_prefix_in("", prefix)
            } else {
                TempDir::with_prefix_in(prefix.file_name().unwrap_or_default(), prefix.parent().unwrap_or(prefix))
            };
            let directory = directory.with_context(|| format!("--ssd-prefix {}", prefix.display()))?;
            let builder = StoredBags::builder(plan)
                .optimizer(optimizer)
                .learning_rate(LEARNING_RATE)
                .seed(seed)
                .memory(cache_bytes);
            return Ok(Self::Stored { bags: builder.open(context, directory.path())?, _directory: directory });
        }
        let builder = EmbeddingBags::builder(plan).optimizer(optimizer).learning_rate(LEARNING_RATE).seed(seed);
        let builder = match placement {
            #[cfg(feature = "gpu")]
            Placement::Host(share) => {
                use fbgemm::cache::GpuCache;
                builder.in_host_memory(share.map_or(GpuCache::from_sets(0), GpuCache::from_load_factor))
            }
            _ => builder,
        };
        Ok(Self::InMemory { bags: builder.build(context)?, dense: matches!(placement, Placement::Dense) })
    }

    pub fn lookup(&mut self, batch: &Batch<'_>) -> Result<Tensor> {
        Ok(match self {
            Self::InMemory { bags, .. } => bags.lookup(batch)?,
            Self::Stored { bags, .. } => bags.lookup(batch)?,
        })
    }

    pub fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, ForBackward)> {
        Ok(match self {
            Self::InMemory { bags, .. } => {
                bags.forward(batch).map(|(output, saved)| (output, ForBackward::Saved(saved)))?
            }
            Self::Stored { bags, .. } => {
                bags.forward(batch).map(|(output, pending)| (output, ForBackward::Pending(pending)))?
            }
        })
    }

    /// `wanted` marks the features whose weights get a gradient. A dense module returns the gradient of all rows.
    pub fn backward(
        &mut self,
        batch: &Batch<'_>,
        for_backward: ForBackward,
        gradient: View<'_>,
        wanted: Option<View<'_>>,
    ) -> Result<Option<Tensor>> {
        match (self, for_backward) {
            (Self::InMemory { bags, dense }, ForBackward::Saved(saved)) => {
                if wanted.is_some() {
                    bags.features_weights_gradient(batch, saved.hold(), gradient, wanted)?;
                }
                if *dense {
                    return Ok(Some(ops::dense_gradient(bags.context(), bags.plan(), &saved, gradient)?));
                }
                bags.backward(&saved, gradient)?;
            }
            (Self::Stored { bags, .. }, ForBackward::Pending(pending)) => {
                if wanted.is_some() {
                    bags.features_weights_gradient(pending.hold(), gradient, wanted)?;
                }
                bags.backward(pending, gradient)?;
            }
            _ => bail!("the forward call was another module's"),
        }
        Ok(None)
    }

    pub fn row(&mut self, table: usize, row: usize) -> Result<Vec<f64>> {
        match self {
            Self::InMemory { bags, .. } => {
                let dim = bags.plan().tables()[table].dim;
                read(bags.context(), bags.table(table)?, row * dim..(row + 1) * dim)
            }
            Self::Stored { bags, .. } => {
                let values = bags.read(table, None, &[row as i64])?;
                read(&Context::cpu(), values.view(), 0..values.view().len())
            }
        }
    }
}
