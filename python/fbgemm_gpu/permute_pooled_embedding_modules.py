"""Puts the features of pooled embeddings in another order."""

import torch

from . import _permutation

__all__ = ["PermutePooledEmbeddings"]


class PermutePooledEmbeddings:
    """Takes a matrix whose features have the dims `embs_dims`, and returns one with feature `permute[i]` at index i.

    The result has a gradient. The order is kept on `device`, and copied on each call with a matrix elsewhere.
    """

    def __init__(self, embs_dims: list[int], permute: list[int], device: torch.device | None = None) -> None:
        lists = _permutation.lists(embs_dims, permute, device).values()
        self._offset_dim_list, self._permute, self._inv_permute, self._inv_offset_dim_list = lists

    def __call__(self, pooled_embs: torch.Tensor) -> torch.Tensor:
        device = pooled_embs.device
        result: torch.Tensor = torch.ops.fbgemm.permute_pooled_embs_auto_grad(
            pooled_embs,
            self._offset_dim_list.to(device),
            self._permute.to(device),
            self._inv_offset_dim_list.to(device),
            self._inv_permute.to(device),
        )
        return result
