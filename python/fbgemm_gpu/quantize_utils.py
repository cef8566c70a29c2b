"""Conversions between F32 and the narrow types that collectives send."""

import enum
import logging

import torch
from torch import Tensor

from .split_embedding_configs import FP8QuantizationConfig, SparseType

__all__ = [
    "RoundingMode",
    "TORCH_BFLOAT16_MAX",
    "TORCH_BFLOAT16_MIN",
    "TORCH_HALF_MAX",
    "TORCH_HALF_MIN",
    "bf16_to_fp32",
    "fp16_to_fp32",
    "fp32_to_bf16_with_clamp",
    "fp32_to_fp16_with_clamp",
    "fp32_to_hfp8_with_clamp",
    "fp32_to_mx4",
    "hfp8_to_fp32",
    "measure_fp16_quant_error",
    "mx4_to_float",
    "mx4_to_fp32",
]

TORCH_HALF_MIN: float = torch.finfo(torch.float16).min
TORCH_HALF_MAX: float = torch.finfo(torch.float16).max
TORCH_BFLOAT16_MIN: float = torch.finfo(torch.bfloat16).min
TORCH_BFLOAT16_MAX: float = torch.finfo(torch.bfloat16).max


class RoundingMode(enum.IntEnum):
    """How the largest magnitude of an MX4 group becomes its shared exponent."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


def _check_bits(ebits: int, mbits: int, total: int) -> None:
    if ebits + mbits != total:
        raise ValueError(f"`ebits` and `mbits` must add up to {total}, but are {ebits} and {mbits}")


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Each `group_size` values of a row become half as many bytes, and one more for their exponent.

    Random rounding draws its seed from torch's CPU generator. `use_triton` chooses between two of FBGEMM's kernels,
    and one serves both values here.
    """
    _check_bits(ebits, mbits, 3)
    mode = int(RoundingMode.even if rounding_mode is None else rounding_mode)
    seed = int(torch.randint(2**62, (), device="cpu")) if stochastic_casting or mode == RoundingMode.stochastic else 0
    return torch.ops.fbgemm_rs.quantize_mx4(tensor, group_size, ebits, mode, stochastic_casting, seed)  # type: ignore[no-any-return]


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | None = None,
) -> Tensor:
    """The inverse of `fp32_to_mx4`, in `output_dtype` or else FP32. A row's padding comes back as zeros."""
    _check_bits(ebits, mbits, 3)
    dtype = (output_dtype or SparseType.FP32).as_int()
    return torch.ops.fbgemm_rs.dequantize_mx4(tensor, group_size, ebits, dtype)  # type: ignore[no-any-return]


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    return tensor.clamp(TORCH_HALF_MIN, TORCH_HALF_MAX).to(torch.float16)


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    return tensor.clamp(TORCH_BFLOAT16_MIN, TORCH_BFLOAT16_MAX).to(torch.bfloat16)


def fp32_to_hfp8_with_clamp(tensor: Tensor, ebits: int = 4, mbits: int = 3, bias: int = 15) -> Tensor:
    _check_bits(ebits, mbits, 7)
    limit = FP8QuantizationConfig(ebits, bias).get("max_position")
    return torch.ops.fbgemm.FloatToHFP8Quantized(tensor, ebits, bias, limit)  # type: ignore[no-any-return]


def fp16_to_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32)


def bf16_to_fp32(tensor: Tensor) -> Tensor:
    """Reads any tensor of 16-bit elements as BF16."""
    return tensor.view(torch.bfloat16).to(torch.float32)


def hfp8_to_fp32(tensor: Tensor, ebits: int = 4, bias: int = 15) -> Tensor:
    return torch.ops.fbgemm.HFP8QuantizedToFloat(tensor.view(torch.uint8), ebits, bias)  # type: ignore[no-any-return]


def measure_fp16_quant_error(input_tensor: Tensor) -> None:
    """Log, at the level INFO, what a trip through FP16 does to a tensor."""
    numbers = input_tensor[~input_tensor.isnan()]
    back = fp16_to_fp32(fp32_to_fp16_with_clamp(numbers))
    errors = (back - numbers).abs()
    logging.getLogger(__name__).info(
        "of %d values, %d are NaN and %d become zero in FP16; the largest error is %g, and the mean %g",
        input_tensor.numel(),
        input_tensor.numel() - numbers.numel(),
        int(((back == 0) & (numbers != 0)).sum()),
        float(errors.max()) if errors.numel() else 0,
        float(errors.mean()),
    )
