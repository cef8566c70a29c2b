"""Bags of one length, as indices and offsets."""

from collections.abc import Callable

import torch
from torch import Tensor

from .common import to_device

__all__ = ["b_indices", "get_offsets_from_dense", "get_table_batched_offsets_from_dense"]


def get_table_batched_offsets_from_dense(
    merged_indices: Tensor, L: int | None = None, total_B: int | None = None, use_cpu: bool = False
) -> tuple[Tensor, Tensor]:
    """The indices and offsets of `[features, samples, length]` indices, or of `total_B` bags of length `L`."""
    if L is None and total_B is None:
        features, samples, L = merged_indices.shape
        total_B = features * samples
    if L is None or total_B is None:
        raise ValueError(f"`L` and `total_B` must be given together, but are {L} and {total_B}")
    return to_device(merged_indices.reshape(-1), use_cpu), to_device(torch.arange(total_B + 1) * L, use_cpu)


def get_offsets_from_dense(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and offsets of `[samples, length]` indices for a `torch.nn.EmbeddingBag`: without the last offset."""
    samples, length = indices.shape
    return indices.reshape(-1), torch.arange(samples) * length


def b_indices(
    b: Callable[..., Tensor],
    x: Tensor,
    per_sample_weights: Tensor | None = None,
    use_cpu: bool = False,
    do_pooling: bool = True,
) -> Tensor:
    """Look up `[samples, length]` indices in a `torch.nn.EmbeddingBag` or, without pooling, a `torch.nn.Embedding`."""
    indices, offsets = get_table_batched_offsets_from_dense(x[None], use_cpu=use_cpu)
    return b(indices, offsets[:-1], per_sample_weights=per_sample_weights) if do_pooling else b(indices)
