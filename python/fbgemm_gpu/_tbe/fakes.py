"""The fake kernels of the operators under the training modules."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._ops.register import register_fake

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@register_fake("fbgemm_rs::tbe_lookup")
def _lookup(
    step: int,
    source: int | None,
    tensors: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: list[int] | None,
    *rest: object,
) -> Tensor:
    plan = _native.StepShapes(step)
    dims = plan.feature_dims
    if not plan.pooled:
        shape = [indices.shape[0], dims[0]]
    elif batch_sizes:
        ranks = len(batch_sizes) // len(dims)
        shape = [sum(size * dims[i // ranks] for i, size in enumerate(batch_sizes))]
    else:
        shape = [(offsets.shape[0] - 1) // len(dims), sum(dims)]
    return (tensors[0] if tensors else indices).new_empty(shape, dtype=_TYPES[plan.output_dtype])


@register_fake("fbgemm_rs::tbe_forward")
def _forward(
    step: int,
    source: int | None,
    tensors: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    output = _lookup(step, source, tensors, indices, offsets, per_sample_weights, *rest)
    plan = _native.StepShapes(step)
    lookups = indices.shape[0]
    fixed, per_source, per_lookup = plan.saved_words
    sources = offsets.shape[0] - 1 if plan.pooled and per_sample_weights is None else lookups
    return output, output.new_empty(fixed + per_source * sources + per_lookup * lookups, dtype=torch.int32)


@register_fake("fbgemm_rs::tbe_dense_gradient")
def _dense_gradient(step: int, saved: Tensor, *rest: object) -> Tensor:
    plan = _native.StepShapes(step)
    return saved.new_empty(plan.elements, dtype=_TYPES[plan.table_dtype])


@register_fake("fbgemm_rs::tbe_sparse_gradient")
def _sparse_gradient(step: int, saved: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    plan = _native.StepShapes(step)
    rows = torch.library.get_ctx().new_dynamic_size()
    values = saved.new_empty((rows, plan.feature_dims[0]), dtype=_TYPES[plan.table_dtype])
    return saved.new_empty(rows, dtype=torch.int64), values
