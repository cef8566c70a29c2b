"""The buffers of the split module, with the names, shapes and order that FBGEMM's checkpoints have."""

import torch
from torch import Tensor

from ..split_embedding_configs import EmbOptimType
from ..split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
from .base import Tables, zeros
from .optimizer import Optimizer
from .plan import Plan

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]


def choose_device(specs: list[Spec], device: torch.device | str | int | None) -> tuple[torch.device, EmbeddingLocation]:
    """The device and the location of all tables."""
    places = {(EmbeddingLocation(location), ComputeDevice(compute)) for _, _, location, compute in specs}
    if places == {(EmbeddingLocation.HOST, ComputeDevice.CPU)}:
        kind, location = "cpu", EmbeddingLocation.HOST
    elif places == {(EmbeddingLocation.DEVICE, ComputeDevice.CUDA)}:
        kind, location = "cuda", EmbeddingLocation.DEVICE
    else:
        found = sorted(f"{location.name} on {compute.name}" for location, compute in places)
        raise NotImplementedError(f"`embedding_specs` must be all HOST on CPU or all DEVICE on CUDA, but has {found}")
    chosen = torch.device(kind if device is None else device)
    if chosen.type not in (kind, "meta"):
        raise ValueError(f"`device` must be {kind} or meta for {location.name} tables, but is {chosen}")
    if chosen.type == "cuda" and chosen.index is None:
        chosen = torch.device("cuda", torch.cuda.current_device())
    return chosen, location


class SplitStorage(Tables):
    """Each state is three flat buffers, `_dev`, `_host` and `_uvm`, of which the tables' location fills one."""

    bounds_check_warning: Tensor
    iter: Tensor
    learning_rate_tensor: Tensor
    max_counter: Tensor
    _rounding: Tensor

    def __init__(
        self, plan: Plan, device: torch.device, location: EmbeddingLocation, kind: EmbOptimType, optimizer: Optimizer
    ) -> None:
        super().__init__(plan, device)
        self._location, self._optimizer = location, optimizer
        self._suffix = "host" if location == EmbeddingLocation.HOST else "dev"
        self._weights_name = f"weights_{self._suffix}"
        self._slot_names = [f"{prefix}_{self._suffix}" for prefix, _, _ in optimizer.states] + [
            "max_counter"
        ] * optimizer.counts

        self.placeholder_autograd_tensor = torch.nn.Parameter(torch.zeros(0, device=device))
        self._describe_features(rows_per_table=[plan.shapes[t][0] for t in plan.features], bounds_check_warning=[0])
        self._add_state("weights", plan.table_dtype, rowwise=False)
        if kind == EmbOptimType.NONE:
            self._give_weights_a_gradient()
        for prefix, _, rowwise in optimizer.states:
            self._add_state(prefix, torch.float32, rowwise)
        if optimizer.counts:
            self.register_buffer("max_counter", torch.ones(1, device=device))

        step = torch.zeros(1, dtype=torch.int64, device=device)
        self.register_buffer("iter", step, persistent=optimizer.uses_step and not optimizer.counts)
        self.register_buffer("learning_rate_tensor", torch.zeros((), device=device), persistent=False)
        # The seed follows `torch.manual_seed` without drawing from its generator.
        rounding = torch.tensor([(torch.initial_seed() ^ plan.handle) % 2**63, 0], device=device)
        self.register_buffer("_rounding", rounding, persistent=False)
        self._add_unused_buffers()

    def _add_state(self, prefix: str, dtype: torch.dtype, rowwise: bool) -> None:
        plan = self._plan
        starts = plan.row_starts if rowwise else plan.element_starts
        setattr(self, f"{prefix}_physical_placements", [self._location] * len(plan.shapes))
        setattr(self, f"{prefix}_physical_offsets", starts[:-1])
        self._describe(f"{prefix}_offsets", [starts[t] for t in plan.features])
        self._describe(f"{prefix}_placements", [self._location] * len(plan.features), torch.int32)
        for suffix in ("dev", "host", "uvm"):
            storage = zeros(starts[-1] if suffix == self._suffix else 0, dtype, self.current_device)
            if suffix == self._suffix == "host":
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

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each of its optimizer's states. An optimizer without state gives an empty list."""
        states = [
            self._split(getattr(self, f"{prefix}_{self._suffix}"), rowwise)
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
