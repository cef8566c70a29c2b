//! The operators that bring tensors from several devices to one.

use crate::aten::{Geometry, promoted};
use crate::borrows::Borrows;
use crate::contexts;
use crate::devices::TorchDevice;
use crate::tensor::TorchTensor;
use fbgemm::{Context, Error, Result, Tensor, View, layout};
use fbgemm_core::internal::validate::Dense;
use fbgemm_torch_macros::operator;

fn moved(name: &str, tensors: &[TorchTensor], target: TorchDevice) -> Result<Vec<TorchTensor>> {
    let is_there = |tensor: &TorchTensor| tensor.torch_device(name).is_ok_and(|device| device == target);
    let target = if tensors.iter().any(is_there) { target } else { target.resolved("target_device")? };
    tensors.iter().map(|tensor| tensor.to(name, target, tensor.dtype_code()?)).collect()
}

#[operator(fbgemm)]
fn all_to_one_device(input_tensors: &[TorchTensor], target_device: TorchDevice) -> Result<Vec<TorchTensor>> {
    moved("input_tensors", input_tensors, target_device)
}

/// Gives `combine` at least one tensor, all on the target and of one type.
fn gathered<R>(
    borrows: &Borrows,
    name: &'static str,
    tensors: &[TorchTensor],
    target: TorchDevice,
    combine: impl FnOnce(&Context, &[View]) -> Result<R>,
) -> Result<R> {
    let is_ready = |tensor: &TorchTensor| -> Result<bool> {
        Ok(tensor.torch_device(name)? == target && tensor.dtype_code()? == tensors[0].dtype_code()?)
    };
    let converted;
    let tensors = if tensors.iter().all(|tensor| is_ready(tensor).unwrap_or(false)) {
        tensors
    } else {
        let there = moved(name, tensors, target)?;
        converted = promoted(&there.iter().map(|tensor| (name, tensor)).collect::<Vec<_>>())?;
        &converted
    };
    let views: Vec<_> = tensors.iter().map(|tensor| borrows.view(name, tensor)).collect::<Result<_>>()?;
    let first = views.first().ok_or_else(|| Error::invalid(name, "at least one tensor", "empty"))?;
    combine(&*contexts::current(first.device())?, &views)
}

#[operator(fbgemm, explicit)]
fn merge_pooled_embeddings(
    borrows: &Borrows,
    pooled_embeddings: &[TorchTensor],
    #[symbolic] uncat_dim_size: i64,
    target_device: TorchDevice,
    #[symbolic]
    #[default(1)]
    cat_dim: usize,
) -> Result<Tensor> {
    gathered(borrows, "pooled_embeddings", pooled_embeddings, target_device, |context, matrices| {
        if let (&[_, extent], 0) | (&[extent, _], 1) = (matrices[0].shape(), cat_dim)
            && extent as i64 != uncat_dim_size
        {
            return Err(Error::invalid("uncat_dim_size", extent, uncat_dim_size));
        }
        layout::concatenate(context, matrices, cat_dim)
    })
}

#[operator(fbgemm, explicit)]
fn sum_reduce_to_one(
    borrows: &Borrows,
    input_tensors: &[TorchTensor],
    target_device: TorchDevice,
) -> Result<TorchTensor> {
    gathered(borrows, "input_tensors", input_tensors, target_device, |context, tensors| {
        let shape = tensors[0].shape();
        if shape.len() == 2 || tensors.iter().any(|tensor| tensor.shape() != shape) {
            return layout::sum(context, tensors).map(TorchTensor::from);
        }
        let rows = shape.iter().rev().skip(1).product();
        let columns = shape.last().copied().unwrap_or(1);
        let dense: Vec<_> = tensors.iter().map(|&tensor| Dense::new(context, tensor)).collect::<Result<_>>()?;
        let matrices: Vec<_> = dense.iter().map(|own| own.view().reshape(&[rows, columns])).collect::<Result<_>>()?;
        let sum = TorchTensor::from(layout::sum(context, &matrices)?);
        let shape: Vec<_> = shape.iter().map(|&extent| extent as i64).collect();
        // SAFETY: the sum is contiguous, and has as many elements.
        unsafe { sum.alias(&Geometry::contiguous(&shape)) }
    })
}
