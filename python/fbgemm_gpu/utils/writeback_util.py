"""Keeps only the first gradient of each row, so that SGD can assign values to rows that a batch has several times.

Each `grad` is the tuple that a backward hook gets. Batch sizes must be equal. Finding the rows waits for a GPU.
"""

import torch
from torch import Tensor

__all__ = [
    "compute_writeback_indices",
    "compute_writeback_indices_dispatch",
    "compute_writeback_indices_first_feature_only",
    "compute_writeback_indices_nobag",
    "writeback_apply_mask",
    "writeback_gradient",
    "writeback_update_gradient",
    "writeback_update_gradient_first_feature_only",
    "writeback_update_gradient_nobag",
]


def _first_positions(keys: Tensor) -> Tensor:
    """Where each distinct key comes first, in the order of the keys."""
    ordered, positions = keys.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return positions[is_first]


def _bags(positions: Tensor, offsets: Tensor) -> Tensor:
    return torch.searchsorted(offsets[1:-1].long(), positions, right=True)


def _batch_size(offsets: Tensor, feature_table_map: list[int]) -> int:
    bags = len(offsets) - 1
    if not feature_table_map or bags % len(feature_table_map):
        raise ValueError(f"`offsets` must have as many bags for each of {len(feature_table_map)} features, not {bags}")
    return bags // len(feature_table_map)


def compute_writeback_indices_nobag(indices: Tensor, offsets: Tensor, feature_table_map: list[int]) -> Tensor:
    """The position in `indices` of the first lookup of each row of each table."""
    positions = torch.arange(len(indices), device=indices.device)
    if not len(indices):
        return positions
    features = _bags(positions, offsets) // _batch_size(offsets, feature_table_map)
    tables = torch.tensor(feature_table_map, device=indices.device)[features]
    # Ranks fit one key with the table, which ids of 64 bits would not.
    _, ranks = indices.unique(return_inverse=True)
    return _first_positions(tables * len(indices) + ranks)


def compute_writeback_indices(indices: Tensor, offsets: Tensor, feature_table_map: list[int]) -> Tensor:
    """The bag of the first lookup of each row of each table."""
    return _bags(compute_writeback_indices_nobag(indices, offsets, feature_table_map), offsets)


def compute_writeback_indices_first_feature_only(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """The position in `indices` of the first feature's first lookup of each row."""
    end = int(offsets[_batch_size(offsets, feature_table_map)])
    return _first_positions(indices[:end])


def compute_writeback_indices_dispatch(
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
) -> Tensor:
    """The result of whichever of the three functions the flags name."""
    if writeback_first_feature_only:
        return compute_writeback_indices_first_feature_only(indices, offsets, feature_table_map)
    compute = compute_writeback_indices_nobag if nobag else compute_writeback_indices
    return compute(indices, offsets, feature_table_map)


def writeback_apply_mask(grad: tuple[Tensor], keep_indices: Tensor) -> Tensor:
    """The gradient, with zeros outside these rows. No rows stand for an empty batch, whose gradient stays."""
    gradient = grad[0]
    if not keep_indices.numel():
        return gradient
    return torch.zeros_like(gradient).index_put_((keep_indices,), gradient[keep_indices])


def writeback_gradient(
    grad: tuple[Tensor],
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
    precomputed_indices: Tensor | None = None,
) -> tuple[Tensor]:
    """What a backward hook returns. `precomputed_indices` are those of `compute_writeback_indices_dispatch`."""
    kept = precomputed_indices
    if kept is None:
        flags = (writeback_first_feature_only, nobag)
        kept = compute_writeback_indices_dispatch(indices, offsets, feature_table_map, *flags)
    return (writeback_apply_mask(grad, kept),)


def writeback_update_gradient(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    original_index: Tensor | None = None,
) -> Tensor:
    """`writeback_gradient` for a gradient with a row for each bag."""
    return writeback_gradient(grad, indices, offsets, feature_table_map, precomputed_indices=original_index)[0]


def writeback_update_gradient_first_feature_only(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    """`writeback_gradient` where only the first feature writes."""
    return writeback_gradient(grad, indices, offsets, feature_table_map, True, precomputed_indices=first_indices)[0]


def writeback_update_gradient_nobag(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    """`writeback_gradient` for a gradient with a row for each index."""
    return writeback_gradient(grad, indices, offsets, feature_table_map, False, True, first_indices)[0]
