"""Tables whose gradient goes to an ordinary PyTorch optimizer."""

import torch
from torch import Tensor

from .._unsupported import require_defaults
from ..split_embedding_configs import SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode
from .base import Tables, zeros
from .plan import Plan


class DenseTableBatchedEmbeddingBagsCodegen(Tables):
    """Many embedding tables in one flat parameter, `weights`, which gets a dense gradient.

    `embedding_specs` has the rows and the width of each table. A bad index or offset is an error.
    """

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
        plan = Plan(
            embedding_specs, feature_table_map, weights_precision, output_dtype, pooling_mode, BoundsCheckMode.FATAL
        )
        super().__init__(plan, torch.device("cpu") if use_cpu else torch.device("cuda", torch.cuda.current_device()))
        self.embedding_specs = embedding_specs
        self.weights_precision, self.output_dtype = weights_precision, output_dtype.as_int()
        self.pooling_mode, self.use_cpu, self.use_mtia = pooling_mode, use_cpu, use_mtia

        self.weights = torch.nn.Parameter(zeros(plan.element_starts[-1], plan.table_dtype, self.current_device))
        self.weights.detach().normal_()
        self._describe_features()
        self._describe("weights_offsets", [plan.element_starts[t] for t in plan.features])

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """As `SplitTableBatchedEmbeddingBagsCodegen.forward`."""
        return self._run(
            self.weights, indices, offsets, per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        )

    def _storage(self) -> Tensor:
        return self.weights

    def _backward(self, saved: Tensor, lookups: int, gradient: Tensor) -> Tensor:
        return torch.ops.fbgemm_rs.tbe_dense_gradient(self._handle, saved, lookups, gradient)  # type: ignore[no-any-return]
