"""Lets `torch.jit.script` take a training module.

The scripted module shares the original's tensors, and calls back into it. So both train the same tables by the same
rules, and `torch.jit.save` refuses it, as it does FBGEMM's.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

_Class = TypeVar("_Class", bound=type[Module])
_Function = TypeVar("_Function", bound=Callable[..., Any])

#: What torch calls on a module, and a scripted one would otherwise do to its own attributes.
_HOOKS = ("_apply", "_save_to_state_dict", "_load_from_state_dict")


def _stays_python(function: _Function) -> _Function:
    """A torch without TorchScript needs no mark."""
    return torch.jit.ignore(function) if hasattr(torch.jit, "script") else function


def _prepare(module: Module) -> Module:
    """Gives the module a tensor that refers back to it, since a scripted module can hold no other Python object."""
    anchor = torch.empty(0, device="cpu")
    vars(anchor)["module"] = module
    module._anchor = anchor
    return module


def _original(anchor: Tensor) -> Module:
    module: Module | None = vars(anchor).get("module")
    if module is None:
        raise RuntimeError("a scripted training module cannot be copied: copy the original, and script that")
    return module


@_stays_python
def forward(
    anchor: Tensor, tensors: dict[str, Tensor | None], batch_size_per_feature_per_rank: list[list[int]] | None
) -> Tensor:
    """The original's `forward`, on arguments by name."""
    output: Tensor = _original(anchor).forward(
        **tensors, batch_size_per_feature_per_rank=batch_size_per_feature_per_rank
    )
    return output


def _delegated(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(self, torch.jit.ScriptModule):
            return method(self, *arguments, **keywords)
        original = _original(self._anchor)
        result = method(original, *arguments, **keywords)
        if method.__name__ in _HOOKS:
            _share_tensors(original, self)
        return self if result is original else result

    return _stays_python(call)


def _share_tensors(original: Module, scripted: Module) -> None:
    """A move or a load may have given the original other tensors."""
    for name, tensor in {**original._buffers, **original._parameters}.items():
        setattr(scripted, name, tensor)


def scriptable(cls: _Class) -> _Class:
    """Makes a scripted module of this class call the original's public methods, and its ways to move, save and load."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        is_own_public = not name.startswith("_") and not hasattr(Module, name)
        is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
        if (is_own_public and not is_static) or name in _HOOKS:
            setattr(cls, name, _delegated(method))
    cls.__prepare_scriptable__ = _prepare  # type: ignore[attr-defined]
    return cls
