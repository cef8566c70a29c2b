"""Defines `torch.ops.mslk`. Each operator decomposes into ours, so a compiled or exported graph holds those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._ops.genai_gemm import multiply, multiply_fp4

# A library takes its registrations with it when it is collected.
_LIBRARY = torch.library.Library("mslk", "FRAGMENT")

#: These have the schemas of their namesakes in `torch.ops.fbgemm`.
_UNCHANGED = (
    *("bf16bf16bf16_grouped" + form for form in ("", "_cat", "_dynamic", "_grad", "_stacked", "_wgrad")),
    *("bf16i4bf16_rowwise" + form for form in ("", "_batched")),
    *("bf16i4bf16_shuffled" + form for form in ("", "_batched", "_grouped")),
    *("f4f4bf16_grouped" + form for form in ("_mm", "_stacked")),
    *("f8f8bf16" + form for form in ("", "_blockwise", "_conv", "_cublas", "_tensorwise")),
    *("f8f8bf16_groupwise" + form for form in ("", "_grouped")),
    *("f8f8bf16_rowwise" + form for form in ("", "_batched", "_out")),
    *("f8f8bf16_rowwise_grouped" + form for form in ("", "_cat", "_dynamic", "_stacked")),
    *("f8i4bf16" + form for form in ("_rowwise", "_shuffled", "_shuffled_grouped")),
    *("i8i8bf16", "i8i8bf16_dynamic", "per_tensor_quantize_i8", "per_tensor_dynamic_quantize_i8"),
    *("quantize_fp8_per" + form for form in ("_row", "_tensor", "_tensor_fixed_scale")),
    *("get_fp8_per_tensor_scale", "fake_quantize_nvfp4_per_tensor", "preshuffle_i4"),
    *("index_shuffling", "combine_shuffling", "split_shuffling", "silu_mul", "silu_mul_quant"),
    *("gather_scale" + form for form in ("_dense_tokens", "_quant_dense_tokens")),
    *("scatter_add" + form for form in ("_along_first_dim", "_dense_tokens", "_padded_tokens")),
)


def _define(schema: str, function: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")


def _f4f4bf16(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor | None = None,
    scale: Tensor | None = None,
    mx_block_size: int = 32,
) -> Tensor:
    is_mx = scale is None
    blocks = [1, 1, mx_block_size] if is_mx else []
    return multiply_fp4("f4f4bf16", x, w, (x_scale, w_scale), is_mx, output=output, scale=scale, blocks=blocks)


def _mx8mx8bf16_grouped_mm(*arguments: Any) -> Any:
    """The last argument, `actual_num_tokens`, only chooses among MSLK's kernels."""
    return torch.ops.fbgemm.mx8mx8bf16_grouped_mm(*arguments[:6])


def _thirds(values: Tensor) -> list[Tensor]:
    """Three BF16 tensors whose sum is `values`, the smallest first. What is not finite counts as zero."""
    finite = values.nan_to_num(0, 0, 0)
    largest = torch.finfo(torch.bfloat16).max
    high = finite.clamp(-largest, largest).bfloat16()
    rest = finite - high
    middle = rest.bfloat16()
    return [(rest - middle).bfloat16(), middle, high]


def _joined(parts: list[Tensor], values: Tensor) -> Tensor:
    """What is not finite goes only into the last part, since the other operand's small thirds may have any sign."""
    last = torch.where(values.isfinite(), parts[-1], values.bfloat16())
    return torch.cat([*parts[:-1], last], -1)


def _bf16x9_gemm(x: Tensor, w: Tensor, output: Tensor | None = None) -> Tensor:
    """One BF16 GEMM of nine times the depth, over all pairs of the operands' thirds."""
    for name, operand in (("A", x), ("B", w)):
        if operand.dtype != torch.float32:
            raise RuntimeError(f"bf16x9_gemm: `{name}` must be float32, but is {operand.dtype}")
    wide_x = _joined([third for third in _thirds(x) for _ in range(3)], x)
    wide_w = _joined(_thirds(w) * 3, w)
    options = {"dtype": torch.float32} if output is None else {}
    return multiply("bf16x9_gemm", wide_x, wide_w, output, **options)


for _name in _UNCHANGED:
    _operator = getattr(torch.ops.fbgemm, _name).default
    _define(str(_operator._schema).removeprefix("fbgemm::"), _operator)

_OPERANDS = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_OUTPUT = "Tensor(a!)? output=None"
_define(f"f4f4bf16({_OPERANDS}, {_OUTPUT}, Tensor? global_scale=None, int mxfp4_block_size=32) -> Tensor", _f4f4bf16)
_define(
    f"mx8mx8bf16_grouped_mm({_OPERANDS}, Tensor offsets, {_OUTPUT}, int? actual_num_tokens=None) -> Tensor",
    _mx8mx8bf16_grouped_mm,
)
_define(f"bf16x9_gemm(Tensor A, Tensor B, {_OUTPUT}) -> Tensor", _bf16x9_gemm)
