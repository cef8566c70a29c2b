"""What the inference module's cache is told, and what it counts."""

import dataclasses
import json
from itertools import accumulate

import torch
from torch import Tensor

from .._row_cache import UVMCacheStatsIndex
from ..split_table_batched_embeddings_ops_common import EmbeddingLocation
from .graphs import PortableTables

_MISS_COUNTERS = ("calls_with_misses", "unique_misses", "unique_indices", "requested_indices")


class CachedTables(PortableTables):
    """As in FBGEMM, the statistics and the miss counters are reset apart, though the cache counts both as one."""

    #: What the miss counters are ahead of the cache's own.
    _miss_corrections: Tensor | None = None

    def _prefetch_stored(self, indices: Tensor, offsets: Tensor) -> None:
        with self._cache.lock:
            torch.ops.fbgemm_rs.cache_inference_prefetch(self._cache.handle(self), self._plan, indices, offsets)

    def prefetch_32way(self, linear_cache_indices: Tensor) -> None:
        """As `prefetch`, for indices that count through the rows of all cached tables. Others are left out."""
        if not self._addressed:
            return
        is_cached = [own == EmbeddingLocation.MANAGED_CACHING for own in self.weights_physical_placements]
        sizes = [rows if cached else 0 for rows, cached in zip(self._rows, is_cached, strict=True)]
        starts = self._list([0, *accumulate(sizes)])
        linear = linear_cache_indices.flatten().to(self.current_device, torch.int64)
        # Positions in `starts`, where the last stands for no table.
        tables = torch.where(linear < 0, len(sizes), torch.bucketize(linear, starts, right=True) - 1)
        first_features = {table: f for f, table in reversed(list(enumerate(self.feature_table_map)))}
        features = self._list([first_features.get(table, -1) for table in range(len(sizes) + 1)])[tables]
        rows = torch.where(features < 0, -1, linear - starts[tables])
        features, order = features.clamp(min=0).sort(stable=True)
        offsets = torch.searchsorted(features, torch.arange(len(self.feature_table_map) + 1, device=features.device))
        self._prefetch_stored(rows[order], offsets)

    def prefetch_1way(self, linear_cache_indices: Tensor) -> None:
        """The same, since a cache knows its own ways."""
        self.prefetch_32way(linear_cache_indices)

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """Replace the cache, if there is one, by an empty one for this share of the rows. `cache_sets` comes first."""
        if self._addressed and not cache_load_factor > 0:
            raise ValueError(f"`cache_load_factor` must be above 0, but is {cache_load_factor}")
        self.cache_load_factor = cache_load_factor
        self._cache_options = dataclasses.replace(self._cache_options, load_factor=cache_load_factor)
        if self._addressed:
            self._cache.options = self._cache_options
            self._cache.open(self, self.current_device)
        if self._is_cached():
            self._cache.handle(self)

    def get_cache_miss_counter(self) -> Tensor:
        """The calls that missed any row, and the distinct misses, distinct indices and indices of all calls."""
        requests = [UVMCacheStatsIndex.num_unique_indices, UVMCacheStatsIndex.num_requested_indices]
        counters = torch.cat([super().get_cache_miss_counter(), self.get_uvm_cache_stats()[requests]])
        return counters if self._miss_corrections is None else counters + self._miss_corrections.to(counters.device)

    def _set_miss_counters(self, values: Tensor) -> None:
        self._miss_corrections = None
        self._miss_corrections = values - self.get_cache_miss_counter()

    def reset_cache_miss_counter(self) -> None:
        self._set_miss_counters(torch.zeros_like(self.get_cache_miss_counter()))

    def reset_uvm_cache_stats(self) -> None:
        misses = self.get_cache_miss_counter()
        self.get_uvm_cache_stats().zero_()
        self._set_miss_counters(misses)

    def print_cache_miss_counter(self) -> None:
        print(json.dumps(dict(zip(_MISS_COUNTERS, self.get_cache_miss_counter().tolist(), strict=True))))

    @torch.jit.export
    def get_table_wise_cache_miss(self) -> Tensor:
        """Each table's distinct misses, if `record_cache_metrics` asks for them. A scripted module has no cache."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self._addressed:
                return self._misses_by_table()
        return torch.zeros(
            len(self._rows) if self._counts_by_table else 0, dtype=torch.int64, device=self.current_device
        )

    def _misses_by_table(self) -> Tensor:
        return super().get_table_wise_cache_miss()
