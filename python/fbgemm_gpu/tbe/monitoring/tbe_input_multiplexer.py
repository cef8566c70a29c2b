"""Hands a module's batches to the user's code, as for a recording of traffic."""

import abc
from dataclasses import dataclass

from torch import Tensor

__all__ = ["TBEInfo", "TBEInputInfo", "TBEInputMultiplexer", "TBEInputMultiplexerConfig"]


@dataclass(frozen=True)
class TBEInfo:
    """A module's tables: the shape of each shard and of its whole table, and where in that it starts."""

    table_names: list[str]
    table_heights: list[int]
    tbe_uuid: str
    feature_table_map: list[int]
    table_dims: list[int]
    full_table_heights: list[int]
    full_table_dims: list[int]
    row_offset: list[int]
    col_offset: list[int]


@dataclass(frozen=True)
class TBEInputInfo:
    """One batch."""

    indices: Tensor
    offsets: Tensor
    batch_size_per_feature_per_rank: list[list[int]] | None = None


class TBEInputMultiplexer(abc.ABC):
    """Receives a module's batches."""

    @abc.abstractmethod
    def should_run(self, step: int) -> bool:
        """Whether it wants the batch of this forward call."""

    @abc.abstractmethod
    def run(self, tbe_input_info: TBEInputInfo) -> None:
        """Takes a batch."""


@dataclass(frozen=True)
class TBEInputMultiplexerConfig:
    """Describes a multiplexer, which a subclass makes. A `start_batch` of -1 turns it off."""

    start_batch: int = -1
    total_batch: int = 0

    def create_tbe_input_multiplexer(self, tbe_info: TBEInfo) -> TBEInputMultiplexer | None:
        if self.start_batch != -1:
            raise ValueError(f"a `start_batch` of {self.start_batch} needs a subclass that makes a multiplexer")
        return None
