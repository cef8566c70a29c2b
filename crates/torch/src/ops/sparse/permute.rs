//! Permutations of bags and features.

use super::bags;
use fbgemm::{Context, Result, Tensor, View, sparse};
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
    empty(lengths, [permute.shape[0], lengths.shape[1]]),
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
