//! The operators that set the collectives up. They have no tensor on a GPU, so they work on torch's current one.

use super::nccl::COMMUNICATORS;
use super::ranks::{BUFFERS, time_limit};
use crate::blobs::Blob;
use crate::devices::require_gpu;
use crate::tensor::TorchTensor;
use crate::{contexts, shim};
use fbgemm::genai::comm::{Communicator, PeerBuffer, UniqueId};
use fbgemm::{DType, Device, Error, Result, Tensor, View};
use fbgemm_core::internal::lock;
use fbgemm_torch_macros::operator;

/// Of a tensor from `car_tensor`, as in FBGEMM.
const BUFFER_ELEMENTS: usize = 50 << 20;
const ID_BYTES: usize = 128;

/// Keeps a buffer known for as long as its tensor's storage lives.
struct Staging {
    address: usize,
    _memory: Tensor,
}

impl Drop for Staging {
    fn drop(&mut self) {
        lock(&BUFFERS).remove(&self.address);
    }
}

#[operator(fbgemm, explicit)]
fn car_tensor() -> Result<TorchTensor> {
    let gpu = require_gpu()?;
    let bytes = BUFFER_ELEMENTS * DType::BF16.size();
    let context = contexts::current(shim::gpu(gpu.ordinal()))?;
    let buffer = PeerBuffer::new(&context, bytes)?;
    // Callers may use the tensor as their own, as under FBGEMM. So it only stands for the buffer that peers write to.
    let memory = context.zeros(DType::BF16, &[BUFFER_ELEMENTS])?;
    let data: *mut u8 = memory.data();
    lock(&BUFFERS).insert(data.addr(), (buffer.handle(), Some(buffer)));
    let blob = Blob { data, bytes, owner: Box::new(Staging { address: data.addr(), _memory: memory }) };
    // SAFETY: the memory is this GPU's, and the owner keeps it.
    unsafe { blob.into_tensor(gpu, shim::code(DType::BF16)?) }
}

#[operator(fbgemm, explicit)]
fn nccl_get_unique_id() -> Result<Tensor> {
    require_gpu()?;
    let id = UniqueId::new()?;
    contexts::current(Device::Cpu)?.copy(View::from(id.as_bytes()).reinterpret(DType::I8)?)
}

/// `find_id` takes the rank, once that is known to be valid.
fn join(rank: i64, world_size: i64, comm_idx: i64, find_id: impl FnOnce(usize) -> Result<UniqueId>) -> Result<()> {
    let gpu = require_gpu()?;
    if comm_idx < 0 {
        return Err(Error::invalid("comm_idx", "zero or more", comm_idx));
    }
    if !(0..world_size).contains(&rank) {
        return Err(Error::invalid("rank", format_args!("from 0 to below the `world_size` of {world_size}"), rank));
    }
    let context = contexts::current(shim::gpu(gpu.ordinal()))?;
    let id = find_id(rank as usize)?;
    let communicator = Communicator::join(&context, &id, rank as usize, world_size as usize)?;
    COMMUNICATORS.set(context.device(), comm_idx, communicator);
    Ok(())
}

/// Rank 0 writes the id to the file `rendevouz`, which FBGEMM spells so.
#[operator(fbgemm, explicit, fake = ())]
fn nccl_init(rank: i64, world_size: i64, rendevouz: &str, #[default(0)] comm_idx: i64) -> Result<()> {
    join(rank, world_size, comm_idx, |rank| UniqueId::through_file(rendevouz, rank, time_limit()?))
}

#[operator(fbgemm, explicit, fake = ())]
fn nccl_comm_init_rank(world_size: i64, rank: i64, id_: View, #[default(0)] comm_idx: i64) -> Result<()> {
    if !matches!(id_.dtype(), DType::I8 | DType::U8) || id_.shape() != [ID_BYTES] {
        let expected = format_args!("the {ID_BYTES} bytes of nccl_get_unique_id");
        return Err(Error::invalid("id_", expected, format_args!("{}{:?}", id_.dtype(), id_.shape())));
    }
    let bytes = contexts::current(id_.device())?.to_vec::<u8>(id_.reinterpret(DType::U8)?)?;
    join(rank, world_size, comm_idx, |_| UniqueId::from_bytes(&bytes))
}
