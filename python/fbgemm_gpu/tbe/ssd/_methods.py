"""The stored module's methods for eviction, for exports, and for rows by linear index."""

import json
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ... import faults
from ..._tbe.sharding import watch_checkpoints
from ..._tbe.table_types import row_width
from ...amp import _modules
from ...split_table_batched_embeddings_ops_common import EvictionPolicy, PoolingMode
from ...split_table_batched_embeddings_ops_training_common import VBEMetadata, generate_vbe_metadata
from ._eviction import BY_FREE_MEMORY, free_memory, now
from ._linear import LinearRows
from ._torchrec import watch_sharding
from ._views import StoredViews
from .changes import Changes, TableChanges
from .common import pad4

_ALL_IDS = (-(2**63), 2**63 - 1)


class StoredMethods(StoredViews):
    pooling_mode: PoolingMode
    #: That of the last lookup.
    _device: torch.device
    _max_tracked_changes: int | None = None
    _backward_callbacks: tuple[Callable[[Tensor], None], ...] = ()
    _INSTANCES: ClassVar["weakref.WeakSet[StoredMethods]"] = weakref.WeakSet()

    def _set_up_store(self) -> None:
        """Give a new store the settings that its directory does not keep."""
        self._eviction.set_up(self._store)
        if self._max_tracked_changes is not None:
            if self._max_tracked_changes < 1:
                raise ValueError(f"`max_tracked_changes` must be at least 1, but is {self._max_tracked_changes}")
            self._store.native.set_max_tracked_changes(self._max_tracked_changes)
        self._INSTANCES.add(self)
        if self.table_names:
            watch_checkpoints()
            watch_sharding()

    def _after_update(self) -> None:
        for callback in self._backward_callbacks:
            callback(torch.empty(0, device="cpu"))
        self._eviction.after_update(self._store)

    def _refuse_lost_fill(self) -> None:
        raise NotImplementedError

    @classmethod
    def find_all(cls, model: torch.nn.Module) -> list["StoredMethods"]:
        """The modules of this class in a model, also in one that TorchRec has sharded. Not in FBGEMM."""
        return [module for module in _modules(model, set()) if isinstance(module, cls)]

    def get_changes(
        self, since: str | Sequence[str] | None = None, max_rows: int = 1 << 16, *, local_ids: bool = False
    ) -> Changes:
        """Up to `max_rows` of the rows that have changed or gone since a mark, as they are now. Not in FBGEMM.

        `since` is the mark of the reader's last chunk, or a serving module's `get_marks()`. Without a mark that can be
        served, the chunk starts a full export. Ids count across all ranks, as in checkpoints, unless `local_ids`.
        """
        if max_rows < 1:
            raise ValueError(f"`max_rows` must be at least 1, but is {max_rows}")
        faults._report(self._device)
        self._refuse_lost_fill()
        marks = [since] if isinstance(since, str) else since or ()
        like = torch.empty(0, device="cpu")
        handle = self._store.native.handle
        header, *tensors = torch.ops.fbgemm_rs.stored_changes(handle, f"[{','.join(marks)}]", max_rows, like)
        followed, mark, is_last = json.loads(bytes(header.tolist()))
        tables = []
        for table, (_, dim) in enumerate(self.embedding_specs):
            ids, rows, evicted = tensors[3 * table : 3 * table + 3]
            first, buckets, size = self._buckets(table)
            id_range = (first, min(first + buckets * size - 1, _ALL_IDS[1]))
            if local_ids or self._is_whole(table):
                first = 0
                id_range = _ALL_IDS
            name = self.table_names[table] if self.table_names else None
            tables.append(TableChanges(name, id_range, ids + first, rows.view(len(ids), dim), evicted + first))
        return Changes(followed and json.dumps(followed), json.dumps(mark), is_last, tables)

    def evict_rows(self) -> int:
        """Apply the eviction policy now, and return the number of rows that have gone. FBGEMM has no such method."""
        return self._eviction.run(self._store)

    def may_trigger_eviction(self) -> None:
        """Apply the policy if its limit on rows or memory is passed. Updates do so by themselves."""
        self._eviction.run_if_due(self._store)

    @classmethod
    def trigger_evict_in_all_tbes(cls) -> None:
        """Apply the policies of all modules in this process."""
        for module in list(cls._INSTANCES):
            module.evict_rows()

    @classmethod
    def tbe_has_ongoing_eviction(cls) -> bool:
        """Whether another thread is applying the policy of any module."""
        return any(module._eviction.lock.locked() for module in list(cls._INSTANCES))

    def get_free_cpu_memory_gb(self) -> float:
        return free_memory() / 2**30

    def set_free_mem_eviction_trigger_config(self, eviction_policy: EvictionPolicy) -> None:
        """From now on, run the module's own strategy at this policy's threshold of free memory."""
        if not self._eviction.enabled:
            raise ValueError("the module has no eviction policy whose trigger could be set")
        policy = self._eviction.policy._replace(
            eviction_trigger_mode=BY_FREE_MEMORY,
            eviction_free_mem_threshold_gb=eviction_policy.eviction_free_mem_threshold_gb,
            eviction_free_mem_check_interval_batch=eviction_policy.eviction_free_mem_check_interval_batch,
        )
        self._eviction = self._eviction.with_policy(policy)

    def register_backward_hook_before_eviction(self, backward_hook: Callable[[Tensor], None]) -> None:
        """Call this, with an empty tensor, after each update and before the policy can evict its rows."""
        self._backward_callbacks = (backward_hook, *self._backward_callbacks)

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """A batch as int64 and FP32, and the description of its sizes. The lookup itself checks the bounds."""
        dims = torch.tensor(self._plan.feature_dims, device="cpu")
        metadata = generate_vbe_metadata(
            offsets,
            batch_size_per_feature_per_rank,
            self.pooling_mode,
            dims,
            offsets.device,
            vbe_output,
            vbe_output_offsets,
        )
        weights = None if per_sample_weights is None else per_sample_weights.float()
        return indices.long(), offsets.long(), weights, metadata

    def reset_inference_mode(self) -> None:
        self.eval()

    @property
    def l2_cache_hit_rate(self) -> float:
        """The percentage of the batches' rows so far that the store had in RAM."""
        hits, misses, *_ = self._store.native.statistics()
        return 100 * hits / max(1, hits + misses)

    @property
    def cache_row_dim(self) -> int:
        """The columns of the rows that `ssd_db` gives and takes. They hold no optimizer state."""
        return pad4(max(width for _, width in self._plan.stored_shapes))

    def get_embedding_dim_for_kvt(self, metaheader_dim: int, emb_dim: int, is_loading_checkpoint: bool) -> int:
        """The columns of a table's view, which has the weights alone."""
        return row_width(self._plan.table_dtype, emb_dim)

    @property
    def ssd_db(self) -> "Database":
        return Database(self)

    def fetch_from_l1_sp_w_row_ids(
        self, row_ids: Tensor, only_get_optimizer_states: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """The weights of rows by linear index, or else each of their states, and which rows were found.

        Rows are read wherever they are, so all are found but those with a negative index.
        """
        database = self.ssd_db
        shape = (row_ids.numel(), self.cache_row_dim)
        if only_get_optimizer_states:
            states = self._optimizer.states
            found = [torch.zeros(shape[0], 1 if rowwise else shape[1], device="cpu") for _, _, rowwise in states]
            for table, positions, ids in database.by_table(row_ids):
                for values, (slot, _, _) in zip(found, states, strict=True):
                    rows = self._store.read(table, slot, ids)
                    values[positions, : rows.shape[1]] = rows.to(values.dtype)
        else:
            found = [torch.zeros(shape, dtype=self._plan.table_dtype, device="cpu")]
            database.get(row_ids, found[0], shape[0])
        return [values.to(row_ids.device) for values in found], row_ids.reshape(-1) >= 0

    def streaming_write_weight_and_id_per_table(
        self, weight_state: Tensor, opt_states: list[Tensor], id_tensor: Tensor, row_offset: int
    ) -> None:
        """Write rows of one table with their states. An id plus `row_offset` is its row's linear index."""
        parts = list(self.ssd_db.by_table(id_tensor + row_offset))
        if len(parts) > 1 or sum(len(ids) for _, _, ids in parts) != id_tensor.numel():
            raise ValueError(f"`id_tensor` plus the `row_offset` of {row_offset} must lie within one table")
        self._store.native.set_time(now())
        for table, _, ids in parts:
            views = [self._view(table, ids), *self._states(table, ids)]
            given = [weight_state, *opt_states]
            expected = [view.numel() for view in views]
            if (found := [values.numel() for values in given]) != expected:
                raise ValueError(f"`weight_state` and `opt_states` must have {expected} elements, but have {found}")
            for view, values in zip(views, given, strict=True):
                view.copy_(values.reshape(view.shape))


class Database(LinearRows):
    """A training module's `ssd_db`. It has the weights, and no optimizer state."""

    def __init__(self, module: StoredMethods) -> None:
        rows = [count for count, _ in module.embedding_specs]
        widths = [width for _, width in module._plan.stored_shapes]
        super().__init__(rows, widths, module.cache_row_dim, module._plan.table_dtype)
        self._module = module

    def _read(self, table: int, ids: Tensor) -> Tensor:
        return self._module._store.read(table, None, ids)

    def _write(self, table: int, ids: Tensor, rows: Tensor) -> None:
        store = self._module._store
        store.native.set_time(now())
        store.write(table, None, ids, rows)

    def flush(self) -> None:
        self._module.flush()

    def trigger_feature_evict(self) -> None:
        self._module.evict_rows()

    def is_evicting(self) -> bool:
        return self._module._eviction.lock.locked()

    def wait_until_eviction_done(self) -> None:
        with self._module._eviction.lock:
            return

    def get_l2_cache_hit_rate(self) -> float:
        return self._module.l2_cache_hit_rate
