"""The fake kernels of the operators that merge requests or make them up."""

import math
from typing import Any

import torch
from torch import Tensor

from .register import register_fake


@register_fake("reorder_batched_ad_lengths")
def _lengths(lengths: Tensor, starts: Tensor, ads: int, broadcast: bool = False, padded_ads: int = 0) -> Tensor:
    features = lengths.numel() // torch.sym_max(starts.numel() - 1 if broadcast else ads, 1)
    return lengths.new_empty(features * torch.sym_max(ads, padded_ads))


def _values(parts: list[Tensor], broadcast: bool, total: Any) -> Tensor:
    # A symbolic total comes from a size or from data, so it is not the -1 that stands for an unknown one.
    if isinstance(total, int) and total < 0:
        total = torch.library.get_ctx().new_dynamic_size() if broadcast else sum(part.shape[0] for part in parts)
    return parts[0].new_empty(total, *parts[0].shape[1:])


@register_fake("reorder_batched_ad_indices")
def _reorder(
    offsets: Tensor, values: Tensor, new: Tensor, starts: Tensor, ads: int, broadcast: bool = False, total: int = -1
) -> Tensor:
    return _values([values], broadcast, total if broadcast else -1)


@register_fake("cat_reorder_batched_ad_indices")
def _join_and_reorder(
    offsets: Tensor, parts: list[Tensor], new: Tensor, starts: Tensor, ads: int, broadcast: bool, total: int, *rest: Any
) -> Tensor:
    return _values(parts, broadcast, total)


@register_fake("bottom_k_per_row")
def _first_of_rows(rows: Tensor, offsets: Tensor, distinct: bool) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size()
    return rows.new_empty((rows.shape[0], math.prod(rows.shape[1:-1]), count) if offsets.numel() == 2 else (count,))


@register_fake("zipf_cuda")
def _zipf(exponent: float, count: int, seed: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="cuda" if torch.cuda.is_available() else "cpu")
