"""The fake kernels of the forward halves that select rows and columns. `ops/halves.rs` explains their results."""

from typing import Any

import torch
from torch import Tensor

from .register import register_fake

_public = torch.ops.fbgemm


def _with_saved(results: list[Tensor], saved: int) -> list[Tensor]:
    return [*results, *(results[0].new_empty(0, dtype=torch.int64) for _ in range(saved))]


@register_fake("group_index_select_dim0_gpu_impl")
def _select_group(inputs: list[Tensor], group_size: int) -> list[Tensor]:
    return _with_saved(_public.group_index_select_dim0(inputs[group_size:], inputs[:group_size]), 2)


@register_fake("keyed_jagged_index_select_dim1_forward")
def _select_keyed(*arguments: Any) -> list[Tensor]:
    return _with_saved(_public.keyed_jagged_index_select_dim1(*arguments), 2)


def _register_packed(whole: str, device: str, saved: int) -> None:
    @register_fake(f"{whole}_forward_{device}_impl")
    def select(*arguments: Any) -> list[Tensor]:
        return _with_saved([getattr(_public, whole)(*arguments)], saved)


_register_packed("batch_index_select_dim0", "cpu", 5)
_register_packed("batch_index_select_dim0", "cuda", 6)
_register_packed("batch_index_select_dim0_tensor", "cpu", 1)
_register_packed("batch_index_select_dim0_tensor", "cuda", 6)


@register_fake("permute_multi_embedding_function")
def _permute(
    matrices: list[Tensor], permutes: Tensor, in_shapes: Tensor, out_shapes: Tensor, widths: list[int], *reverse: bool
) -> list[Tensor]:
    return [matrices[0].new_empty([matrices[0].shape[0], width]) for width in widths]
