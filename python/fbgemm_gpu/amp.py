"""Loss scaling for tables whose optimizer is fused into their backward pass. FBGEMM_GPU has no such module."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler  # type: ignore[attr-defined]
from torch.nn import Module

from ._tbe.plan import Plan
from ._tbe.updates import Updates

__all__ = ["attach"]


def attach(scaler: GradScaler, model: Module, process_group: "dist.ProcessGroup | None" = None) -> None:
    """Make the fused updates of all tables in `model` follow `scaler`. Call it after the model has been sharded.

    A backward pass then keeps its unscaled gradient, and `scaler.step` makes the update. If a gradient of the tables or
    of the optimizer is not finite, both skip the step, and `scaler.update` lowers the scale.

    Under `torch.distributed` all ranks of `process_group`, by default the world, decide together. So each of them must
    call this. A copy of the model must be attached again.
    """
    modules = [module for module in _modules(model, set()) if isinstance(vars(module).get("_plan"), Plan)]
    if not modules and not _is_distributed(process_group):
        raise ValueError(f"`model` must have table-batched embeddings, but this {type(model).__name__} has none")
    if not scaler.is_enabled():
        return
    follower = vars(scaler).get("_fbgemm_rs_follower") or _Follower(scaler)
    follower.group = process_group
    for module in modules:
        if isinstance(module._updates, Updates):
            module._updates.scaling = follower
            follower.modules[module] = module._updates


def _modules(value: object, seen: set[int]) -> Iterator[Module]:
    """TorchRec keeps its tables in plain lists, where `Module.modules` does not look."""
    if id(value) in seen or not isinstance(value, Module | dict | list | tuple):
        return
    seen.add(id(value))
    if isinstance(value, Module):
        yield value
        value = vars(value)
    for part in value.values() if isinstance(value, dict) else value:
        yield from _modules(part, seen)


def _is_distributed(group: "dist.ProcessGroup | None") -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


class _Follower:
    """Replaces three methods of a scaler. Each of its ways to look for overflow goes through the first."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        self._unscale_grads = scaler._unscale_grads_
        self._step = scaler.step
        self._update = scaler.update
        self._start()
        vars(scaler).update(_unscale_grads_=self.unscale_grads, step=self.step, update=self.update)
        vars(scaler)["_fbgemm_rs_follower"] = self

    def _start(self) -> None:
        self.group: dist.ProcessGroup | None = None
        self.modules: weakref.WeakKeyDictionary[Any, Updates] = weakref.WeakKeyDictionary()
        #: On each device, 1 if a table's gradient has overflowed since the last `update`.
        self._overflows: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_scaler", "_unscale_grads", "_step", "_update")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def unscale(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        device = gradient.device
        scale = self._scaler._scale
        scale = torch.ones((), device=device) if scale is None else scale.to(device)
        unscaled = gradient.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        overflow = self._overflows.setdefault(device, torch.zeros((), dtype=torch.float32, device=device))
        torch._amp_foreach_non_finite_check_and_unscale_([unscaled], overflow, scale.double().reciprocal().float())
        return unscaled, scale

    def unscale_grads(self, optimizer: Any, inverse: Tensor, *rest: Any) -> dict[torch.device, Tensor]:
        found = self._unscale_grads(optimizer, inverse, *rest)
        overflow = torch.zeros((), dtype=torch.float32, device=inverse.device)
        for part in (*found.values(), *self._overflows.values()):
            overflow = torch.maximum(overflow, part.to(overflow.device).reshape(()))
        if _is_distributed(self.group):
            dist.all_reduce(overflow, dist.ReduceOp.MAX, self.group)
        return {**found, overflow.device: overflow}

    def step(self, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        result = self._step(optimizer, *arguments, **keywords)
        states = self._scaler._per_optimizer_states.values()
        self._finish_step(not any(flag.item() for state in states for flag in state["found_inf_per_device"].values()))
        return result

    def update(self, *arguments: Any, **keywords: Any) -> None:
        self._update(*arguments, **keywords)
        self._finish_step(False)
        self._overflows.clear()

    def _finish_step(self, are_finite: bool) -> None:
        for module, updates in list(self.modules.items()):
            if updates.scaling is self:
                updates.finish_scaled(module, are_finite)
