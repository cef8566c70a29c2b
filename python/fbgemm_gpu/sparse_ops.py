"""Importing this gives `torch.ops.fbgemm` its shape functions, for tracing and the meta device, and its gradients."""

from ._ops import (  # noqa: F401
    cache,
    declared_fakes,
    genai,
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

__all__: list[str] = []
