"""Keeps a store's step right when views write the optimizer's state, as TorchRec's checkpoints do."""

import contextlib
from collections.abc import Iterator

from ... import _native
from ..._tbe.optimizer import Optimizer, missing_step_error

#: What a checkpoint has for a step that has yet to be given. It is the largest that a store takes.
_MISSING = 1 << 62


class StepNumber:
    def __init__(self, native: _native.StoredBags, optimizer: Optimizer) -> None:
        self._native = native
        self._optimizer = optimizer
        #: The largest value that has been written to each slot, apart from updates.
        self.written: dict[str, float] = {}
        #: Whether some of those writes were of a checkpoint without a step.
        self.has_loaded_state = False
        self._is_given = False
        #: A step that was given ahead of its checkpoint.
        self._announced: int | None = None
        self.restart()

    def restart(self) -> None:
        """The store's step is that of its state, unless it is missing."""
        self.written.clear()
        self.has_loaded_state = False
        self._announced = None
        self._is_missing = self._native.step() == _MISSING

    def set(self, step: int) -> None:
        is_ahead = not self.has_loaded_state
        self._native.set_step(step)
        self.restart()
        self._is_given = True
        self._announced = step if is_ahead else None

    def check(self) -> None:
        """Before training: find the step of what has been written, or raise."""
        if not (self.written or self.has_loaded_state or self._is_missing):
            return
        if (step := self._of_state()) == _MISSING:
            raise missing_step_error()
        self._native.set_step(step)
        self.restart()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """For a checkpoint between a load and training, the store has the step of what was loaded."""
        if not (self.written or self.has_loaded_state):
            yield
            return
        before = self._native.step()
        self._native.set_step(self._of_state())
        try:
            yield
        finally:
            self._native.set_step(before)

    def _of_state(self) -> int:
        step = self._native.step()
        written = self.written
        is_replaced = self.has_loaded_state and self._optimizer.uses_step and step != self._announced
        if not is_replaced and (step != 0 or self._is_given):
            return step
        if written.get("momentum2") and self._optimizer.corrects_by_step:
            return _MISSING
        has_schedule = self.has_loaded_state and "counter" in self._optimizer.settings
        if has_schedule and written.get("momentum1") and not written.get("prev_iter"):
            return _MISSING
        return int(written.get("prev_iter", 0))
