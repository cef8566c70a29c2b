"""Grouped GEMMs: consecutive groups of rows, with one weight matrix each. The matrices are stacked along N in `w`."""

from typing import Any

import torch
from torch import Tensor

from ...._ops.genai_gemm import multiply

__all__ = ["grouped_gemm", "grouped_gemm_fp8_rowwise"]


def _grouped(
    name: str,
    x: Tensor,
    w: Tensor,
    sizes: Tensor,
    output: Tensor | None,
    indices: Tensor | None,
    token_weights: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if (output is None) != (indices is None):
        raise ValueError(f"{name}: `_output_tensor` and `_scatter_add_indices` must be given together")
    result = multiply(name, x, w.unflatten(0, (sizes.numel(), -1)), sizes=sizes, dtype=torch.bfloat16, **options)
    if token_weights is not None:
        result = torch.ops.fbgemm_rs.rescale(result, token_weights, None, [], result.dtype)
    if output is None:
        return result
    torch.ops.fbgemm.scatter_add_dense_tokens(output, result, indices, sizes.sum())
    return output


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: Tensor | None = None,
    _scatter_add_indices: Tensor | None = None,
) -> Tensor:
    return _grouped("grouped_gemm", x, w, m_sizes, _output_tensor, _scatter_add_indices)


def grouped_gemm_fp8_rowwise(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: Tensor | None = None,
    _scatter_add_indices: Tensor | None = None,
) -> Tensor:
    options: dict[str, Any] = {"x_scale": x_scale, "w_scale": w_scale, "fast": use_fast_accum}
    return _grouped("grouped_gemm_fp8_rowwise", x, w, m_sizes, _output_tensor, _scatter_add_indices, **options)
