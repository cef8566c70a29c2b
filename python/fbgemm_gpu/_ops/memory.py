"""The operators on managed and mapped memory. They only make and describe tensors, so they have no kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _host_memory, _operators
from .register import Function, shapes


def _operator(schema: str, fake: Callable[..., Any] = lambda *args: None) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _operators.define("fbgemm", function.__name__ + schema)
        _operators.LIBRARIES["fbgemm"].impl(function.__name__, function, "CompositeExplicitAutograd")
        shapes(function.__name__)(fake)
        return function

    return register


def _like(self: Tensor, sizes: list[int], *rest: object) -> Tensor:
    return self.new_empty(sizes)


def _moved(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _new(operator: str, like: Tensor, sizes: list[int], managed: bool, on_host: bool = True) -> Tensor:
    if min(sizes, default=0) < 0 or math.prod(max(size, 1) for size in sizes) * like.element_size() >= 2**63:
        raise ValueError(f"{operator}: `sizes` must have no negative number and fit the address space, but is {sizes}")
    return _host_memory.zeros(sizes, like.dtype, like.device, managed, on_host)


@_operator("(Tensor self, int[] sizes, bool is_host_mapped) -> Tensor", _like)
def new_unified_tensor(self: Tensor, sizes: list[int], is_host_mapped: bool) -> Tensor:
    return _new("new_unified_tensor", self, sizes, managed=not is_host_mapped)


@_operator("(Tensor self, int[] sizes) -> Tensor", _like)
def new_host_mapped_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    return _new("new_host_mapped_tensor", self, sizes, managed=False)


@_operator("(Tensor self, int[] sizes) -> Tensor", _like)
def new_managed_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    return _new("new_managed_tensor", self, sizes, managed=True)


@_operator("(Tensor self, int[] sizes) -> Tensor", _like)
def new_vanilla_managed_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    return _new("new_vanilla_managed_tensor", self, sizes, managed=True, on_host=False)


@_operator("(Tensor t) -> bool", lambda t: False)
def uvm_storage(t: Tensor) -> bool:
    return _host_memory.find(t) is not None


@_operator("(Tensor t) -> bool", lambda t: False)
def is_uvm_tensor(t: Tensor) -> bool:
    return t.is_cuda and uvm_storage(t)


@_operator("(Tensor t) -> Tensor", _moved)
def uvm_to_cpu(t: Tensor) -> Tensor:
    return _host_memory.alias("uvm_to_cpu", t, torch.device("cpu"))


@_operator("(Tensor t) -> Tensor", lambda t: _moved(t).contiguous())
def uvm_to_cpu_clone(t: Tensor) -> Tensor:
    on_host = _host_memory.alias("uvm_to_cpu_clone", t, torch.device("cpu"))
    if t.is_cuda:
        torch.cuda.current_stream(t.device).synchronize()
    return on_host.clone(memory_format=torch.contiguous_format)


@_operator("(Tensor self, Device device) -> Tensor", _moved)
def uvm_to_device_d(self: Tensor, device: torch.device) -> Tensor:
    return _host_memory.alias("uvm_to_device", self, torch.empty(0, device=device).device)


@_operator("(Tensor self, Tensor prototype) -> Tensor", lambda self, prototype: _moved(self, prototype.device))
def uvm_to_device(self: Tensor, prototype: Tensor) -> Tensor:
    return uvm_to_device_d(self, prototype.device)


def _hint(operator: str, t: Tensor, advice: int | None, stream_of: Tensor) -> None:
    """A hint is for the tensor's device. Mapped memory never moves, so it takes none."""
    memory = _host_memory.require(operator, t)
    if memory.managed and t.numel():
        elements = 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        gpu = _host_memory.ordinal(stream_of.device)
        memory.hint(t.data_ptr() - memory.address, elements * t.element_size(), advice, gpu, not t.is_cuda)


@_operator("(Tensor t, int advice) -> ()")
def cuda_mem_advise(t: Tensor, advice: int) -> None:
    if not 1 <= advice <= 6:
        raise RuntimeError(f"cuda_mem_advise: `advice` must be from 1 to 6, but is {advice}")
    _hint("cuda_mem_advise", t, advice, t)


@_operator("(Tensor t, Tensor? device_t) -> ()")
def cuda_mem_prefetch_async(t: Tensor, device_t: Tensor | None) -> None:
    _hint("cuda_mem_prefetch_async", t, None, t if t.is_cuda or device_t is None else device_t)


@_operator("(Tensor t) -> ()")
def uvm_mem_advice_dont_fork(t: Tensor) -> None:
    _host_memory.require("uvm_mem_advice_dont_fork", t).keep_from_children()
