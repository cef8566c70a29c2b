"""Moving tokens between the order of ranks and the order of experts."""

import torch

__all__ = ["combine_shuffling", "split_shuffling"]

combine_shuffling = torch.ops.fbgemm.combine_shuffling
split_shuffling = torch.ops.fbgemm.split_shuffling
