"""Joining two jagged tensors and cutting one in two, which are each other's gradients."""

from typing import Any

import torch
from torch import Tensor

from .common import common_dtype
from .register import register_autograd, register_fake

_private = torch.ops.fbgemm_rs


@register_fake("fbgemm_rs::concat_2D_jagged")
def _joined(
    values_left: Tensor, values_right: Tensor, offsets_left: Tensor | None, offsets_right: Tensor | None
) -> tuple[Tensor, Tensor]:
    offsets = offsets_right if offsets_left is None else offsets_left
    if offsets is None:
        raise RuntimeError("concat_2D_jagged: `offsets_left` must be given if `offsets_right` is not, but is missing")
    rows = values_left.shape[0] + values_right.shape[0]
    return values_left.new_empty([rows, *values_left.shape[1:]]), offsets.new_empty(offsets.shape)


@register_fake("sll_dense_jagged_cat_jagged_out")
def _with_values_in_front(a: Tensor, b: Tensor, a_offsets: Tensor, max_seq_len: int) -> tuple[Tensor, Tensor]:
    return _joined(a.to(common_dtype(a, b)), b, None, a_offsets)


def _save_sides(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.left_rows = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[2:])


def _save_right_side(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _save_sides(ctx, (*inputs[:2], None, inputs[2]), output)


@register_autograd("fbgemm_rs::concat_2D_jagged", setup_context=_save_sides)
@register_autograd("sll_dense_jagged_cat_jagged_out", setup_context=_save_right_side)
def _concat_backward(ctx: Any, grad: Tensor, of_offsets: object) -> Any:
    return _private.split_2D_jagged.default(grad, *ctx.saved_tensors, ctx.left_rows)


def _save_offsets(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[1:3])


@register_autograd("fbgemm_rs::split_2D_jagged", setup_context=_save_offsets)
def _split_backward(ctx: Any, of_left: Tensor, of_right: Tensor) -> Any:
    return _private.concat_2D_jagged.default(of_left, of_right, *ctx.saved_tensors)[:1]
