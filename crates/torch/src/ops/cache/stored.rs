//! Training on tables in a store.

use crate::call::Call;
use crate::handles::{Handles, lock};
use crate::ops::size;
use crate::ops::tbe_training::Inputs;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use crate::{plans, runtime_error, value_error};
use fbgemm::cache::{self, EvictBy, Expiry};
use fbgemm::tbe::Slot;
use fbgemm::{Context, Error, ErrorKind, Result, Tensor};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

static MODULES: Handles<cache::StoredBags> = Handles::new();
static PENDING: Handles<Option<cache::Pending>> = Handles::new();

pub fn python_error(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Io | ErrorKind::Format => PyOSError::new_err(error.to_string()),
        ErrorKind::InvalidArgument => value_error(error),
        _ => runtime_error(error),
    }
}

/// A module's tables. It is no tensor's owner, so it takes the device of each call.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct StoredBags {
    #[pyo3(get)]
    handle: i64,
    bags: Arc<Mutex<cache::StoredBags>>,
}

impl StoredBags {
    fn with<T: Send>(
        &self,
        python: Python<'_>,
        call: impl FnOnce(&mut cache::StoredBags) -> Result<T> + Send,
    ) -> PyResult<T> {
        python.detach(|| call(&mut lock(&self.bags))).map_err(python_error)
    }
}

#[pymethods]
impl StoredBags {
    /// `seeds` are those of the first values and of the rounding noise. `by_count` lets the limit evict rows.
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        plan: i64,
        optimizer: &str,
        folder: Option<PathBuf>,
        memory: usize,
        seeds: (u64, u64),
        range: (f32, f32),
        growing: bool,
        by_count: Option<bool>,
    ) -> PyResult<Self> {
        let open = || {
            let builder = cache::StoredBags::builder(plans::plan(plan)?.to_builder().build()?).memory(memory);
            let builder = builder.optimizer(plans::optimizer(optimizer)?).seed(seeds.0).rounding_seed(seeds.1);
            let builder = if growing { builder.growing() } else { builder }.init_uniform(range.0, range.1);
            let order = by_count.map(|by_count| if by_count { EvictBy::Count } else { EvictBy::Age });
            let builder = order.into_iter().fold(builder, cache::StoredBagsBuilder::evict_by);
            match folder {
                Some(folder) => builder.open(&Context::cpu(), folder),
                None => builder.in_memory(&Context::cpu()),
            }
        };
        let (handle, bags) = MODULES.add(open().map_err(python_error)?);
        Ok(Self { handle, bags })
    }

    fn checkpoint(&self, python: Python<'_>, attachment: Option<&[u8]>) -> PyResult<()> {
        self.with(python, |bags| {
            let attachment = attachment.unwrap_or(bags.attachment()).to_vec();
            bags.checkpoint(&attachment)
        })
    }

    fn attachment(&self, python: Python<'_>) -> PyResult<Vec<u8>> {
        self.with(python, |bags| Ok(bags.attachment().to_vec()))
    }

    fn set_learning_rate(&self, python: Python<'_>, rate: f32) -> PyResult<()> {
        self.with(python, |bags| bags.set_learning_rate(rate))
    }

    fn set_step(&self, step: i64) {
        lock(&self.bags).set_step(step);
    }

    fn set_time(&self, time: u64) {
        lock(&self.bags).set_time(time);
    }

    fn row_count(&self, python: Python<'_>, table: usize) -> PyResult<u64> {
        self.with(python, |bags| bags.row_count(table))
    }

    fn evict(
        &self,
        python: Python<'_>,
        table: usize,
        age: Option<u64>,
        count: Option<f32>,
        decay: f32,
    ) -> PyResult<u64> {
        let expiry = age.into_iter().fold(Expiry::new().with_decay(decay), Expiry::with_max_age);
        self.with(python, |bags| bags.evict(table, count.into_iter().fold(expiry, Expiry::with_min_count)))
    }

    /// The hits, the misses, and the rows that were written and that were evicted.
    fn statistics(&self) -> [u64; 4] {
        let counted = lock(&self.bags).statistics();
        [counted.hits, counted.misses, counted.written, counted.evicted]
    }
}

/// Where a forward call leaves what its backward call needs.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct Pending {
    #[pyo3(get)]
    handle: i64,
    _pending: Arc<Mutex<Option<cache::Pending>>>,
}

#[pymethods]
impl Pending {
    #[new]
    fn new() -> Self {
        let (handle, _pending) = PENDING.add(None);
        Self { handle, _pending }
    }
}

fn run<T>(module: i64, call: &Call, body: impl FnOnce(&mut cache::StoredBags) -> Result<T>) -> Result<T> {
    let bags = MODULES.get("module", module)?;
    let mut bags = lock(&bags);
    bags.set_context(&call.context);
    body(&mut bags)
}

fn applied() -> Error {
    Error::invalid("grad_output", "the first for its forward call", "a second one")
}

/// No name means the weights.
fn slot(name: Option<String>) -> Result<Option<Slot>> {
    let find = |name: String| {
        Slot::ALL.iter().copied().find(|slot| slot.name() == name).ok_or_else(|| Error::invalid("slot", "known", name))
    };
    name.map(find).transpose()
}

operators! {
    fbgemm_rs "(int module, Tensor indices, Tensor offsets, SymInt[] batch_sizes) -> ()"
    fn stored_prefetch(module: i64, indices: TorchTensor, offsets: TorchTensor, sizes: Vec<i64>) -> Result<()> {
        let (call, inputs) = (Call::on("indices", &indices)?, Inputs::new(indices, offsets, None, sizes)?);
        run(module, &call, |bags| bags.prefetch(&inputs.batch(&call)?))
    }

    fbgemm_rs "(int module, int? pending, Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[] batch_sizes) -> Tensor"
    fn stored_forward(
        module: i64, keeper: Option<i64>, indices: TorchTensor, offsets: TorchTensor, weights: Option<TorchTensor>, sizes: Vec<i64>,
    ) -> Result<Tensor> {
        let (call, inputs) = (Call::on("indices", &indices)?, Inputs::new(indices, offsets, weights, sizes)?);
        run(module, &call, |bags| {
            // Every forward call of the Python modules counts as a step.
            let Some(keeper) = keeper else { return bags.lookup(&inputs.batch(&call)?).inspect(|_| bags.advance()) };
            let (output, pending) = bags.forward(&inputs.batch(&call)?)?;
            *lock(&*PENDING.get("pending", keeper)?) = Some(pending);
            Ok(output)
        })
    }

    fbgemm_rs "(int module, int pending, Tensor grad_output, Tensor? feature_requires_grad) -> Tensor"
    fn stored_sample_weights_gradient(module: i64, pending: i64, gradient: TorchTensor, features: Option<TorchTensor>) -> Result<Tensor> {
        let (call, pending) = (Call::on("grad_output", &gradient)?, PENDING.get("pending", pending)?);
        let (gradient, features) = (call.view("grad_output", &gradient)?, call.optional("feature_requires_grad", &features)?);
        run(module, &call, |bags| bags.features_weights_gradient(lock(&pending).as_mut().ok_or_else(applied)?, gradient, features))
    }

    fbgemm_rs "(int module, int pending, Tensor grad_output) -> ()"
    fn stored_backward(module: i64, pending: i64, gradient: TorchTensor) -> Result<()> {
        let (call, pending) = (Call::on("grad_output", &gradient)?, lock(&*PENDING.get("pending", pending)?).take());
        run(module, &call, |bags| bags.backward(pending.ok_or_else(applied)?, call.view("grad_output", &gradient)?))
    }

    // The ids are on the CPU, as are the results.
    fbgemm_rs "(int module, int table, str? slot, Tensor ids) -> Tensor"
    fn stored_read(module: i64, table: i64, name: Option<String>, ids: TorchTensor) -> Result<Tensor> {
        let call = Call::on("ids", &ids)?;
        run(module, &call, |bags| bags.read(size("table", table)?, slot(name)?, call.view("ids", &ids)?.as_slice()?))
    }

    fbgemm_rs "(int module, int table, str? slot, Tensor ids, Tensor values) -> ()"
    fn stored_write(module: i64, table: i64, name: Option<String>, ids: TorchTensor, values: TorchTensor) -> Result<()> {
        let call = Call::on("values", &values)?;
        let (ids, values) = (call.view("ids", &ids)?.as_slice()?, call.view("values", &values)?);
        run(module, &call, |bags| bags.write(size("table", table)?, slot(name)?, ids, values))
    }

    // Each row that exists, as its id, its time and its count, on the device of `like`.
    fbgemm_rs "(int module, int table, Tensor like) -> Tensor"
    fn stored_rows(module: i64, table: i64, like: TorchTensor) -> Result<Tensor> {
        let call = Call::on("like", &like)?;
        let rows = run(module, &call, |bags| bags.rows(size("table", table)?))?;
        let numbers: Vec<_> = rows.iter().flat_map(|(id, usage)| [*id, usage.time as i64, usage.count as i64]).collect();
        call.context.copy(fbgemm::View::from(&numbers).reshape(&[rows.len(), 3])?)
    }
}
