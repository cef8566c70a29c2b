"""FP4 quantizers: FBGEMM's, and those that MSLK has added, whose scales are a matrix of tiles."""

from math import prod

import torch
from torch import Tensor

from fbgemm_gpu.experimental.gemm.triton_gemm.fp4_quantize import *  # noqa: F403
from fbgemm_gpu.experimental.gemm.triton_gemm.fp4_quantize import _nvfp4, _to_blocked  # noqa: F401

FP4_E2M1_MAX = 6.0
FP8_E4M3_MAX = 448.0


def triton_quantize_nvfp4(
    x: Tensor, global_scale: Tensor | None, use_e8m0_scale: bool = False, use_precise_math: bool = True
) -> tuple[Tensor, Tensor]:
    """Without a global scale, that is 1. The arithmetic is always precise.

    The tiles are those of all rows together. They get a stack's leading axes if their rows divide evenly among those.
    """
    codes, scales = _nvfp4(torch.atleast_2d(x), global_scale, 16, powers_of_two=use_e8m0_scale)
    stack = x.shape[:-2]
    matrices = max(prod(stack), 1)
    rows, columns = scales.shape
    if rows % matrices == 0:
        scales = scales.view(*stack, rows // matrices, columns)
    return codes.view(torch.float4_e2m1fn_x2), scales


def quantize_nvfp4_naive(  # type: ignore[no-redef]
    xs: list[Tensor], global_scales: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    quantized = [triton_quantize_nvfp4(x, scale) for x, scale in zip(xs, global_scales, strict=True)]
    return [codes for codes, _ in quantized], [scales for _, scales in quantized]


def nvfp4_quantize_stacked(m_sizes: Tensor, input: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each group of rows has its own global scale. The scales have 127 more rows for each group than the input."""
    values = torch.atleast_2d(input).flatten(0, -2)
    rows = values.shape[0]
    codes, scales = _nvfp4(values, global_scale, 16, places=torch.ops.fbgemm_rs.locate_rows(m_sizes, rows))
    return codes.view(torch.float4_e2m1fn_x2), scales[: rows + 127 * m_sizes.numel()]


def cal_global_scale_mx4_as_nvfp4(x: Tensor) -> Tensor:
    """The global scale under which `use_e8m0_scale` gives the largest block a scale of 256."""
    largest = x.abs().amax() if x.numel() else x.new_zeros(())
    mantissa, exponent = torch.frexp(largest.float() / 4)
    return 256 / torch.exp2(exponent - ((mantissa > 0) & (mantissa <= 0.875)).float())


def triton_fake_quantize_nvfp4_per_tensor(
    input: Tensor, static_scales: Tensor | None = None, scale_ub: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The values as NVFP4 would round them, and the largest magnitude that was assumed."""
    rounded, amax = torch.ops.fbgemm.fake_quantize_nvfp4_per_tensor(input, static_scales, None, scale_ub)
    return rounded, amax


def _from_blocked(x: Tensor, original_shape: tuple[int, int]) -> Tensor:
    """The inverse of `_to_blocked`."""
    rows, columns = original_shape
    down = (rows + 127) // 128
    across = (columns + 3) // 4
    padded = x.reshape(down, across, 32, 4, 4).transpose(1, 3).reshape(128 * down, 4 * across)
    return padded[:rows, :columns].contiguous()
