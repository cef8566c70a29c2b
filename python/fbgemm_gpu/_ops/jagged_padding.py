"""Padding, and arithmetic with padded tensors. Padding and its inverse are each other's gradients."""

from typing import Any

import torch
from torch import Tensor

from .common import common_dtype, promoted
from .register import register_autograd, register_decomposition, register_fake

Jagged = tuple[Tensor, list[Tensor]]
_public = torch.ops.fbgemm
_private = torch.ops.fbgemm_rs


@register_decomposition("dense_to_jagged")
def dense_to_jagged(dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None) -> Jagged:
    return _public.dense_to_jagged_forward.default(dense, x_offsets, total_L), x_offsets


@register_fake("jagged_dense_elementwise_add")
def _added_to_padded(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    shape = list(y.shape)
    # One padded segment serves for all.
    if x_offsets and x_offsets[0].numel() > 0 and y.dim() > 0 and y.shape[0] == 1:
        shape[0] = x_offsets[0].numel() - 1
    return x_values.new_empty(shape, dtype=common_dtype(x_values, y))


@register_decomposition("jagged_dense_elementwise_add_jagged_output")
def jagged_dense_elementwise_add_jagged_output(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Jagged:
    x_values, y = promoted(x_values, y)
    if torch.compiler.is_exporting():
        # It takes two passes, but FBGEMM can load it.
        return x_values + _public.dense_to_jagged_forward.default(y, x_offsets, x_values.shape[0]), x_offsets
    return _private.jagged_dense_elementwise_add_jagged_output.default(x_values, x_offsets, y), x_offsets


@register_decomposition("jagged_dense_dense_elementwise_add_jagged_output")
def jagged_dense_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor
) -> Jagged:
    x_values, *y = promoted(x_values, y_0, y_1)
    return _public.jagged_dense_dense_elementwise_add_jagged_output_forward.default(x_values, x_offsets, *y), x_offsets


@register_decomposition("jagged_dense_elementwise_mul")
def jagged_dense_elementwise_mul(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Jagged:
    x_values, y = promoted(x_values, y)
    return _public.jagged_dense_elementwise_mul_forward.default(x_values, x_offsets, y), x_offsets


@register_fake("stacked_jagged_1d_to_dense", "stacked_jagged_2d_to_dense")
def _stacked(
    values: Tensor, lengths: Tensor, offset_per_key: list[int], max_lengths_per_key: list[int], padding_value: int = 0
) -> list[Tensor]:
    return [values.new_empty([lengths.shape[1], length, *values.shape[1:]]) for length in max_lengths_per_key]


@register_fake("dense_to_jagged_forward")
def _unpadded(dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None) -> Tensor:
    rows = torch.library.get_ctx().new_dynamic_size() if total_L is None else total_L
    return dense.new_empty([rows, *dense.shape[1 + len(x_offsets) :]])


def _save_rows(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    """Keeps the rows of the values, and the offsets or lengths that follow them."""
    ctx.rows = inputs[0].shape[0]
    ctx.save_for_backward(*(inputs[1] if isinstance(inputs[1], list) else [inputs[1]]))


def _pad_like(values: Tensor, offsets: list[Tensor], shape: torch.Size) -> Any:
    return _public.jagged_to_padded_dense.default(values, offsets, shape[1 : 1 + len(offsets)])


@register_autograd(
    "jagged_to_padded_dense",
    "jagged_to_padded_dense_forward",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    setup_context=_save_rows,
)
def _pad_backward(ctx: Any, grad: Tensor) -> Any:
    return (_public.dense_to_jagged_forward.default(grad, ctx.saved_tensors, ctx.rows),)


@register_autograd("pack_segments", "pack_segments_v2", setup_context=_save_rows)
def _pack_backward(ctx: Any, grad: Tensor, of_mask: object = None) -> Any:
    return (_private.unpack_segments.default(grad, *ctx.saved_tensors, ctx.rows),)


def _save_keys(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _save_rows(ctx, inputs, output)
    ctx.starts = inputs[2]
    ctx.row = inputs[0].shape[1:]


@register_autograd("stacked_jagged_1d_to_dense", "stacked_jagged_2d_to_dense", setup_context=_save_keys)
def _stacked_backward(ctx: Any, grads: list[Tensor]) -> Any:
    (lengths,) = ctx.saved_tensors
    starts = ctx.starts
    parts = [
        _private.unpack_segments.default(grad, lengths[key], starts[key + 1] - starts[key])
        for key, grad in enumerate(grads)
    ]
    before, after = (grads[0].new_zeros([rows, *ctx.row]) for rows in (starts[0], ctx.rows - starts[-1]))
    return (torch.cat([before, *parts, after]),)


def _save_dense_shape(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.shape = inputs[0].shape
    ctx.may_be_cut = inputs[2] is not None
    ctx.save_for_backward(*inputs[1])


@register_autograd("dense_to_jagged", setup_context=_save_dense_shape, returns_offsets=True)
@register_autograd("dense_to_jagged_forward", setup_context=_save_dense_shape)
def _unpad_backward(ctx: Any, grad: Tensor) -> Any:
    *outer, last = ctx.saved_tensors
    if ctx.may_be_cut:
        last = last.clamp(max=grad.shape[0])
    return (_pad_like(grad, [*outer, last], ctx.shape),)


# Autograd casts each gradient to the type of its argument, and sums it over an axis that was broadcast.
@register_autograd("jagged_dense_elementwise_add", setup_context=_save_rows)
def _add_backward(ctx: Any, grad: Tensor) -> Any:
    of_x = _public.dense_to_jagged_forward.default(grad, ctx.saved_tensors, ctx.rows) if 0 in ctx.needed else None
    return of_x, None, grad


def _save_padded_shape(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.shape = inputs[2].shape
    ctx.save_for_backward(*inputs[1])


@register_autograd(
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_dense_elementwise_add_jagged_output",
    setup_context=_save_padded_shape,
    returns_offsets=True,
)
@register_autograd(
    "fbgemm_rs::jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_dense_elementwise_add_jagged_output_forward",
    setup_context=_save_padded_shape,
)
def _add_padded_backward(ctx: Any, grad: Tensor) -> Any:
    of_y = _pad_like(grad, ctx.saved_tensors, ctx.shape) if 2 in ctx.needed or 3 in ctx.needed else None
    return grad, None, of_y, of_y


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(inputs[0], inputs[2], *inputs[1])


@register_autograd("jagged_dense_elementwise_mul", setup_context=_save_factors, returns_offsets=True)
@register_autograd("jagged_dense_elementwise_mul_forward", setup_context=_save_factors)
def _mul_backward(ctx: Any, grad: Tensor) -> Any:
    x, y, *offsets = ctx.saved_tensors
    of_x = _public.jagged_dense_elementwise_mul.default(grad, offsets, y)[0] if 0 in ctx.needed else None
    return of_x, None, _pad_like(grad * x, offsets, y.shape) if 2 in ctx.needed else None
