"""Row-wise and block-wise FP8 quantizers and GEMMs. Arguments that only choose among Triton kernels have no effect.

Importing this also defines the operators that FBGEMM has under `torch.ops.triton`.
"""

from typing import Any

import torch
from torch import Tensor

from ...._ops import triton_names
from ...._ops.genai_gemm import multiply

__all__ = [
    "dequantize_fp8_block",
    "dequantize_fp8_packed_row",
    "dequantize_fp8_row",
    "get_fp8_constants",
    "matmul_fp8_block",
    "matmul_fp8_row",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_packed_row",
    "quantize_fp8_packed_row_raw",
    "quantize_fp8_row",
    "scale_fp8_row",
    "supports_float8_fnuz",
    "to_mxfp8",
    "triton_quantize_fp8_block",
    "triton_quantize_fp8_group",
    "triton_quantize_fp8_packed_row",
    "triton_quantize_fp8_row",
]

_ops = torch.ops.fbgemm_rs
_CEIL = 4


def get_fp8_constants() -> tuple[torch.dtype, Any, float, float]:
    """The FP8 type, `None` in place of Triton's name for it, its largest number, and the floor under a magnitude."""
    return torch.float8_e4m3fn, None, 448.0, 1e-12


def supports_float8_fnuz(throw_on_hip_incompatibility: bool = True) -> bool:
    """Never: FP8 has the same types on every device."""
    return False


def _quantize(
    x: Tensor,
    block: list[int],
    bound: Tensor | None,
    device: torch.device | None,
    valid: Tensor | None = None,
    sizes: Tensor | None = None,
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    codes, scales = _ops.quantize_fp8(x, block, triton_names.as_bound(bound, x), valid, sizes, transposed)
    return (codes, scales) if device is None else (codes.to(device), scales.to(device))


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row. Each matrix counts as zero from its row in `zero_start_index_M` on."""
    return _quantize(triton_names.aligned(a, align_rows_to), [], scale_ub, output_device, zero_start_index_M)


def triton_quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    align_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    return quantize_fp8_row(a, scale_ub, zero_start_index_M, align_rows_to=align_rows_to)


def quantize_fp8_packed_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    return quantize_fp8_row(a, scale_ub, zero_start_index_M, use_triton, output_device)


def _packed(codes: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes.view(torch.uint8), scales[..., None].view(torch.uint8)], -1).view(codes.dtype)


def quantize_fp8_packed_row_raw(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> Tensor:
    """Each row's codes, followed by the four bytes of its scale."""
    return _packed(*quantize_fp8_row(a, scale_ub, zero_start_index_M, use_triton, output_device))


def triton_quantize_fp8_packed_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    return_only_packed: bool | None = False,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    codes, scales = quantize_fp8_row(a, scale_ub, zero_start_index_M)
    return (None, None, _packed(codes, scales)) if return_only_packed else (codes, scales, _packed(codes, scales))


def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """Codes, and a matrix with a scale for each block, which is transposed unless `k_major`."""
    return _quantize(x, [block_m, block_k], scale_ub, output_device, transposed=not k_major)


def triton_quantize_fp8_block(
    x: Tensor, block_m: int = 256, block_k: int = 256, scale_ub: Tensor | None = None, k_major: bool = True
) -> tuple[Tensor, Tensor]:
    return quantize_fp8_block(x, block_m, block_k, scale_ub, k_major=k_major)


def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """Blocks of one row. With `m_sizes`, the scales lie as `f8f8bf16_groupwise_grouped` takes them."""
    return _quantize(x, [1, group_size], scale_ub, output_device, sizes=m_sizes, transposed=not k_major)


def triton_quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    return quantize_fp8_group(x, group_size, scale_ub, m_sizes, k_major)


def to_mxfp8(data_hp: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """A power of two for each block of a row, and then the codes."""
    codes, scales = _ops.quantize_mx(data_hp, False, block_size, _CEIL, False)
    return scales.view(*data_hp.shape[:-1], scales.shape[-1]), codes


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    values: Tensor = _ops.rescale(xq, x_scale, None, [], torch.bfloat16)
    return values


def dequantize_fp8_packed_row(xq: Tensor) -> Tensor:
    scales = xq.view(torch.uint8)[..., -4:].flatten().clone().view(torch.float32)
    return dequantize_fp8_row(xq[..., :-4], scales)


def dequantize_fp8_block(xq: Tensor, x_scale: Tensor, block_m: int = 256, block_k: int = 256) -> Tensor:
    values: Tensor = _ops.rescale(xq, x_scale, None, [block_m, block_k], torch.bfloat16)
    return values


def scale_fp8_row(a: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """Multiplies each row and each column of a GEMM's output by its scale."""
    values: Tensor = _ops.rescale(a, x_scale, w_scale, [], a.dtype)
    return values


def matmul_fp8_row(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    bias: Tensor | None = None,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
    imprecise_acc: bool = False,
    tma_persistent: bool = True,
    no_use_persistent: bool | None = None,
    use_persistent: bool | None = None,
    use_warp_specialization: bool = False,
) -> Tensor:
    """`a @ b.T`, with a scale for each row of both."""
    options = {"bias": bias, "fast": fp8_fast_accum, "dtype": dot_out_dtype}
    return multiply("matmul_fp8_row", a, b, None, x_scale=a_scale, w_scale=b_scale, **options)


def matmul_fp8_block(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_block_m: int = 256,
    scale_block_n: int = 256,
    scale_block_k: int = 256,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
) -> Tensor:
    """`a @ b.T`, with a scale for each block of both."""
    blocks = [scale_block_m, scale_block_n, scale_block_k]
    return multiply("matmul_fp8_block", a, b, x_scale=a_scale, w_scale=b_scale, blocks=blocks, dtype=dot_out_dtype)


triton_names.define(
    quantize_fp8_row, quantize_fp8_packed_row, quantize_fp8_packed_row_raw, matmul_fp8_row, matmul_fp8_block
)
