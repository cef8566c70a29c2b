"""Inference on tables that grow by their updates."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._inference.layout import Spec
from ..._inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from ...split_table_batched_embeddings_ops_common import EmbeddingLocation

__all__ = ["KVEmbeddingInference"]

_FALLBACK_ROWS = 251


class KVEmbeddingInference(IntNBitTableBatchedEmbeddingBagsCodegen):
    """Quantized tables in RAM, in which any 64-bit id can have a row.

    It is its base class until `initialize_kv_embedding_cache`. Then the tables are empty, and an id without a row reads
    as fixed values within 0.01 of zero, or with `embedding_cache_mode` as zeros. If an update comes before that call,
    the tables start to grow from the rows that they have.
    """

    def __init__(
        self, embedding_specs: Sequence[Spec], *args: Any, embedding_cache_mode: bool = False, **options: Any
    ) -> None:
        super().__init__(embedding_specs, *args, **options)
        self.embedding_cache_mode = embedding_cache_mode
        self.kv_embedding_cache_initialized = False
        self.table_sharding_offset = [0] * len(embedding_specs)

    def init_tbe_config(self, table_sharding_offset: Sequence[int]) -> None:
        """Give the id at which each table's shard starts. It is taken off the ids of updates, not of lookups."""
        if len(table_sharding_offset) != len(self.embedding_specs):
            expected = len(self.embedding_specs)
            found = len(table_sharding_offset)
            raise ValueError(f"`table_sharding_offset` must be {expected} long, but is {found} long")
        self.table_sharding_offset = list(table_sharding_offset)

    def initialize_kv_embedding_cache(self) -> None:
        if self.kv_embedding_cache_initialized:
            return
        fallbacks = []
        if not self.embedding_cache_mode:
            specs = [(s[0], _FALLBACK_ROWS, s[2], s[3], EmbeddingLocation.HOST) for s in self.embedding_specs]
            drawn = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", row_alignment=self.row_alignment)
            drawn._draw_weights(0.01)
            fallbacks = [bytes(rows.flatten().tolist()) for rows, _ in drawn.split_embedding_weights(False)]
        self._growing = _native.GrowingBags(self._owned_plan, fallbacks)
        self.kv_embedding_cache_initialized = True

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        if self.kv_embedding_cache_initialized:
            return self._look_up_growing(indices, offsets, per_sample_weights)
        return self._forward_impl(indices, offsets, per_sample_weights)

    @torch.jit.unused
    def _look_up_growing(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        device = self.current_device
        scales = None if scales is None else scales.detach().to(device, torch.float32)
        batch = indices.to(device), offsets.to(device), scales
        return torch.ops.fbgemm_rs.growing_lookup(self._growing.handle, self._plan, *batch)  # type: ignore[no-any-return]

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

    def _start_growing(self, now: int) -> None:
        """The rows so far count as updated now."""
        if self._remapping()[0].numel():
            raise NotImplementedError("pruned tables cannot grow: call `initialize_kv_embedding_cache` to empty them")
        tables = self.split_embedding_weights(False) if self.weight_initialized else []
        self.initialize_kv_embedding_cache()
        for table, (rows, _) in enumerate(tables):
            torch.ops.fbgemm_rs.growing_update(self._growing.handle, table, [*range(len(rows))], rows.cpu(), now)

    def embedding_inplace_update_per_table(
        self,
        table_id: int,
        update_row_indices: Tensor | Sequence[int],
        update_weights: Tensor,
        inplace_update_ts_sec: int | None = None,
    ) -> None:
        """Give these ids the rows `[ids, row bytes]`, padding included. The time is now by default."""
        self._row_bytes(table_id)
        ids = (torch.as_tensor(update_row_indices, dtype=torch.int64) - self.table_sharding_offset[table_id]).tolist()
        now = int(time.time()) if inplace_update_ts_sec is None else inplace_update_ts_sec
        if not self.kv_embedding_cache_initialized:
            self._start_growing(now)
        if ids:
            torch.ops.fbgemm_rs.growing_update(self._growing.handle, table_id, ids, update_weights, now)

    def embedding_trigger_evict(self, inplace_update_ts_sec: int) -> None:
        """Evict the rows whose last update was before this time."""
        if self.kv_embedding_cache_initialized:
            self._growing.evict_before(inplace_update_ts_sec)

    def embedding_wait_evict_completion(self) -> None:
        """An eviction is complete when its call returns."""

    def log_inplace_update_stats(self) -> None:
        if self.kv_embedding_cache_initialized:
            rows = [self._growing.row_count(table) for table in range(len(self.embedding_specs))]
            logging.getLogger(__name__).info("The tables have %s rows", rows)
