"""Pooled embeddings of dim 1, with a set of tables for each of several tasks."""

import itertools

import torch
from torch import Tensor

__all__ = ["BatchedUnaryEmbeddingBag", "wrap_weight_to_parameter"]


def wrap_weight_to_parameter(weights: list[Tensor]) -> list[Tensor]:
    """Makes a parameter of each tensor in the list that is not one, and returns the list."""
    weights[:] = [each if isinstance(each, torch.nn.Parameter) else torch.nn.Parameter(each) for each in weights]
    return weights


class BatchedUnaryEmbeddingBag(torch.nn.Module):
    """`num_tasks` sets of tables with `hash_sizes` rows, all in the parameter `weight`.

    `long_index` only chooses the type of the buffer `table_offsets_tensor`: indices may be of either type.
    """

    table_offsets_tensor: Tensor

    def __init__(self, num_tasks: int, hash_sizes: list[int], long_index: bool = False) -> None:
        super().__init__()
        if num_tasks < 0 or any(size < 1 for size in hash_sizes):
            raise ValueError(f"`num_tasks` and `hash_sizes` must be positive, but are {num_tasks} and {hash_sizes}")
        self.num_tasks = num_tasks
        self.hash_sizes = hash_sizes
        self.weight = torch.nn.Parameter(torch.empty(num_tasks, sum(hash_sizes), 1))
        starts = [0, *itertools.accumulate(hash_sizes)]
        self.register_buffer(
            "table_offsets_tensor", torch.tensor(starts, dtype=torch.long if long_index else torch.int)
        )
        self.init_parameters()

    def forward(self, offsets: Tensor, input: Tensor) -> Tensor:
        """The sum of each bag, as `[task, sample, table]`. The bags come table by table."""
        sums: Tensor = torch.ops.fbgemm.batched_unary_embeddings(self.weight, self.table_offsets_tensor, offsets, input)
        return sums

    @torch.jit.export
    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, 1]` view of each table, task by task, which takes no gradient."""
        tables: list[Tensor] = []
        for task in self.weight.detach().unbind():
            tables += task.split(self.hash_sizes)
        return tables

    @torch.jit.export
    def init_parameters(self) -> None:
        """Draws each table uniformly within `1 / sqrt(rows)` of zero."""
        for table in self.split_embedding_weights():
            bound = table.shape[0] ** -0.5
            table.uniform_(-bound, bound)
