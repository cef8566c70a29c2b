//! The module with its tables in host memory, behind a cache on the GPU.

use super::module::Location;
use super::{Attachments, Batch, EmbeddingBags, EmbeddingBagsBuilder, Plan};
use fbgemm_cache::internal::lines::{Cached, Owned, RowCache, Storage};
use fbgemm_cache::{GpuCache, GpuCacheStatistics};
use fbgemm_core::internal::lock;
use fbgemm_core::{Context, Result, Tensor, View, ViewMut};
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::HostKind;
use fbgemm_tbe_training::Slots;
use std::path::Path;
use std::sync::Mutex;

#[derive(Debug)]
pub(super) struct Cache(Mutex<Owned>);

impl Cache {
    pub fn new(context: &Context, plan: &Plan, options: GpuCache) -> Result<Self> {
        Ok(Self(Mutex::new(Owned::new(context, plan, options)?)))
    }

    /// The context that allocates in host memory.
    pub fn host_context(context: &Context) -> Result<Context> {
        Ok(Stream::open(context)?.in_host_memory(HostKind::Mapped))
    }

    /// For calls that change no row's value. `tables` are the module's.
    pub fn with<T>(&self, tables: &Tensor, call: impl FnOnce(&mut RowCache, Storage<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: the cache writes only rows that an update has changed. Whoever gets a view of the tables flushes it
        // first, and no update can come while that view lives.
        let host = unsafe { ViewMut::from_raw_parts(tables.data(), tables.dtype(), tables.device(), tables.shape())? };
        let mut owned = lock(&self.0);
        let (cache, storage) = owned.with(host);
        call(cache, storage)
    }

    pub fn reading<T>(
        &self,
        tables: &Tensor,
        plan: &Plan,
        prev_iter: Option<View<'_>>,
        call: impl FnOnce(Cached<'_>) -> Result<T>,
    ) -> Result<T> {
        self.with(tables, |cache, storage| call(Cached::reading(cache, storage, plan, prev_iter)))
    }

    pub fn writing(
        &self,
        tables: &mut Tensor,
        plan: &Plan,
        slots: Slots<'_>,
        call: impl FnOnce(Cached<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut owned = lock(&self.0);
        let (cache, storage) = owned.with(tables.view_mut());
        call(Cached::writing(cache, storage, plan, slots))
    }
}

impl EmbeddingBagsBuilder {
    /// Keeps the tables, and element-wise optimizer state, in pinned host memory. The context must be a GPU's.
    ///
    /// Results are those of tables on the GPU, bit for bit.
    pub fn in_host_memory(mut self, cache: GpuCache) -> Self {
        self.location = Location::Host(cache);
        self
    }
}

impl EmbeddingBags {
    /// As [`EmbeddingBags::load_with`], for [tables in host memory](EmbeddingBagsBuilder::in_host_memory).
    pub fn load_into_host_memory(
        context: &Context,
        path: impl AsRef<Path>,
        cache: GpuCache,
    ) -> Result<(Self, Attachments)> {
        Self::read_from(context, path.as_ref(), Location::Host(cache))
    }

    /// Brings a later batch's rows into the cache, if there is one, and keeps them there until its backward call.
    ///
    /// It is only a hint: the batch may be dropped, or others may come first.
    pub fn prefetch(&self, batch: &Batch<'_>) -> Result<()> {
        let Some(cache) = &self.cache else { return Ok(()) };
        cache.with(&self.tables, |cache, storage| cache.prefetch(&self.context, storage, &self.plan, batch))
    }

    /// The cache's hits and misses so far, or zeros without one. This waits for the GPU.
    pub fn cache_statistics(&self) -> Result<GpuCacheStatistics> {
        self.cache.as_ref().map_or(Ok(GpuCacheStatistics::default()), |cache| lock(&cache.0).statistics(&self.context))
    }
}
