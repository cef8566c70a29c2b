"""The rows of a module's tables by linear index, as FBGEMM's `ssd_db` has them."""

import abc
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

_LARGEST = 2**63 - 1


def feature_starts(offsets: Tensor, features: int, sizes: list[list[int]] | None) -> Tensor:
    """A copy of the offsets at which each feature's indices start, and of the last one."""
    if sizes is not None:
        return torch.stack([offsets[bag] for bag in accumulate(map(sum, sizes), initial=0)])
    bags = (len(offsets) - 1) // features
    return offsets[: features * bags + 1 : bags].clone() if bags else offsets.new_zeros(features + 1)


def linearize(indices: Tensor, offsets: Tensor, first_rows: Sequence[int], tables: Sequence[int]) -> Tensor:
    """The linear indices of a batch. `tables` has the table of each feature."""
    linear = indices.to(torch.int64, copy=True)
    starts = feature_starts(offsets, len(tables), None).tolist()
    for feature, table in enumerate(tables):
        linear[starts[feature] : starts[feature + 1]] += first_rows[table]
    return linear


class LinearRows(abc.ABC):
    """The tables' rows are numbered one after another. Narrow tables use the first columns of a wider tensor.

    Negative indices are passed over. The forms that end in `_cuda` wait for the current stream, and are then the same.
    """

    def __init__(self, rows: Sequence[int], widths: Sequence[int], widest: int, dtype: torch.dtype) -> None:
        self._starts = [0, *accumulate(rows)]
        self._widths = widths
        self._widest = widest
        self._dtype = dtype

    @abc.abstractmethod
    def _read(self, table: int, ids: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _write(self, table: int, ids: Tensor, rows: Tensor) -> None: ...

    def by_table(self, indices: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each table that some indices belong to, their positions, and their ids there."""
        if indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"`indices` must be torch.int32 or torch.int64, but is {indices.dtype}")
        indices = indices.reshape(-1).to("cpu", torch.int64)
        if len(indices) and (most := int(indices.max())) >= self._starts[-1]:
            raise IndexError(f"`indices` must be below the {self._starts[-1]} rows of all tables, but has {most}")
        for table, first in enumerate(start for start in self._starts[:-1] if start <= _LARGEST):
            last = min(self._starts[table + 1] - 1, _LARGEST)
            positions = ((indices >= first) & (indices <= last)).nonzero().flatten()
            if len(positions):
                yield table, positions, indices[positions] - first

    def _checked(self, indices: Tensor, weights: Tensor, count: Tensor | int) -> list[tuple[int, Tensor, Tensor]]:
        used = int(count)
        if weights.dim() != 2 or weights.dtype != self._dtype or weights.shape[1] > self._widest:
            raise ValueError(
                f"`weights` must be {self._dtype} rows of at most {self._widest} columns, without optimizer state, "
                f"but is {weights.dtype} {list(weights.shape)}"
            )
        if not 0 <= used <= (most := min(indices.numel(), len(weights))):
            raise ValueError(f"`count` must be from 0 to {most}, but is {used}")
        parts = list(self.by_table(indices.reshape(-1)[:used]))
        for table, _, _ in parts:
            if weights.shape[1] < (width := self._widths[table]):
                raise ValueError(f"`weights` must have the {width} columns of table {table}, not {weights.shape[1]}")
        return parts

    def set(self, indices: Tensor, weights: Tensor, count: Tensor | int) -> None:
        """Write the first `count` rows of `weights`."""
        for table, positions, ids in self._checked(indices, weights, count):
            self._write(table, ids, weights.detach()[positions, : self._widths[table]].cpu())

    def get(self, indices: Tensor, weights: Tensor, count: Tensor | int, sleep_ms: int = 0) -> None:
        """Fill the first `count` rows of `weights`."""
        for table, positions, ids in self._checked(indices, weights, count):
            rows = self._read(table, ids)
            weights[positions] = torch.nn.functional.pad(rows, (0, weights.shape[1] - rows.shape[1])).to(weights.device)

    def set_cuda(
        self, indices: Tensor, weights: Tensor, count: Tensor | int, timestep: int = 0, is_bwd: bool = False
    ) -> None:
        _wait_for_stream()
        self.set(indices, weights, count)

    def get_cuda(self, indices: Tensor, weights: Tensor, count: Tensor | int) -> None:
        _wait_for_stream()
        self.get(indices, weights, count)

    def set_range_to_storage(self, weights: Tensor, start: int, length: int) -> None:
        self.set(torch.arange(start, start + length, device="cpu"), weights, length)


def _wait_for_stream() -> None:
    """It may still be filling pinned tensors."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
