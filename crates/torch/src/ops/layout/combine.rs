//! Joining the batches of several features.

use super::call_on_first;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::{DType, Result, Tensor, layout};
use fbgemm_core::internal::validate;

type Tensors = Vec<TorchTensor>;
type Batch = (Tensor, Tensor, Tensor);

/// The bags are offsets if `closed` says which have a closing one, and else lengths.
fn combine([indices, bags, weights]: [Tensors; 3], closed: Option<TorchTensor>, batch: Option<i64>) -> Result<Batch> {
    let (call, batch) =
        (call_on_first("indices_list", &indices)?, batch.map(|batch| size("batch_size", batch)).transpose()?);
    let (indices, weights) = (call.views("indices_list", &indices)?, call.views("per_sample_weights", &weights)?);
    let combined = if let Some(closed) = &closed {
        let closed = call.view("include_last_offsets", closed)?;
        validate::dtype("include_last_offsets", &closed, &[DType::Bool])?;
        let closed: Vec<_> =
            call.context.to_vec::<u8>(closed.reinterpret(DType::U8)?)?.iter().map(|&flag| flag != 0).collect();
        layout::combine_by_offsets(
            &call.context,
            &indices,
            &call.views("offsets_list", &bags)?,
            &weights,
            &closed,
            batch,
        )?
    } else {
        layout::combine_by_lengths(&call.context, &indices, &call.views("lengths_list", &bags)?, &weights, batch)?
    };
    Ok((combined.indices, combined.bags, combined.weights))
}

operators! {
    fbgemm "(Tensor[] indices_list, Tensor[] offsets_list, Tensor[] per_sample_weights, Tensor include_last_offsets) \
        -> (Tensor, Tensor, Tensor)"
    fn tbe_input_combine(indices: Tensors, offsets: Tensors, weights: Tensors, closed: TorchTensor) -> Result<Batch> {
        combine([indices, offsets, weights], Some(closed), None)
    }

    fbgemm "(Tensor[] indices_list, Tensor[] offsets_list, Tensor[] per_sample_weights, Tensor include_last_offsets, \
        int batch_size) -> (Tensor, Tensor, Tensor)"
    fn padding_fused_tbe_input_combine(
        indices: Tensors, offsets: Tensors, weights: Tensors, closed: TorchTensor, batch: i64,
    ) -> Result<Batch> {
        combine([indices, offsets, weights], Some(closed), Some(batch))
    }

    fbgemm "(Tensor[] indices_list, Tensor[] lengths_list, Tensor[] per_sample_weights) -> (Tensor, Tensor, Tensor)"
    fn tbe_input_combine_with_length(indices: Tensors, lengths: Tensors, weights: Tensors) -> Result<Batch> {
        combine([indices, lengths, weights], None, None)
    }

    fbgemm "(Tensor[] indices_list, Tensor[] lengths_list, Tensor[] per_sample_weights, int batch_size) \
        -> (Tensor, Tensor, Tensor)"
    fn padding_fused_tbe_input_combine_with_length(indices: Tensors, lengths: Tensors, weights: Tensors, batch: i64) -> Result<Batch> {
        combine([indices, lengths, weights], None, Some(batch))
    }
}
