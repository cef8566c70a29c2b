"""FP8 quantizers. Importing this also defines the operators that MSLK has under `torch.ops.triton`."""

import torch
from torch import Tensor

from fbgemm_gpu._ops import triton_names
from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import (
    dequantize_fp8_block,
    dequantize_fp8_packed_row,
    dequantize_fp8_row,
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_packed_row,
    quantize_fp8_packed_row_raw,
    scale_fp8_row,
    triton_quantize_fp8_block,
    triton_quantize_fp8_group,
    triton_quantize_fp8_packed_row,
)

__all__ = [
    "dequantize_fp8_block",
    "dequantize_fp8_packed_row",
    "dequantize_fp8_row",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_packed_row",
    "quantize_fp8_packed_row_raw",
    "quantize_fp8_row",
    "quantize_fp8_tensor",
    "scale_fp8_row",
    "triton_quantize_fp8_block",
    "triton_quantize_fp8_group",
    "triton_quantize_fp8_packed_row",
    "triton_quantize_fp8_row",
    "triton_quantize_fp8_tensor",
]

_LEAST_AMAX = 1e-12


def triton_quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    """Unlike FBGEMM's, it divides by the scale, and takes no row's largest magnitude to be below `eps_opt`."""
    least_amax = _LEAST_AMAX if eps_opt is None else eps_opt
    codes, scales = torch.ops.fbgemm_rs.quantize_fp8_above(
        triton_names.aligned(a, align_rows_to), True, least_amax, triton_names.as_bound(scale_ub, a), zero_start_index_M
    )
    return codes, scales


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    codes, scales = triton_quantize_fp8_row(a, scale_ub, zero_start_index_M, align_rows_to, eps_opt)
    return (codes, scales) if output_device is None else (codes.to(output_device), scales.to(output_device))


def triton_quantize_fp8_tensor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Codes with the input's order in memory, such as channels last, and one scale."""
    order = list(a.dim_order())
    values = torch.atleast_1d(a.permute(order))
    codes, scale = torch.ops.fbgemm_rs.quantize_fp8_above(values, False, _LEAST_AMAX, None, None)
    inverse = [order.index(axis) for axis in range(a.dim())]
    return codes.permute(inverse) if order else codes[0], scale


def quantize_fp8_tensor(a: Tensor, use_triton: bool = True) -> tuple[Tensor, Tensor]:
    return triton_quantize_fp8_tensor(a)


triton_names.define(quantize_fp8_row, quantize_fp8_block, quantize_fp8_tensor, replacing=True)
