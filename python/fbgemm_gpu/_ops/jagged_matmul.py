"""Softmax and matrix multiplication over segments."""

from typing import Any

import torch
from torch import Tensor

from .register import register_autograd, register_decomposition, register_fake

_public = torch.ops.fbgemm
_private = torch.ops.fbgemm_rs


@register_decomposition("jagged_softmax")
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _public.jagged_softmax_forward.default(values, x_offsets, max_L), x_offsets


@register_decomposition("jagged_dense_bmm")
def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _public.jagged_dense_bmm_forward.default(x_values, x_offsets, y, max_L), x_offsets


@register_fake("batched_dense_vec_jagged_2d_mul", "batched_dense_vec_jagged_2d_mul_forward")
def _vector_matmul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    heads = v.shape[0] // (a_offsets.shape[0] - 1) if v.shape[0] > 0 else 1
    return v.new_empty([v.shape[0], a_values.shape[1] // heads])


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.max_length = inputs[2]
    ctx.save_for_backward(output, inputs[1])


@register_autograd("jagged_softmax", setup_context=_save_output, returns_offsets=True)
@register_autograd("jagged_softmax_forward", setup_context=_save_output)
def _softmax_backward(ctx: Any, grad: Tensor) -> Any:
    return (_private.jagged_softmax_backward.default(grad, *ctx.saved_tensors, ctx.max_length),)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.max_length = inputs[3] if len(inputs) > 3 else None
    ctx.save_for_backward(*inputs[:3])


@register_autograd("jagged_dense_bmm", setup_context=_save_inputs, returns_offsets=True)
@register_autograd("jagged_dense_bmm_forward", setup_context=_save_inputs)
def _jagged_dense_bmm_backward(ctx: Any, grad: Tensor) -> Any:
    x, offsets, y = ctx.saved_tensors
    of_x = _public.jagged_dense_bmm_forward.default(grad, offsets, y.mT, ctx.max_length) if 0 in ctx.needed else None
    of_y = _public.jagged_jagged_bmm.default(x, grad, offsets, ctx.max_length) if 2 in ctx.needed else None
    return of_x, None, of_y


@register_autograd("jagged_jagged_bmm", "jagged_jagged_bmm_forward", setup_context=_save_inputs)
def _jagged_jagged_bmm_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, offsets = ctx.saved_tensors
    of_x = _public.jagged_dense_bmm_forward.default(y, offsets, grad.mT, ctx.max_length) if 0 in ctx.needed else None
    of_y = _public.jagged_dense_bmm_forward.default(x, offsets, grad, ctx.max_length) if 1 in ctx.needed else None
    return of_x, of_y


@register_autograd(
    "batched_dense_vec_jagged_2d_mul", "batched_dense_vec_jagged_2d_mul_forward", setup_context=_save_inputs
)
def _vector_matmul_backward(ctx: Any, grad: Tensor) -> Any:
    return _private.batched_dense_vec_jagged_2d_mul_backward.default(grad, *ctx.saved_tensors)
