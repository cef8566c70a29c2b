"""Importing this gives `torch.ops.fbgemm` its fake kernels, for tracing and the meta device, and its gradients."""

from ._ops import (  # noqa: F401
    cache,
    declared_fakes,
    genai,
    genai_cache,
    genai_collectives,
    genai_gemm,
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
