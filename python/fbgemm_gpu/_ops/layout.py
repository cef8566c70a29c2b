"""The fake kernels and gradients of the operators of fbgemm-layout."""

from typing import Any

import torch
from torch import Tensor

from .common import common_dtype
from .register import register_autograd, register_decomposition, register_fake

Names = list[list[str]]
_public = torch.ops.fbgemm
_private = torch.ops.fbgemm_rs


@register_decomposition("all_to_one_device", differentiable=True)
def all_to_one_device(input_tensors: list[Tensor], target_device: torch.device) -> list[Tensor]:
    # torch orders a copy between two GPUs against the streams of both.
    stays = [tensor.is_meta or tensor.device == target_device for tensor in input_tensors]
    return [tensor if stay else tensor.to(target_device) for tensor, stay in zip(input_tensors, stays, strict=True)]


def _reachable(tensors: list[Tensor], target_device: torch.device) -> torch.device:
    """Meta tensors have no data to move, so their result is one too."""
    return tensors[0].device if all(tensor.is_meta for tensor in tensors) else target_device


@register_fake("merge_pooled_embeddings")
def _merged(matrices: list[Tensor], uncat_dim_size: int, target_device: torch.device, cat_dim: int = 1) -> Tensor:
    if cat_dim not in (0, 1) or {matrix.dim() for matrix in matrices} != {2}:
        raise RuntimeError("merge_pooled_embeddings: `pooled_embeddings` must be matrices, and `cat_dim` 0 or 1")
    shape = list(matrices[0].shape)
    extent = shape[1 - cat_dim]
    torch._check(
        extent == uncat_dim_size,
        lambda: f"merge_pooled_embeddings: `uncat_dim_size` must be {extent}, but is {uncat_dim_size}",
    )
    shape[cat_dim] = sum(matrix.shape[cat_dim] for matrix in matrices)
    return matrices[0].new_empty(shape, dtype=common_dtype(*matrices), device=_reachable(matrices, target_device))


@register_fake("sum_reduce_to_one")
def _summed(tensors: list[Tensor], target_device: torch.device) -> Tensor:
    return tensors[0].new_empty(
        tensors[0].shape, dtype=common_dtype(*tensors), device=_reachable(tensors, target_device)
    )


def _save_permutation(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.width = inputs[0].shape[1]
    ctx.save_for_backward(*inputs[1:4])


@register_autograd(
    "permute_pooled_embs_auto_grad",
    "permute_pooled_embs_auto_grad_split",
    "permute_duplicate_pooled_embs_auto_grad",
    "permute_duplicate_pooled_embs_auto_grad_split",
    setup_context=_save_permutation,
)
def _permute_backward(ctx: Any, grad: Tensor) -> Any:
    return (_private.permute_pooled_embs_backward.default(grad, *ctx.saved_tensors, ctx.width),)


@register_fake("permute_multi_embedding", "fbgemm_rs::permute_multi_embedding_backward")
def _with_widths(matrices: list[Tensor], *others: Any) -> list[Tensor]:
    return [matrices[0].new_empty([matrices[0].shape[0], width]) for width in others[-1]]


def _group_widths(keys: Names, lengths: list[list[int]], groups: Names) -> list[int]:
    widths: dict[str, int] = {}
    for names, numbers in zip(keys, lengths, strict=True):
        widths = dict(zip(names[::-1], numbers[::-1], strict=True)) | widths
    return [sum(widths[name] for name in group) for group in groups]


@register_fake("kt_regroup_arguments")
def _regroup_arguments(embs: Tensor, keys: Names, lengths: list[list[int]], groups: Names) -> tuple[Any, ...]:
    extents = [sum(map(len, groups)), 6], [len(keys)], [len(groups)]
    return *(embs.new_empty(shape, dtype=torch.int32) for shape in extents), _group_widths(keys, lengths, groups)


@register_fake("regroup_keyed_tensor")
def _regrouped(pooled_embs: list[Tensor], keys: Names, lengths: list[list[int]], groups: Names) -> list[Tensor]:
    return _with_widths(pooled_embs, _group_widths(keys, lengths, groups))


def _save_table(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.widths = [matrix.shape[1] for matrix in inputs[0]]
    ctx.save_for_backward(inputs[1])


@register_autograd("permute_multi_embedding", setup_context=_save_table)
def _permute_multi_backward(ctx: Any, grads: list[Tensor]) -> Any:
    return (_private.permute_multi_embedding_backward.default(grads, *ctx.saved_tensors, ctx.widths),)


def _save_names(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.widths = [matrix.shape[1] for matrix in inputs[0]]
    ctx.names = inputs[1:]


@register_autograd("regroup_keyed_tensor", setup_context=_save_names)
def _regroup_backward(ctx: Any, grads: list[Tensor]) -> Any:
    permutes = _public.kt_regroup_arguments.default(grads[0], *ctx.names)[0]
    return (_private.permute_multi_embedding_backward.default(grads, permutes, ctx.widths),)


def _combined(indices: list[Tensor], weights: list[Tensor], bags: Any) -> tuple[Tensor, ...]:
    count = sum(part.numel() for part in indices)
    weighted = count * torch.sym_min(1, sum(part.numel() for part in weights))
    results = [(count, torch.int32), (bags, torch.int32), (weighted, torch.float32)]
    return tuple(indices[0].new_empty([size], dtype=dtype) for size, dtype in results)


@register_fake("tbe_input_combine", "padding_fused_tbe_input_combine")
def _combined_offsets(
    indices: list[Tensor], offsets: list[Tensor], weights: list[Tensor], closed: Tensor, batch_size: int | None = None
) -> tuple[Tensor, ...]:
    bags = torch.library.get_ctx().new_dynamic_size() if batch_size is None else len(offsets) * batch_size + 1
    return _combined(indices, weights, bags)


@register_fake("tbe_input_combine_with_length", "padding_fused_tbe_input_combine_with_length")
def _combined_lengths(
    indices: list[Tensor], lengths: list[Tensor], weights: list[Tensor], batch_size: int | None = None
) -> tuple[Tensor, ...]:
    return _combined(indices, weights, sum(part.numel() if batch_size is None else batch_size for part in lengths))
