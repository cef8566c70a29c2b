"""A module's tensors by their description, from which they are allocated, moved and restored."""

import enum
import functools
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .. import _host_memory
from .plan import Plan

_CPU = torch.device("cpu")


class Role(enum.Enum):
    BUFFER = enum.auto()
    #: A buffer that `state_dict` leaves out.
    UNSAVED = enum.auto()
    PARAMETER = enum.auto()
    #: A parameter that requires no gradient.
    FROZEN = enum.auto()


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    role: Role = Role.BUFFER
    #: The contents, if they only describe the tables. Any other buffer starts as zeros.
    values: list[int] | None = None
    #: Whether a GPU has it in host memory.
    in_host: bool = False
    always_on_cpu: bool = False

    def is_missing(self, module: Module) -> bool:
        """Whether the module has no values of it to keep."""
        old = getattr(module, self.name, None)
        return old is None or old.is_meta or self.values is not None

    def new(self, device: torch.device) -> Tensor:
        if self.values is not None:
            return torch.tensor(self.values, dtype=self.dtype, device=_CPU if self.always_on_cpu else device)
        zeros = _host_memory.zeros if self.in_host and device.type == "cuda" else _host_memory.device_zeros
        return zeros(self.shape, self.dtype, device)

    def moved(self, tensor: Tensor, device: torch.device) -> Tensor:
        if self.in_host:
            return _host_memory.moved(tensor.to(self.dtype), device)
        return tensor.to(device, self.dtype)


def description(name: str, values: list[int], dtype: torch.dtype = torch.int64, always_on_cpu: bool = False) -> Buffer:
    """A buffer that FBGEMM's checkpoints have. Our kernels take the same facts from the plan."""
    return Buffer(name, [len(values)], dtype, values=values, always_on_cpu=always_on_cpu)


def describe_features(plan: Plan, *more: Buffer) -> list[Buffer]:
    return [
        description("D_offsets", [0, *accumulate(plan.feature_dims)], torch.int32),
        description("hash_size_cumsum", [plan.row_starts[t] for t in [*plan.features, -1]]),
        *more,
        description("feature_dims", plan.feature_dims, always_on_cpu=True),
    ]


def describe_tables(module: Module, plan: Plan) -> None:
    """Give a module the plain attributes that FBGEMM's have."""
    vars(module).update(
        uuid=str(uuid.uuid4()),
        feature_table_map=plan.features,
        total_D=sum(plan.feature_dims),
        max_D=max(dim for _, dim in plan.shapes),
        total_hash_size=plan.row_starts[-1],
        total_hash_size_bits=plan.row_starts[-1].bit_length(),
        weights_physical_offsets=plan.element_starts[:-1],
    )


def find(module: Module, name: str) -> Tensor:
    """A buffer or a parameter, found several times faster than as an attribute."""
    return module._buffers[name] if name in module._buffers else module._parameters[name]  # type: ignore[return-value]


def find_all(module: Module, names: list[str]) -> list[Tensor]:
    own = module._buffers
    parameters = module._parameters
    # Before Python 3.12 a comprehension is a call, which costs more than the search.
    found = []
    for name in names:
        found.append(own[name] if name in own else parameters[name])
    return found  # type: ignore[return-value]


def materialize(
    module: Module, buffers: Iterable[Buffer], device: torch.device, made: dict[str, Tensor] | None = None
) -> set[str]:
    """Give the module all these tensors on a device, or none. Returns the names of those that had no values to keep.

    Those are taken from `made`, if they are there.
    """
    fresh = set()
    materialized = []
    # Version counters show writes from outside, and inference tensors have none.
    with torch.inference_mode(False), torch.no_grad():
        for buffer in buffers:
            old = getattr(module, buffer.name, None)
            if made and buffer.name in made:
                fresh.add(buffer.name)
                materialized.append((buffer, old, buffer.moved(made[buffer.name].view(buffer.shape), device).data))
            elif old is None or buffer.is_missing(module):
                fresh.add(buffer.name)
                materialized.append((buffer, old, buffer.new(device)))
            else:
                materialized.append((buffer, old, buffer.moved(old, device)))
        for buffer, old, new in materialized:
            if buffer.role in (Role.BUFFER, Role.UNSAVED):
                module.register_buffer(buffer.name, new, persistent=buffer.role == Role.BUFFER)
            elif new is not old:
                module.register_parameter(buffer.name, _parameter(old, new, buffer.role == Role.PARAMETER))
    return fresh


def _parameter(old: Tensor | None, new: Tensor, requires_grad: bool) -> Parameter:
    """Optimizers know a parameter by its identity, so that is kept where torch allows it."""
    if not isinstance(old, Parameter):
        return Parameter(new, requires_grad)
    if old.is_meta or new.is_meta:
        return Parameter(new, old.requires_grad)
    gradient = old.grad
    old.grad = None
    old.data = new
    old.grad = None if gradient is None else gradient.to(new.device, new.dtype)
    return old


def default_device(kind: str) -> torch.device:
    """Where a module starts that is given no device: on `meta` if that is torch's default, and else on this kind."""
    if torch.get_default_device().type == "meta":
        return torch.device("meta")
    return torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def destination(convert: Callable[[Tensor], Tensor], device: torch.device) -> tuple[torch.device, bool]:
    """Where the function that `Module._apply` gets takes a tensor from this device, and whether to shared memory."""
    probe = convert(torch.empty(1, device=device))
    return probe.device, probe.is_cpu and probe.is_shared()


def after_load_hooks(load: Callable[..., None]) -> Callable[..., None]:
    """For a `_load_from_state_dict` that checks the checkpoint before it calls torch's, which would run the hooks."""

    @functools.wraps(load)
    def run(module: Module, *arguments: object) -> None:
        hooks = module._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(*arguments)
        module._load_state_dict_pre_hooks = {}
        try:
            load(module, *arguments)
        finally:
            module._load_state_dict_pre_hooks = hooks

    return run


def check_tables(buffers: Iterable[Buffer], state: dict[str, Tensor], prefix: str) -> list[str]:
    """What is wrong if a checkpoint describes other tables than these buffers do."""
    errors = []
    for buffer in buffers:
        found = state.get(prefix + buffer.name)
        if buffer.values is not None and found is not None and not found.is_meta and found.tolist() != buffer.values:
            errors.append(
                "the checkpoint must be of tables with this module's shapes, order and features, "
                f"but its `{prefix}{buffer.name}` is {found.tolist()}, and the module's {buffer.values}"
            )
    return errors
