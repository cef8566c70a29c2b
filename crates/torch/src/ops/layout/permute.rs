//! Rearranging the columns of one matrix.

use crate::arguments::TensorArg;
use fbgemm::layout::{self, Permutation};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_torch_macros::operator;

/// The gradient follows `permute_list` backwards, so nothing needs its inverse.
#[operator(
    fbgemm,
    also = [permute_pooled_embs_split, permute_pooled_embs_auto_grad, permute_pooled_embs_auto_grad_split],
    fake = like(pooled_embs),
)]
fn permute_pooled_embs(
    context: &Context,
    pooled_embs: View,
    offset_dim_list: View,
    permute_list: View,
    inv_offset_dim_list: View,
    _inv_permute_list: TensorArg,
) -> Result<Tensor> {
    let permutation = Permutation::new(offset_dim_list, permute_list, inv_offset_dim_list);
    layout::permute_features(context, pooled_embs, &permutation)
}

#[operator(
    fbgemm,
    also = [
        permute_duplicate_pooled_embs_split,
        permute_duplicate_pooled_embs_auto_grad,
        permute_duplicate_pooled_embs_auto_grad_split,
    ],
    fake = empty(pooled_embs, [pooled_embs.shape[0], dynamic()]),
)]
fn permute_duplicate_pooled_embs(
    context: &Context,
    pooled_embs: View,
    offset_dim_list: View,
    permute_list: View,
    inv_offset_dim_list: View,
    _inv_permute_list: TensorArg,
) -> Result<Tensor> {
    let permutation = Permutation::new(offset_dim_list, permute_list, inv_offset_dim_list);
    layout::select_features(context, pooled_embs, &permutation)
}

#[operator(fbgemm_rs, fake = empty(gradient, [gradient.shape[0], width]))]
fn permute_pooled_embs_backward(
    context: &Context,
    gradient: View,
    offset_dim_list: View,
    permute_list: View,
    inv_offset_dim_list: View,
    #[symbolic] width: usize,
) -> Result<Tensor> {
    let permutation = Permutation::new(offset_dim_list, permute_list, inv_offset_dim_list);
    layout::permute_features_backward(context, gradient, &permutation, width)
}

#[operator(fbgemm, fake = empty(grad_output, [grad_output.numel()]))]
fn recat_embedding_grad_output(
    context: &Context,
    grad_output: View,
    num_features_per_rank: Vec<usize>,
) -> Result<Tensor> {
    let [rows, features, dim] = validate::axes("grad_output", &grad_output)?;
    let total = num_features_per_rank.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
    if total != Some(features) {
        let found = format_args!("{num_features_per_rank:?}");
        return Err(Error::invalid("num_features_per_rank", format_args!("of sum {features}"), found));
    }
    let gradient = Dense::new(context, grad_output)?;
    let dim_sums: Vec<_> = num_features_per_rank.iter().map(|count| count * dim).collect();
    layout::split_columns(context, gradient.view().reshape(&[rows, features * dim])?, &dim_sums)
}

#[operator(fbgemm, fake = empty(grad_output, [grad_output.numel()]))]
fn recat_embedding_grad_output_mixed_D(
    context: &Context,
    grad_output: View,
    dim_sum_per_rank: Vec<usize>,
) -> Result<Tensor> {
    layout::split_columns(context, grad_output, &dim_sum_per_rank)
}

#[operator(fbgemm, fake = empty(grad_output, [grad_output.numel()]))]
fn recat_embedding_grad_output_mixed_D_batch(
    context: &Context,
    grad_output: View,
    dim_sum_per_rank: View,
    cumsum_dim_sum_per_rank: View,
) -> Result<Tensor> {
    layout::internal::split_columns_at(context, grad_output, dim_sum_per_rank, cumsum_dim_sum_per_rank)
}
