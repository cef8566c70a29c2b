"""Hints about managed memory."""

import enum

import torch
from torch import Tensor

__all__ = ["cudaMemAdvise", "cudaMemPrefetchAsync", "cudaMemoryAdvise"]


class cudaMemoryAdvise(enum.Enum):  # noqa: N801
    cudaMemAdviseSetReadMostly = 1
    cudaMemAdviseUnsetReadMostly = 2
    cudaMemAdviseSetPreferredLocation = 3
    cudaMemAdviseUnsetPreferredLocation = 4
    cudaMemAdviseSetAccessedBy = 5
    cudaMemAdviseUnsetAccessedBy = 6


def cudaMemAdvise(t: Tensor, advice: enum.Enum) -> None:
    torch.ops.fbgemm.cuda_mem_advise(t, advice.value)


def cudaMemPrefetchAsync(t: Tensor, device_t: Tensor | None = None) -> None:
    torch.ops.fbgemm.cuda_mem_prefetch_async(t, device_t)
