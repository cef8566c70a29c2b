"""The stored module's tables and optimizer state, as checkpoints read and write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import torch
from torch import Tensor

from ..._pickles import Versioned
from ..._tbe.optimizer import Optimizer
from ..._tbe.plan import Plan
from ..._tbe.table_types import encode
from ...split_table_batched_embeddings_ops_common import KVZCHParams
from ._eviction import Eviction, now
from ._rows import Backing, Rows, Unlisted
from ._store import Store
from .utils.partially_materialized_tensor import PartiallyMaterializedTensor

Tensors = list[Tensor]
ORDER = "load the model's `state_dict`, which has the ids, before the optimizer's"


@dataclass
class _Staged:
    """Room for one growing table of a checkpoint, whose ids are known only once it is loaded."""

    weights: Tensor
    states: Tensors
    ids: Tensor
    buckets: Tensor
    histories: Tensor


@dataclass(frozen=True)
class SavedTable:
    """This rank's part of a growing table, as `split_embedding_weights` has given it."""

    ids: Tensor
    weights: Tensor
    histories: Tensor
    #: If it was taken from the rows of all ranks, whether each of those is this rank's.
    is_own: Tensor | None = None


def _for_checkpoints(view: Tensor) -> Tensor:
    if not isinstance(view, PartiallyMaterializedTensor):
        return view
    return PartiallyMaterializedTensor(replace(view.wrapped, loads_state=True), view.is_virtual)


class StoredViews(Versioned):
    """Growing tables show the rows that exist, by ascending id. In checkpoints, ids count across all ranks."""

    _store: Store
    _eviction: Eviction
    table_names: list[str] | None
    #: By table, the ids of a checkpoint that is about to be loaded.
    _announced: Mapping[int, Tensor] = MappingProxyType({})
    #: The steps at which weights were last loaded, and at which optimizer state was last loaded without them.
    _weights_loaded_at: int | None = None
    _state_loaded_alone_at: int | None = None

    def __init__(
        self, plan: Plan, optimizer: Optimizer, shapes: list[tuple[int, int]], growing: KVZCHParams | None
    ) -> None:
        super().__init__()
        self._plan = plan
        self._optimizer = optimizer
        self.embedding_specs = shapes
        self.kv_zch_params = growing
        self.local_weight_counts = [0] * len(shapes)
        self._staged: list[_Staged] | None = None
        #: TorchRec can shard only growing tables that are empty. Resumed ones look so until the module is first used.
        self._is_being_sharded = False

    def flush(self, force: bool = False) -> None:
        raise NotImplementedError

    def _buckets(self, table: int) -> tuple[int, int, int]:
        """The id that this rank's first bucket starts with, the number of its buckets, and their size."""
        growing = self.kv_zch_params
        if not (growing and growing.bucket_sizes):
            return 0, 1, 2**63 - 1
        first, end = growing.bucket_offsets[table]
        size = growing.bucket_sizes[table]
        return first * size, end - first, size

    def _is_whole(self, table: int) -> bool:
        """Whether no other rank has a part of the table."""
        first, buckets, size = self._buckets(table)
        return first == 0 and buckets * size >= min(self.embedding_specs[table][0], 2**63 - 1)

    def _histories(self, times: Tensor, counts: Tensor) -> Tensor:
        high = counts.float().view(torch.int32) if self._eviction.by_score else counts.clamp(max=2**31 - 2**7)
        return high.long() << 32 | times // 1000

    def _usage(self, histories: Tensor) -> dict[str, Tensor]:
        """The reverse of `_histories`. A row without a history counts as updated once, now."""
        times = (histories & 0xFFFF_FFFF) * 1000
        high = (histories >> 32).int()
        counts = high.view(torch.float32) if self._eviction.by_score else high.float()
        is_unknown = histories == 0
        return {"times": times.masked_fill(is_unknown, now()), "counts": counts.masked_fill(is_unknown, 1)}

    def _view(self, table: int, ids: range | Tensor, slot: str | None = None, rowwise: bool = False) -> Tensor:
        dtype = self._optimizer.state_dtype(slot) if slot else self._plan.table_dtype
        _, width = (self._plan.shapes if slot else self._plan.stored_shapes)[table]
        columns = None if rowwise else range(width)
        backing: Backing = Unlisted() if self._is_unlisted(table) else self._store
        rows = Rows(backing, table, slot, dtype, ids, columns, self._buckets(table)[0])
        return PartiallyMaterializedTensor(rows, bool(self.kv_zch_params))

    def _states(self, table: int, ids: range | Tensor) -> Tensors:
        return [self._view(table, ids, slot, rowwise) for slot, _, rowwise in self._optimizer.states]

    def _is_unlisted(self, table: int) -> bool:
        return self._is_being_sharded and self._store.native.row_count(table) > 0

    def _existing(self, table: int) -> tuple[Tensor, Tensor, Tensor]:
        """The id, the time and the count of each row."""
        if self._is_unlisted(table):
            nothing = torch.empty(0, dtype=torch.int64, device="cpu")
            return nothing, nothing, nothing
        if table in self._announced and not self._store.native.row_count(table):
            ids = self._announced[table] - self._buckets(table)[0]
            return ids, torch.zeros_like(ids), torch.zeros_like(ids)
        self._announced = {other: ids for other, ids in self._announced.items() if other != table}
        return self._store.existing(table)

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> tuple[Tensors, Tensors | None, Tensors | None, Tensors | None]:
        """A view of each table and, for growing tables, their ids, the ids in each bucket, and each row's history.

        A history has the time of the last update, in seconds, in its low 32 bits. The high ones have the count of
        updates or, under eviction by feature score, the bits of the score.
        """
        if should_flush:
            self.flush()
        if not self.kv_zch_params:
            return [self._view(t, range(rows)) for t, (rows, _) in enumerate(self.embedding_specs)], None, None, None
        if self._staged:
            staged = self._staged
            return (
                [s.weights for s in staged],
                [s.ids for s in staged],
                [s.buckets for s in staged],
                [s.histories for s in staged],
            )
        weights = []
        all_ids = []
        buckets = []
        histories = []
        for table in range(len(self.embedding_specs)):
            ids, times, counts = self._existing(table)
            first, count, size = self._buckets(table)
            weights.append(self._view(table, ids.contiguous()))
            all_ids.append((ids + first)[:, None])
            buckets.append((ids // size).clamp(0, count - 1).bincount(minlength=count)[:, None])
            histories.append(self._histories(times, counts)[:, None])
        return weights, all_ids, buckets, histories

    def debug_split_embedding_weights(self) -> Tensors:
        """A copy of each table, which must fit in RAM."""
        return [table.clone() for table in self.split_embedding_weights()[0]]

    def split_optimizer_states(
        self, sorted_id_tensor: Tensors | None = None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[Tensors]:
        """For each table, a view of each state. Growing tables take the ids that `split_embedding_weights` gave."""
        if should_flush:
            self.flush()
        if self._staged:
            return [staged.states for staged in self._staged]
        states = []
        for table, (rows, _) in enumerate(self.embedding_specs):
            ids: range | Tensor = range(rows)
            if self.kv_zch_params and sorted_id_tensor:
                ids = sorted_id_tensor[table].reshape(-1).cpu() - self._buckets(table)[0]
            elif self.kv_zch_params:
                ids = self._existing(table)[0]
            states.append(self._states(table, ids))
        return states

    def get_optimizer_state(
        self, sorted_id_tensor: Tensors | None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[dict[str, Tensor]]:
        """As `split_optimizer_states`, by name, for checkpoints: filling these views replaces the step too."""
        names = [slot for slot, _, _ in self._optimizer.states]
        tables = self.split_optimizer_states(sorted_id_tensor, no_snapshot, should_flush)
        return [dict(zip(names, map(_for_checkpoints, states), strict=True)) for states in tables]

    def _current_states(self, table: int) -> dict[str, Tensor]:
        """One growing table's part of `get_optimizer_state`."""
        views = self._staged[table].states if self._staged else self._states(table, self._existing(table)[0])
        return {slot: _for_checkpoints(view) for (slot, _, _), view in zip(self._optimizer.states, views, strict=True)}

    def set_local_weight_counts_for_table(self, table_idx: int, weight_count: int) -> None:
        """Say how many rows the checkpoint that will be loaded has for this rank."""
        self.local_weight_counts[table_idx] = weight_count

    def set_global_id_per_rank_for_table(self, table_idx: int, global_id: Tensor) -> None:
        """Say which ids that checkpoint has. While the table is empty, its views are of those rows, to be filled."""
        self._announced = {**self._announced, table_idx: global_id.reshape(-1).to("cpu", torch.int64, copy=True)}

    def enable_load_state_dict_mode(self) -> None:
        """Until `apply_state_dict`, growing tables show plain tensors of those sizes for a checkpoint to fill."""
        if self._staged or not self.kv_zch_params:
            return
        self._staged = []
        self._is_being_sharded = False
        for table, rows in enumerate(self.local_weight_counts):
            views = [self._view(table, range(rows)), *self._states(table, range(rows))]
            weights, *states = (torch.zeros(view.shape, dtype=view.dtype, device="cpu") for view in views)
            ids, buckets, histories = (
                torch.zeros((n, 1), dtype=torch.int64, device="cpu") for n in (rows, self._buckets(table)[1], rows)
            )
            if table in self._announced:
                ids.copy_(self._announced[table][:, None])
            self._staged.append(_Staged(weights, states, ids, buckets, histories))

    def apply_state_dict(self) -> None:
        """The tables become those of the checkpoint. A row without a history counts as updated once, now."""
        tables = []
        slots = [slot for slot, _, _ in self._optimizer.states]
        for table, staged in enumerate(self._staged or ()):
            ids = staged.ids.reshape(-1) - self._buckets(table)[0]
            rows = {"ids": ids, **self._usage(staged.histories.reshape(-1))}
            tables.append({**rows, "weights": staged.weights, **dict(zip(slots, staged.states, strict=True))})
        if tables:
            self._store.replace_rows(tables)
            self._store.step.has_loaded_state = True
        self._staged = None
        self._announced = {}

    def _load_weights(self, saved: Sequence[SavedTable]) -> None:
        """The tables get exactly these rows. Those that exist keep their optimizer state, and new ones have none."""
        if self._staged:
            for staged, own in zip(self._staged, saved, strict=True):
                staged.ids.copy_(own.ids.view(staged.ids.shape))
                staged.histories.copy_(own.histories.view(staged.histories.shape))
                staged.weights.copy_(own.weights)
            return
        step = self._store.native.step()
        is_after_state = self._state_loaded_alone_at == step
        self._state_loaded_alone_at = None
        tables = []
        for table, own in enumerate(saved):
            ids = own.ids - self._buckets(table)[0]
            if is_after_state and not torch.equal(ids, self._store.existing(table)[0]):
                raise ValueError(f"the optimizer's state has been loaded for other rows than the checkpoint's: {ORDER}")
            weights = own.weights.detach()
            # A view may be of the very rows that are about to go.
            if isinstance(weights, PartiallyMaterializedTensor):
                weights = weights.full_tensor()
            states = {slot: self._store.read(table, slot, ids) for slot, _, _ in self._optimizer.states}
            weights = encode(weights, self._plan.table_dtype)
            tables.append({"ids": ids, "weights": weights, **self._usage(own.histories), **states})
        written = dict(self._store.step.written)
        self._store.replace_rows(tables)
        self._store.step.written = written
        self._weights_loaded_at = step

    def _load_state(self, table: int, view: Tensor, values: Tensor) -> None:
        """Fill one of `_current_states`. Unlike other writes, it does not count as an update of the rows."""
        if (step := self._store.native.step()) != self._weights_loaded_at:
            self._state_loaded_alone_at = step
        usage = self._store.existing(table)
        view.copy_(values)
        # A checkpoint from before the first update has no row to write.
        self._store.step.has_loaded_state = True
        torch.ops.fbgemm_rs.stored_retain(self._store.native.handle, table, *usage)
