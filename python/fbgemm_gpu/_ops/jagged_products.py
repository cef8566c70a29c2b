"""Softmax and matrix products over segments."""

from typing import Any

import torch
from torch import Tensor

from .register import composite, gradient, shapes

_public, _private = torch.ops.fbgemm, torch.ops.fbgemm_rs


@composite("(Tensor values, Tensor x_offsets, int max_L) -> (Tensor, Tensor)")
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _private.jagged_softmax.default(values, x_offsets, max_L), x_offsets


@composite("(Tensor x_values, Tensor x_offsets, Tensor y, int max_L) -> (Tensor, Tensor)")
def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    return _private.jagged_dense_bmm.default(x_values, x_offsets, y, max_L), x_offsets


@shapes("batched_dense_vec_jagged_2d_mul")
def _vector_product(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    heads = v.shape[0] // (a_offsets.shape[0] - 1) if v.shape[0] > 0 else 1
    return v.new_empty([v.shape[0], a_values.shape[1] // heads])


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.max_length = inputs[2]
    ctx.save_for_backward(output, inputs[1])


@gradient("fbgemm_rs::jagged_softmax", save=_save_output)
def _softmax_backward(ctx: Any, grad: Tensor) -> Any:
    return (_private.jagged_softmax_backward.default(grad, *ctx.saved_tensors, ctx.max_length),)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.max_length = inputs[3] if len(inputs) > 3 else None
    ctx.save_for_backward(*inputs[:3])


@gradient("fbgemm_rs::jagged_dense_bmm", save=_save_inputs)
def _jagged_product_backward(ctx: Any, grad: Tensor) -> Any:
    x, offsets, y = ctx.saved_tensors
    of_x = _private.jagged_dense_bmm.default(grad, offsets, y.mT, ctx.max_length) if 0 in ctx.needed else None
    of_y = _public.jagged_jagged_bmm.default(x, grad, offsets, ctx.max_length) if 2 in ctx.needed else None
    return of_x, None, of_y


@gradient("jagged_jagged_bmm", save=_save_inputs)
def _dense_product_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, offsets = ctx.saved_tensors
    of_x = _private.jagged_dense_bmm.default(y, offsets, grad.mT, ctx.max_length) if 0 in ctx.needed else None
    of_y = _private.jagged_dense_bmm.default(x, offsets, grad, ctx.max_length) if 1 in ctx.needed else None
    return of_x, of_y


@gradient("batched_dense_vec_jagged_2d_mul", save=_save_inputs)
def _vector_product_backward(ctx: Any, grad: Tensor) -> Any:
    return _private.batched_dense_vec_jagged_2d_mul_backward.default(grad, *ctx.saved_tensors)
