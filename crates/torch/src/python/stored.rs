//! Tables in a store.

use crate::handles::{Handle, lock};
use crate::ops::tbe_training::description;
use crate::ops::tbe_training::sources::{SOURCES, Source};
use crate::{runtime_error, value_error};
use fbgemm::cache::{self, EvictBy, Expiry};
use fbgemm::{Context, Error, ErrorKind, Result};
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
