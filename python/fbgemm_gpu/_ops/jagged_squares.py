"""The gradients of the operators on a square matrix for each segment, and their types under autocast."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .register import register_autograd

_public = torch.ops.fbgemm
_private = torch.ops.fbgemm_rs
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")


def _save_total(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


@register_autograd("sll_jagged2_to_padded_dense", setup_context=_save_total)
def _pad_backward(ctx: Any, grad: Tensor) -> Any:
    return (_private.squares_from_padded.default(grad, *ctx.saved_tensors, ctx.total),)


def _save_sources(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, offsets_a, offsets_b, ctx.max_length = inputs
    ctx.total = a.shape[0]
    ctx.save_for_backward(offsets_a, offsets_b)


@register_autograd("sll_jagged_self_substraction_jagged_out", setup_context=_save_sources)
def _differences_backward(ctx: Any, grad: Tensor) -> Any:
    offsets_a, offsets_b = ctx.saved_tensors
    padded = _public.sll_jagged2_to_padded_dense.default(grad, offsets_b, ctx.max_length, 0.0)
    sums = pad(padded.sum(2), (0, 1)) - pad(padded.sum(1), (1, 0))
    return (_public.dense_to_jagged_forward.default(sums, [offsets_a], ctx.total),)


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, lengths, offsets, ctx.max_length = inputs
    ctx.save_for_backward(x if 1 in ctx.needed else None, y, lengths, offsets)


@register_autograd("sll_jagged_dense_elementwise_mul_jagged_out", setup_context=_save_factors)
def _multiply_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, lengths, offsets = ctx.saved_tensors
    of_x = of_y = None
    if 0 in ctx.needed:
        of_x = _public.sll_jagged_dense_elementwise_mul_jagged_out.default(grad, y, lengths, offsets, ctx.max_length)
    if 1 in ctx.needed:
        side = min(y.shape)
        corner = _public.sll_jagged2_to_padded_dense.default(grad * x, offsets, side, 0.0).sum(0)
        of_y = pad(corner, (0, y.shape[1] - side, 0, y.shape[0] - side))
    return of_x, of_y


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transpose = inputs[4]
    ctx.save_for_backward(output, inputs[2])


@register_autograd("sll_jagged2_softmax", setup_context=_save_output)
def _softmax_backward(ctx: Any, grad: Tensor) -> Any:
    return (_private.sll_jagged2_softmax_backward.default(grad, *ctx.saved_tensors, ctx.transpose),)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keeps x, y, and the offsets of x, y and z."""
    ctx.max_length = inputs[8]
    ctx.save_for_backward(*inputs[:2], *inputs[3:8:2])


@register_autograd("sll_jagged_jagged_bmm_jagged_out", setup_context=_save_operands)
def _scores_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, rows, columns, elements = ctx.saved_tensors
    product = _private.squares_product.default
    of_x = product(grad, y, elements, rows, columns, x.shape[0], None, False) if 0 in ctx.needed else None
    of_y = product(grad, x, elements, rows, columns, y.shape[0], None, True) if 1 in ctx.needed else None
    return of_x, of_y


@register_autograd("sll_array_jagged_bmm_jagged_out", setup_context=_save_operands)
def _product_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, elements, columns, rows = ctx.saved_tensors
    of_x = of_y = None
    if 0 in ctx.needed:
        of_x = _private.squares_scores.default(grad, y, elements, rows, columns, x.shape[0], ctx.max_length)
    if 1 in ctx.needed:
        of_y = _private.squares_product.default(x, grad, elements, rows, columns, y.shape[0], ctx.max_length, True)
    return of_x, of_y


@torch.library.impl("fbgemm::sll_jagged_jagged_bmm_jagged_out", _AUTOCAST_KEYS)
def _scores_under_autocast(x: Tensor, y: Tensor, *rest: Any) -> Any:
    with torch._C._DisableAutocast():
        return _public.sll_jagged_jagged_bmm_jagged_out.default(x, y.to(x.dtype), *rest)


@torch.library.impl("fbgemm::sll_array_jagged_bmm_jagged_out", _AUTOCAST_KEYS)
def _product_under_autocast(x: Tensor, y: Tensor, *rest: Any) -> Any:
    with torch._C._DisableAutocast():
        return _public.sll_array_jagged_bmm_jagged_out.default(x.to(y.dtype), y, *rest)
