"""FBGEMM's four `hstu_varlen_*` operators for tracing and autograd. They hand arguments back, so they decompose."""

from typing import Any

import torch
from torch import Tensor

from .attention import Caller, Options
from .register import register_decomposition

_ops = torch.ops.fbgemm_rs


def refuse_fp8(operator: str, quant_mode: int | None) -> None:
    if quant_mode is not None and quant_mode != -1:
        raise RuntimeError(f"{operator}: `quant_mode` must be -1, since FP8 is left out, but is {quant_mode}")


def divisor_of(scaling_seqlen: int, max_seqlen_q: int) -> int:
    """A `scaling_seqlen` of -1 means `max_seqlen_q`. One that a trace reads from a tensor stands for itself."""
    is_default = scaling_seqlen == -1
    if torch.compiler.is_compiling() or isinstance(is_default, torch.SymBool):
        # It loads SymPy, which eager programs need not wait for.
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        is_default = guard_or_false(is_default)
    return max_seqlen_q if is_default else scaling_seqlen


def _options(caller: int, given: dict[str, Any]) -> Options:
    return Options(
        caller,
        given["cu_seqlens_q"],
        given["cu_seqlens_k"],
        given["alpha"],
        divisor_of(given["scaling_seqlen"], given["max_seqlen_q"]),
        given["window_size_left"],
        given["window_size_right"],
        **{name: given[name] for name in Options._field_defaults if name in given},
    )


def _forward(caller: int, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    paging = [given.get(name) for name in ("kv_cache", "page_offsets", "page_ids", "last_page_lens")]
    output, _ = _ops.attention(given["q"], given["k"], given["v"], given["rab"], *_options(caller, given), *paging)
    return output, given["rab"]


def _backward(caller: int, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
    inputs = [given[name] for name in ("q", "k", "v", "rab")]
    *gradients, drab = _ops.attention_backward(
        given["dout"], None, None, None, given["has_drab"], *inputs, *_options(caller, given)
    )
    destinations = [given[name] for name in ("dq", "dk", "dv")]
    return *(new if to is None else to.copy_(new) for new, to in zip(gradients, destinations, strict=True)), drab


def _decompose(name: str, caller: int) -> None:
    is_forward = "fwd" in name
    parameters = getattr(torch.ops.fbgemm, name).default._schema.arguments
    defaults = {parameter.name.rstrip("_"): parameter.default_value for parameter in parameters}

    @register_decomposition(name, differentiable=is_forward)
    def decomposed(*arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
        given = defaults | dict(zip(defaults, arguments, strict=False))
        given |= {keyword.rstrip("_"): value for keyword, value in keywords.items()}
        refuse_fp8(name, given.get("quant_mode"))
        return _forward(caller, given) if is_forward else _backward(caller, given)


_decompose("hstu_varlen_fwd_80", Caller.FORWARD_80)
_decompose("hstu_varlen_fwd_90", Caller.FORWARD_90)
_decompose("hstu_varlen_bwd_80", Caller.BACKWARD_80)
_decompose("hstu_varlen_bwd_90", Caller.BACKWARD_90)
