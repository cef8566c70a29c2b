"""What the modules on an SSD share."""

from torch import Tensor

from ...split_table_batched_embeddings_ops_common import round_up

__all__ = ["ASSOC", "pad4", "tensor_pad4"]

#: The rows that each of `cache_sets` stands for.
ASSOC = 32


def pad4(value: int) -> int:
    """The least multiple of 4 that is at least `value`."""
    return round_up(int(value), 4)


def tensor_pad4(value: Tensor) -> Tensor:
    """`pad4` of each element."""
    return value + -value % 4
