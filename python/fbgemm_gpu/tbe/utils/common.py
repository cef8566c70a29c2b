"""Choosing between the CPU and the GPU."""

from typing import TypeVar

import torch

from ...split_table_batched_embeddings_ops_common import round_up

__all__ = ["get_device", "round_up", "to_device"]

_Movable = TypeVar("_Movable", torch.Tensor, torch.nn.Module)


def get_device() -> torch.device:
    """The current GPU if there is one, else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def to_device(t: _Movable, use_cpu: bool) -> _Movable:
    return t.to("cpu" if use_cpu else get_device())
