//! Permutations of bags and features.

use super::bags;
use crate::arguments::TensorArgMut;
use crate::tensor::TorchTensor;
use fbgemm::{Context, Error, Result, Tensor, View, sparse};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_torch_macros::operator;

/// The lengths, the values and the weights.
type Permuted = (Tensor, Tensor, Option<Tensor>);

/// Permutes the rows of `lengths`.
#[operator(fbgemm, also = [permute_sparse_data], device = values)]
fn permute_2D_sparse_data(
    context: &Context,
    permute: View,
    lengths: View,
    values: View,
    #[default(None)] weights: Option<View>,
    #[symbolic]
    #[default(None)]
    permuted_lengths_sum: Option<usize>,
) -> Result<Permuted> {
    let [_, batch_size] = validate::axes("lengths", &lengths)?;
    let lengths = Dense::new(context, lengths)?;
    let bags = bags(lengths.view(), values, weights);
    let permuted = sparse::permute(context, bags, permute, batch_size, permuted_lengths_sum)?;
    Ok((permuted.lengths, permuted.values, permuted.weights))
}

/// Leaves each result in its buffer, if it has one. The values' buffer gives their count, and may have room to spare.
#[operator(fbgemm, device = values)]
fn permute_2D_sparse_preallocated_out(
    context: &Context,
    permute: View,
    lengths: View,
    values: View,
    #[default(None)] weights: Option<View>,
    #[symbolic]
    #[default(None)]
    permuted_lengths_sum: Option<usize>,
    #[default(None)] permuted_lengths_out: Option<TensorArgMut>,
    #[default(None)] permuted_indices_out: Option<TensorArgMut>,
    #[default(None)] permuted_weights_out: Option<TensorArgMut>,
) -> Result<(TorchTensor, TorchTensor, Option<TorchTensor>)> {
    let room = permuted_indices_out.as_ref().map(|out| out.tensor.geometry("permuted_indices_out")).transpose()?;
    let total = room.and_then(|room| room.shape.first().map(|&rows| rows as usize)).or(permuted_lengths_sum);
    let (lengths, values, weights) = permute_2D_sparse_data(context, permute, lengths, values, weights, total)?;
    let weights = weights.map(|weights| Delivery::new("permuted_weights_out", permuted_weights_out, weights));
    let weights = weights.transpose()?;
    let lengths = Delivery::new("permuted_lengths_out", permuted_lengths_out, lengths)?;
    let values = Delivery::new("permuted_indices_out", permuted_indices_out, values)?;
    Ok((lengths.finish()?, values.finish()?, weights.map(Delivery::finish).transpose()?))
}

/// A result, with a buffer that fits it if the caller has given one.
struct Delivery {
    name: &'static str,
    buffer: Option<TorchTensor>,
    result: Tensor,
}

impl Delivery {
    fn new(name: &'static str, buffer: Option<TensorArgMut>, result: Tensor) -> Result<Self> {
        let buffer = buffer.map(|buffer| buffer.tensor.try_clone()).transpose()?;
        if let Some(buffer) = &buffer {
            // SAFETY: only the description is used.
            let view = unsafe { buffer.view(name)? };
            if view.device() != result.device() {
                return Err(Error::invalid(
                    name,
                    format_args!("on {}", result.device()),
                    format_args!("on {}", view.device()),
                ));
            }
            validate::dtype(name, &view, &[result.dtype()])?;
            validate::shape(name, &view, result.shape())?;
        }
        Ok(Self { name, buffer, result })
    }

    fn finish(self) -> Result<TorchTensor> {
        let Some(buffer) = self.buffer else { return Ok(self.result.into()) };
        buffer.assign(self.name, &self.result.into())?;
        Ok(buffer)
    }
}

/// Permutes groups of `stride` lengths, in one flat list.
#[operator(fbgemm, device = values)]
fn permute_2D_sparse_data_input1D(
    context: &Context,
    permute: View,
    lengths: View,
    values: View,
    #[symbolic] stride: usize,
    #[default(None)] weights: Option<View>,
    #[symbolic]
    #[default(None)]
    permuted_lengths_sum: Option<usize>,
) -> Result<Permuted> {
    let count = lengths.len();
    let lengths = Dense::new(context, lengths)?;
    let bags = bags(lengths.view().reshape(&[count])?, values, weights);
    let permuted = sparse::permute(context, bags, permute, stride, permuted_lengths_sum)?;
    Ok((permuted.lengths, permuted.values, permuted.weights))
}

#[operator(fbgemm, device = values)]
fn permute_1D_sparse_data(
    context: &Context,
    permute: View,
    lengths: View,
    values: View,
    #[default(None)] weights: Option<View>,
    #[symbolic]
    #[default(None)]
    permuted_lengths_sum: Option<usize>,
) -> Result<Permuted> {
    permute_2D_sparse_data_input1D(context, permute, lengths, values, 1, weights, permuted_lengths_sum)
}

#[operator(fbgemm, device = indices)]
fn permute_sparse_features(
    context: &Context,
    permute: View,
    lengths: View,
    indices: View,
    #[default(None)] weights: Option<View>,
) -> Result<Permuted> {
    permute_2D_sparse_data(context, permute, lengths, indices, weights, None)
}

#[operator(fbgemm, device = embeddings, fake = (
    empty(lengths, [permute.numel(), lengths.shape[1]]),
    empty(embeddings, [dynamic(), *embeddings.shape[1..]]),
))]
fn permute_sequence_embeddings(
    context: &Context,
    permute: View,
    lengths: View,
    embeddings: View,
) -> Result<(Tensor, Tensor)> {
    let (lengths, embeddings, _) = permute_2D_sparse_data(context, permute, lengths, embeddings, None, None)?;
    Ok((lengths, embeddings))
}

#[operator(fbgemm_rs, fake = empty(gradient, [rows, *gradient.shape[1..]]))]
fn permute_2D_backward(
    context: &Context,
    gradient: View,
    permute: View,
    lengths: View,
    #[symbolic] rows: usize,
) -> Result<Tensor> {
    let [_, batch_size] = validate::axes("lengths", &lengths)?;
    sparse::permute_backward(context, gradient, lengths, permute, batch_size, rows)
}

#[operator(fbgemm, fake = like(permute))]
fn invert_permute(context: &Context, permute: View) -> Result<Tensor> {
    sparse::invert_permutation(context, permute)
}

#[operator(fbgemm, fake = empty(permute, [output_size]))]
fn expand_into_jagged_permute(
    context: &Context,
    permute: View,
    input_offset: View,
    output_offset: View,
    #[symbolic] output_size: usize,
) -> Result<Tensor> {
    sparse::expand_permutation(context, permute, input_offset, output_offset, output_size)
}
