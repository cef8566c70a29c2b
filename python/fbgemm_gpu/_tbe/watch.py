"""Notices that a loader has filled a module's `state_dict` in place, also from inside a compiled graph."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from .. import _operators
from .._ops.register import register_fake


def version(tensor: Tensor) -> int:
    """It changes with every write. A tensor that was made under `inference_mode` keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def loads(buffers: dict[str, Tensor | None]) -> int:
    """A number that changes with every such fill, which writes a buffer that nothing else does.

    DDP's broadcasts write it too, and with it one that no `state_dict` has. A small step is bound by the host, so this
    makes no call.
    """
    try:
        return buffers["hash_size_cumsum"]._version - buffers["_unsaved"]._version  # type: ignore[union-attr]
    except RuntimeError:
        return 0


class Watched(Protocol):
    def _prepare(self, trains: bool) -> None:
        """Do what comes before a lookup."""


#: Modules by the address of their `_unsaved`. A graph that had a number for each would not serve other processes.
MODULES: "weakref.WeakValueDictionary[int, Watched]" = weakref.WeakValueDictionary()


def _prepare(unsaved: Tensor, trains: bool) -> Tensor:
    """The result is for the lookup to count its repairs in, which keeps this call in the graph and before that one.

    The schema shows no write. A backward graph would otherwise update copies of the tensors from its forward call, and
    so undo any update in between.
    """
    if (module := MODULES.get(unsaved.data_ptr())) is not None:
        module._prepare(trains)
    return unsaved.new_zeros(1)


_operators.define_private("prepare_lookup(Tensor unsaved, bool trains) -> Tensor")
_operators.LIBRARIES["fbgemm_rs"].impl("prepare_lookup", _prepare, "CompositeExplicitAutograd")
register_fake("fbgemm_rs::prepare_lookup")(lambda unsaved, trains: unsaved.new_zeros(1))
prepare_lookup = torch.ops.fbgemm_rs.prepare_lookup.default
