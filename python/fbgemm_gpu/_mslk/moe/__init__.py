"""Routing, gathering and scattering for mixtures of experts."""

from fbgemm_gpu.experimental.gen_ai.moe import (
    combine_shuffling,
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    index_shuffling,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
    silu_mul,
    silu_mul_quant,
    split_shuffling,
)

__all__ = [
    "combine_shuffling",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "index_shuffling",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "silu_mul",
    "silu_mul_quant",
    "split_shuffling",
]
