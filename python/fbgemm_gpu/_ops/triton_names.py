"""Defines the operators that FBGEMM and MSLK have under `torch.ops.triton`, and prepares their arguments.

A real MSLK in the same process defines some of the same names. Ours give way to it, whichever is imported first: a name
that exists is left alone, and torch lets a later `custom_op` replace an earlier one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def define(*functions: Callable[..., Any], replacing: bool = False) -> None:
    """Each function only calls other operators, so it is its own fake kernel."""
    for function in functions:
        if replacing or not hasattr(torch.ops.triton, function.__name__):
            operator = torch.library.custom_op(f"triton::{function.__name__}", function, mutates_args=())
            operator.register_fake(function)


def as_bound(bound: Tensor | float | None, values: Tensor) -> Tensor | None:
    """The functions also take a plain number as `scale_ub`."""
    return values.new_full((1,), bound, dtype=torch.float32) if isinstance(bound, int | float) else bound


def aligned(values: Tensor, multiple: int | None) -> Tensor:
    """Pads the rows with zeros, if their length is no multiple of this."""
    if multiple and values.shape[-1] % multiple:
        return torch.nn.functional.pad(values, (0, -values.shape[-1] % multiple))
    return values
