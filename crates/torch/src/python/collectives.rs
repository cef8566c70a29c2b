//! Sets up the collectives.

use super::json::{Reply, runtime_error};
use super::owners::keep;
use crate::ops::genai::nccl::COMMUNICATORS;
use crate::ops::genai::ranks::{BUFFERS, time_limit};
use crate::{contexts, shim};
use fbgemm::Error;
use fbgemm::genai::comm::{Communicator, PeerBuffer, UniqueId};
use fbgemm_core::internal::lock;
use fbgemm_gpu::SharedMemory;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;

/// The memory of a tensor from `car_tensor`.
struct PeerMemory {
    address: usize,
    _memory: Arc<SharedMemory>,
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        lock(&BUFFERS).remove(&self.address);
    }
}

#[derive(Serialize)]
pub struct KeptMemory {
    owner: i64,
    address: usize,
    bytes: usize,
}

pub fn new_peer_memory(ordinal: u32, bytes: usize) -> Reply<KeptMemory> {
    let buffer = contexts::current(shim::gpu(ordinal)).and_then(|context| PeerBuffer::new(&context, bytes));
    let buffer = buffer.map_err(|error| runtime_error(error.called_as("car_tensor")))?;
    let (data, _memory) = buffer.slots();
    let address = data.expose_provenance();
    lock(&BUFFERS).insert(address, (buffer.handle(), Some(buffer)));
    Ok(KeptMemory { owner: keep(PeerMemory { address, _memory }), address, bytes })
}

pub fn nccl_unique_id() -> Reply<Vec<u8>> {
    let id = UniqueId::new().map_err(|error| runtime_error(error.called_as("nccl_get_unique_id")))?;
    Ok(id.as_bytes().to_vec())
}

/// An id, or the file that rank 0 writes one to.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Meeting {
    Id(Vec<u8>),
    File(PathBuf),
}

pub fn nccl_join(ordinal: u32, number: i64, meeting: Meeting, rank: i64, ranks: i64) -> Reply<()> {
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
    join().map_err(|error| runtime_error(error.called_as(name)))
}
