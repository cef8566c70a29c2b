"""The shape functions of decode attention."""

import torch
from torch import Tensor

from .register import shapes


@shapes("mqa_attn")
def _output(queries: Tensor, *rest: object, **paging: object) -> Tensor:
    return queries.new_empty(queries.shape)


@shapes("gqa_attn_splitk")
def _splits(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    splits: int,
    *rest: object,
    **paging: object,
) -> tuple[Tensor, Tensor, Tensor]:
    sequences, heads, width = queries.shape[0], queries.shape[-2], queries.shape[-1]
    sums = queries.new_empty(sequences, splits, heads, width, dtype=torch.float32)
    return _output(queries), sums, sums.new_empty(sequences, 2, splits, heads)
