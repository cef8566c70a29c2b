//! The row cache of a training or an inference module.

use crate::handles::lock;
use crate::ops::tbe_training::sources::SOURCES;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::{Error, Result};
use std::sync::Arc;

operators! {
    // The cache keeps the tensors, and later calls on it write them.
    fbgemm_rs "(int cache, Tensor(a!)[] storage) -> ()"
    fn cache_bind(cache: i64, storage: Vec<TorchTensor>) -> Result<()> {
        let wrong = |tensors: Vec<_>| Error::invalid("storage", "7 tensors", tensors.len());
        let tensors = Arc::new(<[TorchTensor; 7]>::try_from(storage).map_err(wrong)?);
        // Dropping a tensor may wait for Python's lock, so the old ones go after the cache's is free.
        let old = lock(&SOURCES.get("cache", cache)?.cached("cache")?.tensors).replace(tensors);
        drop(old);
        Ok(())
    }

    // `like` only brings the call to the cache's kind of device.
    fbgemm_rs "(int cache, Tensor like, bool clear) -> ()"
    fn cache_flush(cache: i64, _like: TorchTensor, clear: bool) -> Result<()> {
        SOURCES.get("cache", cache)?.cached("cache")?.with(|call, cache, storage| match clear {
            true => cache.clear(&call.context, storage),
            false => cache.flush(&call.context, storage),
        })
    }
}
