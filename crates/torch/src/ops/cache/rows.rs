//! The training operators for tables behind a row cache.

use crate::call::Call;
use crate::handles::{Handles, lock};
use crate::ops::tbe_training::{Inputs, look_up_rows, options, pending, state_of_rows, weights_options};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use crate::{contexts, plans, shim, value_error};
use fbgemm::cache::internal::lines::{self, Storage};
use fbgemm::tbe::Saved;
use fbgemm::tbe::ops::{self, RowsMut};
use fbgemm::{DType, Error, Result, Tensor};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};

static CACHES: Handles<lines::RowCache> = Handles::new();
static LEASES: Handles<Option<lines::Lease>> = Handles::new();

/// The leases on a cache whose tensors Python has.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct RowCache {
    #[pyo3(get)]
    handle: i64,
    _cache: Arc<Mutex<lines::RowCache>>,
}

#[pymethods]
impl RowCache {
    #[new]
    fn new(ordinal: u32, description: &str) -> PyResult<Self> {
        let description = serde_json::from_str(description).map_err(value_error)?;
        let cache =
            contexts::current(shim::gpu(ordinal)).and_then(|context| lines::RowCache::new(&context, description));
        let (handle, _cache) = CACHES.add(cache.map_err(value_error)?);
        Ok(Self { handle, _cache })
    }
}

/// Where a forward call leaves its hold on the rows.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct Lease {
    #[pyo3(get)]
    handle: i64,
    _lease: Arc<Mutex<Option<lines::Lease>>>,
}

#[pymethods]
impl Lease {
    #[new]
    fn new() -> Self {
        let (handle, _lease) = LEASES.add(None);
        Self { handle, _lease }
    }
}

/// The lease with this handle, if there is one.
fn held(handle: Option<i64>) -> Result<Option<lines::Lease>> {
    Ok(handle.map(|handle| LEASES.get("lease", handle)).transpose()?.and_then(|lease| lock(&lease).clone()))
}

/// A cache, and its tensors in the order of `Storage`.
pub struct Cached<'a> {
    pub call: Call,
    pub cache: Arc<Mutex<lines::RowCache>>,
    tensors: [fbgemm::ViewMut<'a>; 7],
}

impl<'a> Cached<'a> {
    pub fn new(handle: i64, tensors: &'a [TorchTensor]) -> Result<Self> {
        let wrong = |_| Error::invalid("storage", "7 tensors", tensors.len());
        let [device, host, lines, tags, scores, dirty, counters] =
            <&[TorchTensor; 7]>::try_from(tensors).map_err(wrong)?;
        let call = Call::on("lxu_cache_state", tags)?;
        let tensors = [
            call.view_mut("weights_dev", device)?,
            call.view_mut("weights_uvm", host)?,
            call.view_mut("lxu_cache_weights", lines)?,
            call.view_mut("lxu_cache_state", tags)?,
            call.view_mut("lxu_state", scores)?,
            call.view_mut("dirty", dirty)?,
            call.view_mut("counters", counters)?,
        ];
        Ok(Self { call, cache: CACHES.get("cache", handle)?, tensors })
    }

    pub fn parts(&mut self) -> (&Call, std::sync::MutexGuard<'_, lines::RowCache>, Storage<'_>) {
        let [device, host, lines, tags, scores, dirty, counters] = self.tensors.each_mut().map(|view| view.reborrow());
        (&self.call, lock(&self.cache), Storage { device, host, lines, tags, scores, dirty, counters })
    }

    pub fn release(&mut self, lease: &lines::Lease) -> Result<()> {
        let (call, mut cache, storage) = self.parts();
        cache.release(&call.context, storage, lease)
    }
}

operators! {
    fbgemm_rs "(int cache, Tensor(a!)[] storage, int plan, Tensor indices, Tensor offsets, SymInt[] batch_sizes) -> ()"
    fn cache_prefetch(
        cache: i64, storage: Vec<TorchTensor>, plan: i64, indices: TorchTensor, offsets: TorchTensor, sizes: Vec<i64>,
    ) -> Result<()> {
        let (mut cached, inputs) = (Cached::new(cache, &storage)?, Inputs::new(indices, offsets, None, sizes)?);
        let (call, mut cache, storage) = cached.parts();
        cache.prefetch(&call.context, storage, &*plans::plan(plan)?, &inputs.batch(call)?)
    }

    // Without a lease to keep the rows in, they are let go at once.
    fbgemm_rs "(int cache, Tensor(a!)[] storage, int? lease, int plan, Tensor indices, Tensor offsets, \
        Tensor? per_sample_weights, SymInt[] batch_sizes, Tensor? read_weights, Tensor? step, bool save, \
        Tensor(b!) warning) -> (Tensor, Tensor)"
    fn cache_forward(
        cache: i64, storage: Vec<TorchTensor>, keeper: Option<i64>, plan: i64, indices: TorchTensor, offsets: TorchTensor,
        sample_weights: Option<TorchTensor>, sizes: Vec<i64>, read_weights: Option<TorchTensor>, step: Option<TorchTensor>,
        save: bool, warning: TorchTensor,
    ) -> Result<(Tensor, Tensor)> {
        let (mut cached, plan, more) = (Cached::new(cache, &storage)?, plans::plan(plan)?, [read_weights, step, Some(warning)]);
        let inputs = Inputs::new(indices, offsets, sample_weights, sizes)?;
        let (results, lease) = {
            let (call, mut cache, storage) = cached.parts();
            let (context, batch, options) = (&call.context, inputs.batch(call)?, options(call, &more)?);
            // SAFETY: the rows are used with this plan and this batch.
            unsafe { cache.read(context, storage, (&plan, &batch), None, |rows| look_up_rows(context, &plan, rows, &batch, options, save))? }
        };
        match keeper {
            Some(keeper) => *lock(&*LEASES.get("lease", keeper)?) = Some(lease),
            None => cached.release(&lease)?,
        }
        Ok(results)
    }

    fbgemm_rs "(int cache, Tensor(a!)[] storage, int lease, int plan, Tensor indices, Tensor offsets, SymInt[] batch_sizes, \
        Tensor grad_output, Tensor? feature_requires_grad, float? max_gradient) -> Tensor"
    fn cache_sample_weights_gradient(
        cache: i64, storage: Vec<TorchTensor>, lease: i64, plan: i64, indices: TorchTensor, offsets: TorchTensor,
        sizes: Vec<i64>, gradient: TorchTensor, features: Option<TorchTensor>, limit: Option<f64>,
    ) -> Result<Tensor> {
        let (mut cached, plan, inputs) = (Cached::new(cache, &storage)?, plans::plan(plan)?, Inputs::new(indices, offsets, None, sizes)?);
        let (call, mut cache, storage) = cached.parts();
        let (context, batch, gradient) = (&call.context, inputs.batch(call)?, call.view("grad_output", &gradient)?);
        let options = weights_options(call, &features, limit)?;
        // SAFETY: the rows are used with this plan and this batch.
        let (result, _) = unsafe {
            cache.read(context, storage, (&plan, &batch), held(Some(lease))?, |rows| {
                ops::sample_weights_gradient(context, &plan, rows, &batch, gradient, options)
            })?
        };
        Ok(result)
    }

    // Several batches make one update, whose rows are fetched anew. A batch that its lease lacks is marked in `saved`.
    fbgemm_rs "(int cache, Tensor(a!)[] storage, int? lease, int plan, str optimizer, Tensor(b!)[] slots, Tensor learning_rate, \
        Tensor(c!) rounding, Tensor(d!)[] saved, SymInt[] lookups, Tensor[] grad_outputs) -> ()"
    fn cache_update(
        cache: i64, storage: Vec<TorchTensor>, lease: Option<i64>, plan: i64, optimizer: String, slots: Vec<TorchTensor>,
        rate: TorchTensor, rounding: TorchTensor, saved: Vec<TorchTensor>, lookups: Vec<i64>, gradients: Vec<TorchTensor>,
    ) -> Result<()> {
        let (mut cached, plan, optimizer) = (Cached::new(cache, &storage)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        let (call, mut cache, storage) = cached.parts();
        let batches = saved.iter().zip(lookups).zip(&gradients).map(|((saved, lookups), gradient)| pending(call, &plan, saved, lookups, gradient));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let batches: Vec<_> = batches.iter().map(|(saved, gradient)| (saved, *gradient)).collect();
        let merged = (batches.len() != 1).then(|| Saved::merge(&call.context, &plan, &batches)).transpose()?;
        let (saved, gradient) = merged.as_ref().map_or_else(|| batches[0], |(saved, gradient)| (saved, gradient.view()));
        let update = |rows: RowsMut<'_>| {
            let state = state_of_rows(call, &plan, &optimizer, rows, [&rate, &rounding], &slots)?;
            ops::backward(&call.context, &plan, &optimizer, state, saved, gradient)
        };
        // SAFETY: the rows are used with this plan and these saved lookups.
        unsafe { cache.update(&call.context, storage, (&plan, saved), held(lease)?, update) }
    }

    // The periodic work that needs no rows.
    fbgemm_rs "(int plan, str optimizer, Tensor(b!)[] slots, Tensor learning_rate, Tensor(c!) rounding, Tensor(d!) step) -> ()"
    fn cache_advance(
        plan: i64, optimizer: String, slots: Vec<TorchTensor>, rate: TorchTensor, rounding: TorchTensor, step: TorchTensor,
    ) -> Result<()> {
        let (call, plan, optimizer) = (Call::on("step", &step)?, plans::plan(plan)?, plans::optimizer(&optimizer)?);
        let none = call.context.zeros(DType::I64, &[0])?;
        // SAFETY: there are no addresses.
        let rows = unsafe { RowsMut::addressed(none.view(), false) };
        let state = state_of_rows(&call, &plan, &optimizer, rows, [&rate, &rounding], &slots)?;
        ops::advance(&call.context, &plan, &optimizer, state, call.view_mut("step", &step)?, false)
    }

    fbgemm_rs "(int cache, Tensor(a!)[] storage) -> ()"
    fn cache_flush(cache: i64, storage: Vec<TorchTensor>) -> Result<()> {
        let mut cached = Cached::new(cache, &storage)?;
        let (call, mut cache, storage) = cached.parts();
        cache.flush(&call.context, storage)
    }

    fbgemm_rs "(int cache, Tensor(a!)[] storage) -> ()"
    fn cache_clear(cache: i64, storage: Vec<TorchTensor>) -> Result<()> {
        let mut cached = Cached::new(cache, &storage)?;
        let (call, mut cache, storage) = cached.parts();
        cache.clear(&call.context, storage)
    }
}
