"""Registers operators from code that may run twice."""

from collections.abc import Callable
from typing import Any

import torch

__all__ = ["TorchLibraryFragment"]


class TorchLibraryFragment:
    """A `torch.library.Library` that passes over the operators and kernels that exist already."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.lib = torch.library.Library(namespace, "FRAGMENT")

    def define(self, schema: str) -> None:
        """Defines an operator. Its schema has no namespace."""
        try:
            parsed = torch._C.parse_schema(schema.strip())
        except RuntimeError as error:
            raise ValueError(f"`schema` must be that of an operator, but is {schema!r}") from error
        known = torch._C._jit_get_schemas_for_operator(f"{self.namespace}::{parsed.name}")
        if all(other.overload_name != parsed.overload_name for other in known):
            self.lib.define(schema.strip())

    def register_dispatch(self, op_name: str, dispatch_key: str, fn: Callable[..., Any]) -> None:
        """Gives an operator its kernel for one key. That for `Meta` is its fake kernel too."""
        name = f"{self.namespace}::{op_name}"
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, dispatch_key):
            return
        if dispatch_key == "Meta":
            torch.library.register_fake(name, fn, lib=self.lib)
        else:
            self.lib.impl(op_name, fn, dispatch_key)

    def register(self, op_name: str, functors: dict[str, Callable[..., Any]]) -> None:
        """Gives an operator a kernel for each key."""
        for key, kernel in functors.items():
            self.register_dispatch(op_name, key, kernel)
