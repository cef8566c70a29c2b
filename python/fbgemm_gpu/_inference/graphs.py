"""The inference module in a scripted, traced or exported model, which holds only operators that FBGEMM has too."""

from itertools import accumulate

import torch
import torch.fx
from torch import Tensor

from .._tracing import is_exporting
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from .layout import align_to_cacheline, usual_row_alignment
from .pruning import PrunedTables

_CHECKS = {"FATAL": BoundsCheckMode.FATAL, "WARNING": BoundsCheckMode.WARNING}


def is_being_saved(indices: Tensor) -> bool:
    """Whether a call is recorded in a graph that may leave this process. That of `torch.compile` does not."""
    if torch.compiler.is_compiling():
        return is_exporting()  # type: ignore[no-any-return]
    return isinstance(indices, torch.fx.Proxy) or torch._C._is_tracing()


@torch.fx.wrap
def beside(tensor: Tensor, weights: Tensor) -> Tensor:
    """As in FBGEMM, a batch is moved to its tables."""
    if tensor.device == weights.device or weights.is_meta:
        return tensor
    return tensor.to(weights.device, non_blocking=weights.is_cuda)


@torch.fx.wrap
def _repaired_copy(indices: Tensor, offsets: Tensor, rows: Tensor, mode: int, count: Tensor) -> tuple[Tensor, Tensor]:
    """FBGEMM repairs a batch in place, and a lookup must leave its caller's alone."""
    if torch.jit.is_scripting() and indices.is_cuda and indices.dim() == 1 and offsets.dim() == 1:  # type: ignore[attr-defined]
        # A small batch is bound by its launches, and this is one for both.
        both = torch.cat([indices, offsets.to(indices.dtype)])
        indices, offsets = both.split_with_sizes([indices.numel(), offsets.numel()])
    else:
        indices = indices.clone(memory_format=torch.contiguous_format)
        offsets = offsets.to(indices.dtype, copy=True)
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        if torch.compiler.is_compiling():
            # Counting would make the graph write one of its buffers.
            count = torch.empty_like(count)
    torch.ops.fbgemm.bounds_check_indices(rows, indices, offsets, mode, count)
    return indices, offsets


@torch.fx.wrap
def _as_floats(scales: Tensor | None, weights: Tensor) -> Tensor | None:
    if scales is None:
        return None
    return beside(scales.detach().float().contiguous(), weights)  # type: ignore[no-any-return]


class PortableTables(PrunedTables):
    """The lookup in FBGEMM's operators, and what the exported methods do under TorchScript."""

    __constants__ = ["_is_portable"]
    __jit_unused_properties__ = ["_is_portable"]

    D_offsets: Tensor
    weights_tys: Tensor
    rows_per_table: Tensor
    bounds_check_warning: Tensor
    bounds_check_mode_int: int
    pooling_mode: PoolingMode
    fp8_exponent_bits: int
    fp8_exponent_bias: int
    feature_names_per_table: list[list[str]] | None

    def _list_for_graphs(self) -> None:
        """Work out the arguments of FBGEMM's operators."""

        def max_dim(kind: SparseType) -> int:
            return max((spec[2] for spec in self.embedding_specs if spec[3] == kind), default=0)

        self.max_int2_D = max_dim(SparseType.INT2)
        self.max_int4_D = max_dim(SparseType.INT4)
        self.max_int8_D = max_dim(SparseType.INT8)
        self.max_float8_D = max_dim(SparseType.FP8)
        self.max_float16_D = max_dim(SparseType.FP16)
        self.max_float32_D = max_dim(SparseType.FP32)
        specs = [self.embedding_specs[t] for t in self.feature_table_map]
        self._columns = [0, *accumulate(spec[2] for spec in specs)]
        self._sparse_types = [spec[3].as_int() for spec in specs]
        self._counts_by_table = bool(self._cache_options.by_table)
        check = BoundsCheckMode(self.bounds_check_mode_int).name.removeprefix("V2_")
        self._checks_bounds = check != "NONE"
        self._repair_mode = int(_CHECKS.get(check, BoundsCheckMode.IGNORE))
        self._pooling = int(self.pooling_mode)
        self._gives_stored_int4 = self.output_dtype == SparseType.INT4.as_int()
        self._has_bf16 = max_dim(SparseType.BF16) > 0
        self._gives_codes = self.output_dtype == SparseType.INT8.as_int()
        is_int8 = all(spec[3] == SparseType.INT8 for spec in self.embedding_specs)
        self._gives_stored_int8 = self._gives_codes and is_int8 and self.pooling_mode == PoolingMode.NONE
        self._has_table_per_feature = self.feature_table_map == list(range(len(self.embedding_specs)))
        # TorchScript cannot tell the type of an empty list.
        self._name_offsets = [0, *accumulate(map(len, self.feature_names_per_table or []))]

    @property
    def _is_portable(self) -> bool:
        """Whether FBGEMM's operators can express the lookup. `docs/serving.md` lists where they cannot."""
        if self._has_bf16 or (self.use_cpu and self._gives_codes and not self._gives_stored_int8):
            return False
        return self._has_table_per_feature or self._remapping()[0].numel() == 0

    def _repaired(self, indices: Tensor, offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        repaired = _repaired_copy(indices, offsets, rows, self._repair_mode, self.bounds_check_warning)
        return repaired[0], repaired[1]

    def _look_up_portably(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        weights = self._storage()
        entries, entry_offsets, hashed = self._remapping()
        indices = beside(indices, weights)
        offsets = beside(offsets, weights)
        if entries.numel() > 0:
            if self._checks_bounds:
                indices, offsets = self._repaired(indices, offsets, self.original_rows_per_table)
            # FBGEMM's hash function depends on the type.
            indices = indices.to(entries.dtype).contiguous()
            offsets = offsets.to(entries.dtype).contiguous()
            if hashed:
                indices = torch.ops.fbgemm.pruned_hashmap_lookup(indices, offsets, entries, entry_offsets)
            else:
                indices = torch.ops.fbgemm.pruned_array_lookup(indices, offsets, entries, entry_offsets)
        elif self._checks_bounds:
            indices, offsets = self._repaired(indices, offsets, self.rows_per_table)
        else:
            indices = indices.contiguous()
            offsets = offsets.to(indices.dtype).contiguous()
        return self._look_up_described(indices, offsets, _as_floats(scales, weights))

    def _look_up_described(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        return torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function(  # type: ignore[no-any-return]
            self.weights_host if self.host_size > 0 else self.weights_dev,
            self.weights_uvm,
            self._uncached_placements,
            self.weights_offsets,
            self.weights_tys,
            self.D_offsets,
            self.total_D,
            self.max_int2_D,
            self.max_int4_D,
            self.max_int8_D,
            self.max_float16_D,
            self.max_float32_D,
            indices,
            offsets,
            self._pooling,
            scales,
            self.output_dtype,
            None,
            None,
            self.row_alignment,
            self.max_float8_D,
            self.fp8_exponent_bits,
            self.fp8_exponent_bias,
        )

    @torch.jit.export
    def get_feature_num_per_table(self) -> list[int]:
        offsets = self._name_offsets
        return [offsets[t + 1] - offsets[t] for t in range(len(offsets) - 1)]

    @torch.jit.export
    def embedding_inplace_update(
        self, update_table_indices: list[int], update_row_indices: list[list[int]], update_weights: list[Tensor]
    ) -> None:
        """For each listed table, replace stored rows by `[rows, row bytes]`, with or without their padding."""
        count = len(update_table_indices)
        if len(update_row_indices) != count or len(update_weights) != count:
            found = f"{len(update_row_indices)} and {len(update_weights)}"
            raise ValueError(f"`update_row_indices` and `update_weights` must be {count} long, but are {found} long")
        updates = [(update_table_indices[i], update_row_indices[i], update_weights[i]) for i in range(count)]
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            ready: list[tuple[Tensor, tuple[Tensor, Tensor]]] = []
            for table, rows, data in updates:
                self._row_bytes(table)
                if len(rows) > 0:
                    ready.append((self._table(table), self._checked_update(table, rows, data, self._rows[table])))
            for stored, update in ready:
                stored.index_copy_(0, update[0], update[1])
        else:
            self._update(updates, remap=False)

    @torch.jit.export
    def set_index_remappings_array(self, index_remapping: list[Tensor]) -> None:
        """As `set_index_remappings`. Under TorchScript an empty tensor stands for `None`."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._set_array_in_script(index_remapping)
        else:
            self.set_index_remappings(index_remapping)

    def _set_array_in_script(self, index_remapping: list[Tensor]) -> None:
        count = len(self._rows)
        if len(index_remapping) not in [0, count]:
            raise ValueError(f"`index_remapping` must be {count} long, but is {len(index_remapping)} long")
        given = index_remapping if len(index_remapping) > 0 else [torch.empty(0)] * count
        maps = [self._checked_map(t, own) for t, own in enumerate(given)]
        original_rows = [len(maps[t]) if len(maps[t]) > 0 else self._rows[t] for t in self.feature_table_map]
        if self._is_portable:
            # FBGEMM's operator has entries for each feature, and ours for each table.
            maps = [maps[t] for t in self.feature_table_map]
        self.index_remappings_array = torch.cat(maps).to(self.current_device, self.indices_dtype)
        self.index_remappings_array_offsets = self._list([0] + [len(own) for own in maps]).cumsum(0)
        self.original_rows_per_table = self._list(original_rows)
        self._host_map = self._host_map.new_empty([0])
        self.index_remapping_hash_table = self.index_remapping_hash_table.new_empty([0])

    def _row_alignment_in(self, location: int) -> int:
        """That of tables which are laid out anew."""
        return usual_row_alignment(location)

    def _is_laid_out_for(self, device: torch.device, location: int) -> bool:
        is_there = device == self.current_device and self.weights_physical_placements == [location] * len(self._rows)
        return is_there and self.row_alignment == self._row_alignment_in(location)

    def _lay_out_in_script(self, device: torch.device, location: int) -> None:
        if not self._is_portable:
            raise RuntimeError("these tables are scripted with their layout, so lay them out before scripting")
        on_host = location == EmbeddingLocation.HOST.value
        fits = device.type == "meta" or on_host == (device.type == "cpu")
        if location not in [0, 1, 2, 3] or not fits:
            raise ValueError(
                f"`location` must be 3 on the cpu, and from 0 to 2 on a GPU, but is {location} on {device}"
            )
        self.current_device = device
        self.use_cpu = on_host
        self.row_alignment = self._row_alignment_in(location)
        starts: list[int] = []
        end = 0
        for t, rows in enumerate(self._rows):
            starts.append(end)
            size = rows * self._row_bytes(t)
            end += align_to_cacheline(size) if self._cacheline_alignment else size
        self.host_size = end if on_host else 0
        self.dev_size = end if location == EmbeddingLocation.DEVICE.value else 0
        self.uvm_size = end - self.host_size - self.dev_size
        self.weights_physical_offsets = starts
        self.weights_physical_placements = [location] * len(starts)
        self.weight_initialized = False
        self.initialize_logical_weights_placements_and_offsets()
        self._make_buffers_in_script()

    def _make_buffers_in_script(self) -> None:
        """Those of a module on the meta device have no values to copy."""
        self.D_offsets = self._list(self._columns, torch.int32)
        self.weights_tys = self._list(self._sparse_types, torch.uint8)
        self.rows_per_table = self._list([self._rows[t] for t in self.feature_table_map])
        self.bounds_check_warning = self._list([0])
        self.original_rows_per_table = self._moved(self.original_rows_per_table)
        self.index_remappings_array = self._moved(self.index_remappings_array)
        self.index_remappings_array_offsets = self._moved(self.index_remappings_array_offsets)
        self.index_remapping_hash_table = self._moved(self.index_remapping_hash_table)
        self.index_remapping_hash_table_offsets = self._moved(self.index_remapping_hash_table_offsets)
        self._host_map = self._moved(self._host_map)
        self._host_map_offsets = self._moved(self._host_map_offsets)

    def _moved(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.empty(0, dtype=tensor.dtype, device=self.current_device)
        return tensor.to(self.current_device)
