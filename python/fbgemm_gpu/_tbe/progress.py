"""What the split module carries from one update to the next, beside its rows and their state.

The numbers are tensors on the device, so that a captured graph replays with current values. FBGEMM's `state_dict` has
no keys for some of them, and its loader refuses other keys. So those share one word, the buffer `_rounding`, which a
module that needs any of them saves in place of the count in `bounds_check_warning`:

    bits 0-31   the counter of stochastic rounding
    bit 32      the moving average of the coming step has been done
    bit 33      gradients are being accumulated
    bits 34-63  with counts, the step less the largest `prev_iter`, which is nearly always zero

A count from FBGEMM is a valid word.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _host_memory
from .buffers import find
from .optimizer import Optimizer, missing_step_error
from .storage import Storage
from .watch import version

AVERAGED = 1 << 32
ACCUMULATING = 1 << 33
_STEP_SHIFT = 34


def _last_step(module: Module, storage: Storage) -> Tensor | int:
    """The step of the last update that had a row."""
    steps = find(module, storage.states["prev_iter"].names[0]).detach()
    return steps.amax().long() if steps.numel() else 0


def _has_sums(module: Module, storage: Storage, slot: str) -> bool:
    """Whether a state that sums squares has been trained."""
    squares = [find(module, name).detach() for name in storage.states[slot].names]
    return any(part.numel() and part.amax() != 0 for part in squares)


def _find_max_counter(module: Module, storage: Storage, optimizer: Optimizer) -> None:
    """Search the counts now, if the training that they come from had done so."""
    if "counter" in optimizer.settings:
        counts = find(module, storage.states["row_counter"].names[0]).detach()
        has_searched = 0 < optimizer.settings["counter"]["refresh_interval"] <= int(find(module, "iter"))
        find(module, "max_counter").fill_(counts.amax() + 1 if has_searched and counts.numel() else 1)


class Progress:
    """The host's side of those numbers."""

    def __init__(
        self,
        learning_rate: float,
        first_counter: int | None,
        given_step: int | None = None,
        is_filled: bool = False,
        announced_step: int | None = None,
    ) -> None:
        self.learning_rate = learning_rate
        #: None if rows get no rounding noise.
        self.first_counter = first_counter
        #: A step that has come from outside. Without one, a module whose state is not zero has lost its own.
        self.given_step = given_step
        #: A step that was given ahead of its checkpoint.
        self._announced_step = announced_step
        self._state_versions: list[int] | None = None
        #: Its version counts the writes to the views that `watched` has made.
        with torch.inference_mode(False):
            self.fills = torch.empty(0, device="cpu")
        self.known_fills = -1 if is_filled else 0
        #: Views that a framework takes after its sharding are not those of its checkpoints. It averages replicas so.
        self.is_sharded = False

    def __reduce__(self) -> tuple[Any, ...]:
        is_filled = self.fills._version != self.known_fills
        return Progress, (self.learning_rate, self.first_counter, self.given_step, is_filled, self._announced_step)

    def start(self, module: Module, storage: Storage, optimizer: Optimizer, fresh: set[str]) -> None:
        """Fill those of the module's tensors that are new."""
        initial = {
            "learning_rate_tensor": self.learning_rate,
            "_rounding": self.first_counter or 0,
            "iter": self.given_step or 0,
            "max_counter": 1,
        }
        for name in fresh & initial.keys():
            find(module, name).fill_(initial[name])
        if "_hyper_parameters" in fresh:
            self.write_hyper_parameters(module, optimizer, None)
        is_new = all(name in fresh for state in storage.states.values() for name in state.names)
        self._state_versions = self._versions(module, storage) if is_new and optimizer.uses_step else None

    def write_hyper_parameters(self, module: Module, optimizer: Optimizer, before: list[float] | None) -> None:
        """Each number goes by a kernel of its own, since a copy from the host would wait for the GPU."""
        for position, number in enumerate(optimizer.hyper_parameters):
            if before is None or number != before[position]:
                find(module, "_hyper_parameters")[position].fill_(number)

    def set_learning_rate(self, module: Module, lr: float) -> None:
        find(module, "learning_rate_tensor").fill_(check_learning_rate(lr))
        self.learning_rate = float(lr)

    def set_step(self, module: Module, storage: Storage, optimizer: Optimizer, step: int) -> None:
        find(module, "iter").fill_(step)
        self.export(module, storage, optimizer)
        self.given_step = self._announced_step = int(step)
        if self.fills._version != self.known_fills:
            self.take_state(module, storage, optimizer)

    def mark(self, module: Module, bit: int, is_set: bool) -> None:
        word = find(module, "_rounding")
        if is_set:
            word.bitwise_or_(bit)
        else:
            word.bitwise_and_(~bit)

    def is_needed(self, optimizer: Optimizer) -> bool:
        """Whether resuming needs the word, apart from accumulation."""
        return self.first_counter is not None or optimizer.counts or optimizer.averages

    def export(self, module: Module, storage: Storage, optimizer: Optimizer) -> Tensor:
        """The word itself, so that it stays current, and so that a loader can fill it in place."""
        word = find(module, "_rounding")
        if optimizer.counts:
            offset = find(module, "iter") - _last_step(module, storage)
            word.bitwise_and_((1 << _STEP_SHIFT) - 1).add_(offset * (1 << _STEP_SHIFT))
        return word.detach()

    def resume(self, module: Module, storage: Storage, optimizer: Optimizer) -> None:
        """Take the step from a word and rows' state that have been loaded."""
        self.known_fills = self.fills._version
        if optimizer.counts:
            offset = torch.div(find(module, "_rounding"), 1 << _STEP_SHIFT, rounding_mode="floor")
            find(module, "iter").copy_(offset + _last_step(module, storage))

    def _versions(self, module: Module, storage: Storage) -> list[int]:
        return [version(find(module, name)) for state in storage.states.values() for name in state.names]

    def watched(self, view: Tensor) -> Tensor:
        """The same elements, to which a write is that of a checkpoint. Updates and other views do not count as one."""
        if self.is_sharded or type(view) is not Tensor or view.is_meta or view.is_inference():
            return view
        # A tensor keeps its version counter when it gets other memory.
        twin = self.fills.detach()
        twin.data = view
        return twin

    def take_state(self, module: Module, storage: Storage, optimizer: Optimizer) -> None:
        """A checkpoint's state has come, so the module's earlier training says nothing about its step."""
        step = find(module, "iter")
        if step.is_meta or _host_memory.is_capturing(step.device):
            return
        if int(step) != self._announced_step:
            self._find_step(module, storage, optimizer)
        self._announced_step = None
        _find_max_counter(module, storage, optimizer)
        self.known_fills = self.fills._version

    def _find_step(self, module: Module, storage: Storage, optimizer: Optimizer) -> None:
        step = find(module, "iter")
        step.zero_()
        self.given_step = None
        self._state_versions = None
        self.mark(module, AVERAGED, False)
        self.check_step(module, storage, optimizer)
        has_schedule = optimizer.averages or "counter" in optimizer.settings
        if has_schedule and int(step) == 0 and _has_sums(module, storage, "momentum1"):
            raise missing_step_error()

    def check_step(self, module: Module, storage: Storage, optimizer: Optimizer) -> None:
        """Find the step, or raise, if the optimizer's state has been written and the step has not.

        That is what TorchRec's checkpoints do. It waits for a GPU only after such a write.
        """
        versions = self._versions(module, storage)
        if versions == self._state_versions:
            return
        step = find(module, "iter")
        if step.is_meta or _host_memory.is_capturing(step.device):
            return
        if (known := int(step)) != 0:
            self.given_step = known
        elif "prev_iter" in storage.states:
            step.fill_(_last_step(module, storage))
        elif optimizer.corrects_by_step and _has_sums(module, storage, "momentum2"):
            raise missing_step_error()
        self._state_versions = versions


def check_learning_rate(lr: float) -> float:
    if not math.isfinite(lr):
        raise ValueError(f"the learning rate must be finite, but is {lr}")
    return lr
