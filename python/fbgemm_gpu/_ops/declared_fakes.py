"""Registers the fake kernels that `#[operator(fake = ..)]` has compiled from the rules beside the operators."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .register import register_fake


def _register(name: str, source: str) -> None:
    function: Callable[..., Any] = eval(compile(source, f"<fake rule of {name}>", "eval"), {"torch": torch})
    register_fake(name)(function)


for _name, _source in _native.fakes():
    _register(_name, _source)
