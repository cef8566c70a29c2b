"""Prepares weights for the INT4 and FP4 GEMMs."""

from math import prod

import torch
from torch import Tensor

from ..gemm.triton_gemm.fp8_gemm import quantize_fp8_row

__all__ = [
    "int4_row_quantize",
    "int4_row_quantize_zp",
    "pack_int4",
    "quantize_fp8_row",
    "quantize_int4_preshuffle",
    "scale_nvfp4_quant",
    "shuffle_slice",
]

_ops = torch.ops.fbgemm_rs


def pack_int4(x: Tensor) -> Tensor:
    """One byte for each two 4-bit integers of a row, the first in its low half."""
    packed: Tensor = _ops.pack_int4(x)
    return packed


def int4_row_quantize(x: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Codes from -8 to 7, one in each byte, and FP32 scales of shape `[groups, rows]`."""
    codes, scales = _ops.quantize_int4(_widened(x), group_size, False, False)
    return codes, scales


def int4_row_quantize_zp(x: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """As `int4_row_quantize`, with zero points: a value is about `code * scale + zero`."""
    codes, scales, zeros = _ops.quantize_int4(_widened(x), group_size, True, False)
    return codes, scales, zeros


def _widened(x: Tensor) -> Tensor:
    return x.bfloat16() if x.element_size() == 1 else x


def quantize_int4_preshuffle(
    w: Tensor, group_size: int = 128, dtype: str = "fp8", use_zp: bool = True
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A matrix of weights, or a stack of them, for the `*i4bf16_shuffled*` GEMMs.

    `dtype` is that of the activations. With the codes come the groups' tables and the rows' scales for "fp8", or the
    groups' scales and zero points for "bf16".
    """
    if dtype not in ("fp8", "bf16"):
        raise NotImplementedError(f"quantize_int4_preshuffle: `dtype` must be 'fp8' or 'bf16', but is {dtype!r}")
    for_fp8 = dtype == "fp8"
    stack = w.shape[:-2]
    w, row_scales = quantize_fp8_row(w) if for_fp8 else (w, w)
    codes, *numbers = _ops.quantize_int4(_widened(w), group_size, use_zp and not for_fp8, True)
    kept = torch.float8_e4m3fn if for_fp8 else torch.bfloat16
    scales, *zeros = (n.unflatten(1, (*stack, w.shape[-2])).movedim(0, -2).to(kept).contiguous() for n in numbers)
    codes, scales = torch.ops.fbgemm.preshuffle_i4(codes, scales)
    return codes, (scales, row_scales if for_fp8 else zeros[0] if zeros else torch.zeros_like(scales))


def shuffle_slice(x: Tensor, dim: int, start: int, length: int, dtype: str = "fp8") -> Tensor:
    """The shuffled codes of `length` rows or columns of the weights that `x` has, from `start` on."""
    if dtype not in ("fp8", "bf16") or dim % x.dim() < x.dim() - 2:
        raise ValueError(f"shuffle_slice: {dtype!r} must be 'fp8' or 'bf16', and axis {dim} one of the last two")
    by_rows = dim % x.dim() == x.dim() - 2
    width = 32 if dtype == "fp8" else 16
    step = 16 if by_rows else width
    if start % step or length % step:
        raise ValueError(f"shuffle_slice: `start` and `length` must be multiples of {step}, but are {start}, {length}")
    *stack, rows, row_bytes = x.shape
    tiles = x.reshape(*stack, 2 * row_bytes // width, rows // 16, 8 * width)
    part = tiles.narrow(-2 if by_rows else -3, start // step, length // step)
    return part.reshape(*stack, *((length, row_bytes) if by_rows else (rows, length // 2)))


def scale_nvfp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of FP4 codes, and an E4M3 scale for every 16 columns, in tiles of 128 rows by 4 scales."""
    rows = prod(input.shape[:-1])
    width = input.shape[-1]
    codes = input.new_empty(rows, width // 2, dtype=torch.uint8)
    scales = input.new_empty((rows + 127) // 128 * 128, (width + 63) // 64 * 4, dtype=torch.uint8)
    torch.ops.fbgemm.scaled_fp4_quant(codes, input, scales, input_global_scale)
    return codes, scales.view(torch.float8_e4m3fn)
