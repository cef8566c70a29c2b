//! The operators on managed and mapped memory. They only make and describe tensors, so they have no kernels.

use crate::aten::{Geometry, element_size};
use crate::blobs::Blob;
use crate::devices::TorchDevice;
use crate::host_memory::{HostMemory, Kind};
use crate::tensor::TorchTensor;
use crate::{contexts, shim};
use fbgemm::{Error, Result};
use fbgemm_gpu::driver::Hint;
use fbgemm_torch_macros::operator;
use std::sync::Arc;

/// A tensor in the memory, whose storage is all of it.
///
/// # Safety
/// The memory must hold the elements, and the device must be the CPU or a GPU that exists.
unsafe fn tensor_in(
    memory: Arc<HostMemory>,
    device: TorchDevice,
    dtype: i32,
    geometry: &Geometry,
) -> Result<TorchTensor> {
    let is_foreign = device.is_gpu() && device.ordinal() != memory.ordinal;
    let blob = Blob { data: memory.data(), bytes: memory.bytes(), owner: Box::new(memory) };
    // SAFETY: the caller's promise. The host and every GPU reach such memory at one address.
    unsafe {
        let whole = match is_foreign {
            true => blob.into_tensor_on_any_gpu(device.ordinal(), dtype)?,
            false => blob.into_tensor(device, dtype)?,
        };
        whole.alias(geometry)
    }
}

/// Zeros with the type and the device of `like`. Only a GPU's are in host memory.
fn zeros(like: &TorchTensor, sizes: &[i64], kind: Kind) -> Result<TorchTensor> {
    let device = like.torch_device("self")?;
    let dtype = like.dtype_code()?;
    let grow = |bytes: i64, &size: &i64| bytes.checked_mul(size.max(1)).filter(|_| size >= 0);
    let Some(bytes) = sizes.iter().try_fold(element_size(dtype) as i64, grow) else {
        return Err(Error::invalid(
            "sizes",
            "free of negative numbers and fit the address space",
            format_args!("{sizes:?}"),
        ));
    };
    if !device.is_gpu() || sizes.contains(&0) {
        return TorchTensor::full(device, dtype, sizes, 0);
    }
    let memory = HostMemory::new(device.ordinal(), bytes as usize, kind)?;
    // SAFETY: the memory was made for these sizes, and a tensor is on the GPU.
    unsafe { tensor_in(memory, device, dtype, &Geometry::contiguous(sizes)) }
}

#[operator(fbgemm, explicit, fake = empty(like, [*sizes]))]
fn new_unified_tensor(
    #[name("self")] like: &TorchTensor,
    sizes: Vec<i64>,
    is_host_mapped: bool,
) -> Result<TorchTensor> {
    zeros(like, &sizes, if is_host_mapped { Kind::Mapped } else { Kind::ManagedOnHost })
}

#[operator(fbgemm, explicit, fake = empty(like, [*sizes]))]
fn new_host_mapped_tensor(#[name("self")] like: &TorchTensor, sizes: Vec<i64>) -> Result<TorchTensor> {
    zeros(like, &sizes, Kind::Mapped)
}

#[operator(fbgemm, explicit, fake = empty(like, [*sizes]))]
fn new_managed_tensor(#[name("self")] like: &TorchTensor, sizes: Vec<i64>) -> Result<TorchTensor> {
    zeros(like, &sizes, Kind::ManagedOnHost)
}

#[operator(fbgemm, explicit, fake = empty(like, [*sizes]))]
fn new_vanilla_managed_tensor(#[name("self")] like: &TorchTensor, sizes: Vec<i64>) -> Result<TorchTensor> {
    zeros(like, &sizes, Kind::Managed)
}

#[operator(fbgemm, explicit)]
fn uvm_storage(t: &TorchTensor) -> Result<bool> {
    Ok(HostMemory::find(t.storage_start("t")?).is_some())
}

#[operator(fbgemm, explicit)]
fn is_uvm_tensor(t: &TorchTensor) -> Result<bool> {
    Ok(t.torch_device("t")?.is_gpu() && uvm_storage(t)?)
}

fn memory_of(name: &str, tensor: &TorchTensor) -> Result<Arc<HostMemory>> {
    let device = tensor.torch_device(name)?;
    let ordinary =
        || Error::invalid(name, "in managed or mapped memory", format_args!("an ordinary tensor on {device}"));
    HostMemory::find(tensor.storage_start(name)?).ok_or_else(ordinary)
}

/// The same elements as a tensor on another device.
fn alias_on(name: &str, tensor: &TorchTensor, device: TorchDevice) -> Result<TorchTensor> {
    let memory = memory_of(name, tensor)?;
    let device = device.resolved("device")?;
    if device != TorchDevice::cpu() && !device.is_gpu() {
        return Err(Error::invalid("device", "the cpu or a GPU", device));
    }
    // SAFETY: the tensor's storage is this memory, and holds its elements. torch has made a tensor on the device.
    unsafe { tensor_in(memory, device, tensor.dtype_code()?, &tensor.geometry(name)?) }
}

#[operator(fbgemm, explicit)]
fn uvm_to_cpu(t: &TorchTensor) -> Result<TorchTensor> {
    alias_on("t", t, TorchDevice::cpu())
}

#[operator(fbgemm, explicit)]
fn uvm_to_cpu_clone(t: &TorchTensor) -> Result<TorchTensor> {
    let on_host = uvm_to_cpu(t)?;
    let device = t.torch_device("t")?;
    if device.is_gpu() {
        contexts::current(shim::gpu(device.ordinal()))?.check()?;
    }
    on_host.copy_as("t", TorchDevice::cpu(), t.dtype_code()?)
}

#[operator(fbgemm, explicit)]
fn uvm_to_device_d(#[name("self")] tensor: &TorchTensor, device: TorchDevice) -> Result<TorchTensor> {
    alias_on("self", tensor, device)
}

#[operator(fbgemm, explicit)]
fn uvm_to_device(#[name("self")] tensor: &TorchTensor, prototype: &TorchTensor) -> Result<TorchTensor> {
    alias_on("self", tensor, prototype.torch_device("prototype")?)
}

/// A hint is for the tensor's device, and goes on a stream of `gpu`. Mapped memory never moves, so it takes none.
fn give_hint(t: &TorchTensor, hint: Hint, gpu: TorchDevice) -> Result<()> {
    let memory = memory_of("t", t)?;
    let geometry = t.geometry("t")?;
    if memory.kind == Kind::Mapped || geometry.span() == 0 {
        return Ok(());
    }
    let element = element_size(t.dtype_code()?);
    let start = geometry.offset as usize * element;
    let for_host = !t.torch_device("t")?.is_gpu();
    memory.hint(start..start + geometry.span() * element, hint, gpu.ordinal(), for_host)
}

#[operator(fbgemm, explicit, fake = ())]
fn cuda_mem_advise(t: &TorchTensor, advice: i64) -> Result<()> {
    if !(1..=6).contains(&advice) {
        return Err(Error::invalid("advice", "from 1 to 6", advice));
    }
    give_hint(t, Hint::Advice(advice as u32), t.torch_device("t")?)
}

#[operator(fbgemm, explicit, fake = ())]
fn cuda_mem_prefetch_async(t: &TorchTensor, device_t: Option<&TorchTensor>) -> Result<()> {
    let own = t.torch_device("t")?;
    let gpu = match device_t {
        Some(other) if !own.is_gpu() => other.torch_device("device_t")?,
        _ => own,
    };
    give_hint(t, Hint::Prefetch, gpu)
}

#[operator(fbgemm, explicit, fake = ())]
fn uvm_mem_advice_dont_fork(t: &TorchTensor) -> Result<()> {
    memory_of("t", t)?.keep_from_children();
    Ok(())
}
