"""Inference on tables that grow by their updates."""

import contextlib
import inspect
import logging
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._cached_tensor import Cache, CachedTensor
from ..._inference.layout import Spec, usual_row_alignment
from ..._inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from ..._tbe.watch import version
from ...split_embedding_configs import SparseType
from ...split_table_batched_embeddings_ops_common import DEFAULT_SCALE_BIAS_SIZE_IN_BYTES
from ..ssd._linear import linearize
from ..ssd._served import Served, draw_stand_ins, ends_full_export, match_tables, small_tables
from ..ssd.changes import Changes

__all__ = ["DEFAULT_SCALE_BIAS_SIZE_IN_BYTES", "KVEmbeddingInference"]

#: The bytes of rows that are compared or copied at a time.
_CHUNK_BYTES = 1 << 24


def _renamed(method: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """TorchScript has no `super`, and knows a method by its own name."""
    return types.FunctionType(method.__code__, method.__globals__, name)


class _Writes:
    """Counts the writes through a module's views. Torch counts none through `data`, or under `inference_mode`."""

    def __init__(self) -> None:
        self.count = 0
        #: That of the tables, if they have one.
        self.cache: Cache | None = None

    def watch(self, table: Tensor) -> Tensor:
        if isinstance(table, CachedTensor):
            self.cache = table._cache
        return CachedTensor.behind(self, table)

    def flush(self, for_host: bool = False) -> None:
        if self.cache is not None:
            self.cache.flush(for_host)

    @contextlib.contextmanager
    def writing(self, for_host: bool = False) -> Iterator[None]:
        try:
            with contextlib.nullcontext() if self.cache is None else self.cache.writing(for_host):
                yield
        finally:
            self.count += 1

    def add_reader(self, reader: object) -> None:
        """Lookups change no row, so it stays current."""


class _Shown:
    """The state of the tensors behind a module's views."""

    def __init__(self, versions: list[tuple[int, int]]) -> None:
        #: Their identities and versions when they were last equal to the growing tables.
        self.versions = versions
        #: It is held while one of the two is ahead of the other.
        self.lock = threading.RLock()


class KVEmbeddingInference(IntNBitTableBatchedEmbeddingBagsCodegen):
    """Quantized tables in RAM, in which any 64-bit id can have a row.

    It is its base class until `initialize_kv_embedding_cache`. Then the tables are empty, and an id without a row reads
    as fixed values within 0.01 of zero, or with `embedding_cache_mode` as zeros. If an update comes before that call,
    the tables start to grow from the rows that they have.

    Views, whenever they were taken, show what the ids below a spec's number of rows read as, and take writes.
    """

    #: TorchScript would try to compile its class.
    __jit_ignored_attributes__ = ["_writes"]

    def __init__(
        self, embedding_specs: Sequence[Spec], *args: Any, embedding_cache_mode: bool = False, **options: Any
    ) -> None:
        self.kv_embedding_cache_initialized = False
        self._writes = _Writes()
        super().__init__(embedding_specs, *args, **options)
        self.embedding_cache_mode = embedding_cache_mode
        self.table_sharding_offset = [0] * len(embedding_specs)

    def init_tbe_config(self, table_sharding_offset: Sequence[int]) -> None:
        """Give the id at which each table's shard starts. It is taken off the ids of updates, not of lookups."""
        if len(table_sharding_offset) != len(self.embedding_specs):
            expected = len(self.embedding_specs)
            found = len(table_sharding_offset)
            raise ValueError(f"`table_sharding_offset` must be {expected} long, but is {found} long")
        self.table_sharding_offset = list(table_sharding_offset)

    def initialize_kv_embedding_cache(self) -> None:
        if not self.kv_embedding_cache_initialized:
            self._grow(self._empty_tables())
            self._show_all()

    def _empty_tables(self) -> Served:
        if self.output_dtype == SparseType.INT4.as_int():
            raise NotImplementedError("`output_dtype` is INT4, which tables that grow cannot give")
        small = small_tables([spec[:4] for spec in self.embedding_specs], row_alignment=self.row_alignment)
        return Served(self._plan, draw_stand_ins(small, 0 if self.embedding_cache_mode else 0.01))

    def _grow(self, served: Served) -> None:
        self._served = served
        self._shown = _Shown(self._storage_versions())
        self.kv_embedding_cache_initialized = True

    def _start_growing(self, seconds: int | None) -> None:
        """The rows so far count as updated at that time."""
        if self._remapping()[0].numel():
            raise NotImplementedError("pruned tables cannot grow: call `initialize_kv_embedding_cache` to empty them")
        served = self._empty_tables()
        for table, ids, rows in self._shown_chunks():
            served.update(table, ids, rows.cpu(), seconds)
        self._grow(served)

    # The base class's tensors, if it has any, stay behind the views. They are kept equal to the growing tables.

    _unwatched_table = _renamed(IntNBitTableBatchedEmbeddingBagsCodegen._table, "_unwatched_table")

    def _table(self, table: int) -> Tensor:
        rows = self._unwatched_table(table)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            rows = self._writes.watch(rows)
        return rows

    def _shown_chunks(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """A table, some of its ids, and the view of their rows."""
        for table in range(len(self.embedding_specs) if self._is_shown() else 0):
            rows = self._unwatched_table(table)
            step = max(1, _CHUNK_BYTES // max(1, rows.shape[1]))
            for start in range(0, len(rows), step):
                chunk = rows[start : start + step]
                yield table, torch.arange(start, start + len(chunk), device="cpu"), chunk

    def _is_shown(self) -> bool:
        return self.weight_initialized and self.current_device.type != "meta"

    def _storage_versions(self) -> list[tuple[int, int]]:
        tensors = (self.weights_host, self.weights_dev, self.weights_uvm)
        return [(id(tensor), version(tensor) + self._writes.count) for tensor in tensors]

    def _take_writes(self, always: bool = False) -> None:
        """Rows that have been changed through a view count as updated now."""
        with self._shown.lock:
            if always or self._shown.versions != self._storage_versions():
                for table, ids, view in self._shown_chunks():
                    rows = view.cpu()
                    differs = (rows != self._served.read(table, ids)).any(1)
                    self._served.update(table, ids[differs], rows[differs])
                self._shown.versions = self._storage_versions()

    def _may_write(self) -> torch.inference_mode:
        """Tensors that were made under `inference_mode` can be written only there."""
        return torch.inference_mode(self.weights_host.is_inference())

    def _show_all(self) -> None:
        with self._may_write():
            for table, ids, view in self._shown_chunks():
                view.copy_(self._served.read(table, ids))
        self._shown.versions = self._storage_versions()

    def _show(self, table: int, ids: Tensor) -> None:
        ids = ids[(ids >= 0) & (ids < self.embedding_specs[table][1])].unique()
        if self._is_shown() and len(ids):
            with self._may_write():
                view = self._unwatched_table(table)
                view[ids.to(view.device)] = self._served.read(table, ids).to(view.device)
            self._shown.versions = self._storage_versions()

    def _row_alignment_in(self, location: int) -> int:
        return self.row_alignment if self.kv_embedding_cache_initialized else usual_row_alignment(location)

    def initialize_weights(self) -> None:
        is_new = not self.weight_initialized
        super().initialize_weights()
        if is_new and self.kv_embedding_cache_initialized:
            with self._shown.lock:
                self._show_all()

    def assign_embedding_weights(self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        super().assign_embedding_weights(q_weight_list)
        if self.kv_embedding_cache_initialized:
            self._take_writes(always=True)

    def fill_random_weights(self) -> None:
        super().fill_random_weights()
        if self.kv_embedding_cache_initialized:
            self._take_writes(always=True)

    def __getstate__(self) -> dict[str, Any]:
        if self.kv_embedding_cache_initialized:
            self._take_writes()
        return {name: value for name, value in super().__getstate__().items() if name != "_shown"}

    def _restore(self) -> None:
        vars(self).setdefault("_writes", _Writes())
        if self.kv_embedding_cache_initialized:
            self._grow(self._served)
        super()._restore()

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        if self.kv_embedding_cache_initialized:
            return self._look_up_growing(indices, offsets, per_sample_weights)
        return self._forward_impl(indices, offsets, per_sample_weights)

    @torch.jit.unused
    def _look_up_growing(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        if self._shown.versions != self._storage_versions():
            self._take_writes()
        return self._served.look_up(indices, offsets, scales, self.current_device)

    def embedding_inplace_update(
        self, update_table_indices: list[int], update_row_indices: list[list[int]], update_weights: list[Tensor]
    ) -> None:
        for update in zip(update_table_indices, update_row_indices, update_weights, strict=True):
            self.embedding_inplace_update_per_table(*update)

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        if not self.kv_embedding_cache_initialized:
            return super().embedding_inplace_update_internal(update_table_indices, update_row_indices, update_weights)
        for table, ids, rows in self._by_table(update_table_indices, update_row_indices, update_weights):
            self.embedding_inplace_update_per_table(table, ids, rows)

    def embedding_inplace_update_per_table(
        self,
        table_id: int,
        update_row_indices: Tensor | Sequence[int],
        update_weights: Tensor,
        inplace_update_ts_sec: int | None = None,
    ) -> None:
        """Give these ids the rows `[ids, row bytes]`, padding included. The time is now by default."""
        self._row_bytes(table_id)
        ids = (
            torch.as_tensor(update_row_indices, dtype=torch.int64, device="cpu") - self.table_sharding_offset[table_id]
        )
        if not self.kv_embedding_cache_initialized:
            self._start_growing(inplace_update_ts_sec)
        with self._shown.lock:
            self._take_writes()
            self._served.update(table_id, ids, update_weights, inplace_update_ts_sec)
            self._show(table_id, ids)

    def apply_changes(
        self, changes: Changes, tables: Sequence[int | None] | None = None, inplace_update_ts_sec: int | None = None
    ) -> None:
        """Quantize and take a chunk of a trainer's `get_changes`. It raises if one is missed. Not in FBGEMM.

        `tables` has our table for each of the trainer's, or None to pass it over. By default they go by name or, unless
        both sides have names, by position.
        """
        matched = match_tables(changes, [spec[0] for spec in self.embedding_specs], tables)
        if not self.kv_embedding_cache_initialized:
            self._start_growing(inplace_update_ts_sec)
        with self._shown.lock:
            self._take_writes()
            try:
                self._served.apply(changes, matched, self.table_sharding_offset, inplace_update_ts_sec)
            except RuntimeError:
                # It may have run out of memory half way.
                self._show_all()
                raise
            if ends_full_export(changes):
                return self._show_all()
            for table, own in zip(matched, changes.tables, strict=True):
                if table is not None:
                    self._show(table, torch.cat([own.ids, own.evicted]).cpu() - self.table_sharding_offset[table])

    def get_marks(self) -> list[str]:
        """The mark of the last chunk from each trainer, for its `get_changes`. Not in FBGEMM."""
        return self._served.marks() if self.kv_embedding_cache_initialized else []

    def embedding_trigger_evict(self, inplace_update_ts_sec: int) -> None:
        """Evict the rows whose last update was before this time."""
        if self.kv_embedding_cache_initialized:
            with self._shown.lock:
                self._take_writes()
                self._served.native.evict_before(inplace_update_ts_sec)
                self._show_all()

    def embedding_wait_evict_completion(self) -> None:
        """An eviction is complete when its call returns."""

    def log_inplace_update_stats(self) -> None:
        if self.kv_embedding_cache_initialized:
            rows = [self._served.native.row_count(table) for table in range(len(self.embedding_specs))]
            logging.getLogger(__name__).info("The tables have %s rows", rows)

    def construct_hash_size_cumsum(self) -> list[int]:
        """The linear index of each table's first row, and then the number of all rows."""
        return [0, *accumulate(spec[1] for spec in self.embedding_specs)]

    def linearize_cache_indices(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Adds to each index the linear index of its table's first row."""
        return linearize(indices, offsets, self.construct_hash_size_cumsum(), self.feature_table_map)


def _signature() -> inspect.Signature:
    """The constructor takes all of its base class's arguments, and frameworks look for their names."""
    base = inspect.signature(IntNBitTableBatchedEmbeddingBagsCodegen.__init__)
    own = inspect.signature(KVEmbeddingInference.__init__).parameters["embedding_cache_mode"]
    return base.replace(parameters=[*base.parameters.values(), own])


KVEmbeddingInference.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
