//! The module with its tables in host memory, behind a cache on the GPU.

use super::ops::{Rows, RowsMut};
use super::{Attachments, Batch, EmbeddingBags, EmbeddingBagsBuilder, Plan, Saved};
use fbgemm_cache::internal::lines::{Lease, Owned, RowCache, Storage};
use fbgemm_cache::{GpuCache, GpuCacheStatistics};
use fbgemm_core::{Context, Result, Tensor, ViewMut};
use fbgemm_gpu::Queue;
use fbgemm_gpu::driver::HostKind;
use std::any::Any;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

pub(super) type Options = GpuCache;

#[derive(Debug)]
pub(super) struct Cache(Mutex<Owned>);

/// The tables of a module, and its cache.
pub(super) struct Cached<'a> {
    pub cache: &'a Cache,
    pub context: &'a Context,
    pub plan: &'a Plan,
    pub tables: &'a Tensor,
}

impl Cache {
    /// A cache that must be cleared before its first use, and the context that allocates in host memory.
    pub fn new(context: &Context, plan: &Plan, options: GpuCache) -> Result<(Self, Context)> {
        Ok((
            Self(Mutex::new(Owned::new(context, plan, options)?)),
            Queue::open(context)?.in_host_memory(HostKind::Mapped),
        ))
    }
}

impl Cached<'_> {
    fn with<T>(&self, call: impl FnOnce(&mut RowCache, Storage<'_>) -> Result<T>) -> Result<T> {
        let (mut owned, tables) = (self.cache.0.lock().unwrap_or_else(PoisonError::into_inner), self.tables);
        // SAFETY: the cache writes only rows that an update has changed. Whoever gets a view of the tables flushes it
        // first, and no update can come while that view lives.
        let host = unsafe { ViewMut::from_raw_parts(tables.data(), tables.dtype(), tables.device(), tables.shape())? };
        let (cache, storage) = owned.with(host);
        call(cache, storage)
    }

    /// Also returns the hold on the rows.
    ///
    /// # Safety
    /// `read` may use the rows only with the module's plan and this batch.
    pub unsafe fn read<T>(
        &self,
        batch: &Batch<'_>,
        read: impl FnOnce(Rows<'_>) -> Result<T>,
    ) -> Result<(T, Arc<dyn Any + Send + Sync>)> {
        // SAFETY: the caller's promise.
        let read =
            self.with(|cache, storage| unsafe { cache.read(self.context, storage, (self.plan, batch), None, read) });
        read.map(|(result, lease)| (result, Arc::new(lease) as _))
    }

    /// # Safety
    /// `update` may use the rows only with the module's plan and `saved`, and no view of the tables may be alive.
    pub unsafe fn update(&self, saved: &Saved<'_>, update: impl FnOnce(RowsMut<'_>) -> Result<()>) -> Result<()> {
        let lease = saved.attachment::<Lease>().cloned();
        // SAFETY: the caller's promise.
        self.with(|cache, storage| unsafe { cache.update(self.context, storage, (self.plan, saved), lease, update) })
    }

    pub fn flush(&self) -> Result<()> {
        self.with(|cache, storage| cache.flush(self.context, storage))
    }

    pub fn clear(&self) -> Result<()> {
        self.with(|cache, storage| cache.clear(self.context, storage))
    }
}

impl EmbeddingBagsBuilder {
    /// Keeps the tables, and optimizer state with a value per element, in pinned host memory. The context must be a GPU's.
    ///
    /// Results are those of tables on the GPU, bit for bit. An optimizer with a moving average is refused.
    pub fn in_host_memory(mut self, cache: GpuCache) -> Self {
        self.cache = Some(cache);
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
        Self::read_from(context, path.as_ref(), Some(cache))
    }

    /// Brings a later batch's rows into the cache, if there is one, and keeps them there until its backward call.
    ///
    /// Batches must be looked up in the order of their prefetch.
    pub fn prefetch(&self, batch: &Batch<'_>) -> Result<()> {
        let prefetch =
            |cache: &mut RowCache, storage: Storage<'_>| cache.prefetch(&self.context, storage, &self.plan, batch);
        self.cached().map_or(Ok(()), |cached| cached.with(prefetch))
    }

    /// The cache's hits and misses so far, or zeros without one. This waits for the GPU.
    pub fn cache_statistics(&self) -> Result<GpuCacheStatistics> {
        let of = |cache: &Cache| cache.0.lock().unwrap_or_else(PoisonError::into_inner).statistics(&self.context);
        self.cache.as_ref().map_or(Ok(GpuCacheStatistics::default()), of)
    }
}
