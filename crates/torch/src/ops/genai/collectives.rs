//! Our own collectives over peer-mapped memory, and what they share with those of NCCL.

use super::ranks::{self, PEERS};
use crate::call::Call;
use crate::contexts;
use crate::handles::lock;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::{TorchTensor as T, extent};
use fbgemm::genai::comm::{AllReduce, BufferHandle, PeerGroup};
use fbgemm::{Context, DType, Device, Error, Result, Tensor, View, ViewMut};
use fbgemm_core::internal::validate::{self, Dense};

/// A source that may lie in its target, as NCCL allows. Then it is copied.
pub fn apart<'a>(call: &Call, name: &'static str, source: &'a T, target: &T) -> Result<Dense<'a>> {
    // SAFETY: nothing is written while these views are in use.
    let [from, to] = unsafe { [source.view(name)?, target.view("dst")?] };
    validate::device(name, &from, &call.context)?;
    let [a, b] = [from, to].map(|view| view.as_ptr().addr()..view.as_ptr().addr() + extent(&view));
    if a.start.max(b.start) < a.end.min(b.end) {
        return call.context.copy(from).map(Dense::Copied);
    }
    call.view(name, source).map(Dense::Borrowed)
}

/// Lets `collective` fill `dst` from `src`.
pub fn fill(call: &Call, dst: &T, src: &T, collective: impl FnOnce(View<'_>, ViewMut<'_>) -> Result<()>) -> Result<()> {
    let source = apart(call, "src", src, dst)?;
    collective(source.view(), call.view_mut("dst", dst)?)
}

pub fn all_reduce(
    call: &Call,
    [dst, src]: [&T; 2],
    bias: &Option<T>,
    collective: impl FnOnce(AllReduce<'_>) -> Result<()>,
) -> Result<()> {
    let bias = call.optional("bias", bias)?;
    let run = |sum: AllReduce<'_>| match bias {
        Some(bias) => collective(sum.with_bias(bias)),
        None => collective(sum),
    };
    // SAFETY: only the views' descriptions are used.
    let [from, to] = unsafe { [src.view("src")?, dst.view("dst")?] };
    let place = |view: View<'_>| (view.as_ptr(), view.device(), view.dtype(), view.len(), view.is_contiguous());
    if place(from) == place(to) {
        return run(AllReduce::in_place(call.view_mut("dst", dst)?));
    }
    fill(call, dst, src, |source, target| run(AllReduce::new(source, target)))
}

/// A call on the GPU of this argument.
pub fn on_gpu(name: &str, tensor: &T) -> Result<Call> {
    if tensor.device(name)? == Device::Cpu {
        Err(Error::invalid(name, "on a GPU", "on cpu"))
    } else {
        Call::on(name, tensor)
    }
}

fn with_peers(dst: &T, body: impl FnOnce(&Call, &mut PeerGroup) -> Result<()>) -> Result<()> {
    let call = on_gpu("dst", dst)?;
    let device = call.context.device();
    let missing = || Error::invalid("dst", "on a GPU for which car_init has run", format_args!("on {device}"));
    body(&call, &mut lock(&*PEERS.get(device, 0).ok_or_else(missing)?))
}

/// One handle for each rank, on the CPU or the GPU.
fn handles(context: &Context, name: &'static str, tensors: &[T], ranks: usize) -> Result<Vec<BufferHandle>> {
    if tensors.len() != ranks {
        return Err(Error::invalid(name, format_args!("{ranks} tensors"), tensors.len()));
    }
    let read = |tensor: &T| {
        // SAFETY: the operator writes no tensor.
        let view = unsafe { tensor.view(name)? };
        validate::dtype(name, &view, &[DType::I8, DType::U8])?;
        validate::len(name, &view, 64)?;
        BufferHandle::from_bytes(&context.to_vec(view.reinterpret(DType::U8)?)?)
    };
    tensors.iter().map(read).collect()
}

// As in FBGEMM, a GPU has one group whatever `comm_idx` is. The kernels need no help to overlap their loads.
operators! {
    fbgemm "(Tensor buffer) -> Tensor"
    fn car_ipc_handle(buffer: T) -> Result<Tensor> {
        let handle = ranks::handle("buffer", Call::on("buffer", &buffer)?.view("buffer", &buffer)?)?;
        contexts::current(Device::Cpu)?.copy(View::from(handle.as_bytes()).reinterpret(DType::I8)?)
    }

    fbgemm "(int rank, int world_size, Tensor local_barrier, Tensor[] all_barrier_handles, Tensor local_buffer, Tensor[] all_buffer_handles) -> ()"
    fn car_init(rank: i64, world_size: i64, _barrier: T, barriers: Vec<T>, buffer: T, buffers: Vec<T>) -> Result<()> {
        let (call, count) = (on_gpu("local_buffer", &buffer)?, size("world_size", world_size)?);
        // A buffer has its own signals, out of every tensor's reach, so the barriers are not used.
        handles(&call.context, "all_barrier_handles", &barriers, count)?;
        let buffers = handles(&call.context, "all_buffer_handles", &buffers, count)?;
        ranks::join(&call.context, call.view("local_buffer", &buffer)?, size("rank", rank)?, &buffers)
    }

    fbgemm "(Tensor(a!) dst, Tensor src, Tensor? bias=None, int comm_idx=0, bool enable_pipelining=False) -> ()"
    fn one_shot_car_allreduce(dst: T, src: T, bias: Option<T>, _comm_idx: i64, _pipelining: bool) -> Result<()> {
        with_peers(&dst, |call, group| all_reduce(call, [&dst, &src], &bias, |sum| group.one_shot_all_reduce(&call.context, sum)))
    }

    fbgemm "(Tensor(a!) dst, Tensor src, Tensor? bias=None, int comm_idx=0, bool enable_pipelining=False) -> ()"
    fn two_shot_car_allreduce(dst: T, src: T, bias: Option<T>, _comm_idx: i64, _pipelining: bool) -> Result<()> {
        with_peers(&dst, |call, group| all_reduce(call, [&dst, &src], &bias, |sum| group.two_shot_all_reduce(&call.context, sum)))
    }

    fbgemm "(Tensor(a!) dst, Tensor src, bool split_last_dim=False, int comm_idx=0) -> ()"
    fn car_reducescatter(dst: T, src: T, split_last_dim: bool, _comm_idx: i64) -> Result<()> {
        with_peers(&dst, |call, group| fill(call, &dst, &src, |source, target| {
            let source = Dense::new(&call.context, source)?;
            let source = if split_last_dim { source.view() } else { source.view().reshape(&[source.view().len()])? };
            group.reduce_scatter(&call.context, source, source.shape().len().saturating_sub(1), target)
        }))
    }
}
