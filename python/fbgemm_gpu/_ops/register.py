"""Decorators that give operators their shape functions and gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _operators

Function = TypeVar("Function", bound=Callable[..., Any])


def _qualified(name: str) -> str:
    return name if "::" in name else f"fbgemm::{name}"


def composite(schema: str) -> Callable[[Function], Function]:
    """Defines an operator of `fbgemm` as a function of other operators, which give it its shapes and gradients."""

    def register(function: Function) -> Function:
        _operators.define("fbgemm", schema)
        _operators.LIBRARIES["fbgemm"].impl(schema.split("(")[0], function, "CompositeImplicitAutograd")
        return function

    return register


def shapes(*names: str) -> Callable[[Function], Function]:
    """The function gives these operators' results on fake and meta tensors. The default namespace is `fbgemm`."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_fake(_qualified(name), function)
        return function

    return register


def gradient(*names: str, save: Callable[..., None] | None = None) -> Callable[[Function], Function]:
    """The function is these operators' backward pass, and `save(ctx, inputs, output)` keeps what it needs."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_autograd(_qualified(name), function, setup_context=save)
        return function

    return register
