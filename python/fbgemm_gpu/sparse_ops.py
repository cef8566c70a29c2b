"""Importing this gives `torch.ops.fbgemm` its shape functions, for tracing and the meta device, and its gradients."""

import torch

from ._ops import (  # noqa: F401
    cache,
    declared_fakes,
    genai,
    genai_attention,
    genai_cache,
    genai_collectives,
    genai_products,
    jagged,
    layout,
    memory,
    metrics,
    pruning,
    quantize,
    sparse,
    tbe_inference,
)
from ._ops.register import shapes

__all__: list[str] = []


@shapes("bounds_check_indices")
def _bounds_check_indices(*args: object, **kwargs: object) -> None:
    return None


@shapes("tbe_generate_indices_from_distribution")
def _generate(
    heavy_hitters: torch.Tensor, zipf_q: float, zipf_s: float, max_index: int, num_indices: int
) -> torch.Tensor:
    return heavy_hitters.new_empty(num_indices, dtype=torch.int64)
