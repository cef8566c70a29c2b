//! Bucketizing. `max_B` only sizes FBGEMM's launches.

use super::bags;
use fbgemm::sparse::{self, Bucketing};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_torch_macros::operator;

#[operator(fbgemm, device = indices)]
fn bucketize_sparse_features(
    context: &Context,
    lengths: View,
    indices: View,
    bucketize_pos: bool,
    #[symbolic] my_size: usize,
    #[default(None)] weights: Option<View>,
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
    let mut bucketing = Bucketing::cyclic(my_size);
    bucketing.positions = bucketize_pos;
    let split = sparse::bucketize(context, bags(lengths, indices, weights), &bucketing)?;
    Ok((split.bags.lengths, split.bags.values, split.bags.weights, split.positions))
}

#[operator(fbgemm, device = indices)]
fn block_bucketize_sparse_features_inference(
    context: &Context,
    lengths: View,
    indices: View,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: View,
    #[symbolic] my_size: usize,
    #[default(None)] weights: Option<View>,
    #[default(None)] batch_size_per_feature: Option<View>,
    #[symbolic]
    #[default(-1)]
    _max_B: i64,
    #[default(None)] block_bucketize_pos: Option<Vec<View>>,
    #[default(false)] return_bucket_mapping: bool,
    #[default(false)] keep_orig_idx: bool,
    #[default(None)] total_num_blocks: Option<View>,
    #[default(None)] keep_orig_idx_per_feature: Option<View>,
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
    let mut bucketing = Bucketing::cyclic(my_size);
    bucketing.block_sizes = Some(block_sizes);
    bucketing.blocks = total_num_blocks;
    bucketing.batch_sizes = batch_size_per_feature;
    bucketing.borders = block_bucketize_pos.as_deref().filter(|borders| !borders.is_empty());
    bucketing.keep_ids = keep_orig_idx;
    bucketing.keep_ids_of = keep_orig_idx_per_feature;
    bucketing.positions = bucketize_pos;
    bucketing.permutation = sequence;
    bucketing.mapping = return_bucket_mapping;
    let split = sparse::bucketize(context, bags(lengths, indices, weights), &bucketing)?;
    Ok((split.bags.lengths, split.bags.values, split.bags.weights, split.positions, split.permutation, split.mapping))
}

#[operator(fbgemm, device = indices)]
fn block_bucketize_sparse_features(
    context: &Context,
    lengths: View,
    indices: View,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: View,
    #[symbolic] my_size: usize,
    #[default(None)] weights: Option<View>,
    #[default(None)] batch_size_per_feature: Option<View>,
    #[symbolic]
    #[default(-1)]
    max_B: i64,
    #[default(None)] block_bucketize_pos: Option<Vec<View>>,
    #[default(false)] keep_orig_idx: bool,
    #[default(None)] total_num_blocks: Option<View>,
    #[default(None)] keep_orig_idx_per_feature: Option<View>,
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
    let return_bucket_mapping = false;
    let (lengths, indices, weights, positions, permutation, _) = block_bucketize_sparse_features_inference(
        context,
        lengths,
        indices,
        bucketize_pos,
        sequence,
        block_sizes,
        my_size,
        weights,
        batch_size_per_feature,
        max_B,
        block_bucketize_pos,
        return_bucket_mapping,
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )?;
    Ok((lengths, indices, weights, positions, permutation))
}

#[operator(fbgemm, device = indices)]
fn block_bucketize_sparse_features_2d_weights(
    context: &Context,
    lengths: View,
    indices: View,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: View,
    #[symbolic] my_size: usize,
    weights: View,
    #[symbolic]
    #[default(1)]
    weights_dim: usize,
    #[default(None)] batch_size_per_feature: Option<View>,
    #[symbolic]
    #[default(-1)]
    max_B: i64,
    #[default(None)] block_bucketize_pos: Option<Vec<View>>,
    #[default(false)] keep_orig_idx: bool,
    #[default(None)] total_num_blocks: Option<View>,
    #[default(None)] keep_orig_idx_per_feature: Option<View>,
) -> Result<(Tensor, Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
    validate::len("weights", &weights, indices.len().saturating_mul(weights_dim))?;
    let weights = Dense::new(context, weights)?;
    let weights = weights.view().reshape(&[indices.len(), weights_dim])?;
    let (lengths, indices, weights, positions, permutation) = block_bucketize_sparse_features(
        context,
        lengths,
        indices,
        bucketize_pos,
        sequence,
        block_sizes,
        my_size,
        Some(weights),
        batch_size_per_feature,
        max_B,
        block_bucketize_pos,
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )?;
    let weights = weights.ok_or_else(|| Error::invalid("weights", "a tensor", "None"))?;
    Ok((lengths, indices, weights, positions, permutation))
}

#[operator(fbgemm, fake = like(bucket_mapping))]
fn populate_bucketized_permute(
    context: &Context,
    lengths: View,
    bucketized_lengths: View,
    bucket_mapping: View,
) -> Result<Tensor> {
    sparse::bucket_permutation(context, lengths, bucketized_lengths, bucket_mapping)
}
