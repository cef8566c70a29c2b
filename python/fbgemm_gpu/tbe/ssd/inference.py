"""Inference on quantized tables in a directory."""

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._inference.layout import rounded_row_size_in_bytes, unpadded_row_size_in_bytes
from ..._unsupported import require_defaults
from ...split_embedding_configs import SparseType
from ...split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from ._eviction import own_memory
from ._linear import LinearRows, feature_starts, linearize
from ._rows import Rows
from ._served import Served, draw_stand_ins, match_tables, small_tables
from .changes import Changes
from .common import ASSOC
from .utils.partially_materialized_tensor import PartiallyMaterializedTensor

__all__ = ["SSDIntNBitTableBatchedEmbeddingBags"]

#: What the store needs for a row beside its values.
_ROW_OVERHEAD = 96
#: The cache without `cache_sets`.
_DEFAULT_CACHE_BYTES = 1 << 30


def _remove_directory(directory: str, process: int) -> None:
    if process == os.getpid():
        shutil.rmtree(directory, ignore_errors=True)


class _Database(LinearRows):
    """A serving module's `ssd_db`: its rows as bytes, in one directory."""

    def __init__(self, served: Served, rows: Sequence[int], row_bytes: Sequence[int], scratch: str | None) -> None:
        """The directory `scratch` is removed in the end, unless it has been flushed."""
        super().__init__(rows, row_bytes, max(row_bytes), torch.uint8)
        self.served = served
        self._removal = weakref.finalize(self, _remove_directory, scratch, os.getpid()) if scratch else None

    @property
    def is_scratch(self) -> bool:
        return self._removal is not None and self._removal.alive

    def _read(self, table: int, ids: Tensor) -> Tensor:
        return self.served.read(table, ids)

    def _write(self, table: int, ids: Tensor, rows: Tensor) -> None:
        self.served.update(table, ids, rows)

    def flush(self) -> None:
        """Make the rows and their marks durable, atomically."""
        self.served.native.checkpoint()
        if self._removal is not None:
            self._removal.detach()


class _Table:
    """Backs the views of a module's tables, in whichever directory it has open."""

    def __init__(self, module: "SSDIntNBitTableBatchedEmbeddingBags") -> None:
        self._module = module

    def read(self, table: int, slot: str | None, ids: Tensor) -> Tensor:
        return self._module.ssd_db.served.read(table, ids)

    def write(self, table: int, slot: str | None, ids: Tensor, values: Tensor) -> None:
        self._module.ssd_db.served.update(table, ids, values)


class SSDIntNBitTableBatchedEmbeddingBags(torch.nn.Module):
    """Quantized tables in a new directory under `ssd_storage_directory`, behind `cache_sets` × 32 rows in RAM.

    It runs on the device of its indices, and gives the results of `IntNBitTableBatchedEmbeddingBagsCodegen` there. Any
    64-bit index is a row. One that has never been written reads as fixed values in the range of `ssd_uniform_init_*`.
    Threads may look up and update at once.

    The arguments are FBGEMM's. Those that only tune its database and its cache on the GPU have no effect.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[str, int, int, SparseType]],
        feature_table_map: list[int] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        output_dtype: SparseType = SparseType.FP16,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = ASSOC,
        scale_bias_size_in_bytes: int = 4,
        cache_sets: int = 0,
        ssd_storage_directory: str = "/tmp",
        ssd_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 16,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ps_hosts: tuple[tuple[str, int]] | None = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        enable_cache_locking: bool = False,
    ) -> None:
        require_defaults(ps_hosts=(ps_hosts, None))
        if cache_sets < 0 or min((spec[1] for spec in embedding_specs), default=0) < 0:
            rows = [spec[1] for spec in embedding_specs]
            raise ValueError(f"`cache_sets` and the tables' rows must not be negative, but are {cache_sets} and {rows}")
        if output_dtype == SparseType.INT4:
            raise NotImplementedError("`output_dtype` is INT4, which tables in a directory cannot give")
        super().__init__()
        self.embedding_specs = embedding_specs
        self.pooling_mode = pooling_mode
        self.row_alignment = 16 if row_alignment is None else row_alignment
        self.scale_bias_size_in_bytes = scale_bias_size_in_bytes
        self._make_small = functools.partial(
            small_tables,
            embedding_specs,
            feature_table_map=feature_table_map,
            pooling_mode=pooling_mode,
            output_dtype=output_dtype,
            row_alignment=self.row_alignment,
            fp8_exponent_bits=fp8_exponent_bits,
            fp8_exponent_bias=fp8_exponent_bias,
            scale_bias_size_in_bytes=scale_bias_size_in_bytes,
        )
        small = self._make_small()
        self._plan = small._plan
        self.feature_table_map = small.feature_table_map
        self.output_dtype = output_dtype.as_int()
        self.total_D = small.total_D
        self._row_bytes = [rounded_row_size_in_bytes(s[2], s[3], self.row_alignment) for s in embedding_specs]
        self.max_D_cache = max(self._row_bytes)
        wanted = cache_sets * ASSOC * (self.max_D_cache + _ROW_OVERHEAD) or _DEFAULT_CACHE_BYTES
        self._cache_bytes = min(wanted, own_memory() // 4)
        stand_ins = self._stand_ins(ssd_uniform_init_lower, ssd_uniform_init_upper)
        os.makedirs(ssd_storage_directory, exist_ok=True)
        self._open(tempfile.mkdtemp(prefix="serving-", dir=ssd_storage_directory), stand_ins, is_scratch=True)

    def _stand_ins(self, lower: float, upper: float) -> list[bytes]:
        if not lower <= 0 <= upper:
            raise ValueError(f"the range of `ssd_uniform_init_*` must contain 0, but is from {lower} to {upper}")
        return draw_stand_ins(self._make_small(), min(-lower, upper))

    def _open(self, directory: str, stand_ins: list[bytes], is_scratch: bool) -> None:
        served = Served(self._plan, stand_ins, (directory, self._cache_bytes))
        rows = [spec[1] for spec in self.embedding_specs]
        self.ssd_db = _Database(served, rows, self._row_bytes, directory if is_scratch else None)
        #: The directory that is open.
        self.ssd_directory = directory

    @torch.compiler.disable
    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """As in `IntNBitTableBatchedEmbeddingBagsCodegen`. It waits for a GPU."""
        return self.ssd_db.served.look_up(indices, offsets, per_sample_weights, indices.device)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Bring a later batch's rows from the disk into RAM, and return their linear indices."""
        starts = feature_starts(offsets, len(self.feature_table_map), None).tolist()
        for feature, table in enumerate(self.feature_table_map):
            self.ssd_db.served.read(table, indices[starts[feature] : starts[feature + 1]].to("cpu", torch.int64))
        first_rows = [0, *accumulate(spec[1] for spec in self.embedding_specs)]
        return linearize(indices, offsets, first_rows, self.feature_table_map)

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[tuple[Tensor, Tensor | None]]:
        """Views of each table's bytes, which `copy_` writes: its values and its scales and biases, or whole rows."""
        views: list[tuple[Tensor, Tensor | None]] = []
        for table, (_, rows, dim, kind) in enumerate(self.embedding_specs):
            columns = range(self._row_bytes[table])
            whole = PartiallyMaterializedTensor(Rows(_Table(self), table, None, torch.uint8, range(rows), columns))
            used = unpadded_row_size_in_bytes(dim, kind)
            if not split_scale_shifts:
                views.append((whole, None))
            elif kind.is_float():
                views.append((whole[:, :used], None))
            else:
                views.append((whole[:, 4:used], whole[:, :4]))
        return views

    def streaming_update(self, indices: Tensor, weights: Tensor) -> None:
        """Give rows, by linear index, the bytes `[indices, max_D_cache]`."""
        if indices.dim() != 1 or weights.shape[:1] != indices.shape:
            raise ValueError(
                f"`weights` must have a row for each of `indices`, but they are {list(weights.shape)} and "
                f"{list(indices.shape)}"
            )
        self.ssd_db.set(indices, weights, len(indices))

    def load_snapshot(
        self,
        ssd_storage_directory: str,
        ssd_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 16,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
    ) -> None:
        """Serve from this very directory: one that such a module has flushed, or a new one.

        The last one is flushed, unless it is the module's own and never was. It stays open if the new one is refused.
        """
        stand_ins = self._stand_ins(ssd_uniform_init_lower, ssd_uniform_init_upper)
        directory = os.fspath(ssd_storage_directory)
        is_open = os.path.realpath(directory) == os.path.realpath(self.ssd_directory)
        if is_open or not self.ssd_db.is_scratch:
            self.ssd_db.flush()
        if not is_open:
            self._open(directory, stand_ins, is_scratch=False)

    def apply_changes(self, changes: Changes, tables: Sequence[int | None] | None = None) -> None:
        """As in `KVEmbeddingInference`. Not in FBGEMM."""
        names = [spec[0] for spec in self.embedding_specs]
        self.ssd_db.served.apply(changes, match_tables(changes, names, tables), [0] * len(names), None)

    def get_marks(self) -> list[str]:
        """As in `KVEmbeddingInference`. `ssd_db.flush` keeps them with the rows. Not in FBGEMM."""
        return self.ssd_db.served.marks()

    def __getstate__(self) -> dict[str, object]:
        raise TypeError("tables in a directory cannot be copied or pickled: use `ssd_db.flush` and `load_snapshot`")
