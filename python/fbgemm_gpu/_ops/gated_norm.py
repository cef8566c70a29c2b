"""The fake kernel and the gradient of the norm, gate, concatenation and dropout around HSTU's attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .register import register_autograd, register_fake

_private = torch.ops.fbgemm_rs


class Settings(NamedTuple):
    """The operators' last arguments."""

    groups: int
    epsilon: float
    concat: bool
    dropout: float


def draw_seed(like: Tensor, dropout: float) -> Tensor | None:
    """It comes from torch's generator for the device and stays there, so each replay of a CUDA graph gets another."""
    return torch.randint(2**63 - 1, (1,), device=like.device) if dropout != 0 else None


@register_fake("fbgemm_rs::gated_norm")
def _normed(
    values: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor, seed: Tensor | None, *rest: Any
) -> Tensor:
    rows, width = values.shape
    return values.new_empty([rows, 3 * width if Settings(*rest).concat else width])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = inputs[5:]
    ctx.save_for_backward(*inputs[:5])


@register_autograd("fbgemm_rs::gated_norm", setup_context=_save_inputs)
def _gated_norm_backward(ctx: Any, grad: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError("gated_norm: `create_graph` must be off, since there is no second derivative")
    inputs = ctx.saved_tensors
    gate = inputs[1]
    of_gate = None if gate is None else gate.new_empty(gate.shape)
    of_values, of_weight, of_bias = _private.gated_norm_backward.default(grad, of_gate, *inputs, *ctx.settings)
    return of_values, of_gate, of_weight, of_bias
