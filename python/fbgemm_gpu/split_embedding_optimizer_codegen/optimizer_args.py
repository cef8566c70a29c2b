"""What an optimizer is told of a split module."""

from typing import NamedTuple

import torch

__all__ = ["SplitEmbeddingArgs", "SplitEmbeddingOptimizerParams"]


class SplitEmbeddingOptimizerParams(NamedTuple):
    """The module's parameter with the rows of all tables: `weights_dev`, or on the CPU `weights_host`."""

    weights_dev: torch.nn.Parameter


class SplitEmbeddingArgs(NamedTuple):
    """The module's attributes of these names."""

    weights_placements: torch.Tensor
    weights_offsets: torch.Tensor
    max_D: int
