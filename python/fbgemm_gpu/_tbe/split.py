"""Tables with the optimizer fused into their backward pass."""

import os
from typing import Any

import torch
from torch import Tensor

from .._row_cache import CacheOptions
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
from .optimizer import Optimizer, decay_settings
from .plan import Plan
from .reports import report_forward
from .shared_output import place
from .storage import Placement, Spec, choose_device
from .tiers import Tiers


def _require_below(name: str, value: int, bound: int) -> None:
    if not 0 <= value < bound:
        raise ValueError(f"the elements of `{name}` must be at least 0 and below {bound}, but one is {value}")


class SplitTableBatchedEmbeddingBagsCodegen(Tiers):
    """Many embedding tables that are looked up in one call, and updated during its backward pass.

    `embedding_specs` has the rows, the width, the location and the compute device of each table, and
    `feature_table_map` the table of each feature. Tables start as zeros. The arguments are FBGEMM's, and one that is
    not implemented raises `NotImplementedError` unless it is at its default: see `docs/compatibility.md`.

    With `gradient_accumulation_steps` above 1, which FBGEMM lacks, that many backward passes make one update.
    """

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
        tbe_input_multiplexer_config: object | None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        *,
        gradient_accumulation_steps: int = 1,
    ) -> None:
        extra = extra_optimizer_config or UserEnabledConfigDefinition()
        require_defaults(
            ensemble_mode=(ensemble_mode, None),
            use_experimental_tbe=(use_experimental_tbe, False),
            optimizer_state_dtypes=(
                optimizer_state_dtypes,
                dict.fromkeys(optimizer_state_dtypes or (), SparseType.FP32),
            ),
            use_writeback_bwd_prehook=(extra.use_writeback_bwd_prehook, False),
            writeback_first_feature_only=(extra.writeback_first_feature_only, False),
            tbe_input_multiplexer_config=(tbe_input_multiplexer_config, None),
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
        fused = Optimizer(optimizer, emainplace_mode, settings)
        locations = [EmbeddingLocation(location) for _, _, location, _ in embedding_specs]
        if EmbeddingLocation.MANAGED_CACHING in locations:
            require_defaults(cache_precision=(cache_precision, weights_precision))
        placement = Placement(locations, enforce_hbm, uvm_non_rowwise_momentum)
        device = choose_device(embedding_specs, device)
        super().__init__(plan, device, placement, optimizer, fused, gradient_accumulation_steps)
        by_table = bool(record_cache_metrics and record_cache_metrics.record_tablewise_cache_miss)
        self._add_cache(CacheOptions(cache_algorithm, cache_load_factor, cache_sets, cache_reserved_memory, by_table))
        self.set_learning_rate(learning_rate)

        self.embedding_specs, self.dims = embedding_specs, [dim for _, dim in shapes]
        self.table_names, self.embedding_shard_info = table_names, embedding_shard_info
        self.weights_precision, self.output_dtype = weights_precision, output_dtype.as_int()
        self.pooling_mode, self.bounds_check_mode_int = pooling_mode, int(bounds_check_mode)
        self.stochastic_rounding, self.weight_decay_mode = stochastic_rounding, weight_decay_mode
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type
        self.use_cpu, self.prefetch_pipeline = EmbeddingLocation.HOST in locations, prefetch_pipeline
        self.int8_emb_row_dim_offset = 8
        self.stats_reporter = stats_reporter_config.create_reporter() if stats_reporter_config else None
        #: The forward calls so far, if there is a reporter.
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

        The result is `[B, sum of the features' widths]`, or `[len(indices), width]` without pooling. With
        `batch_size_per_feature_per_rank`, bags are ordered by feature, rank and sample, and the result is flat and
        ordered by rank, feature and sample. `feature_requires_grad` has an integer for each feature, which is zero if
        its per-sample weights need no gradient. `total_unique_indices` is a size hint that is not needed here.

        A flat result can go into `vbe_output`, which is then returned, so that the next module can add its own. The
        part of rank `r` and feature `f` starts at `vbe_output_offsets[r][f]`.
        """
        if not (hash_zch_identities is hash_zch_runtime_meta is None):
            require_defaults(
                hash_zch_identities=(hash_zch_identities, None),
                hash_zch_runtime_meta=(hash_zch_runtime_meta, None),
            )
        if self._optimizer.uses_step:
            self._advance()
        anchor = self._tensor("placeholder_autograd_tensor" if self._fused else self._weights_name)
        sizes = batch_size_per_feature_per_rank
        run = self._run if self._cache is None else self._run_held
        output = run(anchor, indices, offsets, per_sample_weights, feature_requires_grad, sizes)
        if self.stats_reporter is not None:
            self.step += 1
            report_forward(self.stats_reporter, self.step, self, indices, output)
        if vbe_output is vbe_output_offsets is None:
            return output
        return place(output, vbe_output, vbe_output_offsets, sizes, self._plan.feature_dims)

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zero some rows and all their optimizer state, as when other ids take them over. This waits for a GPU.

        `pruned_indices_offsets` cuts `pruned_indices` into lists. List `buffer_ids[i]` has rows of the table of feature
        `logical_table_ids[i]`.
        """
        bounds, features, chosen = pruned_indices_offsets.tolist(), self._plan.features, []
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=False):
            _require_below("logical_table_ids", feature, len(features))
            _require_below("buffer_ids", buffer, len(bounds) - 1)
            for bound in bounds[buffer : buffer + 2]:
                _require_below("pruned_indices_offsets", bound, len(pruned_indices) + 1)
            rows = pruned_indices[bounds[buffer] : bounds[buffer + 1]].long()
            for row in rows.aminmax() if len(rows) else ():
                _require_below("pruned_indices", int(row), self._plan.shapes[features[feature]][0])
            chosen.append((features[feature], rows))
        self.flush()
        tables, states = self.split_embedding_weights(), self.split_optimizer_states()
        for table, rows in chosen:
            for tensor in (tables[table], *(states[table] if states else ())):
                tensor.index_fill_(0, rows.to(tensor.device), 0)
        self.reset_cache_states()
