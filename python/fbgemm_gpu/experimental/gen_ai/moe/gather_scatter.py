"""Bringing an expert's tokens together, and adding its results to theirs."""

import torch

__all__ = [
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
]

gather_scale_dense_tokens = torch.ops.fbgemm.gather_scale_dense_tokens
gather_scale_quant_dense_tokens = torch.ops.fbgemm.gather_scale_quant_dense_tokens
scatter_add_dense_tokens = torch.ops.fbgemm.scatter_add_dense_tokens
scatter_add_padded_tokens = torch.ops.fbgemm.scatter_add_padded_tokens
