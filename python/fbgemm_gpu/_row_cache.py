"""The GPU's cache of rows from host memory, as the training and inference modules hold it."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _host_memory, _native
from .split_table_batched_embeddings_ops_common import CacheAlgorithm, EmbeddingLocation, round_up

_LOCATIONS = {
    EmbeddingLocation.DEVICE: "device",
    EmbeddingLocation.MANAGED: "mapped",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}
_STORAGE = "weights_dev weights_uvm lxu_cache_weights lxu_cache_state lxu_state _cache_dirty _cache_counters".split()
#: The clock comes first among the counters, then `UVMCacheStatsIndex`, the calls with misses, and each table's misses.
_CALLS_WITH_MISSES, _BY_TABLE = 7, 8


class UVMCacheStatsIndex(enum.IntEnum):
    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


@dataclass(frozen=True)
class CacheOptions:
    algorithm: CacheAlgorithm
    load_factor: float
    sets: int
    reserved_memory: float
    by_table: bool
    ways: int = 32

    def count_sets(self, rows: int, line_bytes: int, device: torch.device) -> int:
        """`sets` if it is given, and else enough for the share of the rows, as far as the GPU has room."""
        if not rows or self.sets > 0:
            return max(self.sets, 1) if line_bytes else 0
        if not self.load_factor > 0:
            raise ValueError(f"`cache_load_factor` must be above 0, but is {self.load_factor}")
        sets = max(1, -(-int(rows * min(self.load_factor, 1)) // self.ways))
        if device.type != "cuda":
            return sets
        total = torch.cuda.get_device_properties(device).total_memory
        free = total - torch.cuda.memory_reserved(device) - int(self.reserved_memory)
        if free < self.ways * line_bytes:
            raise ValueError(f"`cache_reserved_memory` must leave room for a cache, but is {self.reserved_memory}")
        return int(min(sets, free // (self.ways * line_bytes)))


class RowCache:
    """The cache's tensors are buffers of its module, which checkpoints leave out. This has the rest.

    Each of `tables` is a location, the table's first byte in that buffer, its rows, and the bytes of a row.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        tables: Sequence[tuple[EmbeddingLocation, int, int, int]],
        dtype: torch.dtype,
        device: torch.device,
        options: CacheOptions,
    ) -> None:
        cached = [(rows, size) for location, _, rows, size in tables if location == EmbeddingLocation.MANAGED_CACHING]
        sizes = {size for _, size in cached} or {0}
        line_bytes = max(sizes) if len(sizes) == 1 else round_up(max(sizes), 16)
        sets, ways = options.count_sets(sum(rows for rows, _ in cached), line_bytes, device), options.ways
        by_count = CacheAlgorithm(options.algorithm) == CacheAlgorithm.LFU and bool(cached)
        homes = [
            {"location": _LOCATIONS[location], "start": start, "rows": rows, "row_bytes": size}
            for location, start, rows, size in tables
        ]
        shape = {"sets": sets, "ways": ways, "line_bytes": line_bytes, "policy": "lfu" if by_count else "lru"}
        self._description, self._device = json.dumps({"tables": homes, **shape}), device
        self._open()
        for name, extents, kind in (
            ("lxu_cache_weights", (sets * ways, line_bytes // dtype.itemsize), dtype),
            ("lxu_cache_state", (sets, ways), torch.int64),
            ("lxu_state", (sum(table[2] for table in tables),) if by_count else (sets, ways), torch.int64),
            ("_cache_dirty", (sets * ways,), torch.uint8),
            ("_cache_counters", (_BY_TABLE + len(tables) * options.by_table,), torch.int64),
        ):
            tensor = torch.full(extents, -(name == "lxu_cache_state"), dtype=kind, device=device)
            module.register_buffer(name, tensor, persistent=False)

    def _open(self) -> None:
        on_gpu = self._device.type == "cuda"
        self._native = _native.RowCache(_host_memory.ordinal(self._device), self._description) if on_gpu else None

    def __getstate__(self) -> dict[str, Any]:
        return {"_description": self._description, "_device": self._device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()

    def arguments(self, module: torch.nn.Module) -> tuple[int, list[Tensor]]:
        """The first two of each operator on the cache."""
        if self._native is None:
            raise RuntimeError(f"a cache must be on a GPU to be used, but is on {self._device}")
        return self._native.handle, [getattr(module, name) for name in _STORAGE]

    def flush(self, module: torch.nn.Module) -> None:
        if self._native is not None:
            torch.ops.fbgemm_rs.cache_flush(*self.arguments(module))

    def clear(self, module: torch.nn.Module) -> None:
        if self._native is not None:
            torch.ops.fbgemm_rs.cache_clear(*self.arguments(module))


class CacheStatistics:
    """The counters of a module's cache, which are always kept. A module without one has zeros."""

    def _counters(self) -> Tensor:
        counters: Tensor = getattr(self, "_cache_counters", torch.zeros(_BY_TABLE, dtype=torch.int64))
        return counters

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """The totals so far, in the order of `UVMCacheStatsIndex`."""
        return self._counters()[1:_CALLS_WITH_MISSES]

    def reset_uvm_cache_stats(self) -> None:
        self._counters()[1:].zero_()

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        totals = self.get_uvm_cache_stats().tolist()
        print(json.dumps({index.name: totals[index] for index in UVMCacheStatsIndex}))

    def get_cache_miss_counter(self) -> Tensor:
        """The calls that missed any row, and the distinct rows that each call missed, in all."""
        return self._counters()[[_CALLS_WITH_MISSES, 1 + UVMCacheStatsIndex.num_unique_misses]]

    def get_table_wise_cache_miss(self) -> Tensor:
        """The second of those for each table, if `record_cache_metrics` has asked for it."""
        return self._counters()[_BY_TABLE:]
