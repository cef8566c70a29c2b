"""What a trainer's `get_changes` gives, and a serving module's `apply_changes` takes. FBGEMM has neither."""

from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Changes", "TableChanges"]


@dataclass(frozen=True)
class TableChanges:
    """One table's part of `Changes`. Its tensors are on the CPU."""

    #: From the trainer's `table_names`.
    name: str | None
    #: The first and the last id that this trainer speaks for.
    id_range: tuple[int, int]
    #: The ids that have a new row.
    ids: Tensor
    #: Their weights, as FP32 `[ids, dim]`.
    rows: Tensor
    #: The ids that have no row any more. The reader may never have seen some of them.
    evicted: Tensor


@dataclass(frozen=True)
class Changes:
    """One chunk of an export. It can be pickled, and goes through `torch.save` and `torch.load`."""

    #: The mark that it follows. Without one it starts a full export, which replaces all that the reader has.
    since: str | None
    #: The mark to ask with next.
    mark: str
    #: Whether a reader with this chunk has the tables as they were when it was taken.
    is_last: bool
    tables: list[TableChanges]


torch.serialization.add_safe_globals([Changes, TableChanges])
