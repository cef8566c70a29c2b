"""The lookup in quantized tables."""

import dataclasses
import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.fx
from torch import Tensor

from .. import _host_memory, _row_cache
from .._row_cache import CacheOptions
from .._tbe import buffers
from .._unsupported import require_defaults
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
)
from .caching import CachedTables
from .graphs import beside, is_being_saved
from .layout import Spec

#: Without its Python layer, which only tracing needs.
_counting = torch.ops.fbgemm_rs.tbe_inference_counting.default._op
_is_tracing = torch._C._is_tracing
# FX looks for a wrapped function in the module that calls it.
torch.fx.wrap("beside")


def _with_index(device: str | torch.device | int) -> torch.device:
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@torch.fx.wrap
def _look_up(
    plan: str, weights: Tensor, indices: Tensor, offsets: Tensor, scales: Tensor | None, warning: Tensor | None
) -> Tensor:
    if scales is not None:
        scales = beside(scales.detach().float(), weights)
    if warning is None or torch.compiler.is_compiling():
        return torch.ops.fbgemm_rs.tbe_inference(plan, weights, indices, offsets, scales)  # type: ignore[no-any-return]
    return torch.ops.fbgemm_rs.tbe_inference_counting(plan, weights, indices, offsets, scales, warning)  # type: ignore[no-any-return]


class IntNBitTableBatchedEmbeddingBagsCodegen(CachedTables):
    """Looks up and pools rows of FP32, FP16, BF16, FP8, INT8, INT4 and INT2 tables, all in one call.

    A spec is a table's name, rows, embedding dim, type and location. Any dim works whose values fill whole bytes.
    The module can be traced, scripted, compiled and exported. `docs/inference.md` describes rows and outputs.
    """

    bounds_check_warning: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | torch.device | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = 4,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        require_defaults(
            scale_bias_size_in_bytes=(scale_bias_size_in_bytes, 4),
            reverse_qparam=(reverse_qparam, False),
        )
        if indices_dtype not in (torch.int32, torch.int64):
            raise ValueError(f"`indices_dtype` must be torch.int32 or torch.int64, but is {indices_dtype}")
        on_host = device is None and all(spec[4] == EmbeddingLocation.HOST for spec in embedding_specs)
        if device is None:
            device = buffers.default_device("cpu" if on_host else "cuda")
        device = _with_index(device)
        fp8 = [
            4 if fp8_exponent_bits is None else fp8_exponent_bits,
            7 if fp8_exponent_bias is None else fp8_exponent_bias,
        ]
        bounds = BoundsCheckMode(bounds_check_mode).name.lower().removeprefix("v2_")
        modes = {"pooling": PoolingMode(pooling_mode).name.lower(), "bounds_check": bounds, "fp8": fp8}
        if row_alignment is None:
            row_alignment = 1 if device.type == "cpu" or on_host else 16
        if cache_assoc < 1:
            raise ValueError(f"`cache_assoc` must be at least 1, but is {cache_assoc}")
        by_table = record_cache_metrics is not None and record_cache_metrics.record_tablewise_cache_miss
        sets = cache_sets * -(-cache_assoc // 32)
        ways = min(cache_assoc, 32)
        cache = CacheOptions(cache_algorithm, cache_load_factor, sets, cache_reserved_memory, by_table, ways)
        super().__init__(
            embedding_specs, feature_table_map, device, output_dtype, row_alignment, cacheline_alignment, modes, cache
        )

        self.uuid = str(uuid.uuid4())
        self.feature_names_per_table = feature_names_per_table
        self.pooling_mode = pooling_mode
        self.bounds_check_mode_int = int(bounds_check_mode)
        self.fp8_exponent_bits, self.fp8_exponent_bias = fp8
        self.cache_load_factor = cache_load_factor
        self._counts_repairs = bounds == "warning"
        self._gpu_locations = [int(EmbeddingLocation.DEVICE)] * len(embedding_specs)
        self._list_for_graphs()
        self._clear_remapping(indices_dtype)
        self._describe_cache()
        if weight_lists:
            self.initialize_weights()
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings(index_remapping, pruning_hash_load_factor, use_array_for_index_remapping)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """With T features and B samples, bag `t * B + b` has the indices from its offset to the next.

        The result is `[B, sum of the features' dims]`, or `[indices, dim]` without pooling.
        """
        return self._forward_impl(indices, offsets, per_sample_weights)

    @torch.jit.unused
    def _is_plain(self, weights: Tensor, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> bool:
        """Whether a call can go straight to its operator. A small batch is bound by the host, so this is quick."""
        if (
            self._addressed
            or self._gives_stored_int4
            or torch.compiler.is_compiling()
            or _is_tracing()
            or type(indices) is not Tensor
            or type(offsets) is not Tensor
        ):
            return False
        device = weights.device
        own = cast("dict[str, Tensor]", self._buffers)
        if scales is not None and (scales.dtype, scales.device, scales.requires_grad) != (torch.float32, device, False):
            return False
        return indices.device == device == offsets.device and not own["original_rows_per_table"].numel()

    def _as_stored(self, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """A batch beside the tables, with the rows that its indices have after pruning."""
        weights = self._storage()
        entries, entry_offsets, hashed = self._remapping()
        indices = beside(indices, weights)
        offsets = beside(offsets, weights)
        if entries.numel() > 0:
            rows = self.original_rows_per_table
            indices = torch.ops.fbgemm_rs.tbe_remap(indices, offsets, entries, entry_offsets, hashed, rows, self._plan)
        return indices, offsets

    @torch.jit.unused
    @torch.compiler.disable
    def _look_up_cached(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        batch = indices, offsets, None if scales is None else scales.detach().to(indices.device, torch.float32)
        count = self.bounds_check_warning
        with self._cache.lock:
            return torch.ops.fbgemm_rs.cache_inference(self._cache.handle(self), self._plan, *batch, count)  # type: ignore[no-any-return]

    def _forward_impl(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        weights = self._storage()
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self._is_plain(weights, indices, offsets, per_sample_weights):
                count = self._buffers["bounds_check_warning"]
                return _counting(self._plan, weights, indices, offsets, per_sample_weights, count)  # type: ignore[no-any-return]
            if not is_being_saved(indices):
                return self._look_up_privately(indices, offsets, per_sample_weights)
        # TorchScript compiles only the branch that this constant takes.
        if self._is_portable:
            return self._look_up_portably(indices, offsets, per_sample_weights)
        else:
            return self._look_up_privately(indices, offsets, per_sample_weights)

    def _look_up_privately(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        indices, offsets = self._as_stored(indices, offsets)
        if self._gives_stored_int4:
            indices, offsets = self._repaired(indices, offsets, self.rows_per_table)
            return self._look_up_described(indices, offsets, None)
        if self._addressed:
            return self._look_up_cached(indices, offsets, scales)  # type: ignore[no-any-return]
        warning = self.bounds_check_warning if self._counts_repairs else None
        return _look_up(self._plan, self._storage(), indices, offsets, scales, warning)  # type: ignore[no-any-return]

    @torch.jit.export
    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        """Lay the tables out for a device. If that changes anything, they have no rows until `initialize_weights`."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self.reset_embedding_spec_location(device, EmbeddingLocation(location))
        elif not self._is_laid_out_for(device, location):
            self._lay_out_in_script(device, location)

    def reset_embedding_spec_location(self, device: torch.device, target_location: EmbeddingLocation) -> None:
        """As `reset_weights_placements_and_offsets`."""
        device = _with_index(device)
        location = EmbeddingLocation(target_location)
        if not self._is_laid_out_for(device, location):
            self._lay_out(device, [location] * len(self.embedding_specs), self._row_alignment_in(location))

    def initialize_physical_weights_placements_and_offsets(self, cacheline_alignment: bool = True) -> None:
        """Lay the tables out anew, with their rows, where `embedding_specs` say."""
        locations = [EmbeddingLocation(spec[4]) for spec in self.embedding_specs]
        is_same = locations == self.weights_physical_placements and cacheline_alignment == self._cacheline_alignment
        if not is_same:
            self._cacheline_alignment = cacheline_alignment
            self._move(self.current_device, locations, self.row_alignment)

    def _lay_out(self, device: torch.device, locations: list[EmbeddingLocation], row_alignment: int) -> None:
        remapping = self._remapping()
        original_rows = self.original_rows_per_table
        specs = self.embedding_specs
        old_alignment = self.row_alignment
        self.embedding_specs = [(*spec[:4], location) for spec, location in zip(specs, locations, strict=True)]
        self.row_alignment = row_alignment
        try:
            self._assign_storage(device)
        except NotImplementedError:
            self.embedding_specs = specs
            self.row_alignment = old_alignment
            raise
        self._store_remapping(*remapping, original_rows)
        for name in (*_row_cache.CONTENTS[1:], "_cache_counters"):
            self._buffers.pop(name, None)
        vars(self).pop("_cache", None)
        self._miss_corrections = None
        self._describe_cache()

    def _move(self, device: torch.device, locations: list[EmbeddingLocation], row_alignment: int) -> None:
        """As `_lay_out`, with the rows, if there are any. Without room for them, the module stays as it was."""
        before = {**vars(self), "_buffers": dict(self._buffers)}
        tables = [self._table(t) for t in range(len(locations))] if self.weight_initialized else []
        try:
            self._lay_out(device, locations, row_alignment)
            if tables and not tables[0].is_meta:
                self.initialize_weights()
                for t, rows in enumerate(tables):
                    table = self._table(t)
                    width = min(table.shape[1], rows.shape[1])
                    table[:, :width].copy_(rows[:, :width])
        except RuntimeError:
            vars(self).update(before)
            raise

    def _follow(self, device: torch.device) -> None:
        """Move to a device. On a GPU, the tables get the locations that they last had on one."""
        locations = [EmbeddingLocation(spec[4]) for spec in self.embedding_specs]
        is_on_host = EmbeddingLocation.HOST in locations
        if not is_on_host:
            self._gpu_locations = [int(location) for location in locations]
        if _host_memory.is_gpu(device):
            locations = [EmbeddingLocation(location) for location in self._gpu_locations]
        elif device.type != "meta":
            locations = [EmbeddingLocation.HOST] * len(locations)
        self._move(device, locations, self.row_alignment)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The module follows a move, with its rows. It has nothing that a cast could change."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        device, is_shared = buffers.destination(fn, self.current_device)
        if device != self.current_device:
            self._follow(device)
        if is_shared:
            super()._apply(fn, False)
            fn(self.weights_host)
        return self

    def _upgrade(self) -> None:
        super()._upgrade()
        self._gpu_locations = [int(EmbeddingLocation.DEVICE)] * len(self.embedding_specs)

    def _restore(self) -> None:
        self._list_shapes()
        self._list_for_graphs()
        # The device that the module was saved on may not exist here.
        if self.weights_dev.device != self.current_device:
            self._place_in_plan()
            self._follow(self.weights_dev.device)
            return
        self.initialize_logical_weights_placements_and_offsets()
        if self._addressed:
            self._cache.open(self, self.current_device)
            if self._is_cached():
                self._cache.handle(self)

    @buffers.after_load_hooks
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        if refusals := buffers.check_tables(self._descriptions(), state, prefix):
            errors.extend(refusals)
            return
        like = state.get(prefix + "D_offsets")
        if metadata.get("assign_to_params_buffers") and like is not None and like.device != self.current_device:
            self._follow(like.device)
        super()._load_from_state_dict(state, prefix, *rest)

    @torch.jit.export
    def recompute_module_buffers(self) -> None:
        """Nothing is left to do: `reset_weights_placements_and_offsets` makes the buffers on their device."""

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """Move the tables to the CPU or a GPU. With a factor below 1 they lie in host memory, behind a cache."""
        by_factor = {1.0: EmbeddingLocation.DEVICE, 0.0: EmbeddingLocation.MANAGED}
        location = by_factor.get(cache_load_factor, EmbeddingLocation.MANAGED_CACHING)
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"`cache_load_factor` must be from 0 to 1, but is {cache_load_factor}")
        self.cache_load_factor = cache_load_factor
        self._cache_options = dataclasses.replace(self._cache_options, load_factor=cache_load_factor, sets=0)
        device = _with_index(device)
        on_host = device.type == "cpu" and not _host_memory.is_gpu(device)
        location = EmbeddingLocation.HOST if on_host else location
        self._move(device, [location] * len(self.embedding_specs), self._row_alignment_in(location))
        self.initialize_weights()

    @torch.jit.export
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Start to bring a later batch's rows into the cache. It is a hint, and changes no result."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self._addressed:
                stored_indices, offsets = self._as_stored(indices, offsets)
                self._prefetch_stored(stored_indices, offsets)

    def log(self, msg: str) -> None:
        logging.getLogger(__name__).info("[TBE=%s] %s", self.uuid, msg)
