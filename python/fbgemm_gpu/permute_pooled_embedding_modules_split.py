"""Puts the features of pooled embeddings in another order, as a module."""

import torch

from . import _permutation

__all__ = ["PermutePooledEmbeddingsSplit"]


class PermutePooledEmbeddingsSplit(torch.nn.Module):
    """Takes a matrix whose features have the dims `embs_dims`, and returns one with feature `permute[i]` at index i.

    The result has a gradient. The order is kept in buffers, which are part of the module's state.
    """

    _offset_dim_list: torch.Tensor
    _permute: torch.Tensor
    _inv_permute: torch.Tensor
    _inv_offset_dim_list: torch.Tensor

    def __init__(self, embs_dims: list[int], permute: list[int], device: torch.device | None = None) -> None:
        super().__init__()
        for name, numbers in _permutation.lists(embs_dims, permute, device).items():
            self.register_buffer(name, numbers)

    def forward(self, pooled_embs: torch.Tensor) -> torch.Tensor:
        device = pooled_embs.device
        result: torch.Tensor = torch.ops.fbgemm.permute_pooled_embs_auto_grad_split(
            pooled_embs,
            self._offset_dim_list.to(device),
            self._permute.to(device),
            self._inv_offset_dim_list.to(device),
            self._inv_permute.to(device),
        )
        return result
