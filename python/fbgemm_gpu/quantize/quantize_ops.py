"""The MX4 operators, with defaults."""

import torch
from torch import Tensor

from ..quantize_utils import RoundingMode

__all__ = ["dequantize_mx", "quantize_mx"]


def quantize_mx(
    input: Tensor,
    scale_bits: int = 8,
    elem_ebits: int = 2,
    elem_mbits: int = 3,
    elem_max_norm: float = 6.0,
    mx_group_size: int = 32,
    rounding_mode: RoundingMode | int = RoundingMode.even,
) -> Tensor:
    """Each `mx_group_size` values become 4-bit floats and then a byte with their exponent.

    The four numbers that describe the type must have their defaults. `quantize_utils.fp32_to_mx4` has more choices.
    """
    element = (scale_bits, elem_ebits, elem_mbits, elem_max_norm)
    return torch.ops.fbgemm.quantize_mx(input, *element, mx_group_size, rounding_mode)  # type: ignore[no-any-return]


def dequantize_mx(input: Tensor, mx_group_size: int = 32) -> Tensor:
    """The inverse of `quantize_mx`, in F32."""
    return torch.ops.fbgemm.dequantize_mx(input, mx_group_size)  # type: ignore[no-any-return]
