"""Tables with the optimizer fused into their backward pass."""

import contextlib
import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _host_memory, _native, _row_cache, faults
from .._pickles import Versioned
from .._row_cache import CacheOptions, CacheStatistics, RowCache
from .._tracing import is_exporting
from .._unsupported import require_defaults
from ..runtime_monitor import TBEStatsReporterConfig
from ..split_embedding_configs import EmbOptimType, SparseType
from ..split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    MultiPassPrefetchConfig,
    PoolingMode,
    RecordCacheMetrics,
)
from ..tbe.config import INT8_EMB_ROW_DIM_OFFSET
from ..tbe.monitoring import TBEInputMultiplexerConfig
from . import (
    allocation,
    averages,
    buffers,
    checkpoints,
    replays,
    reports,
    scripting,
    sharding,
    table_types,
    tiers,
    watch,
)
from .buffers import find, find_all
from .definitions import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    RESParams,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)
from .helpers import SplitHelpers
from .lookup import eager_lookup, look_up
from .optimizer import Optimizer, average_settings, decay_settings
from .optimizer_args import OptimizerArgs, changes, of_settings
from .plan import Plan
from .progress import ACCUMULATING, Progress, check_learning_rate
from .shared_output import write_into
from .storage import Placement, Spec, Storage, choose_device
from .traffic import Traffic
from .updates import Gradient, Updates, check_steps, update_accumulated
from .writeback import Writeback

_ops = torch.ops.fbgemm_rs


@scripting.scriptable
class SplitTableBatchedEmbeddingBagsCodegen(Versioned, CacheStatistics, SplitHelpers):
    """Many embedding tables that are looked up in one call, and updated during its backward pass.

    `embedding_specs` has the rows, the embedding dim, the location and the compute device of each table, and
    `feature_table_map` the table of each feature. Tables start as zeros. The arguments are FBGEMM's, and one that is
    not implemented raises `NotImplementedError` unless it is at its default: see `docs/compatibility.md`.

    With `gradient_accumulation_steps` above 1, which FBGEMM lacks, that many backward passes make one update.
    """

    bounds_check_warning: Tensor
    feature_table_map: list[int]
    iter: Tensor
    learning_rate_tensor: Tensor
    _rounding: Tensor
    #: What `watch.loads` gave when the module last took in a checkpoint.
    _loads: int
    _anchor: Tensor

    _DERIVED = ("_storage", "_step", "_handle", "_loads", "_anchor")
    _writeback: Writeback | None = None
    _traffic: Traffic | None = None
    #: TorchScript would try to compile their classes.
    __jit_ignored_attributes__ = ["_writeback", "_traffic"]
    __jit_unused_properties__ = ["optimizer_args"]

    def __init__(
        self,
        embedding_specs: list[Spec],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: EnsembleModeDefinition | None = None,
        emainplace_mode: EmainplaceModeDefinition | None = None,
        counter_based_regularization: CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: CowClipDefinition | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: TBEStatsReporterConfig | None = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: MultiPassPrefetchConfig | None = None,
        global_weight_decay: GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: TBEInputMultiplexerConfig | None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: dict[str, Tensor] | None = None,
        *,
        gradient_accumulation_steps: int = 1,
    ) -> None:
        extra = extra_optimizer_config or UserEnabledConfigDefinition()
        require_defaults(
            enable_raw_embedding_streaming=(enable_raw_embedding_streaming, False),
        )
        for name, dtype in (("index", embedding_table_index_type), ("offset", embedding_table_offset_type)):
            if dtype not in (torch.int32, torch.int64):
                raise ValueError(f"`embedding_table_{name}_type` must be torch.int32 or torch.int64, but is {dtype}")

        bounds_check_mode = BoundsCheckMode(int(os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", bounds_check_mode)))
        shapes = [(rows, dim) for rows, dim, _, _ in embedding_specs]
        plan = Plan(shapes, feature_table_map, weights_precision, output_dtype, pooling_mode, bounds_check_mode)
        settings: dict[str, Any] = {
            "eps": eps,
            "beta1": beta1,
            "beta2": beta2,
            "momentum": momentum,
            "eta": eta,
            "weight_decay": weight_decay,
            "max_norm": max_norm or None,
            "max_gradient": max_gradient if gradient_clipping else None,
            "stochastic_rounding": bool(stochastic_rounding),
            "rowwise_bias_correction": bool(extra.use_rowwise_bias_correction),
            **decay_settings(
                WeightDecayMode(weight_decay_mode),
                counter_based_regularization,
                cowclip_regularization,
                global_weight_decay,
            ),
        }
        if optimizer == EmbOptimType.ROWWISE_RMSPROP_AR:
            settings["rmsprop"] = {"beta": ema_beta, "alpha": ar_alpha, "min_shrinkage": min_shrinkage}
        super().__init__()
        is_fused = optimizer != EmbOptimType.NONE
        locations = [EmbeddingLocation(spec[2]) for spec in embedding_specs]
        device = choose_device(embedding_specs, device)
        self.optimizer = optimizer
        self.gradient_accumulation_steps = check_steps(gradient_accumulation_steps, is_fused)
        self._plan = plan
        self._optimizer = Optimizer(optimizer, emainplace_mode, settings, ensemble_mode, optimizer_state_dtypes)
        placement = Placement(locations, enforce_hbm, uvm_non_rowwise_momentum)
        self._placement = placement if is_fused else placement.in_one_buffer()
        first_counter = self._optimizer.first_counter(plan.fingerprint, plan.table_dtype) if is_fused else None
        self._progress = Progress(float(check_learning_rate(learning_rate)), first_counter)
        self._updates = Updates() if is_fused else None
        if extra.use_writeback_bwd_prehook:
            self._writeback = Writeback.for_optimizer(optimizer, extra.writeback_first_feature_only)
        buffers.describe_tables(self, plan)
        self._describe()
        self._cache: RowCache | None = None
        if self._storage.has_cache:
            if cache_precision not in (
                None,
                weights_precision,
                SparseType.FP32,
                SparseType.FP16,
                SparseType.BF16,
                SparseType.NFP8,
            ):
                raise NotImplementedError(
                    f"`cache_precision` must be a float type or the tables', but is {cache_precision!r}"
                )
            by_table = bool(record_cache_metrics and record_cache_metrics.record_tablewise_cache_miss)
            options = CacheOptions(cache_algorithm, cache_load_factor, cache_sets, cache_reserved_memory, by_table)
            self._cache = RowCache(self._storage.table_placements(), plan.table_dtype, options)
        allocation.check_layout(embedding_specs, weights_precision, self._storage)
        self._materialize(device, preallocated=preallocated_host_buffers)

        self.embedding_specs = embedding_specs
        self.dims = [dim for _, dim in shapes]
        self.table_names = table_names
        if table_names:
            sharding.watch_checkpoints()
        self.embedding_shard_info = embedding_shard_info
        self.weights_precision = weights_precision
        self.output_dtype = output_dtype.as_int()
        self.pooling_mode = pooling_mode
        self.bounds_check_mode_int = int(bounds_check_mode)
        self.stochastic_rounding = stochastic_rounding
        self.weight_decay_mode = weight_decay_mode
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type
        self.use_cpu = EmbeddingLocation.HOST in locations
        self.prefetch_pipeline = prefetch_pipeline
        self.int8_emb_row_dim_offset = INT8_EMB_ROW_DIM_OFFSET
        self.stats_reporter = stats_reporter_config.create_reporter() if stats_reporter_config else None
        if (traffic := Traffic.of(self, tbe_input_multiplexer_config)) is not None:
            self._traffic = traffic
        #: The forward calls so far. Compiled ones count only if there is a reporter.
        self.step = 0

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Look up a batch. Feature `f` of sample `b` has the bag `indices[offsets[f*B + b] : offsets[f*B + b + 1]]`.

        The result is `[B, sum of the features' dims]`, or `[len(indices), dim]` without pooling. With
        `batch_size_per_feature_per_rank`, bags are ordered by feature, rank and sample, and the result is flat and
        ordered by rank, feature and sample. `feature_requires_grad` has an integer for each feature, which is zero if
        its per-sample weights need no gradient. `total_unique_indices` is a size hint that is not needed here, and
        the two `hash_zch_` arguments serve only embedding streaming, so they change no result.

        A flat result can go into `vbe_output`, which is then returned, so that the next module can add its own. The
        part of rank `r` and feature `f` starts at `vbe_output_offsets[r][f]`.
        """
        sizes = batch_size_per_feature_per_rank
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            tensors: dict[str, Tensor | None] = {
                "indices": indices,
                "offsets": offsets,
                "per_sample_weights": per_sample_weights,
                "feature_requires_grad": feature_requires_grad,
                "vbe_output": vbe_output,
                "vbe_output_offsets": vbe_output_offsets,
            }
            return scripting.forward(self._anchor, tensors, sizes)
        is_eager = not is_compiling()
        run = self._look_up if is_eager or self._is_traceable() else self._look_up_untraced
        output: Tensor = run(indices, offsets, per_sample_weights, feature_requires_grad, sizes)
        if self._writeback is not None:
            output = self._writeback.apply(self._plan, output, indices, offsets)
        reporter = self.stats_reporter
        if is_eager or reporter is not None:
            # `Module.__setattr__` would cost a small step a microsecond.
            self.__dict__["step"] += 1
        if reporter is not None and reporter.should_report(self.step):
            amounts = reports.call_sizes(indices, output) | reports.memory_usage(self)
            reports.report(reporter, self.step, str(self.uuid), amounts)
        if is_eager and self._traffic is not None:
            self._traffic.show(self, indices, offsets, per_sample_weights, sizes)
        if vbe_output is vbe_output_offsets is None:
            return output
        return write_into(output, vbe_output, vbe_output_offsets, sizes, self._plan.feature_dims)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Start to bring a later batch's rows to the GPU, on the current stream. It is a hint, and changes no result.

        The module orders the streams itself, so it does not need `forward_stream`.
        """
        if (source := self._source()) is not None:
            sizes = self._plan.flat_batch_sizes(batch_size_per_feature_per_rank)
            _ops.tbe_prefetch(self._handle, source, indices, offsets, sizes)

    def writeback_hook(self, module: object, grad: tuple[Tensor]) -> tuple[Tensor]:
        """The last output's gradient as write-back leaves it. The backward pass does this without a hook."""
        return grad if self._writeback is None else (self._writeback.masked(grad[0]),)

    def flush(self) -> None:
        """Write the cache back, which reading a table does too. This waits for a GPU, and reports its faults."""
        if self._cache is not None:
            self._cache.flush()
        faults._report(self.current_device)

    def reset_cache_states(self) -> None:
        """Write the cache back and empty it, which writing to a table does too."""
        if self._cache is not None:
            self._cache.clear()

    def apply_accumulated_gradients(self) -> None:
        """Update now from the backward passes so far, as at the end of an epoch. FBGEMM has no such method."""
        if self._updates is not None:
            self._notice_loading()
            self._updates.apply(self)

    def get_skipped_rows(self) -> int:
        """How often an update has left a row as it was, because its gradient was not finite. Not in FBGEMM."""
        return int(find(self, "_skipped"))

    def set_learning_rate(self, lr: float) -> None:
        self._progress.set_learning_rate(self, lr)

    def get_learning_rate(self) -> float:
        """The value that `set_learning_rate` last got, in single precision. It does not wait for the device."""
        return float(torch.tensor(self._progress.learning_rate, dtype=torch.float32, device="cpu"))

    def set_optimizer_step(self, step: int) -> None:
        """Say how many updates there have been."""
        self._notice_loading()
        self._progress.set_step(self, self._storage, self._optimizer, step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Change `lr`, `eps`, `beta1`, `beta2`, `weight_decay` or global decay's `lower_bound`."""
        numbers = dict(params_dict)
        before = self._optimizer.hyper_parameters
        lr = check_learning_rate(numbers.pop("lr")) if "lr" in numbers else None
        self._optimizer.change(numbers)
        self._progress.write_hyper_parameters(self, self._optimizer, before)
        if lr is not None:
            self.set_learning_rate(lr)

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's settings. Assigning a changed copy is a call of `update_hyper_parameters`."""
        return of_settings(self._optimizer.settings, self._plan.row_starts[-1])

    @optimizer_args.setter
    def optimizer_args(self, arguments: OptimizerArgs) -> None:
        self.update_hyper_parameters(changes(self.optimizer_args, arguments))

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. It is always current, and writing to it changes the table.

        A row of INT8 has 8 columns more: the bytes of its scale and its bias.
        """
        self._source()
        return self._storage.weights.views(self)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table, dim in zip(self.split_embedding_weights(), self.dims, strict=True):
            table_types.fill_uniform(table, dim, min_val, max_val)

    def ema_inplace(self, emainplace_mode: dict[str, float]) -> None:
        """Move the average now, if these fields of an `EmainplaceModeDefinition` make that due at the last step."""
        averages.average_now(self, average_settings(self.optimizer, moving=EmainplaceModeDefinition(**emainplace_mode)))

    def ensemble_and_swap(self, ensemble_mode: dict[str, Any]) -> None:
        """As `ema_inplace`, for an ensemble."""
        averages.average_now(self, average_settings(self.optimizer, ensemble=EnsembleModeDefinition(**ensemble_mode)))

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each of its optimizer's states. An optimizer without state gives an empty list."""
        states = [state.views(self) for state in self._storage.states.values()]
        return [list(of_table) for of_table in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """As `split_optimizer_states`, by name, for checkpoints: filling these views replaces the step too."""
        names = [name for _, name, _ in self._optimizer.states]
        step = {"iter": self.iter} if self._optimizer.shows_step else {}
        tables = self.split_optimizer_states()
        if self._optimizer.uses_step and not step:
            for states in tables:
                states[-1] = self._progress.watched(states[-1])
        return [{**dict(zip(names, states, strict=True)), **step} for states in tables]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """The flat tensor with this name, such as `momentum1_dev`."""
        found = getattr(self, state, None)
        if not isinstance(found, Tensor):
            raise ValueError(f"`state` must name a buffer of this module, but is {state!r}")
        return found

    # The step. `lookup.py` and `updates.py` call back.

    def _is_traceable(self) -> bool:
        if self._cache is not None and self._cache.is_open:
            return False
        return self._updates is None or not torch.is_grad_enabled() or self._updates.are_immediate(self)

    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        sizes: list[list[int]] | None,
    ) -> Tensor:
        """A small call is bound by the host, so the usual one takes the shortest way."""
        placeholder = self._parameters[self._storage.placeholder]
        assert placeholder is not None
        own = self._buffers
        trains = torch.is_grad_enabled() and placeholder.requires_grad
        uses_step = self._optimizer.uses_step
        is_eager = not is_compiling()
        warning = None
        if is_eager:
            warning = own["bounds_check_warning"]
            if uses_step or watch.loads(own) != self._loads:
                self._prepare(trains and self.training)
        elif uses_step and not is_exporting():
            warning = watch.prepare_lookup(own["_unsaved"], trains and self.training)
        if is_eager and not trains and weights is None and sizes is None:
            source, tensors = self._rows()
            return eager_lookup(self._handle, source, tensors, indices, offsets, None, None, warning)  # type: ignore[no-any-return]
        return look_up(self, placeholder, indices, offsets, weights, feature_requires_grad, sizes, warning)

    _look_up_untraced = torch.compiler.disable(
        _look_up, reason="a cache, `gradient_accumulation_steps` above 1 and a loss scaler cannot be compiled"
    )

    def _prepare(self, trains: bool) -> None:
        self._check_state(trains)
        if trains and self._optimizer.averages:
            settings = find_all(self, ["learning_rate_tensor", "_hyper_parameters"])
            source = self._source()
            state = find_all(self, self._storage.updated(source))
            _ops.tbe_average(self._handle, state, *settings, source)

    def _check_state(self, needs_step: bool) -> None:
        """Notice what has been written to the module's tensors from outside."""
        if needs_step and _host_memory.is_capturing(self.current_device):
            replays.check_before_each(self._check_replay)
        if watch.loads(self._buffers) != self._loads:
            self._notice_loading()
        if self._optimizer.uses_step:
            progress = self._progress
            if needs_step and progress.fills._version != progress.known_fills:
                progress.take_state(self, self._storage, self._optimizer)
            if progress.given_step is None and (needs_step or self._optimizer.decays_globally):
                progress.check_step(self, self._storage, self._optimizer)

    def _check_replay(self) -> None:
        self._check_state(True)

    def _notice_loading(self) -> None:
        loads = watch.loads(self._buffers)
        like = find(self, "hash_size_cumsum")
        has_values = type(like) is Tensor and not like.is_meta
        if loads != self._loads and has_values and not _host_memory.is_capturing(self.current_device):
            checkpoints.check_filled(self)
            self._loads = loads

    def _source(self) -> int | None:
        cache = self._cache
        return None if cache is None or not cache.is_open else cache.handle(self)

    def _rows(self) -> tuple[int | None, list[Tensor]]:
        source = None if self._cache is None else self._source()
        storage = self._storage
        names = storage.weights.names if source is None else []
        return source, find_all(self, names + storage.decay if storage.decay and self.training else names)

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor, hold: _native.Hold | None) -> Tensor | None:
        if self._updates is None:
            rows, values = _ops.tbe_sparse_gradient(self._handle, saved, lookups, gradient)
            shape = find(self, self._storage.placeholder).shape
            return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False, is_coalesced=True)
        if is_compiling():
            # The placeholder's gradient is what keeps the update in a traced graph.
            return self._update(update_accumulated, [], [saved], [lookups], [gradient])  # type: ignore[no-any-return]
        self._check_state(True)
        # Rows that are held for a long accumulation would crowd the cache.
        self._updates.add(self, saved, lookups, gradient, hold if self.gradient_accumulation_steps == 1 else None)
        return None

    def _update(self, operator: Callable[..., Any], *batches: object) -> Any:
        cache = self._cache
        source = None if cache is None else self._source()
        own = self._buffers
        state = find_all(self, self._storage.updated(source))
        result = operator(self._handle, source, state, own["learning_rate_tensor"], own["_hyper_parameters"], *batches)
        if cache is not None and source is not None:
            cache.after_update()
        return result

    def _pending(self) -> list[Gradient]:
        return [] if self._updates is None else self._updates.pending

    def _mark_accumulating(self, is_accumulating: bool) -> None:
        self._progress.mark(self, ACCUMULATING, is_accumulating)

    # What torch does with a module.

    def _describe(self) -> None:
        self._storage = Storage(self._plan, self._placement, self._optimizer, self._updates is not None)
        self._step = self._storage.step()
        self._handle = self._step.handle
        for split in self._storage.split_tensors():
            setattr(self, f"{split.prefix}_physical_placements", split.locations)
            setattr(self, f"{split.prefix}_physical_offsets", split.starts)

    def _materialize(
        self, device: torch.device, skip: Collection[str] = (), preallocated: dict[str, Tensor] | None = None
    ) -> None:
        """Have the tensors on this device. Those that have no values yet start as in a new module."""
        wanted = [own for own in self._storage.buffers() if own.name not in skip]
        made = allocation.allocate(self, self._storage, wanted, device, preallocated or {})
        fresh = buffers.materialize(self, wanted, device, made)
        has_moved = device != vars(self).get("current_device")
        self.current_device = device
        self._loads = watch.loads(self._buffers)
        if type(unsaved := find(self, "_unsaved")) is Tensor and not unsaved.is_meta:
            watch.MODULES[unsaved.data_ptr()] = self
        self._progress.start(self, self._storage, self._optimizer, fresh)
        if self._updates is not None:
            self._updates.move(device)
        # FBGEMM queues each prefetch's results here, and TorchRec empties the queue. Our prefetches leave nothing.
        self.lxu_cache_locations_list: list[Tensor] = []
        if self._cache is not None and (has_moved or not self._cache.is_open):
            self._cache.open(self, device)
        if not skip:
            self._source()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The module follows a move. Its types stay as they were chosen, whatever the model around it is cast to."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        device, is_shared = buffers.destination(fn, self.current_device)
        if device != self.current_device:
            self._notice_loading()
            self._materialize(device)
        if is_shared:
            super()._apply(fn, False)
            self._materialize(device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        faults._report(self.current_device)
        self._notice_loading()
        state = super().__getstate__()
        if self._cache is not None:
            state["_buffers"].update(dict.fromkeys(_row_cache.CONTENTS))
        return state

    def _upgrade(self) -> None:
        tiers.upgrade(self)

    def _restore(self) -> None:
        self._describe()
        self._materialize(find(self, "placeholder_autograd_tensor").device)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        faults._report(self.current_device)
        self._source()
        # A checkpoint that has been refused must not keep the next one from being loaded.
        with contextlib.suppress(checkpoints.Refusal):
            self._notice_loading()
        with self._updates.lock if self._updates is not None else contextlib.nullcontext():
            super()._save_to_state_dict(destination, prefix, keep_vars)
            checkpoints.save(self, destination, prefix)

    @buffers.after_load_hooks
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        assign = bool(metadata.get("assign_to_params_buffers"))
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        try:
            loading = checkpoints.Loading(self, own)
        except checkpoints.Refusal as refusal:
            errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {refusal}")
            return
        with torch.no_grad():
            prepared = {prefix + key: value for key, value in loading.prepare(assign).items()}
            super()._load_from_state_dict(prepared, prefix, *rest)
            if assign:
                self._materialize(self.current_device)
            loading.finish()
        self._loads = watch.loads(self._buffers)
