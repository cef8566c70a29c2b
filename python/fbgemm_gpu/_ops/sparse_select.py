"""The fake kernels and gradients of the operators that choose rows by index."""

from typing import Any

import torch
from torch import Tensor

from .register import register_autograd, register_fake


@register_fake("group_index_select_dim0")
def _select_group(tables: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return [table.new_empty(rows.shape[0], *table.shape[1:]) for table, rows in zip(tables, indices, strict=True)]


@register_fake("fbgemm_rs::index_select_backward")
def _select_backward(grads: list[Tensor], indices: list[Tensor], rows: list[int]) -> list[Tensor]:
    return [grad.new_empty(count, *grad.shape[1:]) for grad, count in zip(grads, rows, strict=True)]


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows = inputs[0].shape[0]


@register_autograd("index_select_dim0", setup_context=_save_indices)
def _select_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(torch.ops.fbgemm_rs.index_select_backward.default([grad], ctx.saved_tensors, [ctx.rows]))


def _save_group(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tables, indices = inputs
    ctx.rows = {at: table.shape[0] for at, table in enumerate(tables) if table.requires_grad}
    ctx.save_for_backward(*(indices[at] for at in ctx.rows))


@register_autograd("group_index_select_dim0", setup_context=_save_group)
def _group_gradient(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor | None], ...]:
    needed = [grads[at] for at in ctx.rows]
    sums = iter(torch.ops.fbgemm_rs.index_select_backward(needed, ctx.saved_tensors, list(ctx.rows.values())))
    return ([next(sums) if at in ctx.rows else None for at in range(len(grads))],)


def _elements(rows: list[int], widths: list[int]) -> int:
    return sum(count * width for count, width in zip(rows, widths, strict=True))


@register_fake("batch_index_select_dim0")
def _select_packed(
    values: Tensor, indices: Tensor, counts: list[int], rows: list[int], widths: list[int], by_index: bool = False
) -> Tensor:
    return values.new_empty(_elements(counts, widths))


@register_fake("fbgemm_rs::batch_index_select_backward")
def _packed_backward(
    grad: Tensor, indices: Tensor, counts: list[int], rows: list[int], widths: list[int], by_index: bool
) -> Tensor:
    return grad.new_empty(_elements(rows, widths))


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape = inputs[0].shape
    ctx.rest = inputs[2:]


@register_autograd("batch_index_select_dim0", setup_context=_save_sizes)
def _packed_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = torch.ops.fbgemm_rs.batch_index_select_backward(grad, *ctx.saved_tensors, *ctx.rest)
    return (sums.view(ctx.shape),)


def _save_size_tensors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.shape = inputs[0].shape
    ctx.rest = (inputs[5], inputs[0].numel())


@register_autograd("batch_index_select_dim0_tensor", setup_context=_save_size_tensors)
def _packed_by_tensors_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = torch.ops.fbgemm_rs.batch_index_select_tensor_backward(grad, *ctx.saved_tensors, *ctx.rest)
    return (sums.view(ctx.shape),)
