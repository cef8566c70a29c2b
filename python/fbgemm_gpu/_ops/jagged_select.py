"""Choosing segments, rows and distinct ids."""

from typing import Any

import torch
from torch import Tensor

from .register import register_autograd, register_fake

_private = torch.ops.fbgemm_rs


def _with_rows(values: Tensor, rows: int | None = None) -> Tensor:
    """Without a number of rows, it depends on the data."""
    return values.new_empty([torch.library.get_ctx().new_dynamic_size() if rows is None else rows, *values.shape[1:]])


@register_fake("keyed_jagged_index_select_dim1")
def _selected_of_keys(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    keys = 1 if batch_size == 0 else lengths.shape[0] // batch_size
    results = [_with_rows(values, selected_lengths_sum), lengths.new_empty([keys * indices.shape[0]])]
    return results if weights is None else [*results, _with_rows(weights, results[0].shape[0])]


def _save_choice(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.number = inputs[3]
    ctx.save_for_backward(*inputs[1:3])


@register_autograd("jagged_index_select", setup_context=_save_choice)
def _select_backward(ctx: Any, grads: list[Tensor]) -> Any:
    return (_private.jagged_index_select_backward.default(grads[0], *ctx.saved_tensors, ctx.rows),)


@register_autograd("jagged_slice", setup_context=_save_choice)
def _slice_backward(ctx: Any, grad: Tensor, of_lengths: object) -> Any:
    return (_private.jagged_slice_backward.default(grad, *ctx.saved_tensors, ctx.number, ctx.rows),)


def _save_keyed_choice(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.batch_size = inputs[4]
    ctx.save_for_backward(*inputs[1:4])


@register_autograd("keyed_jagged_index_select_dim1", setup_context=_save_keyed_choice)
def _keyed_backward(ctx: Any, grads: list[Tensor]) -> Any:
    def add_up(grad: Tensor) -> Any:
        arguments = (grad, *ctx.saved_tensors, ctx.batch_size, ctx.rows)
        return _private.keyed_jagged_index_select_dim1_backward.default(*arguments)

    of_values = add_up(grads[0]) if 0 in ctx.needed else None
    of_weights = add_up(grads[2]) if len(grads) > 2 and 5 in ctx.needed else None
    return of_values, None, None, None, None, of_weights


@register_fake("repeat_arange")
def _positions(lengths: Tensor) -> Tensor:
    # Outside a trace, nothing can stand for the size of a meta tensor's result, and FBGEMM's is empty.
    return lengths.new_empty(0 if lengths.is_meta else torch.library.get_ctx().new_dynamic_size())
