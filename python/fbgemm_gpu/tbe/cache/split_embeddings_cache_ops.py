"""Helpers on the operators of row caches."""

import torch
from torch import Tensor

__all__ = ["get_unique_indices_v2"]


def get_unique_indices_v2(
    linear_indices: Tensor, max_indices: int, compute_count: bool = False, compute_inverse_indices: bool = False
) -> tuple[Tensor, ...]:
    """The results of `get_unique_indices_with_inverse`, without those that were not asked for."""
    unique, length, counts, inverse = torch.ops.fbgemm.get_unique_indices_with_inverse(
        linear_indices, max_indices, compute_count, compute_inverse_indices
    )
    return unique, length, *([counts] if compute_count else []), *([inverse] if compute_inverse_indices else [])
