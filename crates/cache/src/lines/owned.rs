//! A cache that owns its tensors, for tables that all lie in one buffer of host memory.

use super::params::WAYS;
use super::{COUNTERS, Description, Home, Location, Policy, RowCache, Storage};
use fbgemm_core::{Context, DType, Error, Result, Tensor, ViewMut};
use fbgemm_tbe_common::Plan;

/// The size and the policy of a cache on the GPU for tables in host memory. It has sets of 32 rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct GpuCache {
    load_factor: f64,
    sets: Option<usize>,
    policy: Policy,
}

impl GpuCache {
    /// Room for this share of the tables' rows, above 0 and up to 1. Every row takes the room of the widest.
    pub fn from_load_factor(load_factor: f64) -> Self {
        Self { load_factor, sets: None, policy: Policy::default() }
    }

    /// Room for this many sets. With none, a batch's rows are on the GPU only while it needs them.
    pub fn from_sets(sets: usize) -> Self {
        Self { sets: Some(sets), ..Self::from_load_factor(1.0) }
    }

    /// The default is [`Policy::Lru`].
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }
}

/// What a [`GpuCache`] has seen. Rows count once per batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuCacheStatistics {
    /// Rows that were in the cache.
    pub hits: u64,
    /// Rows that came from host memory.
    pub misses: u64,
    /// Those of the misses that the cache had no room for.
    pub uncached: u64,
}

#[derive(Debug)]
pub struct Owned {
    cache: RowCache,
    /// Those of `Storage` but the host's.
    tensors: [Tensor; 6],
}

impl Owned {
    pub fn new(context: &Context, plan: &Plan, options: GpuCache) -> Result<Self> {
        let (GpuCache { load_factor, sets, policy }, size) = (options, plan.table_dtype().size());
        if !(load_factor > 0.0 && load_factor <= 1.0) {
            return Err(Error::invalid("load_factor", "above 0 and at most 1", load_factor));
        }
        let sets = sets.unwrap_or_else(|| ((plan.rows() as f64 * load_factor) as usize).div_ceil(WAYS).max(1));
        let location = if sets == 0 { Location::Mapped } else { Location::Cached };
        let home = |table: &fbgemm_tbe_common::internal::TableLayout| Home {
            location,
            start: table.start * size,
            rows: table.rows,
            row_bytes: table.dim * size,
        };
        let (tables, line_bytes) =
            (plan.table_layouts().iter().map(home).collect(), (plan.max_dim() * size).next_multiple_of(16));
        let cache = RowCache::new(context, Description { tables, sets, ways: WAYS, line_bytes, policy })?;
        let (lines, zeros) = (sets * WAYS, |dtype, len| context.zeros(dtype, &[len]));
        let tensors = [
            zeros(DType::U8, 0)?,
            zeros(DType::U8, lines * line_bytes)?,
            zeros(DType::I64, lines)?,
            zeros(DType::I64, if policy == Policy::Lfu { plan.rows() } else { lines })?,
            zeros(DType::U8, lines)?,
            zeros(DType::I64, 1 + COUNTERS)?,
        ];
        Ok(Self { cache, tensors })
    }

    /// The cache must be cleared before any other use.
    pub fn with<'a>(&'a mut self, host: ViewMut<'a>) -> (&'a mut RowCache, Storage<'a>) {
        let [device, lines, tags, scores, dirty, counters] = self.tensors.each_mut().map(Tensor::view_mut);
        (&mut self.cache, Storage { device, host, lines, tags, scores, dirty, counters })
    }

    pub fn statistics(&self, context: &Context) -> Result<GpuCacheStatistics> {
        let counters = context.to_vec::<i64>(&self.tensors[5])?;
        let [rows, misses, uncached] = [3, 4, 5].map(|at| counters[at] as u64);
        Ok(GpuCacheStatistics { hits: rows - misses, misses, uncached })
    }
}
