"""The GPU's cache of rows from host memory, as the training and inference modules hold it."""

import contextlib
import enum
import json
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _host_memory, _native
from ._cached_tensor import CachedTensor
from .split_table_batched_embeddings_ops_common import CacheAlgorithm, EmbeddingLocation

_LOCATIONS = {
    EmbeddingLocation.DEVICE: "device",
    EmbeddingLocation.MANAGED: "mapped",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}
#: A module's buffers with its cache's rows, tags and replacement state. A copy of the module starts without any.
CONTENTS = ("lxu_cache_weights", "lxu_cache_state", "lxu_state", "_cache_dirty")
#: The clock comes first among the counters, then `UVMCacheStatsIndex`, the calls with misses, and each table's misses.
_BY_TABLE = _native.CACHE_COUNTERS
_CALLS_WITH_MISSES = _BY_TABLE - 1

#: The ways of a cache's sets.
DEFAULT_ASSOC = 32

#: A table's location, its first byte in the buffer of that location, its rows, and the bytes of a row.
TablePlacement = tuple[EmbeddingLocation, int, int, int]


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
    ways: int = DEFAULT_ASSOC

    def sizing(self, device: torch.device) -> str:
        """As the native cache takes them. The load factor is capped by the GPU's free memory."""
        room = None
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            room = max(0, total - torch.cuda.memory_reserved(device) - int(self.reserved_memory))
        sizing = {
            "sets": max(0, int(self.sets)),
            "load_factor": 0.0 if math.isnan(self.load_factor) else min(float(self.load_factor), 1.0),
            "room": room,
            "ways": self.ways,
            "policy": CacheAlgorithm(self.algorithm).name.lower(),
            "by_table": bool(self.by_table),
        }
        return json.dumps(sizing)


class RowCache:
    """Stands between a module's kernels and its `weights_uvm`, which it makes a `CachedTensor`.

    Its tensors are buffers of the module, which checkpoints leave out. Off the GPU it is closed, and does nothing.
    """

    def __init__(self, placements: Sequence[TablePlacement], dtype: torch.dtype, options: CacheOptions) -> None:
        tables = [
            {"location": _LOCATIONS[location], "start": start, "rows": rows, "row_bytes": size}
            for location, start, rows, size in placements
        ]
        self.__setstate__({"tables": json.dumps(tables), "dtype": dtype, "options": options})

    def __getstate__(self) -> dict[str, Any]:
        return {"tables": self._tables, "dtype": self._dtype, "options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_description" in state:
            # Format 1. Its module makes a new cache with these options.
            old = json.loads(state["_description"])
            options = CacheOptions(CacheAlgorithm[old["policy"].upper()], 1.0, old["sets"], 0.0, False, old["ways"])
            state = {"tables": json.dumps(old["tables"]), "dtype": torch.uint8, "options": options}
        self._tables: str = state["tables"]
        self._dtype: torch.dtype = state["dtype"]
        self.options: CacheOptions = state["options"]
        #: It is held during a write to the tables, and by lookups that must not see half of one.
        self.lock = threading.RLock()
        self._native: _native.RowCache | None = None
        self._tensors: list[Tensor] = []
        #: The tensors that the native cache has: the two with the tables, and then its own.
        self._bound: list[Tensor] = []
        self._readers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    @property
    def is_open(self) -> bool:
        return self._native is not None

    def open(self, module: torch.nn.Module, device: torch.device) -> None:
        """Give the module an empty cache on this device. Its counters go on."""
        self.close()
        is_gpu = _host_memory.is_gpu(device)
        sizing = self.options.sizing(device)
        shapes = json.loads(_native.cache_shapes(self._tables, sizing))
        if not (is_gpu or device.type == "meta"):
            shapes.update(sets=0, scores=0)
        sets = shapes["sets"]
        ways = shapes["ways"]
        scores = (sets, ways) if shapes["scores"] == sets * ways else (shapes["scores"],)
        counters = torch.zeros(shapes["counters"], dtype=torch.int64, device=device)
        tensors = [
            torch.zeros((sets * ways, shapes["line_bytes"] // self._dtype.itemsize), dtype=self._dtype, device=device),
            torch.full((sets, ways), -1, dtype=torch.int64, device=device),
            torch.zeros(scores, dtype=torch.int64, device=device),
            torch.zeros(sets * ways, dtype=torch.uint8, device=device),
            counters,
        ]
        before = module._buffers.get("_cache_counters")
        if before is not None and not before.is_meta and before.shape == counters.shape:
            counters.copy_(before)
        for name, tensor in zip((*CONTENTS, "_cache_counters"), tensors, strict=True):
            module.register_buffer(name, tensor, persistent=False)
        if is_gpu:
            self._tensors = tensors
            self._native = _native.RowCache(_host_memory.ordinal(device), self._tables, sizing)

    def close(self) -> None:
        """Write all rows back, and drop the cache."""
        with self.lock:
            self.clear()
            self._native = None
            self._tensors = []
            self._bound = []

    def handle(self, module: torch.nn.Module) -> int:
        """The cache as an operator's argument, for the tables that the module has now: callers may replace those."""
        if self._native is None:
            raise RuntimeError(f"a cache must be on a GPU to be used, but is on {module.current_device}")
        on_device = module.weights_dev
        in_host = module.weights_uvm
        bound = self._bound
        assert isinstance(on_device, Tensor) and isinstance(in_host, Tensor)
        is_behind_cache = isinstance(in_host, CachedTensor) and in_host._cache is self
        if not (
            is_behind_cache and bound and bound[0] is on_device and bound[1].data_ptr() == Tensor.data_ptr(in_host)
        ):
            self._bind(module, self._native.handle, on_device, in_host)
        return self._native.handle

    @torch.compiler.disable
    def _bind(self, module: torch.nn.Module, handle: int, on_device: Tensor, in_host: Tensor) -> None:
        other = getattr(in_host, "_cache", self)
        if other is not self and other.is_open:
            raise ValueError("`weights_uvm` must be behind one cache, but is behind another module's too")
        with self.lock:
            if self._bound:
                # The cached rows belong to the tables that the module had before.
                torch.ops.fbgemm_rs.cache_bind(handle, [on_device, *self._bound[1:]])
                self.clear()
            cached = CachedTensor.behind(self, in_host)
            self._bound = [on_device, cached.plain(), *self._tensors]
            torch.ops.fbgemm_rs.cache_bind(handle, self._bound)
            module.weights_uvm = cached

    # A compiler would drop the operator, which seems to have no effect.
    @torch.compiler.disable
    def _write_back(self, clear: bool, for_host: bool) -> None:
        native = self._native
        bound = self._bound
        if native is not None and bound:
            counters = bound[-1]
            torch.ops.fbgemm_rs.cache_flush(native.handle, counters, clear)
            if for_host and counters.is_cuda:
                torch.cuda.current_stream(counters.device).synchronize()

    def flush(self, for_host: bool = False) -> None:
        """Make the tables current for later work on the current stream or, with a wait, on the CPU."""
        self._write_back(clear=False, for_host=for_host)

    def add_reader(self, reader: object) -> None:
        """As long as it lives, this object reads the tables on the CPU without asking the cache."""
        self._readers[id(reader)] = reader

    def after_update(self) -> None:
        if self._readers:
            self.flush(for_host=not _host_memory.is_capturing(self._tensors[0].device))

    def clear(self) -> None:
        """As `flush`, and empty the cache."""
        self._write_back(clear=True, for_host=False)

    @contextlib.contextmanager
    def writing(self, for_host: bool = False) -> Iterator[None]:
        """The tables may be written meanwhile. Calls on other streams wait for that."""
        with self.lock:
            self._write_back(clear=True, for_host=for_host)
            try:
                yield
            finally:
                self.clear()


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
