"""Training on tables in a store: on an SSD, or growing in RAM."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _host_memory, _native, faults
from ..._tbe import replays, reports
from ..._tbe.definitions import CounterBasedRegularizationDefinition, CowClipDefinition, RESParams, WeightDecayMode
from ..._tbe.lookup import look_up
from ..._tbe.optimizer import Optimizer, decay_settings
from ..._tbe.optimizer_args import OptimizerArgs, of_settings
from ..._tbe.plan import Plan
from ..._tbe.shared_output import write_into
from ..._tbe.updates import Updates, check_steps
from ..._tbe.watch import version
from ..._unsupported import require_defaults
from ...runtime_monitor import TBEStatsReporterConfig
from ...split_embedding_configs import EmbOptimType, SparseType
from ...split_table_batched_embeddings_ops_common import (
    BackendType,
    BoundsCheckMode,
    EmbeddingLocation,
    EvictionPolicy,
    KVZCHParams,
    PoolingMode,
)
from . import _directories
from ._eviction import Eviction, now, own_memory
from ._methods import StoredMethods
from ._store import Contents, Store
from .common import ASSOC

__all__ = ["ASSOC", "SSDTableBatchedEmbeddingBags"]

#: What the store needs for a row beside its values.
_ROW_OVERHEAD = 96
#: The most RAM between the cache and a directory, beside `l2_cache_size`.
_BUFFER_BYTES = 64 << 20
_ADMISSION_BYTES = 64 << 20
_ops = torch.ops.fbgemm_rs


@dataclass(frozen=True)
class _Sizing:
    """The arguments that size a store and its cache, and those that say how and when its rows start."""

    sets: int
    gigabytes: float
    first_values: tuple[float, float]
    admit_after: int = 1
    admission_memory: int = _ADMISSION_BYTES


def _refuse_pending(updates: Updates) -> None:
    if updates.pending:
        raise RuntimeError(
            "a store's checkpoint cannot hold pending gradients: call `apply_accumulated_gradients` first"
        )


def _contents(store: Store, updates: Updates, buckets: object) -> dict[str, Any]:
    with updates.lock:
        _refuse_pending(updates)
        return store.contents(buckets)


class SSDTableBatchedEmbeddingBags(StoredMethods):
    """Embedding tables whose rows and optimizer state are in a directory or in RAM, behind a cache on the device.

    It runs on the device of its inputs, and gives the results of `SplitTableBatchedEmbeddingBagsCodegen` there. With
    `kv_zch_params` every 64-bit index is a row, and `BackendType.DRAM` needs no directory. `flush` is a checkpoint: the
    directory opens as it was at the last one, whatever has ended the process. `docs/large-tables.md` has the rest.

    The arguments are FBGEMM's. Those that only tune its database and its transfers have no effect.
    `gradient_accumulation_steps` is as in `SplitTableBatchedEmbeddingBagsCodegen`. An id gets its row in the
    `admit_after`th update that has it, and `admission_memory` is the bytes on the device for counting those.

    A module with `table_names`, as TorchRec makes it, starts anew in a directory of its own, and with `resume=True`
    continues the last job under `ssd_storage_directory`. Any other resumes from there, unless `resume` is False.
    With `resume="mixed"` a job also continues if it has ended between the checkpoints of its ranks or modules.
    `max_tracked_changes` is how many changed or evicted rows `get_changes` remembers, by default 2^22.
    """

    _DERIVED = ("_store", "_step", "_handle", "_is_filled", "_fills")

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None,
        cache_sets: int,
        ssd_storage_directory: str,
        ssd_rocksdb_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_rocksdb_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 4,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_block_cache_size_per_tbe: int = 0,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: EmbOptimType = EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        counter_based_regularization: CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: CowClipDefinition | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        ps_hosts: tuple[tuple[str, int]] | None = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        use_passed_in_path: int = True,
        gather_ssd_cache_stats: bool | None = False,
        stats_reporter_config: TBEStatsReporterConfig | None = None,
        l2_cache_size: float = 0,
        prefetch_pipeline: bool = False,
        uvm_host_mapped: bool = False,
        enable_async_update: bool = True,
        bulk_init_chunk_size: int = 0,
        lazy_bulk_init_enabled: bool = False,
        backend_type: BackendType = BackendType.SSD,
        kv_zch_params: KVZCHParams | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        flushing_block_size: int = 2_000_000_000,
        table_names: list[str] | None = None,
        use_rowwise_bias_correction: bool = False,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        pg: dist.ProcessGroup | None = None,
        *,
        gradient_accumulation_steps: int = 1,
        resume: bool | Literal["mixed"] | None = None,
        admit_after: int = 1,
        admission_memory: int = _ADMISSION_BYTES,
        max_tracked_changes: int | None = None,
    ) -> None:
        require_defaults(
            ps_hosts=(ps_hosts, None),
            enable_raw_embedding_streaming=(enable_raw_embedding_streaming, False),
        )
        # A directory always has its cache in RAM.
        if backend_type == BackendType.DRAM_SSD:
            backend_type = BackendType.SSD
        if backend_type not in (BackendType.SSD, BackendType.DRAM) or optimizer == EmbOptimType.NONE:
            raise NotImplementedError(
                f"a stored table needs SSD or DRAM and an optimizer, not {backend_type!r} and {optimizer!r}"
            )
        if cache_sets < 1 or l2_cache_size < 0:
            raise ValueError(
                f"`cache_sets` must be above 0 and `l2_cache_size` not below, but are {cache_sets} and {l2_cache_size}"
            )
        if not isinstance(admit_after, int) or not 1 <= admit_after <= 1023:
            raise ValueError(f"`admit_after` must be an integer from 1 to 1023, but is {admit_after!r}")
        if not isinstance(admission_memory, int) or not 2**10 <= admission_memory <= 2**33:
            raise ValueError(f"`admission_memory` must be from 2^10 to 2^33 bytes, but is {admission_memory!r}")
        if kv_zch_params:
            kv_zch_params.validate()
            require_defaults(enrichment_policy=(kv_zch_params.enrichment_policy, None))
        shapes = [(0 if kv_zch_params else rows, dim) for rows, dim in embedding_specs]
        plan = Plan(shapes, feature_table_map, weights_precision, output_dtype, pooling_mode, bounds_check_mode)
        decay = decay_settings(
            WeightDecayMode(weight_decay_mode), counter_based_regularization, cowclip_regularization, None
        )
        numbers = {
            "eps": eps,
            "beta1": beta1,
            "beta2": beta2,
            "momentum": momentum,
            "eta": eta,
            "weight_decay": weight_decay,
        }
        limits = {"max_norm": max_norm or None, "max_gradient": max_gradient if gradient_clipping else None}
        flags = {
            "stochastic_rounding": bool(stochastic_rounding),
            "rowwise_bias_correction": bool(use_rowwise_bias_correction),
        }
        settings = {**numbers, **limits, **flags, **decay}
        super().__init__(
            plan, Optimizer(optimizer, None, settings, None, optimizer_state_dtypes), embedding_specs, kv_zch_params
        )

        self.feature_table_map = plan.features
        self.table_names = table_names
        self.tbe_unique_id = tbe_unique_id
        self.weights_precision = weights_precision
        self.pooling_mode = pooling_mode
        self.optimizer = optimizer
        self.prefetch_pipeline = prefetch_pipeline
        self.backend_type = backend_type
        self.gradient_accumulation_steps = check_steps(gradient_accumulation_steps)
        self.stats_reporter = stats_reporter_config.create_reporter() if stats_reporter_config else None
        #: The forward calls so far, if there is a reporter.
        self.step = 0
        self._updates = Updates()
        #: That of the last lookup.
        self._device = torch.device("cpu")
        policy = kv_zch_params.eviction_policy if kv_zch_params else EvictionPolicy()
        self._eviction = Eviction(policy, len(shapes), backend_type == BackendType.SSD)
        self._max_tracked_changes = max_tracked_changes
        zeros = kv_zch_params and kv_zch_params.embedding_cache_mode
        first_values = (0.0, 0.0) if zeros else (ssd_uniform_init_lower, ssd_uniform_init_upper)
        self._sizing = _Sizing(cache_sets, l2_cache_size, first_values, admit_after, admission_memory)
        self.ssd_directory = self._directory = os.fspath(ssd_storage_directory)
        on_disk = backend_type == BackendType.SSD
        if resume and not on_disk:
            raise ValueError("`resume` needs a directory, which `BackendType.DRAM` does not have")
        continues = None if resume is None else bool(resume)
        directory = _directories.choose(self._directory, table_names, continues, self._own_ids()) if on_disk else None
        self._open(directory)
        if directory is not None and resume != "mixed":
            directory.check_same_checkpoint(self._store.native.step())
        # TorchRec passes these even where nothing is streamed.
        self._is_being_sharded = bool(resume and kv_zch_params and table_names and res_params is not None)
        self.set_learning_rate(learning_rate)
        self.placeholder_autograd_tensor = torch.nn.Parameter(torch.zeros(0))
        # TorchRec empties these. The cache has its own memory, and is never out of date.
        self.register_buffer("lxu_cache_weights", torch.zeros((0, 0), dtype=plan.table_dtype), persistent=False)
        self.register_buffer("lxu_cache_state", torch.zeros((0, ASSOC), dtype=torch.int64), persistent=False)

    def _own_ids(self) -> list[list[int]] | None:
        """Which part of all ids each growing table has on this rank."""
        return [list(self._buckets(t)) for t in range(len(self.embedding_specs))] if self.kv_zch_params else None

    def _open(self, directory: _directories.Directory | None) -> None:
        plan = self._plan
        sizing = self._sizing
        parts: list[dict[str | None, tuple[torch.dtype, int]]] = [
            {None: (plan.table_dtype, width)}
            | {
                slot: (self._optimizer.state_dtype(slot), 1 if rowwise else dim)
                for slot, _, rowwise in self._optimizer.states
            }
            for (_, dim), (_, width) in zip(plan.shapes, plan.stored_shapes, strict=True)
        ]
        row_bytes = max(sum(dtype.itemsize * dim for dtype, dim in own.values()) for own in parts)
        given = int(sizing.gigabytes * 2**30)
        cache = {
            "cache_rows": min(int(sizing.sets) * ASSOC, 2**62),
            # TorchRec takes a share of the tables' rows, virtual ones too, unless it is given a size.
            "cache_may_be_derived": self.table_names is not None,
            "host_cache_bytes": own_memory() // 4,
            "admit_after": sizing.admit_after,
            "admission_memory": sizing.admission_memory,
        }
        if directory is None:
            memory = self._eviction.memory or given or own_memory()
            # On the CPU the cache is a second copy of rows that count toward this.
            cache["host_cache_bytes"] = min(memory, own_memory()) // 4
        else:
            memory = min(cache["cache_rows"] * (row_bytes + _ROW_OVERHEAD), _BUFFER_BYTES) + given
            self.ssd_directory = str(directory.path)
        # TorchRec gives all its modules and ranks one seed, so names and rank set them apart.
        names = _directories.names_hash(self.table_names)
        rank, _ = _directories.rank_and_ranks()
        self._step = _native.Step(plan.description, self._optimizer.description, [], False)
        self._handle = self._step.handle
        native = _native.StoredBags(
            self._handle,
            None if directory is None else self.ssd_directory,
            min(memory, _native.memory_limit()),
            (torch.initial_seed() ^ names << 20 ^ rank << 52) % 2**64,
            self._optimizer.first_counter(plan.fingerprint, plan.table_dtype) or 0,
            sizing.first_values,
            bool(self.kv_zch_params),
            self._eviction.by_count,
            cache,
        )
        native.set_time(now())
        self._store = Store(native, directory, parts, self._optimizer)
        self._set_up_store()
        self._is_filled = torch.zeros(1, device="cpu")
        self._fills = 0

    def get_extra_state(self) -> Contents:
        """The rows that exist, with their state and usage, the step and the attachment."""
        faults._report(self._device)
        return Contents(functools.partial(_contents, self._store, self._updates, self._own_ids()), self._store)

    def set_extra_state(self, state: Contents | dict[str, Any]) -> None:
        if isinstance(state, Contents) and state.store is self._store:
            return
        with self._updates.lock:
            self._store.restore(state.take() if isinstance(state, Contents) else state, self._own_ids())
            self._updates.replace(self, [])
            self._is_being_sharded = False

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "_is_filled"] = self._is_filled

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A `state_dict` of 0.1.0 leaves the rows to their directory.
        state = {prefix + "_extra_state": self.get_extra_state(), **state}
        state.pop(prefix + "_is_filled", None)
        super()._load_from_state_dict(state, prefix, *rest)
        self._fills = version(self._is_filled)

    def _refuse_lost_fill(self) -> None:
        """A distributed checkpoint fills tensors in place, but only puts the rows in the dictionary."""
        if version(self._is_filled) != self._fills:
            raise RuntimeError(
                "the stored tables lack the rows of the checkpoint that was loaded: call `load_state_dict`"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_contents": self.get_extra_state(), "_device": torch.device("cpu")}

    def _restore(self) -> None:
        on_disk = self.backend_type == BackendType.SSD
        self._open(_directories.for_copy(self._directory) if on_disk else None)
        self.set_learning_rate(self._learning_rate)
        self.set_extra_state(vars(self).pop("_contents"))

    def _rows(self) -> tuple[int | None, list[Tensor]]:
        self._refuse_lost_fill()
        return self._store.native.handle, []

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor, hold: _native.Hold | None) -> None:
        self._store.arrivals += lookups
        self._updates.add(self, saved, lookups, gradient, hold)

    def _update(self, operator: Callable[..., object], *batches: object) -> None:
        self._store.step.check()
        self._store.before_change()
        self._store.native.set_time(now())
        operator(self._handle, self._store.native.handle, [], None, None, *batches)
        if _host_memory.is_capturing(self._device):
            # An eviction waits for the GPU, so a graph leaves it to `evict_rows`.
            self._store.is_captured = True
            replays.check_before_each(self._check_replay)
        else:
            self._after_update()

    def _check_replay(self) -> None:
        self._refuse_lost_fill()
        self._store.step.check()

    def _mark_accumulating(self, is_accumulating: bool) -> None:
        """A store has no checkpoint during an accumulation, and so nothing to mark."""

    def _checkpoint(self, attachment: bytes | None) -> None:
        with self._updates.lock:
            _refuse_pending(self._updates)
            self._store.checkpoint(attachment)

    @torch.compiler.disable
    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """As in `SplitTableBatchedEmbeddingBagsCodegen`. `weights` has a feature score for each index."""
        placeholder = self.placeholder_autograd_tensor
        sizes = batch_size_per_feature_per_rank
        if self.training and placeholder.requires_grad and torch.is_grad_enabled():
            self._store.step.check()
        output = look_up(self, placeholder, indices, offsets, per_sample_weights, feature_requires_grad, sizes)
        if weights is not None and self._eviction.by_score and output.requires_grad and placeholder.requires_grad:
            self._store.scores.follow(output, indices, offsets, weights, self._plan.features, sizes)
        # `Module.__setattr__` would cost a step some microseconds.
        vars(self).update(_device=output.device, _is_being_sharded=False)
        if self.stats_reporter is not None:
            self.step += 1
            if self.stats_reporter.should_report(self.step):
                reports.report(
                    self.stats_reporter, self.step, str(self.tbe_unique_id), reports.call_sizes(indices, output)
                )
        if vbe_output is vbe_output_offsets is None:
            return output
        return write_into(output, vbe_output, vbe_output_offsets, sizes, self._plan.feature_dims)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Bring a later batch's rows into the cache. It is a hint, and costs nothing while the cache has all rows."""
        sizes = self._plan.flat_batch_sizes(batch_size_per_feature_per_rank)
        _ops.tbe_prefetch(self._handle, self._store.native.handle, indices, offsets, sizes)

    def direct_write_embedding(self, indices: Tensor, offsets: Tensor, weights: Tensor) -> None:
        """Replace the row of each index of a batch by that row of `weights`."""
        features = self._plan.features
        boundaries = offsets.tolist()
        if (
            (len(boundaries) - 1) % len(features)
            or boundaries != sorted(boundaries)
            or [boundaries[0], boundaries[-1]] != [0, len(indices)]
        ):
            raise ValueError(f"`offsets` must cut the {len(indices)} indices into bags of {len(features)} features")
        bags = (len(boundaries) - 1) // len(features)
        rows = weights.detach().reshape(len(indices), -1) if len(indices) else weights
        self._store.native.set_time(now())
        self._is_being_sharded = False
        for feature, table in enumerate(features if len(indices) else ()):
            own = slice(boundaries[feature * bags], boundaries[(feature + 1) * bags])
            self._view(table, indices[own].to("cpu", torch.int64)).copy_(rows[own, : self.embedding_specs[table][1]])

    def flush(self, force: bool = False) -> None:
        """Make a checkpoint in the directory, if there is one. The last attachment stays only if no row has changed."""
        self._is_being_sharded = False
        faults._report(self._device)
        if self.backend_type == BackendType.SSD:
            self._checkpoint(None)

    def create_rocksdb_hard_link_snapshot(self) -> None:
        self.flush()

    def checkpoint(self, attachment: bytes) -> None:
        """As `flush`, with bytes that must match the tables, such as the position in the data. Not in FBGEMM."""
        faults._report(self._device)
        self._checkpoint(attachment)

    def apply_accumulated_gradients(self) -> None:
        """Update now from the backward passes so far. FBGEMM has no such method."""
        self._updates.apply(self)

    def get_skipped_rows(self) -> int:
        """How often an update has left a row as it was, because its gradient was not finite. Not in FBGEMM."""
        return self._store.native.skipped_rows()

    def get_attachment(self) -> bytes:
        return self._store.native.attachment()

    def get_store_stats(self) -> dict[str, int]:
        """Rows so far, once per batch: found in memory or not, written to the disk, and evicted. Not in FBGEMM."""
        return dict(zip(("hits", "misses", "written", "evicted"), self._store.native.statistics(), strict=True))

    def clear_cache(self) -> None:
        """The cache is never out of date, so there is nothing to do."""

    def set_learning_rate(self, lr: float) -> None:
        self._store.native.set_learning_rate(lr)
        self._learning_rate = lr

    def get_learning_rate(self) -> float:
        return float(torch.tensor(self._learning_rate, dtype=torch.float32, device="cpu"))

    def set_optimizer_step(self, step: int) -> None:
        self._store.step.set(step)

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's settings, which cannot be changed."""
        return of_settings(self._optimizer.settings, self._plan.row_starts[-1])
