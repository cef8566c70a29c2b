"""Moves rows of tokens among the ranks that have the experts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

#: Waits for a collective, on the current stream if it is a GPU's, and gives its result.
Pending = Callable[[], Tensor]


def _pending(work: dist.Work, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Pending:
    """The ranks' tensors, one after another along the first axis."""
    result = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    return _pending(dist.all_gather_into_tensor(result, tensor.contiguous(), group, async_op=True), result)


def all_to_all(
    tensor: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Pending:
    """Without the numbers of rows for each rank and from each, the shares are equal."""
    result = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
    work = dist.all_to_all_single(result, tensor.contiguous(), received, sent, group, async_op=True)
    return _pending(work, result)


@dataclass(frozen=True)
class Exchange:
    """If there are `twins`, which are ranks with the same tokens, each sends only its share of the columns."""

    experts: dist.ProcessGroup
    twins: dist.ProcessGroup | None

    def gather(self, tokens: Tensor) -> Pending:
        """The tokens of all ranks."""
        return self._whole(all_gather(self._share(tokens), self.experts))

    def dispatch(self, tokens: Tensor, sent: list[int], received: list[int]) -> Pending:
        """The tokens of all ranks for this one's experts."""
        return self._whole(all_to_all(self._share(tokens), self.experts, sent, received))

    def give_back(self, results: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Pending:
        """Twins add their partial results up first. Each then has the sums in its own columns, and zero elsewhere."""
        if self.twins is None:
            return all_to_all(results, self.experts, sent, received)
        count = self.twins.size()
        width = results.shape[1] // count
        sums = results.new_empty(len(results), width)
        dist.reduce_scatter_tensor(sums, torch.cat(results.split(width, 1)), group=self.twins)
        returned = all_to_all(sums, self.experts, sent, received)
        before = self.twins.rank() * width
        return lambda: torch.nn.functional.pad(returned(), (before, (count - 1) * width - before))

    def _share(self, tokens: Tensor) -> Tensor:
        return tokens if self.twins is None else tokens.chunk(self.twins.size(), 1)[self.twins.rank()]

    def _whole(self, share: Pending) -> Pending:
        twins = self.twins
        if twins is None:
            return share
        return lambda: torch.cat(all_gather(share(), twins)().tensor_split(twins.size()), 1)
