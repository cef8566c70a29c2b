"""A table of any module, as blocks of its rows and columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._tbe import table_types

#: What a checkpoint calls the types that tensors have too.
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
#: The elements that pass through the host at a time.
_STAGING_ELEMENTS = 1 << 22


def chunks(rows: int, width: int) -> Iterator[range]:
    step = -(-_STAGING_ELEMENTS // width)
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True)
class Extent:
    """Some rows and columns of a table."""

    rows: range
    columns: range

    def within(self, rows: range) -> "Extent":
        """The part in these rows."""
        return Extent(range(max(self.rows.start, rows.start), min(self.rows.stop, rows.stop)), self.columns)

    def of(self, tensor: Tensor, first_row: int) -> Tensor:
        """Its part of some whole rows."""
        rows = tensor.narrow(0, self.rows.start - first_row, len(self.rows))
        return rows.narrow(1, self.columns.start, len(self.columns))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


class Block:
    """A view of part of a table, which this process holds."""

    def __init__(self, tensor: Tensor, row: int = 0, column: int = 0) -> None:
        self.tensor = tensor
        self.extent = Extent(range(row, row + tensor.shape[0]), range(column, column + tensor.shape[1]))

    def _view(self, rows: range) -> Tensor:
        return self.tensor.narrow(0, rows.start - self.extent.rows.start, len(rows))

    def read(self, rows: range, into: Tensor) -> None:
        into.copy_(self._view(rows))

    def write(self, rows: range, values: Tensor) -> None:
        self._view(rows).copy_(values)


class EncodedBlock(Block):
    """Rows of 8 bits from training, which are read and written as their values."""

    def __init__(self, tensor: Tensor, row: int = 0, column: int = 0) -> None:
        self.tensor = tensor
        dim = tensor.shape[1] - table_types.row_width(tensor.dtype, 0)
        self.extent = Extent(range(row, row + tensor.shape[0]), range(column, column + dim))

    def read(self, rows: range, into: Tensor) -> None:
        into.copy_(table_types.decode(self._view(rows).clone()))

    def write(self, rows: range, values: Tensor) -> None:
        self._view(rows).copy_(table_types.encode(values, self.tensor.dtype))


@dataclass
class Table:
    #: Empty if the module gives it none.
    name: str
    rows: int
    dim: int
    #: As a checkpoint calls them.
    row_type: str
    pooling: str
    #: The type and the number of the elements of a row, as blocks have it: values, or a quantized module's bytes.
    dtype: torch.dtype
    width: int
    blocks: list[Block] = field(default_factory=list)
    #: The exponent's bits and bias, for FP8 rows.
    fp8: list[int] | None = None


@dataclass
class Tables:
    """Those of a module or a model."""

    tables: list[Table]
    #: The table of each feature.
    features: list[int]
    #: Empty unless all have one.
    feature_names: list[str]
    #: The ranks that hold the blocks, if this process does not hold all.
    group: "torch.distributed.ProcessGroup | None" = None
    row_alignment: int = 1
    refuses_bad_ids: bool = False
