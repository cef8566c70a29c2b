"""The gradients that wait for their update: while they are accumulated, or until a loss scaler has checked them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _host_memory, _native

#: No graph is traced through this one, so it can skip the operator's Python layer.
_update_one = torch.ops.fbgemm_rs.tbe_update.default._op
update_accumulated = torch.ops.fbgemm_rs.tbe_update_accumulated.default


@dataclass(frozen=True)
class Gradient:
    """What a backward pass leaves: its forward call's sorted lookups, their number, and the output's gradient."""

    saved: Tensor
    lookups: int
    values: Tensor
    hold: _native.Hold | None = None
    #: The stream that has made the tensors.
    stream: torch.cuda.Stream | None = None

    def on_current_stream(self) -> "Gradient":
        if self.stream is not None and self.stream != (current := torch.cuda.current_stream(self.stream.device)):
            current.wait_stream(self.stream)
            self.saved.record_stream(current)
            self.values.record_stream(current)
        return self

    def to(self, device: torch.device) -> "Gradient":
        self.on_current_stream()
        return Gradient(self.saved.to(device), self.lookups, self.values.to(device), None, _current_stream(device))


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class Scaling(Protocol):
    def unscale(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of the gradient as it is without the loss's scale, and that scale."""


class Trainer(Protocol):
    """What updates need of their module."""

    gradient_accumulation_steps: int

    def _update(self, operator: Callable[..., Any], *batches: object) -> Any:
        """Make one step with an operator, which takes the module's own arguments and then these."""

    def _mark_accumulating(self, is_accumulating: bool) -> None:
        """Learn that gradients have begun or ceased to be pending."""


def check_steps(steps: int, is_fused: bool = True) -> int:
    if not isinstance(steps, int) or steps < 1 or (steps > 1 and not is_fused):
        raise ValueError(f"`gradient_accumulation_steps` must be 1, or more with a fused optimizer, but is {steps}")
    return steps


class Updates:
    """Any thread may add a gradient. One whose update fails is forgotten, and the others stay."""

    def __init__(self, pending: Sequence[Gradient] = ()) -> None:
        #: Those of the next update.
        self.pending = list(pending)
        self.scaling: Scaling | None = None
        self.lock = threading.RLock()
        self._unchecked: list[Gradient] = []
        self._on_change: list[Callable[[], object]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Like torch's own gradients, those that a scaler has yet to check are left out."""
        with self.lock:
            return {"pending": [(g.saved, g.lookups, g.values) for g in map(Gradient.on_current_stream, self.pending)]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Updates.__init__(self, [Gradient(*gradient) for gradient in state["pending"]])

    def are_immediate(self, module: Trainer) -> bool:
        """Whether a backward pass makes its own update. If not, it cannot be compiled or captured."""
        return module.gradient_accumulation_steps == 1 and self.scaling is None and not self.pending

    def add(self, module: Trainer, saved: Tensor, lookups: int, values: Tensor, hold: _native.Hold | None) -> None:
        """Take the result of a backward pass."""
        if self.are_immediate(module):
            module._update(_update_one, hold and hold.handle, saved, lookups, values)
            return
        if _host_memory.is_capturing(values.device):
            raise RuntimeError(
                "a module whose updates wait, for `gradient_accumulation_steps` or for a loss scaler, "
                "cannot be captured in a CUDA graph: its replays would keep no gradient"
            )
        with self.lock:
            if self.scaling is not None:
                self._unchecked.append(Gradient(saved, lookups, values, hold, _current_stream(values.device)))
                return
            # The caller may refill the gradient's buffer before the update.
            values = values.detach().clone()
            self._accumulate(module, Gradient(saved, lookups, values, hold, _current_stream(values.device)))

    def finish_scaled(self, module: Trainer, are_finite: bool) -> None:
        """Take the gradients since the scaler's last step, or drop them."""
        with self.lock:
            gradients = self._unchecked
            self._unchecked = []
            if are_finite:
                for gradient in gradients:
                    self._accumulate(module, gradient)

    def _accumulate(self, module: Trainer, gradient: Gradient) -> None:
        gradients = [*self.pending, gradient]
        if len(gradients) >= module.gradient_accumulation_steps:
            _update(module, gradients)
            gradients = []
        self.replace(module, gradients)

    def apply(self, module: Trainer) -> None:
        with self.lock:
            if self.pending:
                _update(module, self.pending)
            self.replace(module, [])

    def replace(self, module: Trainer, pending: list[Gradient]) -> None:
        with self.lock:
            if bool(pending) != bool(self.pending):
                module._mark_accumulating(bool(pending))
            self.pending = pending
            while self._on_change:
                self._on_change.pop()()

    def on_change(self, call: Callable[[], object]) -> None:
        """Call this once, when the pending gradients next change."""
        self._on_change.append(call)

    def move(self, device: torch.device) -> None:
        with self.lock:
            self.pending = [gradient.to(device) for gradient in self.pending if not gradient.saved.is_meta]
            self._unchecked = [gradient.to(device) for gradient in self._unchecked]


def _update(module: Trainer, gradients: list[Gradient]) -> None:
    gradients = [gradient.on_current_stream() for gradient in gradients]
    if len({gradient.values.dtype for gradient in gradients}) > 1:
        gradients = [replace(gradient, values=gradient.values.float()) for gradient in gradients]
    holds = [gradient.hold.handle for gradient in gradients if gradient.hold is not None]
    module._update(
        update_accumulated,
        holds if len(holds) == len(gradients) else [],
        [gradient.saved for gradient in gradients],
        [gradient.lookups for gradient in gradients],
        [gradient.values for gradient in gradients],
    )
