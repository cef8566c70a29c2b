"""Importing this gives `torch.ops.fbgemm` its fake kernels, for tracing and the meta device, and its gradients."""

import torch
from torch import Tensor

from ._ops import (  # noqa: F401
    attention,
    attention_varlen,
    cache,
    declared_fakes,
    gated_norm,
    genai,
    genai_cache,
    genai_collectives,
    genai_gemm,
    halves,
    jagged,
    layout,
    memory,
    metrics,
    pruning,
    quantize,
    sll,
    sparse,
    tbe_inference,
)

__all__ = ["get_source_mask", "repeat_arange"]


def get_source_mask(num_sources: Tensor, num_targets: Tensor, output_size: int | None = None) -> Tensor:
    """For each sample, `num_sources` times true and then `num_targets` times false.

    Without `output_size`, the sum of both, this waits for a GPU.
    """
    if output_size is None:
        output_size = int(num_sources.sum() + num_targets.sum())
    mask: Tensor = torch.ops.fbgemm.get_source_mask(num_sources, num_targets, output_size)
    return mask


def repeat_arange(lengths: Tensor) -> Tensor:
    """The numbers from 0 to below each length, one range after another."""
    ranges: Tensor = torch.ops.fbgemm.repeat_arange(lengths)
    return ranges
