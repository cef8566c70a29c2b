"""Storage for tables, and tensors that count as a GPU's and lie in host memory."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.type == "cuda" and device.index is None else device.index or 0


def is_capturing(device: torch.device) -> bool:
    # The default stream cannot be captured, and asking the driver would cost a small step 5%.
    if not torch.cuda.is_initialized() or torch._C._cuda_getCurrentRawStream(-1) == 0:
        return False
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def device_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The device's own memory. On the host it asks for huge pages, since scattered rows otherwise miss the TLB."""
    storage = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        _native.check_room(storage.nbytes)
        _native.prefer_huge_pages(storage.data_ptr(), storage.nbytes)
    return storage.zero_()


def tensor_on(memory: _native.HostMemory, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor whose storage is all of the memory, and keeps it alive."""
    storage = torch._C._construct_storage_from_data_pointer(memory.address, device, memory.bytes)
    storage._fbgemm_memory = memory  # type: ignore[attr-defined]
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, managed: bool = False, on_host: bool = True
) -> Tensor:
    """Pinned and mapped memory or, if `managed`, memory whose pages the driver may move. So are its deep copies."""
    if device.type != "cuda" or not math.prod(shape):
        return torch.zeros(shape, dtype=dtype, device=device)
    torch.cuda.init()
    memory = _native.HostMemory.allocate(ordinal(device), math.prod(shape) * dtype.itemsize, managed, on_host)
    tensor = tensor_on(memory, dtype, torch.device("cuda", ordinal(device)))
    copy = functools.partial(_copy_storage, memory, tensor.device, on_host)
    tensor.untyped_storage().__deepcopy__ = copy  # type: ignore[method-assign]
    return tensor.view(tuple(shape))


def _copy_storage(
    memory: _native.HostMemory, device: torch.device, on_host: bool, memo: object
) -> torch.UntypedStorage:
    twin = zeros([memory.bytes], torch.uint8, device, memory.managed, on_host)
    return twin.copy_(tensor_on(memory, torch.uint8, device)).untyped_storage()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """As `Tensor.to`, but a GPU gets the tensor in host memory."""
    if device.type != "cuda" or not tensor.numel():
        return tensor.to(device)
    if tensor.device == device and find(tensor) is not None:
        return tensor
    return zeros(tensor.shape, tensor.dtype, device).copy_(tensor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The tensor's storage, without what a subclass does before it hands that out."""
    return Tensor.untyped_storage(tensor)


def find(tensor: Tensor) -> _native.HostMemory | None:
    return _native.HostMemory.find(storage_of(tensor).data_ptr())
