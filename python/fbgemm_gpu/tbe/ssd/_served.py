"""Quantized rows by any id, as the serving modules keep them."""

import json
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from ...split_embedding_configs import SparseType
from ...split_table_batched_embeddings_ops_common import EmbeddingLocation
from .changes import Changes

_ops = torch.ops.fbgemm_rs
_STAND_IN_ROWS = 251
_LEAST_ID = -(2**63)
_LARGEST_ID = 2**63 - 1


def small_tables(
    specs: Sequence[tuple[str, int, int, SparseType]], **options: Any
) -> IntNBitTableBatchedEmbeddingBagsCodegen:
    """Tables of these dims and types, with as many rows as stand in for those that do not exist."""
    small = [(name, _STAND_IN_ROWS, dim, kind, EmbeddingLocation.HOST) for name, _, dim, kind in specs]
    return IntNBitTableBatchedEmbeddingBagsCodegen(small, device="cpu", **options)


def draw_stand_ins(small: IntNBitTableBatchedEmbeddingBagsCodegen, bound: float) -> list[bytes]:
    """For each table, rows of values within `bound` of zero."""
    if not bound:
        return []
    small._draw_weights(bound)
    return [bytes(rows.flatten().tolist()) for rows, _ in small.split_embedding_weights(False)]


def _seconds(given: int | None) -> int:
    return int(time.time()) if given is None else given


class Served:
    """Its pickles and deep copies have the rows and the marks, in RAM."""

    def __init__(self, plan: str, stand_ins: list[bytes], disk: tuple[str, int] | None = None) -> None:
        """`disk` is a directory and the bytes of its cache."""
        self.plan = plan
        self._stand_ins = stand_ins
        self._owned_plan = _native.InferencePlan(plan)
        self.native = _native.GrowingBags(self._owned_plan, stand_ins, disk)

    def look_up(self, indices: Tensor, offsets: Tensor, scales: Tensor | None, device: torch.device) -> Tensor:
        scales = None if scales is None else scales.detach().to(device, torch.float32)
        batch = indices.to(device), offsets.to(device), scales
        return _ops.growing_lookup(self.native.handle, self.plan, *batch)  # type: ignore[no-any-return]

    def read(self, table: int, ids: Tensor) -> Tensor:
        return _ops.growing_read(self.native.handle, table, ids.contiguous())  # type: ignore[no-any-return]

    def update(self, table: int, ids: Tensor, rows: Tensor, seconds: int | None = None) -> None:
        if len(ids):
            _ops.growing_update(self.native.handle, table, ids.tolist(), rows, _seconds(seconds))

    def marks(self) -> list[str]:
        return [json.dumps(mark) for mark in self.native.marks()]

    def apply(
        self, changes: Changes, tables: Sequence[int | None], offsets: Sequence[int], seconds: int | None
    ) -> None:
        """`tables` has our table for each of the trainer's, and `offsets` what is taken off the ids of each of ours."""
        shards = []
        tensors = []
        for table, own in zip(tables, changes.tables, strict=True):
            if table is None:
                continue
            offset = offsets[table]
            first, last = own.id_range
            if (first, last) != (_LEAST_ID, _LARGEST_ID):
                first, last = first - offset, last - offset
            shards.append((table, first, last))
            tensors += [own.ids.cpu() - offset, own.rows.cpu().reshape(-1), own.evicted.cpu() - offset]
        since = changes.since and json.loads(changes.since)
        header = json.dumps({"since": since, "mark": json.loads(changes.mark), "shards": shards})
        _ops.growing_apply(self.native.handle, header, tensors, _seconds(seconds))

    def __getstate__(self) -> dict[str, Any]:
        # With the marks taken first, a chunk that another thread applies meanwhile is asked for again.
        feeds = self.native.feeds()
        tables = []
        for table in range(len(json.loads(self.plan)["tables"])):
            ids, times, counts = _ops.growing_rows(self.native.handle, table, torch.empty(0, device="cpu"))
            tables.append((ids, times, counts, self.read(table, ids)))
        return {"plan": self.plan, "stand_ins": self._stand_ins, "feeds": feeds, "tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Served.__init__(self, state["plan"], state["stand_ins"])
        for table, tensors in enumerate(state["tables"]):
            # A loader's `map_location` may have moved them.
            ids, times, counts, rows = (tensor.cpu() for tensor in tensors)
            self.update(table, ids, rows)
            _ops.growing_retain(self.native.handle, table, ids, times, counts)
        self.native.set_feeds(state["feeds"])


def ends_full_export(changes: Changes) -> bool:
    """Whether the chunk may remove rows that it does not name."""

    def is_within(mark: str) -> bool:
        return json.loads(mark)["next_row"] is not None

    return (changes.since is None or is_within(changes.since)) and not is_within(changes.mark)


def match_tables(changes: Changes, names: Sequence[str], given: Sequence[int | None] | None) -> Sequence[int | None]:
    """Our table for each of a trainer's: that with its name or, unless both have names, that at its position."""
    theirs = [table.name for table in changes.tables]
    if given is not None:
        is_valid = all(table is None or table in range(len(names)) for table in given)
        if not is_valid or len(given) != len(theirs) or all(table is None for table in given):
            raise ValueError(
                f"`tables` must have a table below {len(names)} for each of the trainer's {len(theirs)}, or None for "
                f"some, but is {given}"
            )
        return given
    if all(theirs) and all(names):
        if all(names.count(name) == 1 for name in theirs):
            return [names.index(name) for name in theirs]
    elif len(theirs) == len(names):
        return range(len(names))
    raise ValueError(f"the trainer's tables {theirs} do not match {list(names)}: give `tables`")
