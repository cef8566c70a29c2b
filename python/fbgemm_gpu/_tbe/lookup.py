"""The lookup of every training module, which autograd can go back through."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native, _operators
from . import fakes, watch  # noqa: F401
from .plan import Plan
from .updates import Updates

_lookup = torch.ops.fbgemm_rs.tbe_lookup.default
_forward = torch.ops.fbgemm_rs.tbe_forward.default
#: The same without their Python layer, which only tracing needs.
eager_lookup = _lookup._op
_eager_forward = _forward._op
_weights_gradient = torch.ops.fbgemm_rs.tbe_sample_weights_gradient.default

# Only this file's function differentiates these, so they need not pass through autograd's fallback, which takes time.
for _name in ("tbe_lookup", "tbe_forward", "tbe_update"):
    _operators.LIBRARIES["fbgemm_rs"].impl(_name, torch.library.fallthrough_kernel, "Autograd")


class Tables(Protocol):
    """What a lookup needs of its module."""

    _plan: Plan
    #: That of the native step.
    _handle: int

    @property
    def _updates(self) -> Updates | None:
        """None if the tables get a gradient, and no update."""

    def _rows(self) -> tuple[int | None, list[Tensor]]:
        """The handle of a cache or a store, if the rows come from one, and the tensors that a lookup reads."""

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor, hold: _native.Hold | None) -> Tensor | None:
        """Use the output's gradient, and return the placeholder's."""


#: A module, a batch's indices, offsets, batch sizes and `feature_requires_grad`, and the out-of-bounds counter.
_Call = tuple[Tables, Tensor, Tensor, list[int] | None, Tensor | None, Tensor | None]


class _Lookup(torch.autograd.Function):
    """`placeholder` is the tensor that requires a gradient on the tables' behalf.

    A small step is bound by the host, and each argument here costs time twice, so the others come as one.
    """

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, weights: Tensor | None, call: _Call) -> Tensor:
        module, indices, offsets, sizes, features, warning = call
        source, tensors = module._rows()
        # It keeps the batch's rows pinned until their update, or until the graph is dropped.
        hold = None if source is None else _native.Hold()
        trains = placeholder.requires_grad
        handle = module._handle
        if trains or hold is not None:
            forward = _forward if is_compiling() else _eager_forward
            held = hold and hold.handle
            output, saved = forward(handle, source, tensors, indices, offsets, weights, sizes, warning, held)
        else:
            output = _lookup(handle, source, tensors, indices, offsets, weights, sizes, warning)
            saved = None
        # Saving the placeholder would check this too, but hooks on saved tensors would then copy whole tables.
        version = None if module._updates is not None or is_compiling() else (placeholder, watch.version(placeholder))
        ctx.call = (module, hold, sizes, indices.numel(), trains, version)
        # The batch is kept only if it is needed, so that its buffers can be refilled before the backward call.
        if weights is not None and weights.requires_grad:
            ctx.save_for_backward(saved, indices, offsets, features)
        else:
            ctx.save_for_backward(saved)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module, hold, sizes, lookups, trains, version = ctx.call
        saved, *batch = ctx.saved_tensors
        if version is not None:
            tables, at_lookup = version
            if watch.version(tables) != at_lookup:
                raise RuntimeError(
                    "the tables have been modified by an inplace operation between a lookup and its backward pass: "
                    f"they are at version {tables._version}, and were at version {at_lookup}"
                )
        scale = None
        if module._updates is not None and module._updates.scaling is not None:
            gradient, scale = module._updates.scaling.unscale(gradient)
        # This comes first, because it needs the rows as they were.
        grad_weights = None
        if batch:
            indices, offsets, features = batch
            source, tensors = module._rows()
            grad_weights = _weights_gradient(
                module._handle, source, hold and hold.handle, tensors, indices, offsets, sizes, gradient, features
            )
            grad_weights = grad_weights if scale is None else grad_weights * scale
        grad_placeholder = module._backward(saved, lookups, gradient, hold) if trains else None
        return grad_placeholder, grad_weights, None


#: What `_Lookup.apply` ends in. Its Python layer serves only tracing and functorch.
_apply = super(torch.autograd.Function, _Lookup).apply
# The engine calls this, which would look for the method at every step.
_Lookup._backward_cls.apply = _Lookup.backward  # type: ignore[attr-defined]


def look_up(
    module: Tables,
    placeholder: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    batch_size_per_feature_per_rank: list[list[int]] | None,
    warning: Tensor | None = None,
) -> Tensor:
    """`warning` counts the indices and offsets that are repaired."""
    by_rank = batch_size_per_feature_per_rank
    sizes = None if by_rank is None else module._plan.flat_batch_sizes(by_rank)
    if weights is not None:
        # As in FBGEMM, weights belong to pooling.
        weights = weights.float() if module._plan.pooled else None
    output: Tensor
    if torch.is_grad_enabled() and (placeholder.requires_grad or (weights is not None and weights.requires_grad)):
        apply = _Lookup.apply if is_compiling() else _apply
        output = apply(placeholder, weights, (module, indices, offsets, sizes, feature_requires_grad, warning))
    else:
        source, tensors = module._rows()
        lookup = _lookup if is_compiling() else eager_lookup
        output = lookup(module._handle, source, tensors, indices, offsets, weights, sizes, warning)
    return output
