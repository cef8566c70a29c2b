//! The sources of rows that have state of their own, and their holds, as operator arguments.

use crate::call::Call;
use crate::handles::{Handles, lock};
use crate::tensor::TorchTensor;
use fbgemm::cache::StoredBags;
use fbgemm::cache::internal::lines::{RowCache, Storage};
use fbgemm::{Error, Result};
use std::sync::Mutex;

pub static SOURCES: Handles<Source> = Handles::new();
pub static HOLDS: Handles<Mutex<Option<fbgemm_tbe_training::Hold>>> = Handles::new();

pub enum Source {
    Cached(Box<BoundCache>),
    Stored(Box<Mutex<StoredBags>>),
}

impl Source {
    pub fn cached(&self, name: &str) -> Result<&BoundCache> {
        match self {
            Self::Cached(cache) => Ok(cache),
            Self::Stored(_) => Err(Error::invalid(name, "the handle of a cache", "that of a store")),
        }
    }

    pub fn stored(&self, name: &str) -> Result<&Mutex<StoredBags>> {
        match self {
            Self::Stored(bags) => Ok(bags),
            Self::Cached(_) => Err(Error::invalid(name, "the handle of a store", "that of a cache")),
        }
    }
}

/// A cache with the tensors that Python has made for it.
pub struct BoundCache {
    /// It comes first, because dropping it waits for the GPU.
    pub cache: Mutex<RowCache>,
    /// In the order of `Storage`.
    pub tensors: Mutex<Option<std::sync::Arc<[TorchTensor; 7]>>>,
}

impl BoundCache {
    /// Runs `body` on the cache's device, with no other call on the cache.
    pub fn with<T>(&self, body: impl FnOnce(&Call, &mut RowCache, Storage<'_>) -> Result<T>) -> Result<T> {
        let tensors = lock(&self.tensors).clone();
        let tensors = tensors.ok_or_else(|| Error::invalid("cache", "bound to its tensors", "without any"))?;
        let [device, host, lines, tags, scores, dirty, counters] = &*tensors;
        let mut cache = lock(&self.cache);
        let call = Call::on("lxu_cache_state", tags)?;
        let storage = Storage {
            device: call.view_mut("weights_dev", device)?,
            host: call.view_mut("weights_uvm", host)?,
            lines: call.view_mut("lxu_cache_weights", lines)?,
            tags: call.view_mut("lxu_cache_state", tags)?,
            scores: call.view_mut("lxu_state", scores)?,
            dirty: call.view_mut("dirty", dirty)?,
            counters: call.view_mut("counters", counters)?,
        };
        body(&call, &mut cache, storage)
    }
}

/// Runs `body` on stored tables, on the call's device.
pub fn with_stored<T>(
    bags: &Mutex<StoredBags>,
    call: &Call,
    body: impl FnOnce(&mut StoredBags) -> Result<T>,
) -> Result<T> {
    let mut bags = lock(bags);
    bags.set_context(&call.context);
    body(&mut bags)
}

/// What a forward call has left under this handle.
pub fn held(handle: Option<i64>) -> Result<Option<fbgemm_tbe_training::Hold>> {
    let Some(handle) = handle else { return Ok(None) };
    Ok(lock(&*HOLDS.get("hold", handle)?).clone())
}

pub fn keep(handle: Option<i64>, hold: Option<&fbgemm_tbe_training::Hold>) -> Result<()> {
    if let Some(handle) = handle {
        *lock(&*HOLDS.get("hold", handle)?) = hold.cloned();
    }
    Ok(())
}
