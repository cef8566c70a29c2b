"""A part of a table in a store."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from ... import _native
from ._store import Store

#: The elements that pass through memory at a time.
_CHUNK_ELEMENTS = 1 << 20


class Backing(Protocol):
    """It gives and takes whole rows."""

    def read(self, table: int, slot: str | None, ids: Tensor) -> Tensor: ...
    def write(self, table: int, slot: str | None, ids: Tensor, values: Tensor) -> None: ...


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows and columns of a table's weights, or of one slot of its optimizer's state."""

    store: Backing
    table: int
    slot: str | None
    dtype: torch.dtype
    ids: range | Tensor
    #: None for a state with one value per row.
    columns: range | None
    #: What this rank's ids are below those that count across all ranks.
    first_id: int = 0
    #: Whether a write is that of a checkpoint's optimizer state.
    loads_state: bool = False

    def id_tensor(self) -> Tensor:
        ids = self.ids
        return (
            torch.arange(ids.start, ids.start + len(ids), device="cpu") if isinstance(ids, range) else ids.contiguous()
        )

    def _chosen(self, whole: Tensor) -> Tensor:
        return whole[:, 0] if self.columns is None else whole[:, self.columns.start : self.columns.stop]

    @property
    def shape(self) -> list[int]:
        return [len(self.ids)] if self.columns is None else [len(self.ids), len(self.columns)]

    def sliced(self, dim: int, part: slice) -> "Rows":
        if dim == 0 or self.columns is None:
            return dataclasses.replace(self, ids=self.ids[part])
        return dataclasses.replace(self, columns=self.columns[part])

    def chunks(self) -> Iterator[slice]:
        rows = max(1, _CHUNK_ELEMENTS // max(1, len(self.columns or ())))
        return (slice(start, start + rows) for start in range(0, len(self.ids), rows))

    def read(self) -> Tensor:
        return self._chosen(self.store.read(self.table, self.slot, self.id_tensor())).contiguous()

    def write(self, values: Tensor) -> None:
        ids = self.id_tensor()
        whole = self.store.read(self.table, self.slot, ids)
        self._chosen(whole).copy_(values)
        self.store.write(self.table, self.slot, ids, whole)
        if self.loads_state and isinstance(self.store, Store):
            self.store.step.has_loaded_state = True

    # FBGEMM's `KVTensorWrapper` has the next four methods. Their ids count across all ranks, as in checkpoints, and
    # need not be among this view's.

    def _at(self, ids: Tensor) -> "Rows":
        return dataclasses.replace(self, ids=ids.reshape(-1).to("cpu", torch.int64) - self.first_id)

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        return self._at(ids).read()

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self._at(ids)._write_exactly(weights)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        return self._range(dim, start, length).read()

    def set_range(self, dim: int, start: int, length: int, weights: Tensor) -> None:
        self._range(dim, start, length)._write_exactly(weights)

    def _range(self, dim: int, start: int, length: int) -> "Rows":
        if dim not in range(len(self.shape)) or min(start, length) < 0 or start + length > self.shape[dim]:
            raise IndexError(f"{length} elements from {start} on axis {dim} are not within the shape {self.shape}")
        return self.sliced(dim, slice(start, start + length))

    def _write_exactly(self, weights: Tensor) -> None:
        if list(weights.shape) != self.shape:
            raise ValueError(f"`weights` must have the shape {self.shape}, but has {list(weights.shape)}")
        for chunk in self.chunks():
            self.sliced(0, chunk).write(weights.detach()[chunk])

    def copy(self) -> "Rows":
        return dataclasses.replace(self, store=_Copy(self))


class _Copy:
    """A copy of some rows. It reads through to their store until one of the two is about to change."""

    def __init__(self, rows: Rows) -> None:
        self._origin: Rows | None = rows
        #: The ids, ascending, and their rows. Without the origin too, there was no room for them.
        self._own: tuple[Tensor, Tensor] | None = None
        if isinstance(rows.store, Store) and not rows.store.is_captured:
            rows.store.dependents.add(self)
        elif not isinstance(rows.store, Unlisted):
            self.detach()

    def detach(self) -> None:
        origin = self._origin
        self._origin = None
        if origin is None:
            return
        try:
            _native.check_room(8 * len(origin.ids))
            ids = origin.id_tensor().sort().values
            self._own = ids, origin.store.read(origin.table, origin.slot, ids)
        except (RuntimeError, OverflowError):
            # The training that is about to change the store goes on, and whoever uses this copy gets the error.
            return

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self._own is None:
            raise RuntimeError("this copy of a stored table is lost: there was no room for it when the table changed")
        own_ids, values = self._own
        if not torch.isin(ids, own_ids).all():
            raise IndexError("`ids` must be of rows that this copy of a stored table has")
        return values, torch.searchsorted(own_ids, ids)

    def read(self, table: int, slot: str | None, ids: Tensor) -> Tensor:
        if self._origin is not None:
            return self._origin.store.read(table, slot, ids)
        values, positions = self._find(ids)
        return values[positions]

    def write(self, table: int, slot: str | None, ids: Tensor, values: Tensor) -> None:
        self.detach()
        own, positions = self._find(ids)
        own[positions] = values


class Unlisted:
    """Backs the empty views that TorchRec must get while it shards a model, and may hand out afterwards."""

    def read(self, table: int, slot: str | None, ids: Tensor) -> Tensor:
        raise RuntimeError(
            "TorchRec has listed this resumed table as empty, as it must while it shards a model: "
            "take the views of its rows from the sharded model's `state_dict`"
        )

    def write(self, table: int, slot: str | None, ids: Tensor, values: Tensor) -> None:
        self.read(table, slot, ids)
