"""The tensors of the split module, with the names, shapes and order that FBGEMM's checkpoints have."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import Module

from .. import _host_memory, _native
from .._row_cache import TablePlacement
from ..split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation, SplitState
from .buffers import Buffer, Role, default_device, describe_features, description, find
from .optimizer import Optimizer
from .plan import Plan

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]

SUFFIXES = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
}


@dataclass(frozen=True)
class Placement:
    """Where each table is. The two options move the `_uvm` buffers to the GPU, and per-element state to the host."""

    locations: list[EmbeddingLocation]
    enforce_hbm: bool = False
    state_in_host: bool = False

    @property
    def uses_host(self) -> bool:
        """Whether any table is a GPU's, and lies in host memory."""
        return any(SUFFIXES[location] == "uvm" for location in self.locations)

    def in_one_buffer(self) -> "Placement":
        """For tables that are one parameter: if any is in host memory, all are."""
        return replace(self, locations=[EmbeddingLocation.MANAGED] * len(self.locations)) if self.uses_host else self

    def of_state(self, rowwise: bool) -> list[EmbeddingLocation]:
        """Element-wise state is where its table is, and row-wise state on the device."""

        def location_for(table: EmbeddingLocation) -> EmbeddingLocation:
            if table == EmbeddingLocation.HOST:
                return table
            in_host = self.state_in_host or table != EmbeddingLocation.DEVICE
            return EmbeddingLocation.MANAGED if in_host and not rowwise else EmbeddingLocation.DEVICE

        return [location_for(location) for location in self.locations]


def choose_device(specs: list[Spec], device: torch.device | str | int | None) -> torch.device:
    """The device of all tables."""
    placements = {(EmbeddingLocation(location), ComputeDevice(compute)) for _, _, location, compute in specs}
    if placements == {(EmbeddingLocation.HOST, ComputeDevice.CPU)}:
        kind = "cpu"
    elif all(SUFFIXES.get(location) in ("dev", "uvm") and on == ComputeDevice.CUDA for location, on in placements):
        kind = "cuda"
    else:
        found = sorted(f"{location.name} on {compute.name}" for location, compute in placements)
        raise NotImplementedError(
            f"`embedding_specs` must be all HOST on CPU, or on CUDA with no HOST, but has {found}"
        )
    chosen = default_device(kind) if device is None else torch.device(device)
    if chosen.type != "meta" and not (_host_memory.is_gpu(chosen) if kind == "cuda" else chosen.type == kind):
        raise ValueError(f"`device` must be {kind} or meta for these tables, but is {chosen}")
    if chosen.type == "cuda" and chosen.index is None:
        chosen = torch.device("cuda", torch.cuda.current_device())
    return chosen


class SplitTensor:
    """The weights or one state: three flat buffers, `_dev`, `_host` and `_uvm`, among which the tables are divided."""

    def __init__(
        self, prefix: str, dtype: torch.dtype, shapes: list[tuple[int, ...]], locations: list[EmbeddingLocation]
    ) -> None:
        self.prefix = prefix
        self.dtype = dtype
        self.shapes = shapes
        self.locations = locations
        self.starts: list[int] = []
        self.sizes = {f"{prefix}_{suffix}": 0 for suffix in ("dev", "host", "uvm")}
        self.buffer_of_table = [f"{prefix}_{SUFFIXES[location]}" for location in locations]
        for name, shape in zip(self.buffer_of_table, shapes, strict=True):
            self.starts.append(self.sizes[name])
            self.sizes[name] += torch.Size(shape).numel()
        #: The buffers that have tables.
        self.names = sorted(set(self.buffer_of_table))

    def split_state(self) -> SplitState:
        dev, host, uvm = self.sizes.values()
        return SplitState(dev, host, uvm, list(self.locations), list(self.starts))

    def descriptions(self, features: list[int]) -> list[Buffer]:
        return [
            description(f"{self.prefix}_offsets", [self.starts[t] for t in features]),
            description(f"{self.prefix}_placements", [int(self.locations[t]) for t in features], torch.int32),
        ]

    def views(self, module: Module) -> list[Tensor]:
        flat = {name: find(module, name).detach().view(-1) for name in self.names}
        return [
            flat[name][start : start + torch.Size(shape).numel()].view(shape)
            for name, start, shape in zip(self.buffer_of_table, self.starts, self.shapes, strict=True)
        ]


class Storage:
    """Says which tensors a split module has, and in which order the operators take them."""

    def __init__(self, plan: Plan, placement: Placement, optimizer: Optimizer, is_fused: bool) -> None:
        self._plan = plan
        self._placement = placement
        self._optimizer = optimizer
        self._is_fused = is_fused
        self.features = plan.features
        self.enforces_hbm = placement.enforce_hbm
        if not is_fused and len(dims := sorted({dim for _, dim in plan.shapes})) > 1:
            raise ValueError(f"`embedding_specs` must have one embedding dim under EmbOptimType.NONE, but has {dims}")
        if not is_fused:
            plan.check_takes_gradient()
        #: Torch's optimizers write to tables between any two lookups, so only fused ones have a cache.
        self.has_cache = is_fused and placement.uses_host
        self.weights = SplitTensor("weights", plan.table_dtype, list(plan.stored_shapes), placement.locations)
        self.states = {
            slot: SplitTensor(
                slot,
                optimizer.state_dtype(slot),
                [shape[: 1 if rowwise else 2] for shape in plan.shapes],
                placement.of_state(rowwise),
            )
            for slot, _, rowwise in optimizer.states
        }
        #: The tensor that requires a gradient on the tables' behalf.
        self.placeholder = "placeholder_autograd_tensor" if is_fused else self.weights.names[0]
        slots = [name for state in self.states.values() for name in state.names]
        #: What an update writes beside the weights, and with them.
        max_counter = ["max_counter"] if optimizer.counts else []
        self.carried = [*slots, *max_counter, "iter", "_rounding", "_skipped"]
        self.written = [*self.weights.names, *self.carried]
        #: What a training lookup reads beside the weights.
        self.decay = []
        if optimizer.decays_globally:
            self.decay = [*self.states["prev_iter"].names, "iter", "learning_rate_tensor", "_hyper_parameters"]

    def updated(self, source: int | None) -> list[str]:
        """The tensors that an operator takes to change rows. A cache, if it is the source, has the weights already."""
        return self.written if source is None else self.carried

    def split_tensors(self) -> list[SplitTensor]:
        return [self.weights, *self.states.values()]

    def step(self) -> _native.Step:
        weights = self.weights
        in_second = [name != weights.names[0] for name in weights.buffer_of_table] if len(weights.names) > 1 else []
        splits_state = not self._placement.state_in_host
        return _native.Step(self._plan.description, self._optimizer.description, in_second, splits_state)

    def table_placements(self) -> list[TablePlacement]:
        size = self._plan.table_dtype.itemsize
        weights = self.weights
        tables = zip(weights.locations, weights.starts, self._plan.stored_shapes, strict=True)
        return [(location, start * size, rows, width * size) for location, start, (rows, width) in tables]

    def table_descriptions(self) -> list[Buffer]:
        """The buffers that say which tables there are, whatever their locations."""
        return [buffer for buffer in self._features() if buffer.values is not None]

    def _features(self) -> list[Buffer]:
        rows = description("rows_per_table", [self._plan.shapes[t][0] for t in self._plan.features])
        return describe_features(self._plan, rows, Buffer("bounds_check_warning", [1], torch.int64))

    def _buffers_of(self, split: SplitTensor) -> list[Buffer]:
        found = split.descriptions(self._plan.features)
        for name, size in split.sizes.items():
            is_used = name in split.names
            shape = [size]
            role = Role.FROZEN if is_used and name.endswith("_host") else Role.BUFFER
            if name == self.placeholder:
                role = Role.PARAMETER
                shape = [self._plan.row_starts[-1], self._plan.shapes[0][1]]
            in_host = name.endswith("_uvm") and not self._placement.enforce_hbm
            found.append(Buffer(name, shape, split.dtype, role, in_host=in_host))
        return found

    def buffers(self) -> list[Buffer]:
        """All but those of a cache."""
        optimizer = self._optimizer
        dtype = self._plan.table_dtype
        step_role = Role.BUFFER if optimizer.uses_step and not optimizer.counts else Role.UNSAVED
        return [
            Buffer("placeholder_autograd_tensor", [0], torch.float32, Role.PARAMETER),
            *self._features(),
            *(buffer for split in self.split_tensors() for buffer in self._buffers_of(split)),
            *([Buffer("max_counter", [1], torch.float32)] if optimizer.counts else []),
            Buffer("iter", [1], torch.int64, step_role),
            Buffer("learning_rate_tensor", [], torch.float32, Role.UNSAVED),
            Buffer("_hyper_parameters", [len(optimizer.hyper_parameters)], torch.float32, Role.UNSAVED),
            Buffer("_rounding", [1], torch.int64, Role.UNSAVED),
            Buffer("_skipped", [1], torch.int64, Role.UNSAVED),
            Buffer("_unsaved", [1], torch.int64, Role.UNSAVED, values=[0]),
            # Those of FBGEMM's cache and embedding streaming, as they are when neither is on.
            Buffer("table_wise_cache_miss", [0], torch.int64),
            *([] if self.has_cache else [Buffer("lxu_cache_weights", [0, 0], dtype)]),
            Buffer("res_indices", [0], torch.int64),
            Buffer("res_weights", [0, 0], dtype),
            Buffer("res_identities", [0, 1], torch.int64),
            Buffer("res_runtime_meta", [0, 1], torch.int64),
            Buffer("res_count", [1], torch.int32),
            Buffer("res_copy_done", [1], torch.int32),
        ]
