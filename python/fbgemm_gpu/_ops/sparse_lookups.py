"""The fake kernels and gradients of unary embeddings, grouped linear layers, and lookups sorted by row."""

import math
from typing import Any

import torch
from torch import Tensor

from .register import register_autograd, register_fake


def _save_lookups(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])
    ctx.shape = inputs[0].shape


@register_autograd("batched_unary_embeddings", setup_context=_save_lookups)
def _unary_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = torch.ops.fbgemm_rs.batched_unary_embeddings_backward(grad, *ctx.saved_tensors, math.prod(ctx.shape[1:]))
    return (sums.view(ctx.shape),)


@register_fake("transpose_embedding_input")
def _transpose(
    first_rows: Tensor,
    bits: int,
    indices: Tensor,
    offsets: Tensor,
    unpooled: bool = False,
    bags: Tensor | None = None,
    sample_bits: int = 26,
    mask: int = 0,
    room: int = -1,
    selects: bool = False,
    *rest: object,
) -> tuple[Tensor, ...]:
    count = indices.shape[0]
    room = count if room < 0 else room
    origins = indices.new_empty(count, dtype=torch.int64 if unpooled or selects else torch.int32)
    runs = (indices.new_empty(size, dtype=torch.int32) for size in (room, 1, room + 1))
    return indices.new_empty(count), indices.new_empty(count), origins, indices.new_empty(room), *runs
