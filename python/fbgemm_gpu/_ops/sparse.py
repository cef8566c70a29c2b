"""The fake kernels and gradients of the operators of fbgemm-sparse."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import sparse_bucketize, sparse_lookups, sparse_requests, sparse_select  # noqa: F401
from .common import store
from .register import register_autograd, register_decomposition, register_fake

Permuted = tuple[Tensor, Tensor, Tensor | None]


def _size(known: int | None) -> Any:
    return torch.library.get_ctx().new_dynamic_size() if known is None else known


@register_fake("lengths_range")
def _lengths_range(lengths: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return lengths.new_empty(_size(None if shape is None else math.prod(shape)))


@register_decomposition("lengths_range_out")
def lengths_range_out(output: Tensor, lengths: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return store("lengths_range_out", output, torch.ops.fbgemm.lengths_range(lengths, shape))


def _permuted(lengths: Tensor, values: Tensor, weights: Tensor | None, total: int | None) -> Permuted:
    rows = _size(total)
    new_weights = None if weights is None else weights.new_empty(rows, *weights.shape[1:])
    return lengths, values.new_empty(rows, *values.shape[1:]), new_weights


@register_fake("permute_1D_sparse_data")
def _permute_1d(
    order: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, total: int | None = None
) -> Permuted:
    return _permuted(lengths.new_empty(order.numel()), values, weights, total)


@register_fake("permute_2D_sparse_data", "permute_sparse_data", "permute_sparse_features")
def _permute_2d(
    order: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, total: int | None = None
) -> Permuted:
    return _permuted(lengths.new_empty(order.numel(), lengths.shape[1]), values, weights, total)


@register_decomposition("permute_2D_sparse_preallocated_out")
def _permute_2d_into(
    order: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
    lengths_out: Tensor | None = None,
    values_out: Tensor | None = None,
    weights_out: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    total = total if values_out is None else values_out.shape[0]
    results = torch.ops.fbgemm.permute_2D_sparse_data(order, lengths, values, weights, total)
    pairs = zip(results, (lengths_out, values_out, weights_out), strict=True)
    return tuple(result if result is None or buffer is None else buffer.copy_(result) for result, buffer in pairs)


@register_fake("permute_2D_sparse_data_input1D")
def _permute_runs(
    order: Tensor, lengths: Tensor, values: Tensor, run: int, weights: Tensor | None = None, total: int | None = None
) -> Permuted:
    return _permuted(lengths.new_empty(order.numel() * run), values, weights, total)


def _save_permutation(ctx: Any, inputs: tuple[Any, ...], output: Permuted) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.rows = {at: inputs[at].shape[0] for at in (2, 3) if inputs[at] is not None}


@register_autograd("permute_2D_sparse_data", setup_context=_save_permutation)
def _permute_gradient(ctx: Any, _: Tensor, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = [
        torch.ops.fbgemm_rs.permute_2D_backward(grad, *ctx.saved_tensors, ctx.rows[at]) if at in ctx.needed else None
        for at, grad in enumerate(of_results, 2)
    ]
    return None, None, *grads
