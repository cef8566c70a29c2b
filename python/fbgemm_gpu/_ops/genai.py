"""The fake kernels of the GenAI quantizers and of the operators for mixtures of experts."""

from math import prod

import torch
from torch import Tensor

from .register import register_fake

FP8 = torch.float8_e4m3fn


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _scales(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.float32)


def _blocks(values: Tensor, rows: int, columns: int) -> tuple[int, int]:
    return (prod(values.shape[:-1]) + rows - 1) // rows, (values.shape[-1] + columns - 1) // columns


@register_fake("combine_shuffling")
def _by_expert(
    tokens: Tensor, counts: Tensor, start: int | None = None, end: int | None = None, padded: object = False
) -> tuple[Tensor, Tensor]:
    return _like(tokens), counts.new_empty((counts.shape[1] if end is None else end) - (start or 0) + 1)


@register_fake("quantize_fp8_per_row")
def _per_row(
    values: Tensor, rows: object = None, bound: object = None, dtype: torch.dtype | None = None, random: bool = False
) -> list[Tensor]:
    return [_like(values, dtype or FP8), _scales(values, prod(values.shape[:-1]))]


@register_fake("fake_quantize_nvfp4_per_tensor")
def _rounded_to_fp4(values: Tensor, given: Tensor | None = None, *rest: object) -> list[Tensor]:
    return [_like(values), _scales(values, 1) if given is None else _like(given)]


@register_fake("preshuffle_i4")
def _shuffle(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    table = [8] if scales.dtype == FP8 else []
    return _like(codes), scales.new_empty(*scales.shape[:-1], *table, scales.shape[-1])


@register_fake("fbgemm_rs::quantize_fp8")
def _fp8(
    values: Tensor, block: list[int], bound: object, valid: object, sizes: object, transposed: bool
) -> tuple[Tensor, Tensor]:
    if not block:
        return _like(values, FP8), _scales(values, *values.shape[:-1])
    return _like(values, FP8), _scales(values, *_blocks(values, *block)[:: -1 if transposed else 1])


@register_fake("fbgemm_rs::quantize_fp8_above")
def _fp8_above(values: Tensor, by_rows: bool, *rest: object) -> tuple[Tensor, Tensor]:
    return _like(values, FP8), _scales(values, *(values.shape[:-1] if by_rows else ()))


def _paired(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(*values.shape[:-1], values.shape[-1] // 2, dtype=dtype)


@register_fake("fbgemm_rs::quantize_int4")
def _int4(values: Tensor, group: int, with_zeros: bool, packed: bool) -> list[Tensor]:
    codes = _paired(values, torch.int8) if packed else _like(values, torch.int8)
    return [codes, *(_scales(values, *_blocks(values, 1, group)[::-1]) for _ in range(1 + with_zeros))]


def _micro_shape(values: Tensor, group: int, tiled: bool, stacked: int = 0) -> tuple[int, int]:
    rows, across = _blocks(values, 1, group)
    return (((rows + 127) // 128 + stacked) * 128, (across + 3) // 4 * 4) if tiled else (rows, across)


@register_fake("fbgemm_rs::quantize_mx")
def _mx(values: Tensor, fp4: bool, group: int, rounding: int, tiled: bool, *rest: object) -> tuple[Tensor, Tensor]:
    codes = _paired(values, torch.uint8) if fp4 else _like(values, FP8)
    return codes, values.new_empty(_micro_shape(values, group, tiled), dtype=torch.float8_e8m0fnu)


@register_fake("fbgemm_rs::quantize_nvfp4")
def _nvfp4(
    values: Tensor, scale: object, group: int, powers: bool, tiled: bool, places: list[Tensor], *rest: object
) -> tuple[Tensor, Tensor]:
    stacked = places[0].numel() - 1 if places else 0
    return _paired(values, torch.uint8), values.new_empty(_micro_shape(values, group, tiled, stacked), dtype=FP8)
