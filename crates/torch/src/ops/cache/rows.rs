//! The row cache of a training or an inference module.

use crate::arguments::TensorArg;
use crate::borrows::Borrows;
use crate::ops::tbe_training::sources::{CacheTensors, SOURCES};
use crate::tensor::TorchTensor;
use fbgemm::Result;
use fbgemm_core::internal::lock;
use fbgemm_torch_macros::operator;
use std::sync::Arc;

/// The cache keeps the tensors, and later calls on it write them.
#[operator(fbgemm_rs)]
fn cache_bind(cache: i64, #[written] storage: &[TorchTensor]) -> Result<()> {
    let tensors = Arc::new(CacheTensors::new(storage)?);
    // Dropping a tensor may wait for Python's lock, so the old ones go after the cache's is free.
    let old = lock(&SOURCES.get("cache", cache)?.cached("cache")?.tensors).replace(tensors);
    drop(old);
    Ok(())
}

/// `like` only brings the call to the cache's kind of device.
#[operator(fbgemm_rs)]
fn cache_flush(borrows: &Borrows, cache: i64, _like: TensorArg, clear: bool) -> Result<()> {
    SOURCES.get("cache", cache)?.cached("cache")?.with(borrows, |context, cache, storage| {
        if clear { cache.clear(context, storage) } else { cache.flush(context, storage) }
    })
}
