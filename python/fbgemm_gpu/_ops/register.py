"""Decorators that give operators their shape functions and gradients."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from .. import _operators
from . import autograd

Function = TypeVar("Function", bound=Callable[..., Any])


def _qualified(name: str) -> str:
    return name if "::" in name else f"fbgemm::{name}"


def composite(schema: str, traceable: bool = True) -> Callable[[Function], Function]:
    """Defines an operator of `fbgemm` as a function of other operators, which give it its shapes and gradients.

    A schema without a name takes the function's. Only such an operator may hand an argument back without alias marks.
    """
    return _implemented(schema, "CompositeImplicitAutograd", traceable)


def explicit(schema: str) -> Callable[[Function], Function]:
    """As `composite`, for an operator that tracing must not look into. It needs a shape function."""
    return _implemented(schema, "CompositeExplicitAutograd")


def _implemented(schema: str, key: str, traceable: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        named = function.__name__ + schema if schema.startswith("(") else schema
        _operators.define("fbgemm", named, traceable)
        _operators.LIBRARIES["fbgemm"].impl(named.split("(")[0], function, key)
        return function

    return register


def _without_data(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor among real ones brings a call to its shape function, whose results are never written."""
    operator = name.rpartition("::")[2]

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        results = function(*arguments, **keywords)
        if any(type(leaf) is torch.Tensor and not leaf.is_meta for leaf in tree_leaves(results)):
            raise RuntimeError(f"{operator}: the tensors must be on one device, but only some are on `meta`")
        return results

    return checked


def shapes(*names: str) -> Callable[[Function], Function]:
    """The function gives these operators' results on fake and meta tensors. The default namespace is `fbgemm`."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_fake(_qualified(name), _without_data(name, function))
        return function

    return register


def gradient(*names: str, save: autograd.SetupContext) -> Callable[[Function], Function]:
    """The function is these operators' backward pass, and `save` keeps what it needs: see `autograd.kernel`."""

    def register(function: Function) -> Function:
        for name in names:
            namespace, own = _qualified(name).split("::")
            kernel = autograd.kernel(getattr(getattr(torch.ops, namespace), own).default, save, function, False)
            _operators.LIBRARIES[namespace].impl(own, kernel, "Autograd", with_keyset=True)
        return function

    return register
