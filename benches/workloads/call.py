"""What all workloads are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    name: str
    #: Takes the number of the call, by which inputs rotate.
    run: Callable[[int], object]
    #: What the two packages must agree on, if that is not what the first call returns.
    result: object = None
    #: The largest relative difference between them.
    tolerance: float = 0.02


def operator(name: str, *arguments: object, label: str = "", **keywords: object) -> Call:
    function = getattr(torch.ops.fbgemm, name)
    return Call(f"{name}-{label}" if label else name, lambda _: function(*arguments, **keywords))


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def with_gradient(forward: Call, inputs: list[Tensor]) -> Call:
    """A call with its backward pass."""
    gradients = torch.utils._pytree.tree_map(torch.randn_like, forward.run(0))

    def run(number: int) -> object:
        outputs: Any = forward.run(number)
        return torch.autograd.grad(outputs, inputs, gradients)

    return Call(f"{forward.name}-gradient", run)
