//! The sources of rows that have state of their own, and their holds, as operator arguments.

use crate::borrows::Borrows;
use crate::contexts;
use crate::handles::Handles;
use crate::tensor::TorchTensor;
use fbgemm::cache::StoredBags;
use fbgemm::cache::internal::lines::{RowCache, Storage};
use fbgemm::{Context, Error, Result};
use fbgemm_core::internal::lock;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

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
            Self::Stored(_) => {
                Err(Error::bad_argument(name, format_args!("`{name}` is the handle of a store, not of a cache")))
            }
        }
    }

    pub fn stored(&self, name: &str) -> Result<&Mutex<StoredBags>> {
        match self {
            Self::Stored(bags) => Ok(bags),
            Self::Cached(_) => {
                Err(Error::bad_argument(name, format_args!("`{name}` is the handle of a cache, not of a store")))
            }
        }
    }
}

/// A cache with the tensors that Python has made for it.
pub struct BoundCache {
    /// It comes first, because dropping it waits for the GPU.
    pub cache: Mutex<RowCache>,
    pub tensors: Mutex<Option<Arc<CacheTensors>>>,
}

/// The tensors under a [`Storage`].
pub struct CacheTensors {
    weights_dev: TorchTensor,
    weights_uvm: TorchTensor,
    lxu_cache_weights: TorchTensor,
    lxu_cache_state: TorchTensor,
    lxu_state: TorchTensor,
    dirty: TorchTensor,
    counters: TorchTensor,
}

impl CacheTensors {
    /// `storage` is in the order of the fields.
    pub fn new(storage: &[TorchTensor]) -> Result<Self> {
        let [weights_dev, weights_uvm, lxu_cache_weights, lxu_cache_state, lxu_state, dirty, counters] = storage else {
            return Err(Error::invalid("storage", "7 tensors", storage.len()));
        };
        Ok(Self {
            weights_dev: weights_dev.try_clone()?,
            weights_uvm: weights_uvm.try_clone()?,
            lxu_cache_weights: lxu_cache_weights.try_clone()?,
            lxu_cache_state: lxu_cache_state.try_clone()?,
            lxu_state: lxu_state.try_clone()?,
            dirty: dirty.try_clone()?,
            counters: counters.try_clone()?,
        })
    }

    fn borrow(&self, borrows: &Borrows) -> Result<Storage<'_>> {
        Ok(Storage {
            device: borrows.view_mut("weights_dev", &self.weights_dev)?,
            host: borrows.view_mut("weights_uvm", &self.weights_uvm)?,
            lines: borrows.view_mut("lxu_cache_weights", &self.lxu_cache_weights)?,
            tags: borrows.view_mut("lxu_cache_state", &self.lxu_cache_state)?,
            scores: borrows.view_mut("lxu_state", &self.lxu_state)?,
            dirty: borrows.view_mut("dirty", &self.dirty)?,
            counters: borrows.view_mut("counters", &self.counters)?,
        })
    }
}

impl BoundCache {
    /// Runs `body` on the cache's device, with no other call on the cache.
    pub fn with<T>(
        &self,
        borrows: &Borrows,
        body: impl FnOnce(&Context, &mut RowCache, Storage<'_>) -> Result<T>,
    ) -> Result<T> {
        let tensors = lock(&self.tensors).clone();
        let tensors =
            tensors.ok_or_else(|| Error::bad_argument("cache", "`cache` has no tensors before `cache_bind`"))?;
        let mut cache = lock(&self.cache);
        let context = contexts::current(tensors.lxu_cache_state.device("lxu_cache_state")?)?;
        body(&context, &mut cache, tensors.borrow(borrows)?)
    }
}

/// Runs `body` on stored tables, on the context's device.
pub fn with_stored<T>(
    bags: &Mutex<StoredBags>,
    context: &Context,
    body: impl FnOnce(&mut StoredBags) -> Result<T>,
) -> Result<T> {
    let mut bags = lock(bags);
    bags.set_context(context);
    between_replays(&mut bags, body)
}

/// Runs `body` on stored tables that a graph may have captured. Its replays are taken to be on the current stream.
pub fn between_replays<T>(bags: &mut StoredBags, body: impl FnOnce(&mut StoredBags) -> Result<T>) -> Result<T> {
    let Some(device) = bags.cache_device().filter(|_| bags.is_captured()) else { return body(bags) };
    bags.follow_replays(&*contexts::current(device)?)?;
    // Python's clock. The rows that replays have updated count as updated when the host next sees them.
    bags.set_time(UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64));
    let result = body(bags);
    let prepared = bags.prepare_replays();
    result.and_then(|result| prepared.map(|()| result))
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
