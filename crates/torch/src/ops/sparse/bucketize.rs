//! Bucketizing. `max_B` only sizes FBGEMM's launches.

use super::with;
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::{self, Bags, Bucketing, Bucketized};
use fbgemm::{Error, Result, Tensor};
use fbgemm_core::internal::validate::{self, Dense};

type Maybe = Option<Tensor>;

/// What all the operators take, in the order of their schemas.
#[derive(Default)]
struct Options {
    positions: bool,
    permutation: bool,
    block_sizes: Option<TorchTensor>,
    buckets: i64,
    weights: Option<TorchTensor>,
    weights_dim: Option<i64>,
    batch_sizes: Option<TorchTensor>,
    borders: Option<Vec<TorchTensor>>,
    mapping: bool,
    keep_ids: bool,
    blocks: Option<TorchTensor>,
    keep_ids_of: Option<TorchTensor>,
}

fn bucketize(lengths: TorchTensor, ids: TorchTensor, options: Options) -> Result<Bucketized> {
    let call = Call::on("indices", &ids)?;
    let bags = Bags::new(call.view("lengths", &lengths)?, call.view("indices", &ids)?);
    let borders = options.borders.as_ref().map(|borders| call.views("block_bucketize_pos", borders)).transpose()?;
    let mut how = Bucketing::cyclic(
        usize::try_from(options.buckets).map_err(|_| Error::invalid("my_size", "at least 1", options.buckets))?,
    );
    how.block_sizes = call.optional("block_sizes", &options.block_sizes)?;
    how.blocks = call.optional("total_num_blocks", &options.blocks)?;
    how.batch_sizes = call.optional("batch_size_per_feature", &options.batch_sizes)?;
    how.keep_ids_of = call.optional("keep_orig_idx_per_feature", &options.keep_ids_of)?;
    (how.borders, how.keep_ids) = (borders.as_deref(), options.keep_ids);
    (how.positions, how.permutation, how.mapping) = (options.positions, options.permutation, options.mapping);
    let Some(width) = options.weights_dim else {
        let bags = call.optional("weights", &options.weights)?.into_iter().fold(bags, Bags::with_weights);
        return sparse::bucketize(&call.context, bags, &how);
    };
    let weights =
        call.optional("weights", &options.weights)?.ok_or_else(|| Error::invalid("weights", "a tensor", "None"))?;
    let shape = [bags.values.len(), size("weights_dim", width)?];
    validate::len("weights", &weights, shape[0].saturating_mul(shape[1]))?;
    let weights = Dense::new(&call.context, weights)?;
    sparse::bucketize(&call.context, bags.with_weights(weights.view().reshape(&shape)?), &how)
}

operators! {
    fbgemm "(Tensor lengths, Tensor indices, bool bucketize_pos, SymInt my_size, Tensor? weights=None) \
        -> (Tensor, Tensor, Tensor?, Tensor?)"
    fn bucketize_sparse_features(
        lengths: TorchTensor, ids: TorchTensor, positions: bool, buckets: i64, weights: Option<TorchTensor>,
    ) -> Result<(Tensor, Tensor, Maybe, Maybe)> {
        let split = bucketize(lengths, ids, Options { positions, buckets, weights, ..Options::default() })?;
        Ok((split.bags.lengths, split.bags.values, split.bags.weights, split.positions))
    }

    fbgemm "(Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size, \
        Tensor? weights=None, Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, \
        bool keep_orig_idx=False, Tensor? total_num_blocks=None, Tensor? keep_orig_idx_per_feature=None) \
        -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
    fn block_bucketize_sparse_features(
        lengths: TorchTensor, ids: TorchTensor, positions: bool, permutation: bool, block_sizes: TorchTensor, buckets: i64,
        weights: Option<TorchTensor>, batch_sizes: Option<TorchTensor>, _max_batch: i64, borders: Option<Vec<TorchTensor>>,
        keep_ids: bool, blocks: Option<TorchTensor>, keep_ids_of: Option<TorchTensor>,
    ) -> Result<(Tensor, Tensor, Maybe, Maybe, Maybe)> {
        let split = bucketize(lengths, ids, Options {
            positions, permutation, block_sizes: Some(block_sizes), buckets, weights, weights_dim: None, batch_sizes,
            borders, mapping: false, keep_ids, blocks, keep_ids_of,
        })?;
        Ok((split.bags.lengths, split.bags.values, split.bags.weights, split.positions, split.permutation))
    }

    fbgemm "(Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size, \
        Tensor weights, SymInt weights_dim=1, Tensor? batch_size_per_feature=None, SymInt max_B=-1, \
        Tensor[]? block_bucketize_pos=None, bool keep_orig_idx=False, Tensor? total_num_blocks=None, \
        Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
    fn block_bucketize_sparse_features_2d_weights(
        lengths: TorchTensor, ids: TorchTensor, positions: bool, permutation: bool, block_sizes: TorchTensor, buckets: i64,
        weights: TorchTensor, width: i64, batch_sizes: Option<TorchTensor>, _max_batch: i64,
        borders: Option<Vec<TorchTensor>>, keep_ids: bool, blocks: Option<TorchTensor>, keep_ids_of: Option<TorchTensor>,
    ) -> Result<(Tensor, Tensor, Tensor, Maybe, Maybe)> {
        let split = bucketize(lengths, ids, Options {
            positions, permutation, block_sizes: Some(block_sizes), buckets, weights: Some(weights),
            weights_dim: Some(width), batch_sizes, borders, mapping: false, keep_ids, blocks, keep_ids_of,
        })?;
        let weights = split.bags.weights.ok_or_else(|| Error::invalid("weights", "a tensor", "None"))?;
        Ok((split.bags.lengths, split.bags.values, weights, split.positions, split.permutation))
    }

    fbgemm "(Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size, \
        Tensor? weights=None, Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, \
        bool return_bucket_mapping=False, bool keep_orig_idx=False, Tensor? total_num_blocks=None, \
        Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
    fn block_bucketize_sparse_features_inference(
        lengths: TorchTensor, ids: TorchTensor, positions: bool, permutation: bool, block_sizes: TorchTensor, buckets: i64,
        weights: Option<TorchTensor>, batch_sizes: Option<TorchTensor>, _max_batch: i64, borders: Option<Vec<TorchTensor>>,
        mapping: bool, keep_ids: bool, blocks: Option<TorchTensor>, keep_ids_of: Option<TorchTensor>,
    ) -> Result<(Tensor, Tensor, Maybe, Maybe, Maybe, Maybe)> {
        let split = bucketize(lengths, ids, Options {
            positions, permutation, block_sizes: Some(block_sizes), buckets, weights, weights_dim: None, batch_sizes,
            borders, mapping, keep_ids, blocks, keep_ids_of,
        })?;
        Ok((split.bags.lengths, split.bags.values, split.bags.weights, split.positions, split.permutation, split.mapping))
    }

    fbgemm "(Tensor lengths, Tensor bucketized_lengths, Tensor bucket_mapping) -> Tensor"
    fn populate_bucketized_permute(lengths: TorchTensor, split: TorchTensor, mapping: TorchTensor) -> Result<Tensor> {
        let arguments = [("lengths", &lengths), ("bucketized_lengths", &split), ("bucket_mapping", &mapping)];
        with(arguments, |context, [lengths, split, mapping]| sparse::bucket_permutation(context, lengths, split, mapping))
    }
}
