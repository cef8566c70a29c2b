"""Between values and the pairs that an inference module's `split_embedding_weights` has."""

import torch
from torch import Tensor

from ...split_embedding_configs import QuantizationConfig, SparseType
from .common import to_device

__all__ = ["dequantize_embs", "fake_quantize_embs", "quantize_embs"]

_ops = torch.ops.fbgemm
_INTEGERS = (SparseType.INT8, SparseType.INT4, SparseType.INT2)
_FLOATS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


def _fp8(weight_ty: SparseType, config: QuantizationConfig | None) -> tuple[int, int, float]:
    if weight_ty != SparseType.FP8:
        raise NotImplementedError(f"`weight_ty` must be a type of inference tables, but is {weight_ty!r}")
    config = config or weight_ty.default_config()
    return config.get("exponent_bits"), config.get("exponent_bias"), config.get("max_position")


def quantize_embs(
    weight: Tensor, weight_ty: SparseType, fp8_config: QuantizationConfig | None = None
) -> tuple[Tensor, Tensor | None]:
    """The bytes of a table's values and, for an integer type, those of its FP16 scales and biases."""
    weight = weight.detach()
    if weight_ty in _FLOATS:
        return weight.to(weight_ty.as_dtype()).contiguous().view(torch.uint8), None
    if weight_ty not in _INTEGERS:
        return _ops.FloatToHFP8Quantized(weight.float(), *_fp8(weight_ty, fp8_config)), None
    if weight_ty != SparseType.INT8:
        rows = _ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(weight, weight_ty.bit_rate())
        return rows[:, :-4], rows[:, -4:]
    # As in FBGEMM, these codes are made for an FP32 scale and bias, which are rounded afterwards.
    rows = _ops.FloatOrHalfToFused8BitRowwiseQuantized(weight)
    header = rows[:, -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    if bool((header.half().isinf() & header.isfinite()).any()):
        raise ValueError(
            f"`weight` must fit a scale and a bias of type FP16, but needs {header.nan_to_num().abs().max()}"
        )
    return rows[:, : weight.shape[1]], header.half().view(torch.uint8)


def dequantize_embs(
    weights: Tensor,
    scale_shift: Tensor | None,
    weight_ty: SparseType,
    use_cpu: bool,
    fp8_config: QuantizationConfig | None = None,
) -> Tensor:
    """The values of such a pair: in the table's own type if tensors have that, and else in FP32."""
    if weights.dtype != torch.uint8 or (scale_shift is None) == (weight_ty in _INTEGERS):
        found = f"{weights.dtype} {'without' if scale_shift is None else 'with'} it"
        raise ValueError(f"`weights` must be uint8, with `scale_shift` for integer types alone, but is {found}")
    if scale_shift is not None:
        values = _ops.FusedNBitRowwiseQuantizedSBHalfToFloat(torch.cat([weights, scale_shift], 1), weight_ty.bit_rate())
    elif weight_ty in _FLOATS:
        values = weights.clone(memory_format=torch.contiguous_format).view(weight_ty.as_dtype())
    else:
        values = _ops.HFP8QuantizedToFloat(weights, *_fp8(weight_ty, fp8_config)[:2])
    return to_device(values, use_cpu)  # type: ignore[no-any-return]


def fake_quantize_embs(
    weights: Tensor,
    scale_shift: Tensor | None,
    dequant_weights: Tensor,
    weight_ty: SparseType,
    use_cpu: bool,
    fp8_config: QuantizationConfig | None = None,
) -> None:
    """Make a table and its values agree: an integer table gives the values, and any other takes them.

    FP8 values are then replaced by what the table holds.
    """
    if weight_ty not in _INTEGERS:
        weights.copy_(quantize_embs(dequant_weights, weight_ty, fp8_config)[0])
    if weight_ty not in _FLOATS:
        dequant_weights.detach().copy_(dequantize_embs(weights, scale_shift, weight_ty, use_cpu, fp8_config))
