"""The fake kernels of the GEMMs, and the decompositions of those that may write into an argument and return it."""

from typing import Any

import torch
from torch import Tensor

from .. import _operators
from .register import register_decomposition, register_fake


@register_fake(
    *("f8f8bf16" + form for form in ("", "_lite", "_tensorwise", "_blockwise", "_groupwise", "_groupwise_grouped")),
    *("f8f8bf16_rowwise" + form for form in ("", "_grouped_stacked", "_grouped_dynamic")),
    *("bf16i4bf16_rowwise" + form for form in ("", "_batched")),
    *("bf16i4bf16_shuffled" + form for form in ("", "_batched", "_grouped")),
    *("f8i4bf16" + form for form in ("_rowwise", "_shuffled", "_shuffled_grouped")),
    *(types + "_fast_gemv" for types in ("bf16", "bf16fp8bf16", "fp8fp8bf16")),
    *("i8i8bf16", "i8i8bf16_dynamic", "bf16bf16bf16_grouped_dynamic"),
)
def _gemm(x: Tensor, w: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], w.shape[-2], dtype=x.dtype if x.dtype == torch.half else torch.bfloat16)


@register_fake("f8f8bf16_rowwise_grouped", "bf16bf16bf16_grouped")
def _separate(x: list[Tensor], w: list[Tensor], *rest: object) -> list[Tensor]:
    return [_gemm(*pair) for pair in zip(x, w, strict=True)]


@register_fake("f8f8bf16_rowwise_grouped_cat", "bf16bf16bf16_grouped_cat")
def _joined(x: list[Tensor], w: list[Tensor], *rest: object) -> Tensor:
    results = _separate(x, w)
    return results[0].new_empty(sum(result.shape[0] for result in results), *results[0].shape[1:])


@register_fake("fbgemm_rs::product")
def _described(name: str, x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    # Arguments at the end that have their defaults are left out.
    given = dict(enumerate(rest))
    sizes = given.get(4)
    grouping = given.get(6, "")
    dtype = given.get(10)
    result = _gemm(x, w)
    groups = [sizes.numel()] if sizes is not None and grouping.startswith("column") else []
    return result.new_empty(*groups, *result.shape, dtype=dtype)


@register_fake("f8f8bf16_conv")
def _convolved(
    x: Tensor, filters: Tensor, scale: Tensor, padding: list[int], stride: list[int], dilation: list[int]
) -> Tensor:
    is_innermost = x.shape[1] > 1 and x.stride(1) == 1
    channels_first = x.shape[1] == filters.shape[1] and (x.shape[4] != filters.shape[4] or is_innermost)
    axes = slice(2, 5) if channels_first else slice(1, 4)
    sweeps = zip(x.shape[axes], filters.shape[axes], padding, stride, dilation, strict=True)
    stops = [(extent + 2 * pad - 1 - (taps - 1) * gap) // step + 1 for extent, taps, pad, step, gap in sweeps]
    result = x.new_empty(x.shape[0], *stops, filters.shape[0], dtype=torch.bfloat16)
    return result.movedim(4, 1) if channels_first else result


def _transposed(matrices: Tensor) -> Tensor:
    """What has too few axes stays as it is, for the GEMM to refuse."""
    return matrices.mT if matrices.dim() > 1 else matrices


def multiply(name: str, x: Tensor, w: Tensor, output: Tensor | None = None, **options: Any) -> Tensor:
    if output is None:
        result: Tensor = torch.ops.fbgemm_rs.product(name, x, w, **options)
        return result
    torch.ops.fbgemm_rs.product_into(output, name, x, w, **options)
    if output.dim() != 1 and output.numel() != 0:
        return output
    # A flat or empty `output` comes back in the result's shape.
    groups = [options["sizes"].numel()] if options.get("grouping", "").startswith("column") else []
    return output.view(*groups, *x.shape[:-1], w.shape[-2])


@register_decomposition("f8f8bf16_cublas")
def f8f8bf16_cublas(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    fast: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    return multiply("f8f8bf16_cublas", x, w, output, x_scale=x_scale, w_scale=w_scale, fast=fast)


@register_decomposition("f8f8bf16_rowwise_batched")
def f8f8bf16_rowwise_batched(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    fast: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    return multiply("f8f8bf16_rowwise_batched", x, w, output, x_scale=x_scale, w_scale=w_scale, bias=bias, fast=fast)


@register_decomposition("bf16bf16bf16_grouped_stacked")
def bf16bf16bf16_grouped_stacked(
    x: Tensor, w: Tensor, sizes: Tensor, output: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    return multiply("bf16bf16bf16_grouped_stacked", x, w, output, sizes=sizes, processors=num_sms)


@register_decomposition("bf16bf16bf16_grouped_grad")
def bf16bf16bf16_grouped_grad(
    x: Tensor, w: Tensor, sizes: Tensor, output: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    return multiply("bf16bf16bf16_grouped_grad", x, w, output, sizes=sizes, processors=num_sms)


@register_decomposition("bf16bf16bf16_grouped_wgrad")
def bf16bf16bf16_grouped_wgrad(
    x: Tensor, w: Tensor, sizes: Tensor, output: Tensor | None = None, adds: bool = False, num_sms: int | None = None
) -> Tensor:
    name = "bf16bf16bf16_grouped_wgrad"
    options = {"adds": True} if adds else {}
    if adds and output is None:
        raise RuntimeError(f"{name}: `output` must be a tensor under `output_accum`, but is None")
    return multiply(
        name, _transposed(x), _transposed(w), output, sizes=sizes, grouping="columns", processors=num_sms, **options
    )


def _micro(name: str, x: Tensor, w: Tensor, scales: tuple[Tensor, Tensor], mx: bool, **options: Any) -> Tensor:
    """Scales often come as plain bytes, so the caller says what they are."""
    dtype = torch.float8_e8m0fnu if mx else torch.float8_e4m3fn
    x_scale, w_scale = ((scale if scale.dim() else scale[None]).view(dtype) for scale in scales)
    return multiply(name, x, w, x_scale=x_scale, w_scale=w_scale, **options)


def _fp4(codes: Tensor) -> Tensor:
    """Pairs of codes come in any type of one byte. The GEMM refuses other types."""
    return codes.view(torch.uint8) if codes.element_size() == 1 else codes


@register_decomposition("f4f4bf16")
def f4f4bf16(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, output: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    return multiply_fp4("f4f4bf16", x, w, (x_scale, w_scale), scale is None, output=output, scale=scale)


# vLLM calls it as FBGEMM had it before there was an `output`.
_operators.define_overload(
    "f4f4bf16.use_mx(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? global_scale=None, "
    "bool use_mx=True) -> Tensor"
)


@register_decomposition("f4f4bf16.use_mx")
def _f4f4bf16_by_flag(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, scale: Tensor | None = None, use_mx: bool = True
) -> Tensor:
    return multiply_fp4("f4f4bf16", x, w, (x_scale, w_scale), use_mx, scale=scale)


def multiply_fp4(name: str, x: Tensor, w: Tensor, scales: tuple[Tensor, Tensor], mx: bool, **options: Any) -> Tensor:
    return _micro(name, _fp4(x), _fp4(w), scales, mx, **options)


def _by_offsets(name: str, x: Tensor, w: Tensor, scales: tuple[Tensor, Tensor], mx: bool, **options: Any) -> Tensor:
    """`w` comes transposed. Groups share out the rows if it is a stack, and otherwise the columns."""
    return _micro(
        name, x, _transposed(w), scales, mx, grouping="row ends" if w.dim() == 3 else "column ends", **options
    )


@register_decomposition("f4f4bf16_grouped_mm")
def f4f4bf16_grouped_mm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    mx = x_scale.dtype == torch.float8_e8m0fnu or (x_scale.dtype != torch.float8_e4m3fn and scale is None)
    options = {"sizes": offsets, "output": output, "scale": scale}
    return _by_offsets("f4f4bf16_grouped_mm", _fp4(x), _fp4(w), (x_scale, w_scale), mx, **options)


@register_decomposition("mx8mx8bf16_grouped_mm")
def mx8mx8bf16_grouped_mm(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, offsets: Tensor, output: Tensor | None = None
) -> Tensor:
    return _by_offsets("mx8mx8bf16_grouped_mm", x, w, (x_scale, w_scale), True, sizes=offsets, output=output)
