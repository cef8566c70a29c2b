"""The fake kernels of the operators of fbgemm-quantize, and their forms that write a given tensor."""

import torch
from torch import Tensor

from ..split_embedding_configs import sparse_type_int_to_dtype
from .common import store
from .register import register_decomposition, register_fake


def _width(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.dim() else 1


def _groups(tensor: Tensor, size: int) -> int:
    return (_width(tensor) + size - 1) // size


def _bytes(tensor: Tensor, width: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], width), dtype=torch.uint8)


def _floats(tensor: Tensor, width: int, output_dtype: int = 0) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], width), dtype=sparse_type_int_to_dtype(output_dtype))


@register_fake(*(f"{kind}ToFused8BitRowwiseQuantized" for kind in ("Float", "Half", "FloatOrHalf")))
def _to_int8(t: Tensor) -> Tensor:
    return _bytes(t, (_width(t) if t.device.type == "cpu" else 4 * _groups(t, 4)) + 8)


@register_fake("Fused8BitRowwiseQuantizedToFloat", "Fused8BitRowwiseQuantizedToFloatOrHalf")
def _from_int8(input: Tensor, output_dtype: int = 0, last: bool = True, wide: bool = True) -> Tensor:
    return _floats(input, _width(input) - (8 if wide else 4), output_dtype)


register_fake("Fused8BitRowwiseQuantizedToHalf")(lambda input: _from_int8(input, 1))
register_fake("Fused8BitRowwiseQuantizedToBfloat16")(lambda input: _from_int8(input, 5))


@register_fake("Fused8BitRowwiseQuantizedToFloatMixedDim")
def _from_mixed(input: Tensor, offsets: Tensor, output_dtype: int) -> Tensor:
    return _floats(input, _width(input) - 8 * (offsets.shape[0] - 1), output_dtype)


@register_fake(*(f"{kind}ToFusedNBitRowwiseQuantizedSBHalf" for kind in ("Float", "Half", "FloatOrHalf")))
@register_fake("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax")
def _to_nbit(input: Tensor, bit_rate: int, ranges: Tensor | None = None) -> Tensor:
    return _bytes(input, _width(input) * bit_rate // 8 + 4)


@register_fake(*(f"FusedNBitRowwiseQuantizedSBHalf{to}" for to in ("ToFloat", "ToFloatOrHalf", "FrontToFloatOrHalf")))
def _from_nbit(input: Tensor, bit_rate: int, output_dtype: int = 0, last: bool = True) -> Tensor:
    return _floats(input, (_width(input) - 4) * (8 // bit_rate), output_dtype)


register_fake("FusedNBitRowwiseQuantizedSBHalfToHalf")(lambda input, bit_rate: _from_nbit(input, bit_rate, 1))


@register_fake("FloatToFP8RowwiseQuantized")
def _to_fp8(t: Tensor, forward: bool) -> Tensor:
    return _bytes(t, 4 * _groups(t, 4) + 8)


@register_fake("FP8RowwiseQuantizedToFloat")
def _from_fp8(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    return _from_int8(input, output_dtype)


@register_fake("FloatToPaddedFP8RowwiseQuantized")
def _to_padded_fp8(t: Tensor, forward: bool, row_dim: int) -> Tensor:
    return _bytes(t, _groups(t, row_dim) * (row_dim + 8))


@register_fake("PaddedFP8RowwiseQuantizedToFloat")
def _from_padded_fp8(input: Tensor, forward: bool, row_dim: int, width: int = -1, output_dtype: int = 0) -> Tensor:
    return _floats(input, torch.library.get_ctx().new_dynamic_size() if width < 0 else width, output_dtype)  # type: ignore[arg-type]


@register_fake("fbgemm_rs::quantize_mx4")
def _to_mx4(input: Tensor, group_size: int, *settings: object) -> Tensor:
    return _bytes(input, _groups(input, group_size) * (group_size // 2 + 1))


register_fake("quantize_mx", "quantize_mx_cuda")(lambda input, *settings: _to_mx4(input, settings[4]))


@register_fake("dequantize_mx", "fbgemm_rs::dequantize_mx4")
def _from_mx4(input: Tensor, group_size: int, ebits: int = 2, output_dtype: int = 0) -> Tensor:
    return _floats(input, _groups(input, group_size // 2 + 1) * group_size, output_dtype)


@register_fake("dequantize_mx_cuda")
def _from_mx4_as(input: Tensor, group_size: int, output_dtype: int = 0) -> Tensor:
    return _floats(input, _groups(input, group_size // 2 + 1) * group_size, output_dtype)


@register_decomposition("FloatToFused8BitRowwiseQuantizedOut")
def _to_int8_out(output: Tensor, input: Tensor) -> Tensor:
    result = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(input)
    return store("FloatToFused8BitRowwiseQuantizedOut", output, result)


@register_decomposition("Fused8BitRowwiseQuantizedToFloatOut")
def _from_int8_out(output: Tensor, input: Tensor, last: bool = True, wide: bool = True) -> Tensor:
    result = torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloatOrHalf(input, 0, last, wide)
    return store("Fused8BitRowwiseQuantizedToFloatOut", output, result)
