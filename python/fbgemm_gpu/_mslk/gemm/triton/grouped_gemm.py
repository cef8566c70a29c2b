"""Grouped GEMMs, as FBGEMM's but for two more arguments."""

from torch import Tensor

from fbgemm_gpu.experimental.gemm.triton_gemm.grouped_gemm import _grouped, grouped_gemm_fp8_rowwise

__all__ = ["grouped_gemm", "grouped_gemm_fp8_rowwise"]


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    m_sizes: Tensor,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: Tensor | None = None,
    _scatter_add_indices: Tensor | None = None,
) -> Tensor:
    """Adds each group's row of `bias`, and then multiplies each row by its element of `token_weights`."""
    return _grouped("grouped_gemm", x, w, m_sizes, _output_tensor, _scatter_add_indices, token_weights, bias=bias)
