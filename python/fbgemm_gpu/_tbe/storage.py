"""The buffers of the split module, with the names, shapes and order that FBGEMM's checkpoints have."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _host_memory
from ..split_embedding_configs import EmbOptimType
from ..split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
from .base import Tables, zeros
from .optimizer import Optimizer
from .plan import Plan

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]


_SUFFIXES = {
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

    def of_state(self, rowwise: bool) -> EmbeddingLocation:
        """One state of all tables is in one buffer, so it is in host memory if it is large and any table is."""
        if EmbeddingLocation.HOST in self.locations:
            return EmbeddingLocation.HOST
        in_host = self.state_in_host or set(self.locations) != {EmbeddingLocation.DEVICE}
        return EmbeddingLocation.MANAGED if in_host and not rowwise else EmbeddingLocation.DEVICE


def choose_device(specs: list[Spec], device: torch.device | str | int | None) -> torch.device:
    """The device of all tables."""
    places = {(EmbeddingLocation(location), ComputeDevice(compute)) for _, _, location, compute in specs}
    if places == {(EmbeddingLocation.HOST, ComputeDevice.CPU)}:
        kind = "cpu"
    elif all(_SUFFIXES.get(location) in ("dev", "uvm") and on == ComputeDevice.CUDA for location, on in places):
        kind = "cuda"
    else:
        found = sorted(f"{location.name} on {compute.name}" for location, compute in places)
        raise NotImplementedError(
            f"`embedding_specs` must be all HOST on CPU, or on CUDA with no HOST, but has {found}"
        )
    chosen = torch.device(kind if device is None else device)
    if chosen.type not in (kind, "meta"):
        raise ValueError(f"`device` must be {kind} or meta for these tables, but is {chosen}")
    if chosen.type == "cuda" and chosen.index is None:
        chosen = torch.device("cuda", torch.cuda.current_device())
    return chosen


class SplitStorage(Tables):
    """Each state is three flat buffers, `_dev`, `_host` and `_uvm`, among which the tables' locations divide it."""

    bounds_check_warning: Tensor
    iter: Tensor
    learning_rate_tensor: Tensor
    max_counter: Tensor
    _rounding: Tensor

    def __init__(
        self, plan: Plan, device: torch.device, placement: Placement, kind: EmbOptimType, optimizer: Optimizer
    ) -> None:
        super().__init__(plan, device)
        self._placement, self._locations, self._optimizer = placement, placement.locations, optimizer
        self._weights_name = f"weights_{_SUFFIXES[self._locations[0]]}"
        self._state_names = {
            prefix: f"{prefix}_{_SUFFIXES[placement.of_state(rowwise)]}" for prefix, _, rowwise in optimizer.states
        }
        self._slot_names = [*self._state_names.values(), *["max_counter"] * optimizer.counts]

        self.placeholder_autograd_tensor = torch.nn.Parameter(torch.zeros(0, device=device))
        self._describe_features(rows_per_table=[plan.shapes[t][0] for t in plan.features], bounds_check_warning=[0])
        self._add_state("weights", plan.table_dtype, self._locations, rowwise=False)
        if kind == EmbOptimType.NONE:
            self._give_weights_a_gradient()
        for prefix, _, rowwise in optimizer.states:
            self._add_state(prefix, torch.float32, [placement.of_state(rowwise)] * len(plan.shapes), rowwise)
        if optimizer.counts:
            self.register_buffer("max_counter", torch.ones(1, device=device))

        step = torch.zeros(1, dtype=torch.int64, device=device)
        self.register_buffer("iter", step, persistent=optimizer.uses_step and not optimizer.counts)
        self.register_buffer("learning_rate_tensor", torch.zeros((), device=device), persistent=False)
        # The seed follows `torch.manual_seed` without drawing from its generator.
        rounding = torch.tensor([(torch.initial_seed() ^ plan.handle) % 2**63, 0], device=device)
        self.register_buffer("_rounding", rounding, persistent=False)
        self._add_unused_buffers()

    def _add_state(self, prefix: str, dtype: torch.dtype, locations: list[EmbeddingLocation], rowwise: bool) -> None:
        plan, starts, sizes = self._plan, [], {"dev": 0, "host": 0, "uvm": 0}
        for (rows, dim), location in zip(plan.shapes, locations, strict=True):
            starts.append(sizes[_SUFFIXES[location]])
            sizes[_SUFFIXES[location]] += rows if rowwise else rows * dim
        setattr(self, f"{prefix}_physical_placements", locations)
        setattr(self, f"{prefix}_physical_offsets", starts)
        self._describe(f"{prefix}_offsets", [starts[t] for t in plan.features])
        self._describe(f"{prefix}_placements", [locations[t] for t in plan.features], torch.int32)
        for suffix, size in sizes.items():
            if suffix == "uvm" and not self._placement.enforce_hbm:
                storage = _host_memory.zeros([size], dtype, self.current_device)
            else:
                storage = zeros(size, dtype, self.current_device)
            if suffix == "host" and EmbeddingLocation.HOST in locations:
                self.register_parameter(f"{prefix}_host", torch.nn.Parameter(storage, requires_grad=False))
            else:
                self.register_buffer(f"{prefix}_{suffix}", storage)

    def _give_weights_a_gradient(self) -> None:
        dims = sorted({dim for _, dim in self._plan.shapes})
        if len(dims) > 1:
            raise ValueError(f"`embedding_specs` must have one width under EmbOptimType.NONE, but has {dims}")
        setattr(self, self._weights_name, torch.nn.Parameter(self._storage().detach().view(-1, dims[0])))

    def _add_unused_buffers(self) -> None:
        """Those of FBGEMM's cache and embedding streaming, as they are when neither is on."""
        for name, shape, dtype in (
            ("table_wise_cache_miss", [0], torch.int64),
            ("lxu_cache_weights", [0, 0], self._plan.table_dtype),
            ("res_indices", [0], torch.int64),
            ("res_weights", [0, 0], self._plan.table_dtype),
            ("res_identities", [0, 1], torch.int64),
            ("res_runtime_meta", [0, 1], torch.int64),
            ("res_count", [1], torch.int32),
            ("res_copy_done", [1], torch.int32),
        ):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self.current_device))

    def _tensor(self, name: str) -> Tensor:
        """A buffer or a parameter, found several times faster than as an attribute."""
        return self._buffers[name] if name in self._buffers else self._parameters[name]  # type: ignore[return-value]

    def _storage(self) -> Tensor:
        return self._tensor(self._weights_name)

    def _state(self) -> tuple[int, str, Tensor, list[Tensor], Tensor, Tensor]:
        """The first arguments of the operators that run the optimizer."""
        tensor = self._tensor
        return (
            self._handle,
            self._optimizer.description,
            tensor(self._weights_name),
            [tensor(name) for name in self._slot_names],
            tensor("learning_rate_tensor"),
            tensor("_rounding"),
        )

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. Writing to it changes the table, but not the rows that are in a cache."""
        homes = zip(self._locations, self.weights_physical_offsets, self._plan.shapes, strict=True)
        return [
            self._tensor(f"weights_{_SUFFIXES[location]}").detach().view(-1)[start : start + rows * dim].view(rows, dim)
            for location, start, (rows, dim) in homes
        ]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each of its optimizer's states. An optimizer without state gives an empty list."""
        states = [
            self._split(self._tensor(self._state_names[prefix]), rowwise)
            for prefix, _, rowwise in self._optimizer.states
        ]
        return [list(of_table) for of_table in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """As `split_optimizer_states`, by name."""
        settings, names = self._optimizer.settings, [name for _, name, _ in self._optimizer.states]
        with_step = "global_decay" in settings or (
            "counter" in settings and settings["weight_decay_mode"] == "adagrad_w"
        )
        step = {"iter": self.iter} if with_step else {}
        return [{**dict(zip(names, states, strict=True)), **step} for states in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """The flat tensor with this name, such as `momentum1_dev`."""
        found = getattr(self, state, None)
        if not isinstance(found, Tensor):
            raise ValueError(f"`state` must name a buffer of this module, but is {state!r}")
        return found
