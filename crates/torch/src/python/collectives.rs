//! Sets up the collectives.

use crate::handles::lock;
use crate::ops::genai::nccl::COMMUNICATORS;
use crate::ops::genai::ranks::{BUFFERS, time_limit};
use crate::{contexts, runtime_error, shim};
use fbgemm::Error;
use fbgemm::genai::comm::{Communicator, PeerBuffer, UniqueId};
use fbgemm_gpu::SharedMemory;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::Arc;

/// The memory of a tensor from `car_tensor`.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct PeerMemory {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    bytes: usize,
    _memory: Arc<SharedMemory>,
}

#[pymethods]
impl PeerMemory {
    #[new]
    fn new(python: Python<'_>, ordinal: u32, bytes: usize) -> PyResult<Self> {
        let buffer = python.detach(|| PeerBuffer::new(&*contexts::current(shim::gpu(ordinal))?, bytes));
        let buffer = buffer.map_err(|error| runtime_error(error.called_as("car_tensor")))?;
        let (data, _memory) = buffer.slots();
        lock(&BUFFERS).insert(data.addr(), (buffer.handle(), Some(buffer)));
        Ok(Self { address: data.expose_provenance(), bytes, _memory })
    }
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        lock(&BUFFERS).remove(&self.address);
    }
}

#[pyfunction]
pub fn nccl_unique_id(python: Python<'_>) -> PyResult<Vec<u8>> {
    let id = python.detach(UniqueId::new).map_err(|error| runtime_error(error.called_as("nccl_get_unique_id")))?;
    Ok(id.as_bytes().to_vec())
}

/// An id, or the file that rank 0 writes one to.
#[derive(FromPyObject)]
pub enum Meeting {
    Id(Vec<u8>),
    File(PathBuf),
}

#[pyfunction]
pub fn nccl_join(
    python: Python<'_>,
    ordinal: u32,
    number: i64,
    meeting: Meeting,
    rank: i64,
    ranks: i64,
) -> PyResult<()> {
    let name = if matches!(meeting, Meeting::Id(_)) { "nccl_comm_init_rank" } else { "nccl_init" };
    let join = || {
        if number < 0 {
            return Err(Error::invalid("comm_idx", "zero or more", number));
        }
        if !(0..ranks).contains(&rank) {
            return Err(Error::invalid("rank", format_args!("from 0 to below the `world_size` of {ranks}"), rank));
        }
        let (context, rank) = (contexts::current(shim::gpu(ordinal))?, rank as usize);
        let id = match meeting {
            Meeting::Id(bytes) => UniqueId::from_bytes(&bytes)?,
            Meeting::File(path) => UniqueId::through_file(path, rank, time_limit()?)?,
        };
        COMMUNICATORS.set(context.device(), number, Communicator::join(&context, &id, rank, ranks as usize)?);
        Ok(())
    };
    python.detach(join).map_err(|error| runtime_error(error.called_as(name)))
}
