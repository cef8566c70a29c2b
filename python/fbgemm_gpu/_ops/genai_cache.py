"""The fake kernels of the key-value cache's dequantizers."""

import torch
from torch import Tensor

from .register import register_fake


def _plain(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    keys = rows.new_empty(*rows.shape[:3], width, dtype=torch.bfloat16)
    return keys, torch.empty_like(keys)


@register_fake("dequantize_int4_cache")
def _from_int4(
    keys: Tensor, values: Tensor, lengths: Tensor, groups: int | None = 1, apart: object = None, *rest: object
) -> tuple[Tensor, Tensor]:
    return _plain(keys, 2 * (keys.shape[3] - (4 * (groups or 1) if apart is None else 0)))


@register_fake("dequantize_fp8_cache")
def _from_fp8(
    keys: Tensor, values: Tensor, lengths: Tensor, apart: object = None, *rest: object
) -> tuple[Tensor, Tensor]:
    return _plain(keys, keys.shape[3] - (4 if apart is None else 0))
