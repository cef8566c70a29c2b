"""The storage of quantized tables, and the views of it."""

import json
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import _host_memory, _native, _row_cache, faults
from .._pickles import Versioned
from .._row_cache import CacheOptions, CacheStatistics, RowCache
from .._tbe import buffers
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import EmbeddingLocation
from .layout import Spec, nbit_construct_split_state, unpadded_row_size_in_bytes

_FLOATS = {SparseType.FP32: "f32", SparseType.FP16: "f16", SparseType.BF16: "bf16"}
_ROW_TYPES = _FLOATS | {kind: kind.value for kind in map(SparseType, ("fp8", "int8", "int4", "int2"))}
#: INT4 output is the stored rows, which no plan has a part in.
_OUTPUTS = _FLOATS | {SparseType.INT8: "u8", SparseType.INT4: "u8"}
_OF_A_GPU = (EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)


def _named(argument: str, kind: SparseType, names: dict[SparseType, str]) -> str:
    if kind not in names:
        raise NotImplementedError(f"`{argument}` must be one of {[own.name for own in names]}, but is {kind!r}")
    return names[kind]


def _check_part(name: str, to: Tensor | None, part: Tensor | None) -> None:
    """Whether a part of a table can be copied from `part`, which may broadcast, and have its bytes in a wider type."""
    if to is None or part is None:
        fits = to is part
    else:
        extents = zip(reversed(part.shape), reversed(to.shape), strict=False)
        fits = part.dim() <= to.dim() and all(given in (1, own) for given, own in extents)
    if not fits:
        expected, found = (own if own is None else f"of shape {tuple(own.shape)}" for own in (to, part))
        raise ValueError(f"{name} must be {expected}, but are {found}")
    if part is not None and part.element_size() > 1 and not part.is_meta:
        if not torch.equal(part.to(torch.uint8).to(part.dtype), part):
            raise ValueError(f"{name} must be bytes, but are {part.dtype} from {part.min()} to {part.max()}")


def _as_halves(pairs: Tensor) -> Tensor:
    """A view of `[rows, 2]` bytes as `[rows, 1]` of FP16."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return pairs.view(torch.half)
    else:
        # TorchScript would take the type's number for a shape.
        start = int(pairs.storage_offset())
        if start % 2 != 0 or pairs.stride(0) % 2 != 0:
            raise RuntimeError("scales and biases at odd addresses have no view as FP16: use mode 1")
        halves = torch.empty(0, dtype=torch.half, device=pairs.device)
        storage = pairs.as_strided([0], [1], 0)
        halves.set_(storage, start // 2, [pairs.size(0), 1], [pairs.stride(0) // 2, 1])  # type: ignore[call-overload]
        return halves


class QuantizedTables(Versioned, CacheStatistics):
    """As in FBGEMM, the rows are in plain attributes, and `state_dict` has only what describes them.

    TorchScript compiles the exported methods and what they call, so those use plain lists in place of the specs.
    """

    _DERIVED = ("_owned_plan",)

    def __init__(
        self,
        specs: Sequence[Spec],
        features: Sequence[int] | None,
        device: torch.device,
        output_dtype: SparseType,
        row_alignment: int,
        cacheline_alignment: bool,
        modes: dict[str, Any],
        cache: CacheOptions,
    ) -> None:
        """`modes` are the other fields of the native plan."""
        super().__init__()
        self.embedding_specs = [(s[0], operator.index(s[1]), operator.index(s[2]), s[3], s[4]) for s in specs]
        self.feature_table_map = [operator.index(t) for t in (range(len(specs)) if features is None else features)]
        self.feature_names = [spec[0] for spec in specs]
        self.output_dtype = output_dtype.as_int()
        self.row_alignment = row_alignment
        self.scale_bias_size_in_bytes = 4
        self._cacheline_alignment = cacheline_alignment
        tables = [
            {"rows": rows, "dim": dim, "row_type": _named("embedding_specs", kind, _ROW_TYPES)}
            for _, rows, dim, kind, _ in self.embedding_specs
        ]
        for name, least in (
            ("embedding_specs", min((min(spec[1:3]) for spec in self.embedding_specs), default=0)),
            ("feature_table_map", min(self.feature_table_map, default=0)),
            ("row_alignment", row_alignment),
        ):
            if least < 0:
                raise ValueError(f"`{name}` must have no negative number, but has {least}")
        if (most := max((max(spec[1:3]) for spec in self.embedding_specs), default=0)) >= 2**63:
            raise ValueError(f"`embedding_specs` must have only numbers below 2^63, but has {most}")
        own = {"tables": tables, "features": self.feature_table_map, "row_alignment": row_alignment}
        self._plan = json.dumps(modes | own | {"output_dtype": _named("output_dtype", output_dtype, _OUTPUTS)})
        self._owned_plan = _native.InferencePlan(self._plan)
        self.total_D = sum(self.embedding_specs[t][2] for t in self.feature_table_map)
        if output_dtype == SparseType.INT4:
            if modes["pooling"] != "none" or any(spec[3] != SparseType.INT4 for spec in specs):
                raise ValueError("`output_dtype` is INT4, which needs INT4 tables and `PoolingMode.NONE`")
        self._cache_options = cache
        self._list_shapes()
        self._assign_storage(device)

    def _list_shapes(self) -> None:
        _, rows, dims, kinds, _ = zip(*self.embedding_specs, strict=True)
        self._rows = list(rows)
        self._used_bytes = list(map(unpadded_row_size_in_bytes, dims, kinds))
        self._has_header = [not kind.is_float() for kind in kinds]

    def _assign_storage(self, device: torch.device) -> None:
        """Lay the tables out on a device, without their rows."""
        locations = {EmbeddingLocation(spec[4]) for spec in self.embedding_specs}
        on_host = EmbeddingLocation.HOST in locations if device.type == "meta" else not _host_memory.is_gpu(device)
        fitting = (EmbeddingLocation.HOST,) if on_host else _OF_A_GPU
        if not locations.issubset(fitting):
            expected = " or ".join(own.name for own in fitting)
            found = sorted(own.name for own in locations)
            raise NotImplementedError(
                f"on {device}, the locations in `embedding_specs` must be {expected}, not {found}"
            )
        # Each lookup then gets its row's address from the cache.
        self._addressed = len(locations) > 1 or EmbeddingLocation.MANAGED_CACHING in locations
        self.current_device = device
        self.use_cpu = device.type == "cpu"
        state = nbit_construct_split_state(self.embedding_specs, True, self.row_alignment, 4, self._cacheline_alignment)
        self.dev_size, self.host_size, self.uvm_size = state[:3]
        self.weights_physical_placements = [int(location) for location in state.placements]
        self.weights_physical_offsets = state.offsets
        self.weight_initialized = False
        self.weights_dev, self.weights_host, self.weights_uvm = (self._list([], torch.uint8) for _ in range(3))
        buffers.materialize(self, self._descriptions(), device)
        self.initialize_logical_weights_placements_and_offsets()

    def initialize_logical_weights_placements_and_offsets(self) -> None:
        """Give each feature the placement and the offset that the two `weights_physical_` lists have for its table."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._place_in_plan()
        offsets = [self.weights_physical_offsets[t] for t in self.feature_table_map]
        placements = [self.weights_physical_placements[t] for t in self.feature_table_map]
        self.weights_offsets = self._list(offsets)
        self.weights_placements = self._list(placements, torch.int32)
        # A saved model reads cached tables where they lie, as it does managed ones.
        self._uncached_placements = self._list([1 if own == 2 else own for own in placements], torch.int32)

    def _place_in_plan(self) -> None:
        placed = [self.weights_physical_offsets, self.dev_size + self.host_size + self.uvm_size]
        plan = json.dumps(json.loads(self._plan) | {"row_alignment": self.row_alignment, "placed": placed})
        self._owned_plan = _native.InferencePlan(plan)
        self._plan = plan

    def _descriptions(self) -> list[buffers.Buffer]:
        _, rows, dims, kinds, _ = zip(*(self.embedding_specs[t] for t in self.feature_table_map), strict=True)
        return [
            buffers.description("D_offsets", [0, *accumulate(dims)], torch.int32),
            buffers.description("rows_per_table", list(rows)),
            buffers.Buffer("bounds_check_warning", [1], torch.int64),
            buffers.description("weights_tys", [kind.as_int() for kind in kinds], torch.uint8),
        ]

    def _list(self, values: list[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.current_device)

    def _storage(self) -> Tensor:
        if not self.weight_initialized:
            raise RuntimeError("the tables have no rows yet: pass `weight_lists`, or call `initialize_weights`")
        return self.weights_host if self.host_size > 0 else self.weights_uvm if self.uvm_size > 0 else self.weights_dev

    def _row_bytes(self, table: int) -> int:
        if table < 0 or table >= len(self._rows):
            raise ValueError(f"`update_table_indices` must be below {len(self._rows)}, but has {table}")
        return -(-self._used_bytes[table] // self.row_alignment) * self.row_alignment

    def _table(self, table: int) -> Tensor:
        """`[rows, row bytes]`."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self._is_cached():
                self._cache.handle(self)
        rows = self._rows[table]
        size = self._row_bytes(table)
        storage = self._storage()
        start = self.weights_physical_offsets[table]
        if self.weights_physical_placements[table] == EmbeddingLocation.DEVICE.value:
            storage = self.weights_dev
        return storage.detach()[start : start + rows * size].view(rows, size)

    def _describe_cache(self) -> None:
        """Make the cache, or else the buffers that FBGEMM's checkpoints have even without one."""
        self.register_buffer("table_wise_cache_miss", self._list([]))
        self.register_buffer("lxu_cache_weights", self._list([], torch.uint8).view(0, 0))
        if self._addressed:
            laid_out = enumerate(zip(self.embedding_specs, self.weights_physical_offsets, strict=True))
            tables = [(EmbeddingLocation(spec[4]), start, spec[1], self._row_bytes(t)) for t, (spec, start) in laid_out]
            self._cache = RowCache(tables, torch.uint8, self._cache_options)
            self._cache.open(self, self.current_device)
        if self._is_cached():
            self._cache.handle(self)

    def _is_cached(self) -> bool:
        return self._addressed and self.weight_initialized and self._cache.is_open

    def reset_cache_states(self) -> None:
        """Empty the cache, which writing to a table does too."""
        if self._is_cached():
            self._cache.clear()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._addressed:
            state["_buffers"].update(dict.fromkeys(_row_cache.CONTENTS))
        return state

    def _upgrade(self) -> None:
        """The tables in host memory have come back on the GPU itself."""
        self.weights_uvm = _host_memory.moved(self.weights_uvm, self.weights_uvm.device)
        if self._addressed:
            self._cache.options = self._cache_options

    def _save_to_state_dict(self, *arguments: Any) -> None:
        faults._report(self.current_device)
        super()._save_to_state_dict(*arguments)

    @torch.jit.export
    def initialize_weights(self) -> None:
        """Allocate the tables, with all bytes zero, unless that has been done."""
        if self.weight_initialized:
            return
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            like = torch.zeros(0, dtype=torch.uint8, device=self.current_device)
            self.weights_host = like.new_zeros([self.host_size])
            self.weights_dev = like.new_zeros([self.dev_size])
            self.weights_uvm = like
            if self.uvm_size > 0:
                self.weights_uvm = torch.ops.fbgemm.new_unified_tensor(like, [self.uvm_size], True).zero_()
            self.weight_initialized = True
        else:
            self.weights_host = _host_memory.device_zeros([self.host_size], torch.uint8, self.current_device)
            self.weights_dev = _host_memory.device_zeros([self.dev_size], torch.uint8, self.current_device)
            self.weights_uvm = _host_memory.zeros([self.uvm_size], torch.uint8, self.current_device)
            self.weight_initialized = True
            if self._is_cached():
                self._cache.handle(self)

    @torch.jit.export
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Three views of each table. Writing to them changes it.

        Mode 0 gives whole rows with their padding. Mode 1 gives the values' bytes and, for integer tables, the four
        bytes of scale and bias. Mode 2 gives the scales and the biases apart, as FP16.
        """
        if split_scale_bias_mode not in [0, 1, 2]:
            raise ValueError(f"`split_scale_bias_mode` must be 0, 1 or 2, but is {split_scale_bias_mode}")
        views: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for t, used in enumerate(self._used_bytes):
            table = self._table(t)
            if split_scale_bias_mode == 0:
                views.append((table, None, None))
            elif not self._has_header[t]:
                views.append((table[:, :used], None, None))
            elif split_scale_bias_mode == 1:
                views.append((table[:, 4:used], table[:, :4], None))
            else:
                views.append((table[:, 4:used], _as_halves(table[:, :2]), _as_halves(table[:, 2:4])))
        return views

    @torch.jit.export
    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[tuple[Tensor, Tensor | None]]:
        """The first two views of mode 1, or of mode 0."""
        views = self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))
        return [(own[0], own[1]) for own in views]

    def assign_embedding_weights(self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        """Copy each table from the pair that `split_embedding_weights` would give for it, or one that broadcasts."""
        self.initialize_weights()
        tables = self.split_embedding_weights()
        if len(q_weight_list) != len(tables):
            raise ValueError(f"the weights must be {len(tables)} pairs, one per table, but are {len(q_weight_list)}")
        for t, (own, given) in enumerate(zip(tables, q_weight_list, strict=True)):
            _check_part(f"the values of table {t}", own[0], given[0])
            _check_part(f"the scales and biases of table {t}", own[1], given[1])
        for own, given in zip(tables, q_weight_list, strict=True):
            for to, part in zip(own, given, strict=False):
                if to is not None and part is not None:
                    to.copy_(part)

    def fill_random_weights(self) -> None:
        """Give the tables random values from about -1 to 1."""
        self._draw_weights(1.0)

    def _draw_weights(self, bound: float) -> None:
        self.initialize_weights()
        for (values, header), spec in zip(self.split_embedding_weights(), self.embedding_specs, strict=True):
            kind = spec[3]
            if kind in _FLOATS:
                drawn = torch.empty(spec[1:3], dtype=kind.as_dtype(), device=values.device).uniform_(-bound, bound)
                values.copy_(drawn.view(torch.uint8))
            elif header is None:
                # Without the highest bit of its exponent, an FP8 value of the usual bias is below 2.
                # With only its sign and two lowest bits, it is below 0.01.
                values.random_(256).bitwise_and_(0xBF if bound >= 1 else 0x83)
            else:
                values.random_(256)
                header.copy_(
                    torch.tensor([2 * bound / (2 ** kind.bit_rate() - 1), -bound], dtype=torch.half).view(torch.uint8)
                )
