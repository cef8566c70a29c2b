"""NVFP4 back to floats, for checks."""

import torch
from torch import Tensor

from fbgemm_gpu.experimental.gemm.triton_gemm.fp4_quantize import _global_scale

from .fp4_quantize import _from_blocked

_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def fp4_to_float(x: Tensor) -> Tensor:
    """Two FP32 values for each byte."""
    values = torch.tensor(_MAGNITUDES + [-magnitude for magnitude in _MAGNITUDES], device=x.device)
    pairs = x.view(torch.uint8).int()
    return values[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]


def scale_nvfp4(x: Tensor, scale: Tensor, global_scale: Tensor, group_size: int = 16) -> Tensor:
    """Multiplies a matrix of the codes' values by a plain matrix of their scales, which may be wider than needed."""
    groups = (x.shape[-1] + group_size - 1) // group_size
    rows = x.shape[0]
    scales = scale.view(torch.float8_e4m3fn).view(rows, -1 if rows else groups)[:, :groups].float() / global_scale
    values: Tensor = torch.ops.fbgemm_rs.rescale(x, scales, None, [1, group_size], torch.float32)
    return values


def global_scale_nvfp4(x: Tensor) -> Tensor:
    """`448 * 6 / max|x|`."""
    return _global_scale(x)


def dequantize_nvfp4(input_quantized: Tensor, scale: Tensor, global_scale: Tensor, group_size: int = 16) -> Tensor:
    """BF16 values, from codes and their tiles of scales."""
    values = fp4_to_float(input_quantized)
    matrix = values.flatten(0, -2)
    rows, columns = matrix.shape
    plain = _from_blocked(scale, (rows, (columns + group_size - 1) // group_size))
    return scale_nvfp4(matrix, plain, global_scale, group_size).bfloat16().view(values.shape)
