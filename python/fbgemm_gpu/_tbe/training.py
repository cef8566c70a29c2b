"""The optimizer's part in the split module's forward and backward passes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..split_embedding_configs import EmbOptimType
from .optimizer import Optimizer
from .plan import Plan
from .storage import Placement, SplitStorage

_ops = torch.ops.fbgemm_rs
_forward, _forward_counting = _ops.tbe_forward.default, _ops.tbe_forward_counting.default
_advance_step, _backward, _update = _ops.tbe_advance_step.default, _ops.tbe_backward.default, _ops.tbe_update.default


class Training(SplitStorage):
    """The step number and the learning rate live on the device, so a captured graph replays with current values."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        placement: Placement,
        kind: EmbOptimType,
        optimizer: Optimizer,
        accumulation: int,
    ) -> None:
        if not isinstance(accumulation, int) or accumulation < 1 or (accumulation > 1 and kind == EmbOptimType.NONE):
            raise ValueError(
                f"`gradient_accumulation_steps` must be 1, or more with a fused optimizer, but is {accumulation}"
            )
        super().__init__(plan, device, placement, kind, optimizer)
        self.optimizer, self._fused = kind, kind != EmbOptimType.NONE
        self.gradient_accumulation_steps = accumulation
        #: What each backward pass since the last update has left: its saved lookups, their number, and its gradient.
        self._pending: list[tuple[Tensor, int, Tensor]] = []
        self._step_is_open = False

    def _advance(self) -> None:
        """Count a forward call or, when accumulating, the first one of an update."""
        if self.gradient_accumulation_steps > 1:
            if self._step_is_open or not torch.is_grad_enabled():
                return
            self._step_is_open = True
        if self._optimizer.has_periodic_work:
            self._do_periodic_work()
        else:
            _advance_step(self._handle, self._tensor("iter"))

    def _do_periodic_work(self) -> None:
        _ops.tbe_advance(*self._state(), self.iter, self.training)

    def _decayed(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None, batch_sizes: list[int]
    ) -> Tensor | None:
        """The weights times the decay that their rows have missed, if the optimizer keeps track of that."""
        if not (self._optimizer.decays_globally and self.training):
            return None
        state = (self._tensor(self._state_names["prev_iter"]), self.learning_rate_tensor, self.iter)
        batch = (indices, offsets, weights, batch_sizes)
        return _ops.tbe_decayed_weights(self._handle, self._optimizer.description, *batch, *state)  # type: ignore[no-any-return]

    def _look_up(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, batch_sizes: list[int], save: bool
    ) -> tuple[Tensor, Tensor]:
        optimizer, tensor = self._optimizer, self._tensor
        batch = (indices, offsets, per_sample_weights, batch_sizes)
        decayed = self._decayed(*batch) if optimizer.decays_globally else None
        step = tensor("iter") if save and optimizer.uses_step else None
        arguments = (self._handle, tensor(self._weights_name), *batch, decayed, step, save)
        if not is_compiling():
            return _forward_counting(*arguments, tensor("bounds_check_warning"))  # type: ignore[no-any-return]
        if save and self.gradient_accumulation_steps > 1:
            raise NotImplementedError("`gradient_accumulation_steps` above 1 cannot be compiled into one graph")
        return _forward(*arguments)  # type: ignore[no-any-return]

    def _max_gradient(self) -> float | None:
        return self._optimizer.max_gradient

    def _weights_gradient(
        self,
        indices: Tensor,
        offsets: Tensor,
        feature_requires_grad: Tensor | None,
        batch_sizes: list[int],
        gradient: Tensor,
    ) -> Tensor:
        plain = super()._weights_gradient(indices, offsets, feature_requires_grad, batch_sizes, gradient)
        decayed = self._decayed(indices, offsets, plain, batch_sizes)
        return plain if decayed is None else decayed

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor) -> Tensor | None:
        if not self._fused:
            rows, values = _ops.tbe_sparse_gradient(
                self._handle, saved, lookups, gradient, self._optimizer.max_gradient
            )
            return torch.sparse_coo_tensor(
                rows[None], values, self._storage().shape, check_invariants=False, is_coalesced=True
            )
        if is_compiling():
            # The placeholder's gradient is what keeps the update in a traced graph.
            return _backward(*self._state(), [saved], [lookups], [gradient])  # type: ignore[no-any-return]
        if self.gradient_accumulation_steps == 1:
            return _update(*self._state(), saved, lookups, gradient)  # type: ignore[no-any-return]
        # The caller may refill the gradient's buffer before the update.
        self._pending.append((saved, lookups, gradient.detach().clone()))
        if len(self._pending) >= self.gradient_accumulation_steps:
            self.apply_accumulated_gradients()
        return None

    def _update_accumulated(self, *batches: list[Any]) -> None:
        _backward(*self._state(), *batches)

    def apply_accumulated_gradients(self) -> None:
        """Update now from the backward passes so far, as at the end of an epoch. FBGEMM has no such method."""
        if self._pending:
            self._update_accumulated(*map(list, zip(*self._pending, strict=True)))
            self._pending, self._step_is_open = [], False

    def set_learning_rate(self, lr: float) -> None:
        if not math.isfinite(lr):
            raise ValueError(f"the learning rate must be finite, but is {lr}")
        self.learning_rate_tensor.fill_(lr)
        self._learning_rate = float(lr)

    def get_learning_rate(self) -> float:
        """The value that `set_learning_rate` last got, in single precision. It does not wait for the device."""
        return float(torch.tensor(self._learning_rate, dtype=torch.float32, device="cpu"))

    def set_optimizer_step(self, step: int) -> None:
        self.iter.fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Change `lr`, `eps`, `beta1`, `beta2`, `weight_decay` or global decay's `lower_bound`."""
        changes = dict(params_dict)
        rate, settings = changes.pop("lr", None), self._optimizer.settings
        nested = {}
        if "lower_bound" in changes and self._optimizer.decays_globally:
            nested["global_decay"] = {**settings["global_decay"], "lower_bound": changes.pop("lower_bound")}
        if unknown := sorted(changes.keys() - {"eps", "beta1", "beta2", "weight_decay"}):
            raise NotImplementedError(f"this optimizer has no hyper-parameter {unknown[0]!r} that can be changed")
        self._optimizer.change(**changes, **nested)
        if rate is not None:
            self.set_learning_rate(rate)
