"""A part of a table in a store."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _native

_ops = torch.ops.fbgemm_rs
#: The elements that pass through memory at a time.
_STAGE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows and columns of a table's weights, or of one slot of its optimizer's state."""

    store: _native.StoredBags
    #: The largest value that views have written to each slot. All views of a store share it.
    written: dict[str, float]
    table: int
    slot: str | None
    dtype: torch.dtype
    ids: range | Tensor
    #: None for a state with one value per row.
    columns: range | None

    def _ids(self) -> Tensor:
        ids = self.ids
        return torch.arange(ids.start, ids.stop, device="cpu") if isinstance(ids, range) else ids.contiguous()

    def _whole(self) -> Tensor:
        return _ops.stored_read(self.store.handle, self.table, self.slot, self._ids())  # type: ignore[no-any-return]

    def _chosen(self, whole: Tensor) -> Tensor:
        return whole[:, 0] if self.columns is None else whole[:, self.columns.start : self.columns.stop]

    @property
    def shape(self) -> list[int]:
        return [len(self.ids)] if self.columns is None else [len(self.ids), len(self.columns)]

    def sliced(self, dim: int, part: slice) -> "Rows":
        if dim == 0 or self.columns is None:
            return dataclasses.replace(self, ids=self.ids[part])
        return dataclasses.replace(self, columns=self.columns[part])

    def pieces(self) -> Iterator[slice]:
        rows = max(1, _STAGE // max(1, len(self.columns or ())))
        return (slice(start, start + rows) for start in range(0, len(self.ids), rows))

    def read(self) -> Tensor:
        return self._chosen(self._whole()).contiguous()

    def write(self, values: Tensor) -> None:
        whole = self._whole()
        self._chosen(whole).copy_(values)
        _ops.stored_write(self.store.handle, self.table, self.slot, self._ids(), whole)
        if self.slot is not None and whole.numel():
            self.written[self.slot] = max(self.written.get(self.slot, 0.0), float(whole.amax()))
