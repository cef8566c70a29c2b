"""The lists that describe an order of features."""

from itertools import accumulate

import torch


def lists(embs_dims: list[int], permute: list[int], device: torch.device | None) -> dict[str, torch.Tensor]:
    """The four lists that `permute_pooled_embs` takes, under the names that FBGEMM_GPU's modules give them."""
    if sorted(permute) != list(range(len(embs_dims))):
        raise ValueError(f"`permute` must be an order of the {len(embs_dims)} features, but is {permute}")
    if any(dim < 0 for dim in embs_dims):
        raise ValueError(f"`embs_dims` must be zero or more, but is {embs_dims}")
    values = {
        "_offset_dim_list": [0, *accumulate(embs_dims)],
        "_permute": permute,
        "_inv_permute": sorted(range(len(permute)), key=permute.__getitem__),
        "_inv_offset_dim_list": [0, *accumulate(embs_dims[feature] for feature in permute)],
    }
    return {name: torch.tensor(numbers, dtype=torch.int64, device=device) for name, numbers in values.items()}
