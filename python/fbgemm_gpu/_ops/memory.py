"""The fake kernels of the operators on managed and mapped memory. No fake tensor is in such memory."""

import torch
from torch import Tensor

from .register import register_fake


@register_fake("uvm_storage", "is_uvm_tensor")
def _is_in_host_memory(tensor: Tensor) -> bool:
    return False


@register_fake("uvm_to_cpu", "uvm_to_device_d")
def _alias(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@register_fake("uvm_to_device")
def _alias_beside(tensor: Tensor, prototype: Tensor) -> Tensor:
    return _alias(tensor, prototype.device)


@register_fake("uvm_to_cpu_clone")
def _clone(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, device="cpu")
