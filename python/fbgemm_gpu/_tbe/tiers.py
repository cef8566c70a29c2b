"""The split module's forward and backward passes when some tables are in host memory."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._row_cache import CacheOptions, CacheStatistics, RowCache
from ..split_table_batched_embeddings_ops_common import EmbeddingLocation
from .training import Training

_ops = torch.ops.fbgemm_rs


class _HeldLookup(torch.autograd.Function):
    """A lookup whose rows stay on the GPU until its backward pass, or until its graph is dropped."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        module, indices, offsets, sizes, feature_requires_grad = call
        lease, of_weights = _native.Lease(), weights is not None and weights.requires_grad
        output, saved = module._look_up_held(lease.handle, indices, offsets, weights, sizes, anchor.requires_grad)
        ctx.call = (module, lease, sizes, indices.numel(), anchor.requires_grad)
        ctx.save_for_backward(saved, *((indices, offsets, feature_requires_grad) if of_weights else ()))
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (module, lease, sizes, lookups, of_tables), (saved, *batch) = ctx.call, ctx.saved_tensors
        of_weights = module._held_weights_gradient(lease.handle, *batch, sizes, gradient) if batch else None
        if of_tables and module.gradient_accumulation_steps == 1:
            module._update_held(lease.handle, [saved], [lookups], [gradient])
        elif of_tables:
            module._backward(saved, lookups, gradient)
        return None, of_weights, None


def _flush(module: "Tiers", *rest: object) -> None:
    module.flush()


def _forget(module: "Tiers", *rest: object) -> None:
    module.reset_cache_states()


class Tiers(Training, CacheStatistics):
    """Rows of MANAGED and MANAGED_CACHING tables reach the kernels through a `RowCache`."""

    _cache: RowCache | None

    def _add_cache(self, options: CacheOptions) -> None:
        plan, self._cache = self._plan, None
        if set(self._locations) <= {EmbeddingLocation.DEVICE, EmbeddingLocation.HOST}:
            return
        if not self._fused or "moving_average" in self._optimizer.settings:
            raise NotImplementedError(f"`optimizer` {self.optimizer.name} needs HOST or DEVICE tables")
        size = plan.table_dtype.itemsize
        homes = zip(self._locations, self.weights_physical_offsets, plan.shapes, strict=True)
        tables = [(location, start * size, rows, dim * size) for location, start, (rows, dim) in homes]
        self._cache = RowCache(self, tables, plan.table_dtype, self.current_device, options)
        self.register_state_dict_pre_hook(_flush)
        self.register_load_state_dict_pre_hook(_flush)
        self.register_load_state_dict_post_hook(_forget)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return super().__getstate__()

    def _held(self) -> tuple[int, list[Tensor]]:
        assert self._cache is not None
        return self._cache.arguments(self)

    def _settings(self) -> tuple[object, ...]:
        plan, optimizer, _, *state = self._state()
        return plan, optimizer, *state

    @torch.compiler.disable
    def _run_held(
        self,
        anchor: Tensor,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        sizes: list[list[int]] | None,
    ) -> Tensor:
        if self.current_device.type == "meta":
            return self._run(anchor, indices, offsets, weights, feature_requires_grad, sizes)
        flat_sizes = [] if sizes is None else self._plan.flat_batch_sizes(sizes)
        weights = weights.float() if weights is not None and self._plan.pooled else None
        if torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad)):
            return _HeldLookup.apply(anchor, weights, (self, indices, offsets, flat_sizes, feature_requires_grad))  # type: ignore[no-any-return]
        return self._look_up_held(None, indices, offsets, weights, flat_sizes, False)[0]

    def _look_up_held(
        self, lease: int | None, indices: Tensor, offsets: Tensor, weights: Tensor | None, sizes: list[int], save: bool
    ) -> tuple[Tensor, Tensor]:
        batch, step = (indices, offsets, weights, sizes), self.iter if self._optimizer.uses_step else None
        arguments = (*batch, self._decayed(*batch), step, save, self.bounds_check_warning)
        return _ops.cache_forward(*self._held(), lease, self._handle, *arguments)  # type: ignore[no-any-return]

    def _held_weights_gradient(
        self, lease: int, indices: Tensor, offsets: Tensor, features: Tensor | None, sizes: list[int], gradient: Tensor
    ) -> Tensor:
        arguments = (indices, offsets, sizes, gradient, features, self._optimizer.max_gradient)
        plain: Tensor = _ops.cache_sample_weights_gradient(*self._held(), lease, self._handle, *arguments)
        decayed = self._decayed(indices, offsets, plain, sizes)
        return plain if decayed is None else decayed

    def _update_held(self, lease: int | None, *batches: list[Any]) -> None:
        _ops.cache_update(*self._held(), lease, *self._settings(), *batches)

    def _update_accumulated(self, *batches: list[Any]) -> None:
        if self._cache is None:
            super()._update_accumulated(*batches)
        else:
            self._update_held(None, *batches)

    def _do_periodic_work(self) -> None:
        if self._cache is None:
            super()._do_periodic_work()
        else:
            torch.compiler.disable(_ops.cache_advance)(*self._settings(), self.iter)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Bring a batch's rows to the GPU on the current stream, and keep them there until its backward pass.

        Batches must be looked up in the order of their prefetch. The module orders the streams itself, so it does not
        need `forward_stream`. With only HOST or DEVICE tables there is nothing to do.
        """
        if self._cache is not None:
            sizes = batch_size_per_feature_per_rank
            flat_sizes = [] if sizes is None else self._plan.flat_batch_sizes(sizes)
            _ops.cache_prefetch(*self._held(), self._handle, indices, offsets, flat_sizes)

    def flush(self) -> None:
        """Write the cache back. Call this before reading `split_embedding_weights`; `state_dict` does."""
        if self._cache is not None:
            self._cache.flush(self)

    def reset_cache_states(self) -> None:
        """Empty the cache without writing it back. Call this after writing to the tables; `load_state_dict` does."""
        if self._cache is not None:
            self._cache.clear(self)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self.reset_cache_states()
        super().init_embedding_weights_uniform(min_val, max_val)
