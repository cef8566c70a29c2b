"""How modules are pickled. `docs/checkpoints.md` says what is promised.

Pickles name the functions here that restore them, so those keep their names and arguments.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from . import _host_memory, _native
from ._cached_tensor import Cache, CachedTensor

_KEY = "_fbgemm_rs_format"
#: Raise this when an attribute changes its name or meaning, and have `_upgrade` bring older states up to date.
_VERSION = 2
#: Memory that has not been written is unlikely to hold this.
_WRITTEN = 0x5D1C_93A7_40E8_6BF2


class _Memory:
    """Pinned memory as a pickle has it: as the CPU's, so that loading takes no room on the GPU."""

    def __init__(self, memory: _native.HostMemory, device: torch.device) -> None:
        self._memory = memory
        self._device = device

    def __reduce__(self) -> tuple[Any, ...]:
        torch.cuda.current_stream(self._device).synchronize()
        contents = _host_memory.tensor_on(self._memory, torch.uint8, torch.device("cpu"))
        return _restore_memory, (contents, torch.empty(0, device=self._device), torch.tensor(_WRITTEN, device="cpu"))


def _restore_memory(contents: Tensor, like: Tensor, witness: Tensor) -> Tensor:
    """`like` has followed the loader's `map_location`."""
    if not witness.is_meta and int(witness) != _WRITTEN:
        raise RuntimeError("a module with tables in host memory must be saved with `_use_new_zipfile_serialization`")
    return _host_memory.moved(contents, like.device)


def _restore_view(
    whole: Tensor, dtype: torch.dtype, geometry: tuple[Any, ...], cache: Cache | None, requires_grad: bool | None
) -> Tensor:
    view = torch.empty(0, dtype=dtype, device=whole.device).set_(whole.untyped_storage(), *geometry)
    view = view if cache is None else CachedTensor.behind(cache, view)
    return view if requires_grad is None else torch.nn.Parameter(view, requires_grad)


class InHostMemory:
    """Stands for a tensor in a module's state, and is unpickled in host memory and behind its cache, as that is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.tensor, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self.tensor
        plain, cache = (tensor.current(), tensor._cache) if isinstance(tensor, CachedTensor) else (tensor, None)
        whole: Tensor | _Memory = plain
        if plain.is_cuda and (memory := _host_memory.find(plain)) is not None:
            # All views of a storage must give the pickler one object.
            whole = vars(plain.untyped_storage()).setdefault("_fbgemm_pickled", _Memory(memory, plain.device))
        geometry = (plain.storage_offset(), tuple(plain.shape), plain.stride())
        requires_grad = tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None
        return _restore_view, (whole, plain.dtype, geometry, cache, requires_grad)


def _wrapped(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: InHostMemory(value) if name.endswith("_uvm") and value.numel() and not value.is_meta else value
        for name, value in attributes.items()
    }


def _unwrapped(attributes: dict[str, Any]) -> dict[str, Any]:
    """A shallow copy gets the state as it is."""
    return {name: value.tensor if isinstance(value, InHostMemory) else value for name, value in attributes.items()}


class Versioned(torch.nn.Module):
    """A module whose pickles have a version, and whose `_uvm` tensors come back in host memory."""

    #: The attributes that `_restore` makes again.
    _DERIVED: tuple[str, ...] = ()

    def _upgrade(self) -> None:
        """Bring the attributes of format 1 up to date."""

    def _restore(self) -> None:
        """Make what pickles leave out, on the device that the tensors have come to."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in self._DERIVED}
        return {**_wrapped(state), "_buffers": _wrapped(self._buffers), _KEY: _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = type(self).__name__
        version = state.get(_KEY)
        if version is None:
            raise RuntimeError(f"this {name} was not pickled by fbgemm-rs: move its `state_dict` instead")
        if version > _VERSION:
            raise RuntimeError(
                f"this {name} has format version {version}, and this release reads {_VERSION}: upgrade fbgemm-rs"
            )
        attributes = _unwrapped({key: value for key, value in state.items() if key != _KEY})
        own = {"_buffers": _unwrapped(state["_buffers"]), "_parameters": dict(state["_parameters"])}
        super().__setstate__({**attributes, **own})
        if version == 1:
            self._upgrade()
        self._restore()
