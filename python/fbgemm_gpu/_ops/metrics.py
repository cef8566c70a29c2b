"""Fake kernels of the metrics."""

import torch
from torch import Tensor

from .register import register_fake


@register_fake("batch_auc")
def _batch_auc(num_tasks: int, indices: Tensor, laebls: Tensor, weights: Tensor) -> Tensor:
    return weights.new_empty(num_tasks, dtype=torch.promote_types(weights.dtype, torch.float32))
