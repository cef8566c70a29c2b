"""Lets several modules with variable batch sizes fill one output."""

from typing import Any

import torch
from torch import Tensor


class _WriteInto(torch.autograd.Function):
    """Copies consecutive chunks of `own` to these ranges of `shared`.

    The modules before this one read only their own ranges of the gradient, so it passes to them whole.
    """

    @staticmethod
    def forward(ctx: Any, shared: Tensor, own: Tensor, ranges: list[tuple[int, int]]) -> Tensor:
        ctx.ranges = ranges
        for (start, end), chunk in zip(ranges, own.split([end - start for start, end in ranges]), strict=True):
            shared.view(-1)[start:end] = chunk
        ctx.mark_dirty(shared)
        return shared

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        flat = gradient.reshape(-1)
        return gradient, torch.cat([flat[start:end] for start, end in ctx.ranges]), None


def _ranges(shared: Tensor, offsets: Tensor, batch_sizes: list[list[int]], dims: list[int]) -> list[tuple[int, int]]:
    """Where an output goes, with neighbours joined. Reading the offsets from a GPU waits for it."""
    shape = [len(batch_sizes[0]), len(dims)]
    if list(offsets.shape) != shape:
        raise ValueError(f"`vbe_output_offsets` must be of shape {shape}, but is of shape {list(offsets.shape)}")
    ranges = [(0, 0)]
    for rank, starts in enumerate(offsets.tolist()):
        for feature, start in enumerate(starts):
            end = start + batch_sizes[feature][rank] * dims[feature]
            if start < 0 or end > shared.numel():
                raise ValueError(
                    f"`vbe_output_offsets[{rank}][{feature}]` must leave room for {end - start} of the "
                    f"{shared.numel()} elements of `vbe_output`, but is {start}"
                )
            last_start, last_end = ranges[-1]
            if last_end == start:
                ranges[-1] = (last_start, end)
            else:
                ranges.append((start, end))
    return ranges


def write_into(
    own: Tensor, shared: Tensor | None, offsets: Tensor | None, batch_sizes: list[list[int]] | None, dims: list[int]
) -> Tensor:
    """Writes a flat output into `shared`, and returns that. `offsets` has where each rank's features start."""
    if shared is None or offsets is None or not batch_sizes:
        raise ValueError("`vbe_output`, `vbe_output_offsets` and `batch_size_per_feature_per_rank` must come together")
    if shared.device != own.device:
        raise ValueError(f"`vbe_output` must be on {own.device}, but is on {shared.device}")
    return _WriteInto.apply(shared, own, _ranges(shared, offsets, batch_sizes, dims))  # type: ignore[no-any-return]
