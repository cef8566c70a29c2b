//! The collectives of NCCL. Those that start a communicator have no tensor on its GPU, so Python names that.

use super::collectives::{all_reduce, apart, fill, on_gpu};
use super::ranks::Groups;
use crate::call::Call;
use crate::handles::lock;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::comm::Communicator;
use fbgemm::{Error, Result};

pub static COMMUNICATORS: Groups<Communicator> = Groups::new();

fn with_nccl(
    name: &str,
    tensor: Option<&T>,
    number: i64,
    body: impl FnOnce(&Call, &mut Communicator) -> Result<()>,
) -> Result<()> {
    let call = on_gpu(name, tensor.ok_or_else(|| Error::invalid(name, "one tensor or more", "empty"))?)?;
    let device = call.context.device();
    let missing = || Error::invalid("comm_idx", format_args!("one for which nccl_init has run on {device}"), number);
    body(&call, &mut lock(&*COMMUNICATORS.get(device, number).ok_or_else(missing)?))
}

/// Each tensor as `borrow` gives it, after the rank that it goes to or comes from.
fn with_ranks<'a, V>(
    name: &str,
    tensors: &'a [T],
    ranks: impl ExactSizeIterator<Item = i64>,
    borrow: impl Fn(&'a T) -> Result<V>,
) -> Result<Vec<(usize, V)>> {
    if tensors.len() != ranks.len() {
        return Err(Error::invalid(name, format_args!("{} tensors, one for each rank", ranks.len()), tensors.len()));
    }
    ranks.zip(tensors).map(|(rank, tensor)| Ok((size("rank", rank)?, borrow(tensor)?))).collect()
}

operators! {
    fbgemm "(Tensor(a!) dst, Tensor src, Tensor? bias=None, int comm_idx=0) -> ()"
    fn nccl_allreduce(dst: T, src: T, bias: Option<T>, number: i64) -> Result<()> {
        with_nccl("dst", Some(&dst), number, |call, nccl| all_reduce(call, [&dst, &src], &bias, |sum| nccl.all_reduce(&call.context, sum)))
    }

    fbgemm "(Tensor(a!) dst, Tensor src, int comm_idx=0) -> ()"
    fn nccl_reducescatter(dst: T, src: T, number: i64) -> Result<()> {
        with_nccl("dst", Some(&dst), number, |call, nccl| fill(call, &dst, &src, |from, to| nccl.reduce_scatter(&call.context, from, to)))
    }

    fbgemm "(Tensor(a!) dst, Tensor src, int comm_idx=0) -> ()"
    fn nccl_allgather(dst: T, src: T, number: i64) -> Result<()> {
        with_nccl("dst", Some(&dst), number, |call, nccl| fill(call, &dst, &src, |from, to| nccl.all_gather(&call.context, from, to)))
    }

    fbgemm "(Tensor send, Tensor(a!) recv, int root, int comm_idx=0) -> ()"
    fn nccl_broadcast(send: T, recv: T, root: i64, number: i64) -> Result<()> {
        with_nccl("recv", Some(&recv), number, |call, nccl| {
            let source = apart(call, "send", &send, &recv)?;
            nccl.broadcast(&call.context, source.view(), size("root", root)?, call.view_mut("recv", &recv)?)
        })
    }

    fbgemm "(Tensor(a!) dst, Tensor src, int world_size, int comm_idx=0) -> ()"
    fn nccl_alltoall_single(dst: T, src: T, world_size: i64, number: i64) -> Result<()> {
        with_nccl("dst", Some(&dst), number, |call, nccl| {
            if world_size != nccl.ranks() as i64 {
                return Err(Error::invalid("world_size", format_args!("the communicator's {}", nccl.ranks()), world_size));
            }
            fill(call, &dst, &src, |from, to| nccl.all_to_all(&call.context, from, to))
        })
    }

    fbgemm "(Tensor(a!)[] dst, Tensor[] src, int comm_idx=0) -> ()"
    fn nccl_alltoall(dst: Vec<T>, src: Vec<T>, number: i64) -> Result<()> {
        with_nccl("dst", dst.first(), number, |call, nccl| {
            let all = (0..nccl.ranks()).map(|rank| rank as i64);
            let sources = with_ranks("src", &src, all.clone(), |tensor| call.view("src", tensor))?;
            nccl.exchange(&call.context, &sources, &mut with_ranks("dst", &dst, all, |tensor| call.view_mut("dst", tensor))?)
        })
    }

    fbgemm "(int[] dst_ranks, Tensor[] src, int comm_idx=0) -> ()"
    fn nccl_one2many(ranks: Vec<i64>, src: Vec<T>, number: i64) -> Result<()> {
        with_nccl("src", src.first(), number, |call, nccl| {
            let sources = with_ranks("src", &src, ranks.into_iter(), |tensor| call.view("src", tensor))?;
            nccl.exchange(&call.context, &sources, &mut [])
        })
    }

    fbgemm "(Tensor(a!)[] dst, int[] src_ranks, int comm_idx=0) -> ()"
    fn nccl_many2one(dst: Vec<T>, ranks: Vec<i64>, number: i64) -> Result<()> {
        with_nccl("dst", dst.first(), number, |call, nccl| {
            let mut targets = with_ranks("dst", &dst, ranks.into_iter(), |tensor| call.view_mut("dst", tensor))?;
            nccl.exchange(&call.context, &[], &mut targets)
        })
    }
}
