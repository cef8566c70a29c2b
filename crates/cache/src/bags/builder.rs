//! Creating and opening stored tables.

use super::StoredBags;
use super::layout::{Init, Layout};
use super::source::StoredRows;
use crate::hash::{Admission, Settings};
use crate::store::{EvictBy, Limits, Store};
use fbgemm_core::internal::random::mix;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, ErrorKind, Result};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_training::{Counts, Training};
use fbgemm_tbe_training_backward::Optimizer;
use serde_json::json;
use std::path::Path;

/// Describes a [`StoredBags`].
#[derive(Debug)]
#[must_use]
pub struct StoredBagsBuilder {
    plan: Plan,
    optimizer: Optimizer,
    learning_rate: f32,
    init: Init,
    /// The initial value of stochastic rounding's counter.
    rounding_counter: i64,
    limits: Limits,
    cache: Settings,
    growing: bool,
}

impl StoredBags {
    /// Starts a module with these tables.
    pub fn builder(plan: Plan) -> StoredBagsBuilder {
        let limits = Limits { memory: 1 << 30, rows: usize::MAX, evict_by: None };
        let builder = StoredBagsBuilder {
            plan,
            optimizer: Optimizer::default(),
            learning_rate: 0.01,
            init: Init::default(),
            rounding_counter: 0,
            limits,
            cache: Settings {
                rows: 0,
                may_be_derived: false,
                host_bytes: usize::MAX,
                admission: Admission { sightings: 1, bytes: 1 << 26 },
            },
            growing: false,
        };
        builder.seed(0).init_uniform(-0.01, 0.01)
    }
}

impl StoredBagsBuilder {
    /// An [`Optimizer`], or just its algorithm. The default is SGD. Those that work on all rows at once are refused:
    /// a moving average, and counts with a learning rate that depends on the largest.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: optimizer.into(), ..self }
    }

    /// The default is 0.01.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate, ..self }
    }

    /// Rows start uniform in this range. The default is from -0.01 to 0.01. A directory keeps the range that it was
    /// made with.
    pub fn init_uniform(self, low: f32, high: f32) -> Self {
        Self { init: Init { low, high, ..self.init }, ..self }
    }

    /// Fixes the initial values and the noise of stochastic rounding. The default is 0. A directory keeps the seed that
    /// it was made with.
    pub fn seed(self, seed: u64) -> Self {
        Self { init: Init { values: mix(seed, 2), rounding: mix(seed, 1), ..self.init }, ..self }
    }

    /// The bytes of RAM for rows and their state. The default is 1 GiB. The cache on the device comes on top.
    pub fn memory(self, bytes: usize) -> Self {
        Self { limits: Limits { memory: bytes, ..self.limits }, ..self }
    }

    /// The rows of the widest table, with their state, that a cache on the device has room for. Narrower rows take only
    /// their own bytes. A batch with more gets room all the same. The default is 0, so that no row stays after its update.
    ///
    /// A GPU allocates the cache at the first call. One that would take more than three quarters of its memory, or any
    /// on the CPU, instead grows as it is needed, up to a quarter of the device's memory.
    #[doc(alias("cache_sets", "hash table", "HBM"))]
    pub fn cache_rows(self, rows: usize) -> Self {
        Self { cache: Settings { rows, ..self.cache }, ..self }
    }

    /// An id gets its row in the update in which it is seen for this time, from 1 (the default) to 1023. Until then it
    /// reads as its initial values, and its gradients are dropped. A batch is one sighting, however often it has the id.
    #[doc(alias("admission", "frequency filter"))]
    pub fn admit_after(mut self, sightings: u32) -> Self {
        self.cache.admission.sightings = sightings;
        self
    }

    /// The bytes on the device for the counts of [`StoredBagsBuilder::admit_after`]. The default is 64 MiB.
    ///
    /// A count lasts for at least one sighting of other waiting ids per 64 bytes. Ids share counts, so a few are admitted
    /// early. The counts are no part of a checkpoint.
    pub fn admission_memory(mut self, bytes: usize) -> Self {
        self.cache.admission.bytes = bytes;
        self
    }

    /// Makes every 64-bit index a row, -1 too. The plan's numbers of rows are then ignored.
    #[doc(alias("dynamic embeddings", "key-value"))]
    pub fn growing(self) -> Self {
        Self { growing: true, ..self }
    }

    /// The most rows of all tables together. Without a directory there are also no more than fit in the memory.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { limits: Limits { rows, ..self.limits }, ..self }
    }

    /// Lets new rows displace others at the limit, where an update otherwise fails. An evicted row starts anew.
    pub fn evict_by(self, order: EvictBy) -> Self {
        Self { limits: Limits { evict_by: Some(order), ..self.limits }, ..self }
    }

    /// Tables that live only in RAM.
    pub fn in_memory(self, context: &Context) -> Result<StoredBags> {
        self.build(context, |layout, limits| Store::in_memory(&layout.row_bytes(), limits))
    }

    /// The tables of the last checkpoint in a directory, or new ones if there is none. The directory is created if need
    /// be.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if another module has the directory open. [`ErrorKind::Format`] if it holds other tables, is
    /// damaged, or is from a newer release. Damage to a row is found when that is read.
    pub fn open(self, context: &Context, directory: impl AsRef<Path>) -> Result<StoredBags> {
        let directory = directory.as_ref();
        let algorithm = self.optimizer.algorithm;
        self.build(context, |layout, limits| {
            let description = json!({"layout": layout.describe(algorithm), "start": layout.init});
            let row_bytes = layout.row_bytes();
            let refuse =
                |what: String| Error::new(ErrorKind::Format, format_args!("{} holds {what}", directory.display()));
            Store::open(directory, &row_bytes, limits, description.clone(), |found| {
                if found["layout"] != description["layout"] {
                    return Err(refuse(format!("other tables: {}, not {}", found["layout"], description["layout"])));
                }
                layout.init = serde_json::from_value(found["start"].clone())
                    .map_err(|error| refuse(format!("a damaged description: {error}")))?;
                Ok(())
            })
        })
    }

    fn build(self, context: &Context, store: impl FnOnce(&mut Layout, Limits) -> Result<Store>) -> Result<StoredBags> {
        validate::named(super::NAME, || {
            Training::check_learning_rate(self.learning_rate)?;
            self.cache.admission.check()?;
            let mut layout = Layout::new(self.plan, &self.optimizer, self.growing, self.init)?;
            let mut store = store(&mut layout, self.limits)?;
            let progress = store.state("progress")?;
            let sightings = store.state("sightings")?;
            let attachment = store.state("attachment")?.unwrap_or_default();
            let mut optimizer = self.optimizer;
            // Nothing reads the largest count, and the search for it would pass over the whole cache.
            if let Some(counter) = &mut optimizer.counter {
                counter.refresh_interval = 0;
            }
            let mut bags = StoredBags {
                context: context.clone(),
                attachment: Vec::new(),
                attached_to: (0, 0),
                optimizer,
                training: None,
                expected_step: 0,
                pretends_capture: false,
                learning_rate: self.learning_rate,
                counts: Counts { rounding: [layout.init.rounding as i64, self.rounding_counter], ..Counts::default() },
                clock_counts_updates: true,
                rows: StoredRows::new(layout, store, self.cache)?,
            };
            if let Some(progress) = progress {
                bags.set_progress(&progress)?;
            }
            if let Some(sightings) = sightings {
                bags.set_sightings(&sightings)?;
            }
            bags.attach(&attachment)?;
            Ok(bags)
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl StoredBagsBuilder {
    /// Says that the cache's rows may follow from the tables' size alone, so that a large cache grows as it is needed.
    pub fn cache_may_be_derived(self, may_be_derived: bool) -> Self {
        Self { cache: Settings { may_be_derived, ..self.cache }, ..self }
    }

    /// The most bytes that the cache takes on the CPU.
    pub fn host_cache_bytes(self, host_bytes: usize) -> Self {
        Self { cache: Settings { host_bytes, ..self.cache }, ..self }
    }

    /// Has the rounding noise start from this counter, with a seed of zero.
    pub fn rounding_counter(self, counter: u32) -> Self {
        Self { init: Init { rounding: 0, ..self.init }, rounding_counter: counter.into(), ..self }
    }
}
