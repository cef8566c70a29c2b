"""The area under the ROC curve."""

import torch
from torch import Tensor

__all__ = ["Auc", "AucJiterator", "BatchAuc", "BatchAucJiterator", "auc"]


def auc(n_tasks: int, predictions: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted area for each task. The tensors are `[n_tasks, samples]`, and equal predictions keep their order."""
    order = predictions.argsort(dim=-1, descending=True, stable=True)
    areas: Tensor = torch.ops.fbgemm.batch_auc(n_tasks, order, labels, weights)
    return areas


class Auc(torch.nn.Module):
    """`auc` as a module."""

    def forward(self, n_tasks: int, predictions: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return auc(n_tasks, predictions, labels, weights)


# FBGEMM has four ways to the same result.
AucJiterator = BatchAuc = BatchAucJiterator = Auc
