"""The fake kernels of the operators that bucketize."""

from typing import Any

from torch import Tensor

from .register import register_fake

Split = tuple[Tensor | None, ...]


@register_fake("bucketize_sparse_features")
def _cyclic(lengths: Tensor, ids: Tensor, positions: bool, buckets: int, weights: Tensor | None = None) -> Split:
    return (
        lengths.new_empty(lengths.numel() * buckets),
        ids.new_empty(ids.shape),
        None if weights is None else weights.new_empty(weights.shape),
        ids.new_empty(ids.shape) if positions else None,
    )


@register_fake("block_bucketize_sparse_features")
def _in_blocks(
    lengths: Tensor, ids: Tensor, positions: bool, permutation: bool, block_sizes: Tensor, buckets: int, *rest: Any
) -> Split:
    return *_cyclic(lengths, ids, positions, buckets, *rest[:1]), ids.new_empty(ids.numel()) if permutation else None


@register_fake("block_bucketize_sparse_features_2d_weights")
def _with_rows_of_weights(*arguments: Any) -> Split:
    ids = arguments[1]
    weights = arguments[6]
    width = (*arguments, 1)[7]
    return _in_blocks(*arguments[:6], weights.new_empty(ids.numel(), width))


@register_fake("block_bucketize_sparse_features_inference")
def _with_mapping(*arguments: Any) -> Split:
    ids = arguments[1]
    mapping = len(arguments) > 10 and arguments[10]
    return *_in_blocks(*arguments), ids.new_empty(ids.numel()) if mapping else None
