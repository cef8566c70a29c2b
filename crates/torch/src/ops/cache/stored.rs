//! Tables in a store. They train through the operators of `tbe_training`.

use crate::call::Call;
use crate::handles::{Handle, lock};
use crate::ops::size;
use crate::ops::tbe_training::description;
use crate::ops::tbe_training::sources::{SOURCES, Source, with_stored};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use crate::{runtime_error, value_error};
use fbgemm::cache::{self, EvictBy, Expiry, Usage};
use fbgemm::tbe::Slot;
use fbgemm::{Context, Element, Error, ErrorKind, Result, Tensor};
use fbgemm_core::internal::validate;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::Mutex;

pub fn python_error(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Io | ErrorKind::Format => PyOSError::new_err(error.to_string()),
        ErrorKind::InvalidArgument => value_error(error),
        _ => runtime_error(error),
    }
}

/// A module's tables. It is no tensor's owner, so it takes the device of each call.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct StoredBags(Handle<Source>);

impl StoredBags {
    fn with<T: Send>(
        &self,
        python: Python<'_>,
        call: impl FnOnce(&mut cache::StoredBags) -> Result<T> + Send,
    ) -> PyResult<T> {
        python.detach(|| call(&mut lock(self.0.object.stored("module")?))).map_err(python_error)
    }
}

#[pymethods]
impl StoredBags {
    /// `seed` is that of the first values, and the rounding counter starts at `counter`. `by_count` lets the limit
    /// evict rows.
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        step: i64,
        folder: Option<PathBuf>,
        memory: usize,
        seed: u64,
        counter: u32,
        range: (f32, f32),
        growing: bool,
        by_count: Option<bool>,
    ) -> PyResult<Self> {
        let open = || {
            let description = description::find(step)?;
            // Python has warned of a decay without effect.
            let mut optimizer = description.optimizer;
            if optimizer.unused_weight_decay().is_some() {
                optimizer.weight_decay = 0.0;
            }
            let builder = cache::StoredBags::builder(description.plan.to_builder().build()?).memory(memory);
            let builder = builder.optimizer(optimizer).seed(seed).rounding_counter(counter);
            let builder = if growing { builder.growing() } else { builder }.init_uniform(range.0, range.1);
            let order = by_count.map(|by_count| if by_count { EvictBy::Count } else { EvictBy::Age });
            let builder = order.into_iter().fold(builder, cache::StoredBagsBuilder::evict_by);
            match folder {
                Some(folder) => builder.open(&Context::cpu(), folder),
                None => builder.in_memory(&Context::cpu()),
            }
        };
        Ok(Self(SOURCES.add(Source::Stored(Box::new(Mutex::new(open().map_err(python_error)?))))))
    }

    #[getter]
    fn handle(&self) -> i64 {
        self.0.number
    }

    /// Without an attachment, the last one stays if it still belongs to the rows.
    fn checkpoint(&self, python: Python<'_>, attachment: Option<&[u8]>) -> PyResult<()> {
        self.with(python, |bags| {
            let attachment = attachment.unwrap_or(bags.current_attachment()).to_vec();
            bags.checkpoint(&attachment)
        })
    }

    fn current_attachment(&self, python: Python<'_>) -> PyResult<Vec<u8>> {
        self.with(python, |bags| Ok(bags.current_attachment().to_vec()))
    }

    fn attach(&self, python: Python<'_>, attachment: &[u8]) -> PyResult<()> {
        self.with(python, |bags| {
            bags.attach(attachment);
            Ok(())
        })
    }

    fn layout(&self, python: Python<'_>) -> PyResult<String> {
        self.with(python, |bags| Ok(bags.layout()))
    }

    fn progress(&self, python: Python<'_>) -> PyResult<String> {
        self.with(python, |bags| Ok(bags.progress()))
    }

    fn set_progress(&self, python: Python<'_>, progress: &str) -> PyResult<()> {
        self.with(python, |bags| bags.set_progress(progress.as_bytes()))
    }

    fn max_rows(&self, python: Python<'_>) -> PyResult<usize> {
        self.with(python, |bags| Ok(bags.max_rows()))
    }

    fn attachment(&self, python: Python<'_>) -> PyResult<Vec<u8>> {
        self.with(python, |bags| Ok(bags.attachment().to_vec()))
    }

    fn set_learning_rate(&self, python: Python<'_>, rate: f32) -> PyResult<()> {
        self.with(python, |bags| bags.set_learning_rate(rate))
    }

    fn step(&self, python: Python<'_>) -> PyResult<i64> {
        self.with(python, |bags| Ok(bags.step()))
    }

    fn set_step(&self, python: Python<'_>, step: i64) -> PyResult<()> {
        self.with(python, |bags| {
            bags.set_step(step);
            Ok(())
        })
    }

    fn set_time(&self, python: Python<'_>, time: u64) -> PyResult<()> {
        self.with(python, |bags| {
            bags.set_time(time);
            Ok(())
        })
    }

    fn skipped_rows(&self, python: Python<'_>) -> PyResult<u64> {
        self.with(python, |bags| Ok(bags.skipped_rows()))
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
    fn statistics(&self, python: Python<'_>) -> PyResult<[u64; 4]> {
        let counted = self.with(python, |bags| Ok(bags.statistics()))?;
        Ok([counted.hits, counted.misses, counted.written, counted.evicted])
    }
}

fn run<T>(module: i64, call: &Call, body: impl FnOnce(&mut cache::StoredBags) -> Result<T>) -> Result<T> {
    with_stored(SOURCES.get("module", module)?.stored("module")?, call, body)
}

/// A one-dimensional argument's elements, which must be `len` if that is given.
fn list<T: Element>(call: &Call, name: &'static str, tensor: &TorchTensor, len: Option<usize>) -> Result<Vec<T>> {
    let view = call.view(name, tensor)?;
    validate::vector(name, &view, &[T::DTYPE], &call.context)?;
    validate::len(name, &view, len.unwrap_or(view.len()))?;
    call.context.to_vec(view)
}

/// No name means the weights.
fn slot(name: Option<String>) -> Result<Option<Slot>> {
    let find = |name: String| {
        Slot::ALL.iter().copied().find(|slot| slot.name() == name).ok_or_else(|| Error::invalid("slot", "known", name))
    };
    name.map(find).transpose()
}

operators! {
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

    // The id, the time and the count of each row that exists, on the device of `like`.
    fbgemm_rs "(int module, int table, Tensor like) -> (Tensor, Tensor, Tensor)"
    fn stored_rows(module: i64, table: i64, like: TorchTensor) -> Result<(Tensor, Tensor, Tensor)> {
        let call = Call::on("like", &like)?;
        let rows = run(module, &call, |bags| bags.rows(size("table", table)?))?;
        let ids: Vec<_> = rows.iter().map(|(id, _)| *id).collect();
        let times: Vec<_> = rows.iter().map(|(_, usage)| usage.time as i64).collect();
        let counts: Vec<_> = rows.iter().map(|(_, usage)| usage.count).collect();
        Ok((call.context.copy(&ids)?, call.context.copy(&times)?, call.context.copy(&counts)?))
    }

    // Gives these rows what `stored_rows` gave for them, and drops the table's others.
    fbgemm_rs "(int module, int table, Tensor ids, Tensor times, Tensor counts) -> ()"
    fn stored_retain(module: i64, table: i64, ids: TorchTensor, times: TorchTensor, counts: TorchTensor) -> Result<()> {
        let call = Call::on("ids", &ids)?;
        let ids: Vec<i64> = list(&call, "ids", &ids, None)?;
        let times: Vec<i64> = list(&call, "times", &times, Some(ids.len()))?;
        let counts: Vec<f32> = list(&call, "counts", &counts, Some(ids.len()))?;
        let histories = times.into_iter().zip(counts).map(|(time, count)| Usage::new(time as u64, count));
        run(module, &call, |bags| bags.retain(size("table", table)?, ids.into_iter().zip(histories).collect()))
    }
}
