"""Closes the ways by which torch hands out a tensor's memory without asking its class."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_ADVICE = "another library would not see the rows that are in a table's cache or store: give it a `clone()`"
_library = torch.library.Library("aten", "IMPL")


class GuardedTensor(Tensor):
    """A tensor whose memory alone does not have its values."""

    def _shares_guard(self, other: Tensor) -> bool:
        """Whether `other` would read and write this tensor's memory rightly, as its `data`."""
        raise NotImplementedError

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(_ADVICE)

    @property
    def __cuda_array_interface__(self) -> Any:
        raise AttributeError(_ADVICE)


def _can_take_data(target: Tensor, source: Tensor) -> bool:
    """Torch asks this before `target.data = source`, and raises if not."""
    if isinstance(source, GuardedTensor) and not source._shares_guard(target):
        return False
    with torch._C.DisableTorchFunction():
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)  # type: ignore[no-any-return]


@functools.cache
def guard_data() -> None:
    # Only calls with a tensor subclass or a dispatch mode have this key.
    _library.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


@functools.wraps(torch._C._to_dlpack)
def _guarded_to_dlpack(data: Tensor, *arguments: Any, **options: Any) -> Any:
    if isinstance(data, GuardedTensor):
        raise BufferError(_ADVICE)
    return torch._C._to_dlpack(data, *arguments, **options)


def _replace_to_dlpack() -> None:
    """That function has no hook, so it is replaced in torch and in every module that has imported it by name."""
    for module in list(sys.modules.values()):
        if module is torch._C or not issubclass(type(module), ModuleType):
            continue
        # Asking a lazy module itself would load it.
        names = ModuleType.__getattribute__(module, "__dict__")
        names.update({name: _guarded_to_dlpack for name, value in names.copy().items() if value is torch._C._to_dlpack})


_replace_to_dlpack()
