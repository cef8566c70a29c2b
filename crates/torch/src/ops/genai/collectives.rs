//! Our own collectives over peer-mapped memory, and what they share with those of NCCL.
//!
//! As in FBGEMM, a GPU has one group whatever `comm_idx` is. The kernels need no help to overlap their loads.

use super::ranks::{self, PEERS};
use crate::arguments::{TensorArg, TensorArgMut};
use crate::contexts;
use crate::tensor::{byte_range, overlap};
use fbgemm::genai::comm::{AllReduce, BufferHandle, PeerGroup};
use fbgemm::{Context, DType, Device, Error, Result, Tensor, View, ViewMut};
use fbgemm_core::internal::lock;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_torch_macros::operator;

/// Lets `collective` fill `dst` from `src`. As NCCL allows, the source may lie in the target. Then it is copied.
pub fn fill(
    context: &Context,
    dst: TensorArgMut<'_>,
    src: TensorArg<'_>,
    collective: impl FnOnce(View<'_>, ViewMut<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: nothing is written while this view is in use.
    let source = unsafe { src.tensor.view(src.name)? };
    // SAFETY: only the description is used.
    let target = unsafe { dst.tensor.view(dst.name)? };
    validate::device(src.name, &source, context)?;
    let source = if overlap(&byte_range(&source), &byte_range(&target)) {
        Dense::Copied(context.copy(source)?)
    } else {
        Dense::Borrowed(src.view()?)
    };
    collective(source.view(), dst.view_mut()?)
}

pub fn all_reduce(
    context: &Context,
    dst: TensorArgMut<'_>,
    src: TensorArg<'_>,
    bias: Option<View<'_>>,
    collective: impl FnOnce(AllReduce<'_>) -> Result<()>,
) -> Result<()> {
    let run = |sum: AllReduce<'_>| match bias {
        Some(bias) => collective(sum.with_bias(bias)),
        None => collective(sum),
    };
    // SAFETY: only the views' descriptions are used.
    let in_place = unsafe { same_elements(src.tensor.view(src.name)?, dst.tensor.view(dst.name)?) };
    if in_place {
        return run(AllReduce::in_place(dst.view_mut()?));
    }
    fill(context, dst, src, |source, target| run(AllReduce::new(source, target)))
}

fn same_elements(a: View<'_>, b: View<'_>) -> bool {
    a.as_ptr() == b.as_ptr()
        && a.device() == b.device()
        && a.dtype() == b.dtype()
        && a.len() == b.len()
        && a.is_contiguous() == b.is_contiguous()
}

/// The context's device, which is that of the argument `name`.
pub fn gpu_of(context: &Context, name: &str) -> Result<Device> {
    match context.device() {
        Device::Cpu => Err(Error::invalid(name, "on a GPU", "on cpu")),
        device => Ok(device),
    }
}

fn with_peers(context: &Context, body: impl FnOnce(&mut PeerGroup) -> Result<()>) -> Result<()> {
    let device = gpu_of(context, "dst")?;
    let missing = || Error::invalid("dst", "on a GPU for which car_init has run", format_args!("on {device}"));
    body(&mut lock(&*PEERS.get(device, 0).ok_or_else(missing)?))
}

/// One handle for each rank, on the CPU or the GPU.
fn read_handles(context: &Context, name: &str, handles: &[View<'_>], ranks: usize) -> Result<Vec<BufferHandle>> {
    if handles.len() != ranks {
        return Err(Error::invalid(name, format_args!("{ranks} tensors"), handles.len()));
    }
    let read = |handle: &View<'_>| {
        validate::dtype(name, handle, &[DType::I8, DType::U8])?;
        validate::len(name, handle, 64)?;
        BufferHandle::from_bytes(&context.to_vec(handle.reinterpret(DType::U8)?)?)
    };
    handles.iter().map(read).collect()
}

#[operator(fbgemm)]
fn car_ipc_handle(buffer: View) -> Result<Tensor> {
    let handle = ranks::handle("buffer", buffer)?;
    contexts::current(Device::Cpu)?.copy(View::from(handle.as_bytes()).reinterpret(DType::I8)?)
}

#[operator(fbgemm, device = local_buffer, fake = ())]
fn car_init(
    context: &Context,
    rank: usize,
    world_size: usize,
    _local_barrier: TensorArg,
    all_barrier_handles: Vec<View>,
    local_buffer: View,
    all_buffer_handles: Vec<View>,
) -> Result<()> {
    gpu_of(context, "local_buffer")?;
    // A buffer has its own signals, out of every tensor's reach, so the barriers are not used.
    read_handles(context, "all_barrier_handles", &all_barrier_handles, world_size)?;
    let buffers = read_handles(context, "all_buffer_handles", &all_buffer_handles, world_size)?;
    ranks::join(context, local_buffer, rank, &buffers)
}

#[operator(fbgemm, fake = ())]
fn one_shot_car_allreduce(
    context: &Context,
    dst: TensorArgMut,
    src: TensorArg,
    #[default(None)] bias: Option<View>,
    #[default(0)] _comm_idx: i64,
    #[default(false)] _enable_pipelining: bool,
) -> Result<()> {
    with_peers(context, |group| all_reduce(context, dst, src, bias, |sum| group.one_shot_all_reduce(context, sum)))
}

#[operator(fbgemm, fake = ())]
fn two_shot_car_allreduce(
    context: &Context,
    dst: TensorArgMut,
    src: TensorArg,
    #[default(None)] bias: Option<View>,
    #[default(0)] _comm_idx: i64,
    #[default(false)] _enable_pipelining: bool,
) -> Result<()> {
    with_peers(context, |group| all_reduce(context, dst, src, bias, |sum| group.two_shot_all_reduce(context, sum)))
}

#[operator(fbgemm, fake = ())]
fn car_reducescatter(
    context: &Context,
    dst: TensorArgMut,
    src: TensorArg,
    #[default(false)] split_last_dim: bool,
    #[default(0)] _comm_idx: i64,
) -> Result<()> {
    with_peers(context, |group| {
        fill(context, dst, src, |source, target| {
            let source = Dense::new(context, source)?;
            let source = if split_last_dim { source.view() } else { source.view().reshape(&[source.view().len()])? };
            let last_axis = source.shape().len().saturating_sub(1);
            group.reduce_scatter(context, source, last_axis, target)
        })
    })
}
