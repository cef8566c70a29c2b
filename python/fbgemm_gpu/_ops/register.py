"""Decorators that give operators their fake kernels and gradients."""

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


def _implement(name: str, kernel: Callable[..., Any], key: str, with_keyset: bool = False) -> None:
    namespace, own = _qualified(name).split("::")
    _operators.LIBRARIES[namespace].impl(own, kernel, key, with_keyset=with_keyset)


def register_decomposition(*names: str, differentiable: bool = False) -> Callable[[Function], Function]:
    """Tracing sees the operators that the function calls in place of these. Plain calls run the native kernels.

    It is the fake kernel of an operator that hands an argument back, or returns `None` for a tensor, neither of which
    a compiler expects of an operator. If `differentiable`, autograd goes through the function too.
    """

    def register(function: Function) -> Function:
        for name in names:
            # The first serves meta tensors and functionalization, and the second dispatch modes and subclasses.
            _implement(name, function, "CompositeImplicitAutograd")
            _implement(name, function, "Python")
            if differentiable:
                _implement(name, function, "Autograd")
        return function

    return register


def define_composite(arguments: str) -> Callable[[Function], Function]:
    """Makes the function an operator of `fbgemm` with one result. Tracing and autograd see what it calls."""

    def register(function: Function) -> Function:
        _operators.define("fbgemm", f"{function.__name__}({arguments}) -> Tensor")
        _implement(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def _without_data(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor among real ones brings a call to its fake kernel, whose results are never written."""
    operator = name.rpartition("::")[2]

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        results = function(*arguments, **keywords)
        if any(type(leaf) is torch.Tensor and not leaf.is_meta for leaf in tree_leaves(results)):
            raise RuntimeError(f"{operator}: the tensors must be on one device, but only some are on `meta`")
        return results

    return checked


def register_fake(*names: str) -> Callable[[Function], Function]:
    """The function gives these operators' results on fake and meta tensors. The default namespace is `fbgemm`."""

    def register(function: Function) -> Function:
        for name in names:
            torch.library.register_fake(_qualified(name), _without_data(name, function))
        return function

    return register


def register_autograd(
    *names: str, setup_context: autograd.SetupContext, returns_offsets: bool = False
) -> Callable[[Function], Function]:
    """The function is these operators' backward pass, and `setup_context` saves for it: see `autograd.kernel`."""

    def register(function: Function) -> Function:
        for name in names:
            namespace, own = _qualified(name).split("::")
            operator = getattr(getattr(torch.ops, namespace), own).default
            kernel = autograd.kernel(operator, setup_context, function, returns_offsets)
            _implement(name, kernel, "Autograd", with_keyset=True)
        return function

    return register
