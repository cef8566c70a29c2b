"""Tensors that count as a GPU's and lie in host memory."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native

_LIVE: "weakref.WeakValueDictionary[int, _native.HostMemory]" = weakref.WeakValueDictionary()


def ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def tensor_on(memory: _native.HostMemory | _native.PeerMemory, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor whose storage is all of the memory, and keeps it alive."""
    storage = torch._C._construct_storage_from_data_pointer(memory.address, device, memory.bytes)
    storage._fbgemm_memory = memory  # type: ignore[attr-defined]
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, managed: bool = False, on_host: bool = True
) -> Tensor:
    """Pinned and mapped memory or, if `managed`, memory whose pages the driver may move."""
    if device.type != "cuda" or not math.prod(shape):
        return torch.zeros(shape, dtype=dtype, device=device)
    torch.cuda.init()
    memory = _native.HostMemory(ordinal(device), math.prod(shape) * dtype.itemsize, managed, on_host)
    _LIVE[memory.address] = memory
    return tensor_on(memory, dtype, torch.device("cuda", ordinal(device))).view(tuple(shape))


def find(tensor: Tensor) -> _native.HostMemory | None:
    return _LIVE.get(tensor.untyped_storage().data_ptr())


def require(operator: str, tensor: Tensor) -> _native.HostMemory:
    memory = find(tensor)
    if memory is None:
        raise RuntimeError(f"{operator}: the tensor must be in managed or mapped memory, but is on {tensor.device}")
    return memory


def alias(operator: str, tensor: Tensor, device: torch.device) -> Tensor:
    """The same elements as a tensor on another device."""
    whole = tensor_on(require(operator, tensor), tensor.dtype, device)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
