"""What the definitions and gradients of several operators share."""

from typing import Any

import torch
from torch import Tensor


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The tensors in the type that torch's own arithmetic would give them."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def with_nones(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    """A backward pass's result: these gradients of the first arguments, with `None` for every other tensor."""
    given = [*gradients, *[None] * len(ctx.needs_input_grad)]
    return tuple(
        [None] * len(needed) if gradient is None and isinstance(needed, list) else gradient
        for gradient, needed in zip(given, ctx.needs_input_grad, strict=False)
    )
