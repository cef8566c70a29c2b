"""A module's store, as its views and checkpoints use it."""

import collections
import gc
import json
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, SupportsIndex

import torch
from torch import Tensor

from ... import _native
from ..._tbe.optimizer import Optimizer
from ._directories import Directory
from ._scores import Scores
from ._step_number import StepNumber

_ops = torch.ops.fbgemm_rs
#: That of `Store.contents`.
_VERSION = 1


class Dependent(Protocol):
    def detach(self) -> None:
        """Take what is needed from the store, which is about to change."""


class Store:
    """`parts` has the type and dim of the weights of each table, under the name None, and of each slot."""

    def __init__(
        self,
        native: _native.StoredBags,
        directory: Directory | None,
        parts: list[dict[str | None, tuple[torch.dtype, int]]],
        optimizer: Optimizer,
    ) -> None:
        self.native = native
        self.directory = directory
        self.parts = parts
        self.step = StepNumber(native, optimizer)
        self.scores = Scores(native, len(parts))
        #: At most this many rows have been added since the store was opened.
        self.arrivals = 0
        #: Whether a graph has captured an update. Its replays change rows without a call of `before_change`.
        self.is_captured = False
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        if directory is not None:
            weakref.finalize(self, directory.remove_if_unused, os.getpid())

    def before_change(self) -> None:
        if self.dependents:
            # TorchRec drops a copy of each table at every `state_dict`, and those must cost nothing.
            gc.collect()
            while self.dependents:
                self.dependents.pop().detach()

    def checkpoint(self, attachment: bytes | None) -> None:
        self.scores.flush()
        with self.step.saving():
            self.native.checkpoint(attachment)
            if self.directory is not None:
                self.directory.mark_checkpoint(self.native.step())

    def read(self, table: int, slot: str | None, ids: Tensor) -> Tensor:
        return _ops.stored_read(self.native.handle, table, slot, ids)  # type: ignore[no-any-return]

    def write(self, table: int, slot: str | None, ids: Tensor, values: Tensor) -> None:
        self.before_change()
        self.arrivals += len(ids)
        _ops.stored_write(self.native.handle, table, slot, ids, values)
        if slot is not None and values.numel():
            written = self.step.written
            written[slot] = max(written.get(slot, 0.0), float(values.amax()))

    def existing(self, table: int) -> tuple[Tensor, Tensor, Tensor]:
        """The ids of a table's rows, ascending, the times of their last updates, and their counts."""
        self.scores.flush()
        return _ops.stored_rows(self.native.handle, table, torch.empty(0, device="cpu"))  # type: ignore[no-any-return]

    def replace_rows(self, tables: Sequence[dict[str, Tensor]]) -> None:
        """Each table gets exactly these `ids`, `times`, `counts`, `weights` and slots. All is checked beforehand."""
        checked = [self._checked(t, table) for t, table in enumerate(tables)]
        counts = [len(table["ids"]) for table in checked]
        if (rows := sum(counts)) > (limit := self.native.max_rows(counts)):
            raise torch.OutOfMemoryError(f"the checkpoint has {rows} rows, and the module has room for {limit}")
        self.before_change()
        self.scores.drop()
        for t, table in enumerate(checked):
            _ops.stored_retain(self.native.handle, t, *(table[name][:0] for name in ("ids", "times", "counts")))
        for t, table in enumerate(checked):
            for slot in self.parts[t]:
                self.write(t, slot, table["ids"], table[slot or "weights"])
            _ops.stored_retain(self.native.handle, t, table["ids"], table["times"], table["counts"])

    def _checked(self, number: int, table: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = len(table["ids"])
        expected = {"ids": (torch.int64, 1), "times": (torch.int64, 1), "counts": (torch.float32, 1)}
        expected |= {slot or "weights": part for slot, part in self.parts[number].items()}
        for name, (dtype, dim) in expected.items():
            if name not in table or (table[name].dtype, table[name].numel()) != (dtype, rows * dim):
                raise ValueError(f"the checkpoint's table {number} must have `{name}` of {dtype} [{rows}, {dim}]")
        return {name: table[name].cpu().contiguous() for name in expected}

    def contents(self, buckets: object) -> dict[str, Any]:
        """A copy of all that the store holds, which `torch.load` takes with `weights_only`."""
        tables = []
        for t, parts in enumerate(self.parts):
            ids, times, counts = self.existing(t)
            values = {slot or "weights": self.read(t, slot, ids) for slot in parts}
            tables.append({"ids": ids, "times": times, "counts": counts, **values})
        with self.step.saving():
            progress = self.native.progress()
        return {
            "version": _VERSION,
            "layout": self._layout(buckets),
            "progress": progress,
            "sightings": self.native.sightings().hex(),
            "attachment": self.native.current_attachment().hex(),
            "tables": tables,
        }

    def _layout(self, buckets: object) -> str:
        return json.dumps({**json.loads(self.native.layout()), "buckets": buckets}, sort_keys=True)

    def restore(self, contents: dict[str, Any], buckets: object) -> None:
        if contents["version"] > _VERSION:
            raise ValueError(f"the checkpoint has format version {contents['version']}: upgrade fbgemm-rs")
        if contents["layout"] != (own := self._layout(buckets)):
            raise ValueError(f"the checkpoint holds other tables: {contents['layout']}, not {own}")
        self.replace_rows(contents["tables"])
        self.native.set_progress(contents["progress"])
        self.native.set_sightings(bytes.fromhex(contents["sightings"]))
        self.native.attach(bytes.fromhex(contents["attachment"]))
        self.step.restart()


class Contents(str):
    """A store's entry in a `state_dict`. It costs nothing until it is saved, copied or loaded, and is current then.

    Its size changes, so a distributed checkpoint must take it for one opaque value. Of those, torch's helpers for
    `state_dict`s pass on only a few types, of which `str` is one.
    """

    take: Callable[[], dict[str, Any]]
    #: None for a copy.
    store: Store | None

    def __new__(cls, take: Callable[[], dict[str, Any]], store: Store | None = None) -> "Contents":
        contents = super().__new__(cls, "the rows of stored tables")
        contents.take = take
        contents.store = store
        return contents

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return collections.OrderedDict, (), None, None, iter(self.take().items())

    def __deepcopy__(self, memo: object) -> "Contents":
        return self.clone()

    # Programs call these on every value of a `state_dict`.

    def clone(self) -> "Contents":
        taken = self.take()
        return Contents(lambda: taken)

    def detach(self) -> "Contents":
        return self

    def cpu(self) -> "Contents":
        return self
