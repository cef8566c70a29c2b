"""Write-back: of a row's lookups in a batch only the first gets a gradient, so that SGD can assign it a value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..split_embedding_configs import EmbOptimType
from ..utils.writeback_util import compute_writeback_indices_dispatch
from .plan import Plan


@dataclass
class Writeback:
    first_feature_only: bool
    #: Which elements of the last output pass their gradient on.
    mask: Tensor | None = None

    @classmethod
    def for_optimizer(cls, optimizer: EmbOptimType, first_feature_only: bool) -> "Writeback":
        if optimizer != EmbOptimType.EXACT_SGD:
            raise ValueError(f"`use_writeback_bwd_prehook` needs EXACT_SGD, but `optimizer` is {optimizer.name}")
        return cls(first_feature_only)

    @torch.compiler.disable
    def apply(self, plan: Plan, output: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        """The same values, with a gradient only at first lookups. This waits for a GPU."""
        if not output.requires_grad:
            return output
        if output.dim() == 1:
            raise ValueError("`use_writeback_bwd_prehook` cannot be used with `batch_size_per_feature_per_rank`")
        used = indices[: int(offsets[-1])]
        firsts = compute_writeback_indices_dispatch(used, offsets, plan.features, self.first_feature_only, nobag=True)
        is_first = torch.zeros(len(indices), dtype=torch.bool, device=indices.device)
        is_first[firsts] = True
        self.mask = _by_bag(plan, is_first, offsets) if plan.pooled else is_first[:, None]
        return torch.where(self.mask, output, output.detach())

    def masked(self, gradient: Tensor) -> Tensor:
        return gradient if self.mask is None else torch.where(self.mask, gradient, 0)


def _by_bag(plan: Plan, is_first: Tensor, offsets: Tensor) -> Tensor:
    """For each element of a pooled output, whether its bag's lookup is a first one."""
    lengths = offsets.diff()
    if len(lengths) and (longest := int(lengths.max())) > 1:
        raise ValueError(f"under `use_writeback_bwd_prehook` a bag must have at most one index, but one has {longest}")
    firsts_before = torch.nn.functional.pad(is_first.cumsum(0), (1, 0))
    of_bags = firsts_before[offsets.clamp(0, len(is_first))].diff() > 0
    dims = torch.tensor(plan.feature_dims, device=offsets.device)
    return of_bags.view(len(dims), len(lengths) // len(dims)).t().repeat_interleave(dims, dim=1)
