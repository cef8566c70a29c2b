//! A cache that owns its tensors, for tables that all lie in one buffer of host memory.

use super::params::{CacheCounter, WAYS};
use super::{Description, Location, Placement, Policy, RowCache, Sizing, Storage};
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Error, Result, Tensor, ViewMut};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::table_types::row_len;

/// The size and the policy of a cache on the GPU for tables in host memory. It has sets of 32 rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[doc(alias("MANAGED_CACHING", "UVM", "lxu_cache"))]
pub struct GpuCache {
    load_factor: f64,
    sets: Option<usize>,
    policy: Policy,
}

impl GpuCache {
    /// Room for this share of the tables' rows, above 0 and up to 1. Every row takes the room of the longest.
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
    #[doc(alias = "conflict misses")]
    pub uncached: u64,
}

#[derive(Debug)]
pub struct Owned {
    cache: RowCache,
    /// These are as in `Storage`. No table is on the device.
    device: Tensor,
    lines: Tensor,
    tags: Tensor,
    scores: Tensor,
    dirty: Tensor,
    counters: Tensor,
}

impl Owned {
    pub fn new(context: &Context, plan: &Plan, options: GpuCache) -> Result<Self> {
        let GpuCache { load_factor, sets, policy } = options;
        if !(load_factor > 0.0 && load_factor <= 1.0) {
            return Err(Error::invalid("load_factor", "above 0 and at most 1", load_factor));
        }
        let dtype = plan.table_dtype();
        let location = if sets == Some(0) { Location::Mapped } else { Location::Cached };
        let placement = |table: &fbgemm_tbe_common::internal::TableLayout| Placement {
            location,
            start: table.start_in(dtype) * dtype.size(),
            rows: table.rows,
            row_bytes: row_len(dtype, table.dim) * dtype.size(),
        };
        let sizing = Sizing { sets: sets.unwrap_or(0), load_factor, room: None, ways: WAYS, policy, by_table: false };
        let description = Description::new(plan.table_layouts().iter().map(placement).collect(), sizing)?;
        let shapes = description.shapes()?;
        let lines = shapes.sets * shapes.ways;
        Ok(Self {
            cache: RowCache::new(context, description)?,
            device: context.zeros(DType::U8, &[0])?,
            lines: context.zeros(DType::U8, &[lines, shapes.line_bytes])?,
            tags: context.copy(&lists::filled(-1i64, lines)?)?,
            scores: context.zeros(DType::I64, &[shapes.scores])?,
            dirty: context.zeros(DType::U8, &[lines])?,
            counters: context.zeros(DType::I64, &[shapes.counters])?,
        })
    }

    pub fn with<'a>(&'a mut self, host: ViewMut<'a>) -> (&'a mut RowCache, Storage<'a>) {
        let storage = Storage {
            device: self.device.view_mut(),
            host,
            lines: self.lines.view_mut(),
            tags: self.tags.view_mut(),
            scores: self.scores.view_mut(),
            dirty: self.dirty.view_mut(),
            counters: self.counters.view_mut(),
        };
        (&mut self.cache, storage)
    }

    pub fn statistics(&self, context: &Context) -> Result<GpuCacheStatistics> {
        let counters = context.to_vec::<i64>(&self.counters)?;
        // The clock comes first.
        let count = |counter: CacheCounter| counters[1 + counter as usize] as u64;
        let misses = count(CacheCounter::MissedRows);
        let hits = count(CacheCounter::DistinctRows) - misses;
        Ok(GpuCacheStatistics { hits, misses, uncached: count(CacheCounter::UncachedRows) })
    }
}
