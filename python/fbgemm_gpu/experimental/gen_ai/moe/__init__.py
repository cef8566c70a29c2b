"""Routing, gathering and scattering for mixtures of experts, on CPU and GPU."""

import torch

from ...gemm.triton_gemm.grouped_gemm import grouped_gemm, grouped_gemm_fp8_rowwise
from .activation import silu_mul, silu_mul_quant
from .gather_scatter import (
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
)
from .shuffling import combine_shuffling, split_shuffling

gather_along_first_dim = torch.ops.fbgemm.gather_along_first_dim
index_shuffling = torch.ops.fbgemm.index_shuffling
scatter_add_along_first_dim = torch.ops.fbgemm.scatter_add_along_first_dim

__all__ = [
    "combine_shuffling",
    "gather_along_first_dim",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "grouped_gemm",
    "grouped_gemm_fp8_rowwise",
    "index_shuffling",
    "scatter_add_along_first_dim",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "silu_mul",
    "silu_mul_quant",
    "split_shuffling",
]
