"""The MXFP4 and NVFP4 quantizers, whose results the `f4f4bf16` GEMMs take.

Codes come in pairs, and scales as flat tiles of 128 rows by 4. In a stack, each group of rows has whole tiles.
NVFP4 scales are always rounded to nearest, so `rounding_mode` has no effect on them, and `EPS` is only for `*_rms`.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ...._ops.triton_names import aligned
from ...._unsupported import require_defaults
from ....quantize_utils import RoundingMode

__all__ = [
    "RoundingMode",
    "calculate_group_max",
    "fused_single_block_cumsum_and_segmented_arange",
    "get_nvfp4_global_scales_naive",
    "mega_fp4_pack",
    "mega_fp4_quantize_kernel",
    "mega_fp4_unpack",
    "nvfp4_fused_padding_cumsum_and_segmented_arange",
    "nvfp4_triton_cumsum",
    "quantize_nvfp4_naive",
    "triton_nvfp4_quant_stacked",
    "triton_nvfp4_quant_stacked_rms",
    "triton_nvfp4_quant_stacked_silu",
    "triton_quantize_mx4_unpack",
    "triton_rms_quantize_mx4_unpack",
    "triton_scale_nvfp4_quant",
    "triton_scale_nvfp4_quant_rms",
    "triton_scale_nvfp4_quant_silu",
    "triton_silu_quantize_mx4_unpack",
]

_ops = torch.ops.fbgemm_rs


def _require_e2m1(ebits: int, mbits: int, stochastic_casting: bool) -> None:
    require_defaults(ebits=(ebits, 2), mbits=(mbits, 1), stochastic_casting=(stochastic_casting, False))


def _for_each_value(weight: Tensor | None, values: Tensor) -> Tensor | None:
    """A weight has an element for each value, in any shape, or is one row."""
    if weight is None:
        return None
    return weight.reshape(values.shape) if weight.numel() == values.numel() else weight.expand_as(values)


def _mx4(
    values: Tensor, group_size: int, rounding_mode: int, weight: Tensor | None = None, epsilon: float | None = None
) -> tuple[Tensor, Tensor]:
    weight = _for_each_value(weight, values)
    if weight is not None:
        values = aligned(values, group_size)
        weight = aligned(weight, group_size)
    codes, scales = _ops.quantize_mx(values, True, group_size, int(rounding_mode), True, weight, epsilon)
    return codes, scales.flatten()


def _nvfp4(
    values: Tensor,
    global_scale: Tensor | None,
    group_size: int,
    *,
    powers_of_two: bool = False,
    tiled: bool = True,
    places: Sequence[Tensor] = (),
    weight: Tensor | None = None,
    epsilon: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The scales are a matrix of E4M3."""
    global_scale = None if global_scale is None else global_scale.float().contiguous()
    weight = _for_each_value(weight, values)
    options = (group_size, powers_of_two, tiled, list(places), weight, epsilon)
    codes, scales = _ops.quantize_nvfp4(values, global_scale, *options)
    return codes, scales


def _as_flat_bytes(quantized: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    codes, scales = quantized
    return codes, scales.view(torch.uint8).flatten()


def _rows(values: Tensor) -> int:
    return prod(values.shape[:-1])


def _to_blocked(x: Tensor) -> Tensor:
    """A plain matrix of scales as flat tiles. It is private in FBGEMM too, but its clients import it."""
    no_groups = x.new_empty(0, dtype=torch.int64)
    tiles: Tensor = _ops.swizzle_scales(x.view(torch.uint8), no_groups)
    return tiles.view(x.dtype).flatten()


def triton_quantize_mx4_unpack(
    input: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> tuple[Tensor, Tensor]:
    """Codes, and an E8M0 scale for each group as `int8`. By default its exponent is rounded up."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    codes, scales = _mx4(input, group_size, rounding_mode)
    return codes, scales.view(torch.int8)


def triton_silu_quantize_mx4_unpack(
    a: Tensor,
    b: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> tuple[Tensor, Tensor]:
    """MXFP4 of `silu(a) * b`, with rows padded to whole groups."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    return _mx4(a, group_size, rounding_mode, b)


def triton_rms_quantize_mx4_unpack(
    a: Tensor,
    b: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """MXFP4 of `a` over the root mean square of each group, times `b`, with rows padded to whole groups."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    return _mx4(a, group_size, rounding_mode, b, EPS)


def triton_scale_nvfp4_quant(
    input: Tensor,
    input_global_scale: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
    use_e8m0_scale: bool = False,
) -> tuple[Tensor, Tensor]:
    """Codes, and an E4M3 scale for each group as `uint8`. With `use_e8m0_scale` the scales are powers of two."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, powers_of_two=use_e8m0_scale))


def triton_scale_nvfp4_quant_silu(
    input: Tensor,
    weight: Tensor,
    input_global_scale: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> tuple[Tensor, Tensor]:
    """NVFP4 of `silu(input) * weight`."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, weight=weight))


def triton_scale_nvfp4_quant_rms(
    input: Tensor,
    weight: Tensor,
    input_global_scale: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """NVFP4 of `input` over the root mean square of each group, times `weight`."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, weight=weight, epsilon=EPS))


def nvfp4_triton_cumsum(m_sizes: Tensor) -> Tensor:
    """The first row of each group of a stack, and their end."""
    offsets: Tensor = torch.ops.fbgemm.asynchronous_complete_cumsum(m_sizes)
    return offsets


def fused_single_block_cumsum_and_segmented_arange(m_sizes: Tensor, N: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first row of each group among the scales, and for each of `N` rows its group and its place in that."""
    starts, groups, within = _ops.locate_rows(m_sizes, N)
    return starts, groups, within


nvfp4_fused_padding_cumsum_and_segmented_arange = fused_single_block_cumsum_and_segmented_arange


def calculate_group_max(input: Tensor, m_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The global scale of each group of a stack, which is `448 * 6 / max|value|`, and the group of each row."""
    _, groups, _ = _ops.locate_rows(m_sizes, _rows(input))
    return _ops.nvfp4_global_scales(input, m_sizes), groups.long()


def triton_nvfp4_quant_stacked(
    input: Tensor,
    input_global_scale: Tensor,
    belong_indices: Tensor,
    starting_row_after_padding: Tensor,
    row_within_tensor: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """NVFP4 of a stack, under one global scale or one for each group."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    places = (starting_row_after_padding, belong_indices, row_within_tensor)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, places=places))


def triton_nvfp4_quant_stacked_silu(
    input: Tensor,
    weight: Tensor,
    input_global_scale: Tensor,
    belong_indices: Tensor,
    starting_row_after_padding: Tensor,
    row_within_tensor: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """As `triton_scale_nvfp4_quant_silu`, for a stack."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    places = (starting_row_after_padding, belong_indices, row_within_tensor)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, places=places, weight=weight))


def triton_nvfp4_quant_stacked_rms(
    input: Tensor,
    weight: Tensor,
    input_global_scale: Tensor,
    belong_indices: Tensor,
    starting_row_after_padding: Tensor,
    row_within_tensor: Tensor,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """As `triton_scale_nvfp4_quant_rms`, for a stack."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    places = (starting_row_after_padding, belong_indices, row_within_tensor)
    return _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, places=places, weight=weight, epsilon=EPS))


def mega_fp4_quantize_kernel(
    m_sizes: Tensor,
    input: Tensor,
    input_global_scale: Tensor,
    optional_tensor_idx: Tensor | None = None,
    group_size: int = 16,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
    EPS: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """NVFP4 of a stack, and the first row of each group among the scales. It has no need of `optional_tensor_idx`."""
    _require_e2m1(ebits, mbits, stochastic_casting)
    places = _ops.locate_rows(m_sizes, _rows(input))
    codes, scales = _as_flat_bytes(_nvfp4(input, input_global_scale, group_size, places=places))
    return codes, scales, places[0]


def mega_fp4_pack(
    input: Tensor,
    input_global_scale: Tensor,
    group_size: int = 16,
    per_tensor: bool = False,
    m_sizes: Tensor | None = None,
) -> Tensor:
    """NVFP4 in one buffer with as many rows: all codes, and then all scales in plain order.

    With `per_tensor`, each group of `m_sizes` has its own global scale.
    """
    if per_tensor and m_sizes is None:
        raise ValueError("mega_fp4_pack: `m_sizes` must be a tensor under `per_tensor`, but is None")
    if input.shape[-1] % group_size:
        raise ValueError(f"mega_fp4_pack: `input` must have a multiple of {group_size} columns, not {input.shape[-1]}")
    places = _ops.locate_rows(m_sizes, _rows(input)) if per_tensor else ()
    codes, scales = _nvfp4(input, input_global_scale, group_size, tiled=False, places=places)
    packed = torch.cat([codes.flatten(), scales.view(torch.uint8).flatten()])
    return packed.view(*input.shape[:-1], codes.shape[-1] + scales.shape[-1])


def mega_fp4_unpack(m_sizes: Tensor, input: Tensor, group_size: int = 16) -> tuple[Tensor, Tensor, Tensor]:
    """Turns what `mega_fp4_pack` gives into what `mega_fp4_quantize_kernel` does."""
    group_bytes = group_size // 2 + 1
    if input.shape[-1] % group_bytes:
        raise ValueError(
            f"mega_fp4_unpack: `input` must have a multiple of {group_bytes} columns, not {input.shape[-1]}"
        )
    rows = _rows(input)
    scale_columns = input.shape[-1] // group_bytes
    code_columns = input.shape[-1] - scale_columns
    codes, scales = input.flatten().split([rows * code_columns, rows * scale_columns])
    tiles = _ops.swizzle_scales(scales.view(rows, scale_columns), m_sizes)
    starts, _, _ = _ops.locate_rows(m_sizes, rows)
    return codes.view(*input.shape[:-1], code_columns).clone(), tiles.flatten(), starts


def _global_scale(values: Tensor) -> Tensor:
    """That of one group with all rows."""
    sizes = values.new_full((1,), _rows(values), dtype=torch.int64)
    scales: Tensor = _ops.nvfp4_global_scales(values, sizes)
    return scales[0]


def get_nvfp4_global_scales_naive(
    xs: list[Tensor], ws: list[Tensor]
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """For each pair, the `global_scale` of its GEMM. Then the global scales of the `xs`, and those of the `ws`."""
    x_scales = [_global_scale(x) for x in xs]
    w_scales = [_global_scale(w) for w in ws]
    return [1 / (x_scale * w_scale) for x_scale, w_scale in zip(x_scales, w_scales, strict=True)], x_scales, w_scales


def quantize_nvfp4_naive(xs: list[Tensor], global_scales: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The codes of each tensor, and the scales of each."""
    quantized = [triton_scale_nvfp4_quant(x, scale) for x, scale in zip(xs, global_scales, strict=True)]
    return [codes for codes, _ in quantized], [scales for _, scales in quantized]
