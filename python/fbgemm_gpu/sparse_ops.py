"""Importing this gives `torch.ops.fbgemm` its shape functions, for tracing and the meta device, and its gradients."""

from ._ops import genai, genai_products, jagged, layout, metrics, quantize, sparse, tbe_inference  # noqa: F401
from ._ops.register import shapes


@shapes("bounds_check_indices")
def _bounds_check_indices(*args: object, **kwargs: object) -> None:
    return None
