"""What the split and the dense module have in common: a plan, and a lookup that autograd can go back through."""

import uuid
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from .._pickles import Versioned
from . import fakes  # noqa: F401
from .plan import Plan

_ops = torch.ops.fbgemm_rs
_forward = _ops.tbe_forward.default


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Flat storage. On the host it asks for huge pages, since scattered rows otherwise miss the TLB each time."""
    storage = torch.empty(count, dtype=dtype, device=device)
    if device.type == "cpu":
        _native.check_room(storage.nbytes)
        _native.prefer_huge_pages(storage.data_ptr(), storage.nbytes)
    return storage.zero_()


#: A module, and a batch's indices, offsets, batch sizes and `feature_requires_grad`.
_Call = tuple["Tables", Tensor, Tensor, list[int], Tensor | None]


class _Lookup(torch.autograd.Function):
    """`anchor` is the tensor that requires a gradient on the tables' behalf.

    A small step is bound by the host, and each argument here costs time twice, so the others come as one.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, per_sample_weights: Tensor | None, call: _Call) -> Tensor:
        module, indices, offsets, batch_sizes, feature_requires_grad = call
        of_tables = anchor.requires_grad
        output, saved = module._look_up(indices, offsets, per_sample_weights, batch_sizes, of_tables)
        ctx.call = (module, batch_sizes, indices.numel(), of_tables)
        # The batch is kept only if it is needed, so that its buffers can be refilled before the backward call.
        if per_sample_weights is not None and per_sample_weights.requires_grad:
            ctx.save_for_backward(saved, indices, offsets, feature_requires_grad)
        else:
            ctx.save_for_backward(saved)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module, batch_sizes, lookups, of_tables = ctx.call
        saved = ctx.saved_tensors
        # This comes first, because it needs the rows as they were.
        of_weights = module._weights_gradient(*saved[1:], batch_sizes, gradient) if len(saved) > 1 else None
        return module._backward(saved[0], lookups, gradient) if of_tables else None, of_weights, None


#: What `_Lookup.apply` ends in. Its Python layer serves only tracing and functorch.
_apply = super(torch.autograd.Function, _Lookup).apply


class Tables(Versioned):
    """Subclasses own the storage, and say what a gradient does."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__()
        self._plan, self._handle = plan, plan.handle
        self.uuid = str(uuid.uuid4())
        self.current_device = device
        self.feature_table_map = plan.features
        self.total_D, self.max_D = sum(plan.feature_dims), max(dim for _, dim in plan.shapes)
        self.total_hash_size = plan.row_starts[-1]
        self.total_hash_size_bits = self.total_hash_size.bit_length()
        self.weights_physical_offsets = plan.element_starts[:-1]

    def _describe(self, name: str, values: list[int], dtype: torch.dtype = torch.int64) -> None:
        """Add a buffer that FBGEMM's checkpoints have. Our kernels take the same facts from the plan."""
        self.register_buffer(name, torch.tensor(values, dtype=dtype, device=self.current_device))

    def _describe_features(self, **more: list[int]) -> None:
        plan = self._plan
        self._describe("D_offsets", [0, *accumulate(plan.feature_dims)], torch.int32)
        self._describe("hash_size_cumsum", [plan.row_starts[t] for t in [*plan.features, -1]])
        for name, values in more.items():
            self._describe(name, values)
        self.register_buffer("feature_dims", torch.tensor(plan.feature_dims, device="cpu"))

    def _storage(self) -> Tensor:
        """The buffer of all tables. It is looked up at each use, since callers may replace it."""
        raise NotImplementedError

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor) -> Tensor | None:
        """Use the output's gradient, and return the anchor's."""
        raise NotImplementedError

    def _max_gradient(self) -> float | None:
        """The limit that the output's gradient is clamped to."""
        return None

    def _look_up(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, batch_sizes: list[int], save: bool
    ) -> tuple[Tensor, Tensor]:
        arguments = (indices, offsets, per_sample_weights, batch_sizes, None, None, save)
        return _forward(self._handle, self._storage(), *arguments)  # type: ignore[no-any-return]

    def _weights_gradient(
        self,
        indices: Tensor,
        offsets: Tensor,
        feature_requires_grad: Tensor | None,
        batch_sizes: list[int],
        gradient: Tensor,
    ) -> Tensor:
        arguments = (indices, offsets, batch_sizes, gradient, feature_requires_grad, self._max_gradient())
        return _ops.tbe_sample_weights_gradient(self._handle, self._storage(), *arguments)  # type: ignore[no-any-return]

    def _run(
        self,
        anchor: Tensor,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        batch_size_per_feature_per_rank: list[list[int]] | None,
    ) -> Tensor:
        sizes = batch_size_per_feature_per_rank
        batch_sizes = [] if sizes is None else self._plan.flat_batch_sizes(sizes)
        if per_sample_weights is not None:
            # As in FBGEMM, weights belong to pooling.
            per_sample_weights = per_sample_weights.float() if self._plan.pooled else None
        wanted = anchor.requires_grad or (per_sample_weights is not None and per_sample_weights.requires_grad)
        if not (wanted and torch.is_grad_enabled()):
            return self._look_up(indices, offsets, per_sample_weights, batch_sizes, False)[0]
        apply = _Lookup.apply if is_compiling() else _apply
        return apply(anchor, per_sample_weights, (self, indices, offsets, batch_sizes, feature_requires_grad))  # type: ignore[no-any-return]

    def _split(self, storage: Tensor, rowwise: bool) -> list[Tensor]:
        flat, starts = storage.detach().view(-1), self._plan.row_starts if rowwise else self._plan.element_starts
        return [
            flat[starts[t] : starts[t + 1]].view((rows,) if rowwise else (rows, dim))
            for t, (rows, dim) in enumerate(self._plan.shapes)
        ]

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. Writing to it changes the table."""
        return self._split(self._storage(), rowwise=False)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)
