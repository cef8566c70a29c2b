"""What the fake kernels and decompositions of several operators share."""

import functools
from typing import NoReturn

import torch
from torch import Tensor


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The type that torch's own arithmetic would give the tensors. FP8 has none, and the first one's stands for it."""
    if _has_fp8(tensors):
        return tensors[0].dtype
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The tensors in their common type, unless one is FP8."""
    dtype = common_dtype(*tensors)
    return list(tensors) if _has_fp8(tensors) else [tensor.to(dtype) for tensor in tensors]


def _has_fp8(tensors: tuple[Tensor, ...]) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in tensors)


def store(operator: str, output: Tensor, result: Tensor) -> Tensor:
    """Copies a result into the argument `output`, which takes its shape."""

    def refuse(expected: str, found: str) -> NoReturn:
        raise RuntimeError(f"{operator}: `output` must be {expected}, but is {found}")

    if (output.dtype, output.device) != (result.dtype, result.device):
        refuse(f"of type {result.dtype} on {result.device}", f"of type {output.dtype} on {output.device}")
    if output.shape != result.shape:
        # A `resize_` that fails leaves the tensor reaching beyond its storage.
        if output.numel() != result.numel() and not output.untyped_storage().resizable():
            refuse(f"of shape {list(result.shape)} or resizable", f"of shape {list(output.shape)} in borrowed memory")
        if output.numel() == result.numel() and not output.is_contiguous():
            refuse(f"of shape {list(result.shape)} or contiguous", f"strided by {list(output.stride())}")
        output.resize_(result.shape)
    if any(stride == 0 and extent > 1 for extent, stride in zip(output.shape, output.stride(), strict=True)):
        refuse("free of repeats", f"strided by {list(output.stride())}")
    return output.copy_(result)
