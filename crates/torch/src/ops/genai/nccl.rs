//! The collectives of NCCL.

use super::collectives::{all_reduce, fill, gpu_of};
use super::ranks::Groups;
use crate::arguments::{TensorArg, TensorArgMut};
use fbgemm::genai::comm::Communicator;
use fbgemm::{Context, Error, Result, View, ViewMut};
use fbgemm_core::internal::lock;
use fbgemm_torch_macros::operator;

pub static COMMUNICATORS: Groups<Communicator> = Groups::new();

/// Runs `body` with a communicator of the context's GPU, which is that of the argument `name`.
fn with_nccl(
    context: &Context,
    name: &str,
    comm_idx: i64,
    body: impl FnOnce(&mut Communicator) -> Result<()>,
) -> Result<()> {
    let device = gpu_of(context, name)?;
    let missing = || Error::invalid("comm_idx", format_args!("one for which nccl_init has run on {device}"), comm_idx);
    body(&mut lock(&*COMMUNICATORS.get(device, comm_idx).ok_or_else(missing)?))
}

/// Each tensor after the rank that it goes to or comes from.
fn with_ranks<V>(name: &str, tensors: Vec<V>, ranks: impl ExactSizeIterator<Item = usize>) -> Result<Vec<(usize, V)>> {
    if tensors.len() != ranks.len() {
        return Err(Error::invalid(name, format_args!("{} tensors, one for each rank", ranks.len()), tensors.len()));
    }
    Ok(ranks.zip(tensors).collect())
}

#[operator(fbgemm, fake = ())]
fn nccl_allreduce(
    context: &Context,
    dst: TensorArgMut,
    src: TensorArg,
    #[default(None)] bias: Option<View>,
    #[default(0)] comm_idx: i64,
) -> Result<()> {
    with_nccl(context, dst.name, comm_idx, |nccl| {
        all_reduce(context, dst, src, bias, |sum| nccl.all_reduce(context, sum))
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_reducescatter(context: &Context, dst: TensorArgMut, src: TensorArg, #[default(0)] comm_idx: i64) -> Result<()> {
    with_nccl(context, dst.name, comm_idx, |nccl| {
        fill(context, dst, src, |source, target| nccl.reduce_scatter(context, source, target))
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_allgather(context: &Context, dst: TensorArgMut, src: TensorArg, #[default(0)] comm_idx: i64) -> Result<()> {
    with_nccl(context, dst.name, comm_idx, |nccl| {
        fill(context, dst, src, |source, target| nccl.all_gather(context, source, target))
    })
}

#[operator(fbgemm, device = recv, fake = ())]
fn nccl_broadcast(
    context: &Context,
    send: TensorArg,
    recv: TensorArgMut,
    root: usize,
    #[default(0)] comm_idx: i64,
) -> Result<()> {
    with_nccl(context, recv.name, comm_idx, |nccl| {
        fill(context, recv, send, |source, target| nccl.broadcast(context, source, root, target))
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_alltoall_single(
    context: &Context,
    dst: TensorArgMut,
    src: TensorArg,
    world_size: usize,
    #[default(0)] comm_idx: i64,
) -> Result<()> {
    with_nccl(context, dst.name, comm_idx, |nccl| {
        if world_size != nccl.ranks() {
            return Err(Error::invalid("world_size", format_args!("the communicator's {}", nccl.ranks()), world_size));
        }
        fill(context, dst, src, |source, target| nccl.all_to_all(context, source, target))
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_alltoall(context: &Context, dst: Vec<ViewMut>, src: Vec<View>, #[default(0)] comm_idx: i64) -> Result<()> {
    with_nccl(context, "dst", comm_idx, |nccl| {
        let sources = with_ranks("src", src, 0..nccl.ranks())?;
        let mut targets = with_ranks("dst", dst, 0..nccl.ranks())?;
        nccl.exchange(context, &sources, &mut targets)
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_one2many(context: &Context, dst_ranks: Vec<usize>, src: Vec<View>, #[default(0)] comm_idx: i64) -> Result<()> {
    with_nccl(context, "src", comm_idx, |nccl| {
        let sources = with_ranks("src", src, dst_ranks.into_iter())?;
        nccl.exchange(context, &sources, &mut [])
    })
}

#[operator(fbgemm, fake = ())]
fn nccl_many2one(
    context: &Context,
    dst: Vec<ViewMut>,
    src_ranks: Vec<usize>,
    #[default(0)] comm_idx: i64,
) -> Result<()> {
    with_nccl(context, "dst", comm_idx, |nccl| {
        let mut targets = with_ranks("dst", dst, src_ranks.into_iter())?;
        nccl.exchange(context, &[], &mut targets)
    })
}
