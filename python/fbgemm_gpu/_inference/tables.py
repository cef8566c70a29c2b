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
from .layout import Spec, nbit_construct_split_state, rounded_row_size_in_bytes, unpadded_row_size_in_bytes

_FLOATS = {SparseType.FP32: "f32", SparseType.FP16: "f16", SparseType.BF16: "bf16"}
_ROW_TYPES = _FLOATS | {kind: kind.value for kind in map(SparseType, ("fp8", "int8", "int4", "int2"))}
_OUTPUTS = _FLOATS | {SparseType.INT8: "u8"}
_OF_A_GPU = (EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)


def _named(argument: str, kind: SparseType, names: dict[SparseType, str]) -> str:
    if kind not in names:
        raise NotImplementedError(f"`{argument}` must be one of {[own.name for own in names]}, but is {kind!r}")
    return names[kind]


class QuantizedTables(Versioned, CacheStatistics):
    """As in FBGEMM, the rows are in plain attributes, and `state_dict` has only what describes them."""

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
        self._cache_options = cache
        self._assign_storage(device)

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
        self._plan = json.dumps(json.loads(self._plan) | {"placed": [state.offsets, sum(state[:3])]})
        self._owned_plan = _native.InferencePlan(self._plan)
        self.weight_initialized = False
        self.weights_dev, self.weights_host, self.weights_uvm = (self._list([], torch.uint8) for _ in range(3))

        features = self.feature_table_map
        buffers.materialize(self, self._descriptions(), device)
        self.weights_offsets = self._list([state.offsets[t] for t in features])
        self.weights_placements = self._list([self.weights_physical_placements[t] for t in features], torch.int32)

    def _descriptions(self) -> list[buffers.Buffer]:
        _, rows, dims, kinds, _ = zip(*(self.embedding_specs[t] for t in self.feature_table_map), strict=True)
        return [
            buffers.description("D_offsets", [0, *accumulate(dims)], torch.int32),
            buffers.description("rows_per_table", list(rows)),
            buffers.Buffer("bounds_check_warning", [1], torch.int64),
            buffers.description("weights_tys", [kind.as_int() for kind in kinds], torch.uint8),
        ]

    def _list(self, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.current_device)

    def _storage(self) -> Tensor:
        if not self.weight_initialized:
            raise RuntimeError("the tables have no rows yet: pass `weight_lists`, or call `initialize_weights`")
        return self.weights_host if self.host_size > 0 else self.weights_uvm if self.uvm_size > 0 else self.weights_dev

    def _row_bytes(self, table: int) -> int:
        if table not in range(len(self.embedding_specs)):
            raise ValueError(f"`update_table_indices` must be below {len(self.embedding_specs)}, but has {table}")
        return rounded_row_size_in_bytes(*self.embedding_specs[table][2:4], self.row_alignment)

    def _table(self, table: int) -> Tensor:
        """`[rows, row bytes]`."""
        if self._is_cached():
            self._cache.handle(self)
        _, rows, _, _, location = self.embedding_specs[table]
        size = self._row_bytes(table)
        storage = self._storage()
        start = self.weights_physical_offsets[table]
        storage = self.weights_dev if location == EmbeddingLocation.DEVICE else storage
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

    def initialize_weights(self) -> None:
        """Allocate the tables, with all bytes zero, unless that has been done."""
        if not self.weight_initialized:
            self.weights_host = _host_memory.device_zeros([self.host_size], torch.uint8, self.current_device)
            self.weights_dev = _host_memory.device_zeros([self.dev_size], torch.uint8, self.current_device)
            self.weights_uvm = _host_memory.zeros([self.uvm_size], torch.uint8, self.current_device)
            self.weight_initialized = True
            if self._is_cached():
                self._cache.handle(self)

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Three views of each table. Writing to them changes it.

        Mode 0 gives whole rows with their padding. Mode 1 gives the values' bytes and, for integer tables, the four
        bytes of scale and bias. Mode 2 gives the scales and the biases apart, as FP16.
        """
        if split_scale_bias_mode not in (0, 1, 2):
            raise ValueError(f"`split_scale_bias_mode` must be 0, 1 or 2, but is {split_scale_bias_mode}")
        views: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for t, (_, _, dim, kind, _) in enumerate(self.embedding_specs):
            table = self._table(t)
            used = unpadded_row_size_in_bytes(dim, kind)
            if split_scale_bias_mode == 0:
                views.append((table, None, None))
            elif kind.is_float():
                views.append((table[:, :used], None, None))
            elif split_scale_bias_mode == 1:
                views.append((table[:, 4:used], table[:, :4], None))
            else:
                views.append((table[:, 4:used], table[:, :2].view(torch.half), table[:, 2:4].view(torch.half)))
        return views

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[tuple[Tensor, Tensor | None]]:
        """The first two views of mode 1, or of mode 0."""
        return [views[:2] for views in self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))]

    def assign_embedding_weights(self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        """Copy each table from the pair that `split_embedding_weights` would give for it."""
        self.initialize_weights()
        tables = self.split_embedding_weights()
        if len(q_weight_list) != len(tables):
            raise ValueError(f"the weights must be {len(tables)} pairs, one per table, but are {len(q_weight_list)}")
        for t, pairs in enumerate(zip(tables, q_weight_list, strict=True)):
            expected, found = (
                [part if part is None else (tuple(part.shape), part.element_size()) for part in pair] for pair in pairs
            )
            if expected != found:
                raise ValueError(
                    f"the shapes and element sizes of table {t}'s weights must be {expected}, but are {found}"
                )
        for own, given in zip(tables, q_weight_list, strict=True):
            for to, part in zip(own, given, strict=True):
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
