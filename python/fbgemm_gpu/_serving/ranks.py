"""The processes that hold a model's tables."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """Without a group there is one, and nothing is sent."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self._count = 1 if group is None else dist.get_world_size(group)
        self.own = 0 if group is None else dist.get_rank(group)
        #: Where a tensor must be to be sent.
        self.device = torch.device("cpu")
        if self._count > 1 and "gloo" not in dist.get_backend(group):
            self.device = torch.device("cuda", torch.cuda.current_device())

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self._count
        if self._count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises on any rank, this does on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in (OSError, ValueError) if isinstance(error, kind)), RuntimeError)
            self.all_gather(kind(f"on rank {self.own}: {error}"))
            raise
        failures: list[Exception | None] = self.all_gather(None)
        for failure in failures:
            if failure is not None:
                raise failure

    def send_to_first(self, tensor: Tensor) -> None:
        dist.send(tensor.view(torch.uint8), group=self._group, group_dst=0)

    def receive(self, tensor: Tensor, rank: int) -> None:
        dist.recv(tensor.view(torch.uint8), group=self._group, group_src=rank)
