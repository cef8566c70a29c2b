"""Tables whose gradient goes to an ordinary PyTorch optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _host_memory, _native, faults
from .._pickles import Versioned
from .._unsupported import require_defaults
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from . import buffers, helpers, scripting
from .lookup import look_up
from .plan import Plan

_PRECISIONS = {kind.as_dtype(): kind for kind in (SparseType.FP32, SparseType.FP16, SparseType.BF16)}


@scripting.scriptable
class DenseTableBatchedEmbeddingBagsCodegen(Versioned):
    """Many embedding tables in one flat parameter, `weights`, which gets a dense gradient.

    `embedding_specs` has the rows and the embedding dim of each table. A bad index or offset is an error. Indices
    after the last offset are padding.
    """

    feature_table_map: list[int]
    _anchor: Tensor

    _DERIVED = ("_step", "_handle", "_anchor")
    _updates = None

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        require_defaults(use_mtia=(use_mtia, False))
        super().__init__()
        self._plan = plan = Plan(
            embedding_specs, feature_table_map, weights_precision, output_dtype, pooling_mode, BoundsCheckMode.FATAL
        )
        plan.check_takes_gradient()
        buffers.describe_tables(self, plan)
        self.embedding_specs = embedding_specs
        self.weights_precision = weights_precision
        self.output_dtype = output_dtype.as_int()
        self.pooling_mode = pooling_mode
        self.use_cpu = use_cpu
        self.use_mtia = use_mtia

        device = buffers.default_device("cpu" if use_cpu else "cuda")
        weights = _host_memory.device_zeros(plan.element_starts[-1:], plan.table_dtype, device)
        self.weights = torch.nn.Parameter(weights.normal_())
        self._restore()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """As `SplitTableBatchedEmbeddingBagsCodegen.forward`."""
        sizes = batch_size_per_feature_per_rank
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            tensors: dict[str, Tensor | None] = {
                "indices": indices,
                "offsets": offsets,
                "per_sample_weights": per_sample_weights,
                "feature_requires_grad": feature_requires_grad,
            }
            return scripting.forward(self._anchor, tensors, sizes)
        return look_up(self, self.weights, indices, offsets, per_sample_weights, feature_requires_grad, sizes)

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. Writing to it changes the table."""
        flat = self.weights.detach()
        plan = self._plan
        tables = zip(plan.element_starts, plan.shapes, strict=False)
        return [flat[start : start + rows * dim].view(rows, dim) for start, (rows, dim) in tables]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def log(self, msg: str) -> None:
        """Log a message under the module's `uuid`."""
        helpers.log(self, msg)

    def _rows(self) -> tuple[int | None, list[Tensor]]:
        return None, [self.weights]

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor, hold: _native.Hold | None) -> Tensor:
        return torch.ops.fbgemm_rs.tbe_dense_gradient(self._handle, saved, lookups, gradient)  # type: ignore[no-any-return]

    def _descriptions(self) -> list[buffers.Buffer]:
        plan = self._plan
        offsets = buffers.description("weights_offsets", [plan.element_starts[t] for t in plan.features])
        return [*buffers.describe_features(plan), offsets]

    def _restore(self) -> None:
        """Follow the device and the type of `weights`."""
        precision = _PRECISIONS.get(self.weights.dtype, self.weights_precision)
        if precision != self.weights_precision:
            self._plan = self._plan.with_table_dtype(precision)
            self.weights_precision = precision
        self._step = _native.Step(self._plan.description_with_padding(), '{"algorithm": "sgd"}', [], False)
        self._handle = self._step.handle
        self.current_device = self.weights.device
        buffers.materialize(self, self._descriptions(), self.current_device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._restore()
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        faults._report(self.current_device)
        super()._save_to_state_dict(*arguments)

    @buffers.after_load_hooks
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        if refusals := buffers.check_tables(self._descriptions(), state, prefix):
            errors.extend(refusals)
            return
        super()._load_from_state_dict(state, prefix, *rest)
        if metadata.get("assign_to_params_buffers"):
            self._restore()
