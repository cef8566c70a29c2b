"""The shape functions of the operators under the training modules."""

import torch
from torch import Tensor

from .._ops.register import shapes
from .plan import Plan


@shapes("fbgemm_rs::tbe_forward", "fbgemm_rs::tbe_forward_counting")
def _forward(
    handle: int,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: list[int],
    read_weights: Tensor | None,
    step: Tensor | None,
    save: bool,
    warning: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    plan = Plan.find(handle)
    lookups, bags, dims = indices.shape[0], offsets.shape[0] - 1, plan.feature_dims
    if not plan.pooled:
        shape = [lookups, dims[0]]
    elif batch_sizes:
        ranks = len(batch_sizes) // len(dims)
        shape = [sum(size * dims[i // ranks] for i, size in enumerate(batch_sizes))]
    else:
        shape = [bags // len(dims), sum(dims)]
    # The layout of `Saved` in fbgemm-tbe-common, in 32-bit words.
    sources = bags if plan.pooled and per_sample_weights is None else lookups
    words = 4 + 4 * sources + lookups * (2 if plan.row_starts[-1] < 2**32 else 3)
    saved = weights.new_empty(words if save else 0, dtype=torch.int32)
    return weights.new_empty(shape, dtype=plan.output_dtype), saved


@shapes("fbgemm_rs::tbe_backward")
def _backward(handle: int, optimizer: str, weights: Tensor, *rest: object) -> Tensor:
    return weights.new_empty(0, dtype=torch.float32)


@shapes("fbgemm_rs::tbe_update", "fbgemm_rs::tbe_advance", "fbgemm_rs::tbe_advance_step")
def _advance(*arguments: object) -> None:
    return None


@shapes("fbgemm_rs::tbe_decayed_weights", "fbgemm_rs::tbe_sample_weights_gradient")
def _per_lookup(handle: int, optimizer_or_weights: object, indices: Tensor, *rest: object) -> Tensor:
    return indices.new_empty(indices.shape[0], dtype=torch.float32)


@shapes("fbgemm_rs::tbe_dense_gradient")
def _dense_gradient(handle: int, saved: Tensor, *rest: object) -> Tensor:
    plan = Plan.find(handle)
    return saved.new_empty(plan.element_starts[-1], dtype=plan.table_dtype)


@shapes("fbgemm_rs::tbe_sparse_gradient")
def _sparse_gradient(handle: int, saved: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    plan, rows = Plan.find(handle), torch.library.get_ctx().new_dynamic_size()
    return saved.new_empty(rows, dtype=torch.int64), saved.new_empty(
        (rows, plan.feature_dims[0]), dtype=plan.table_dtype
    )
