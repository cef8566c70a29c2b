"""Gathering and scattering tokens."""

from fbgemm_gpu.experimental.gen_ai.moe import (
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
)

__all__ = [
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
]
