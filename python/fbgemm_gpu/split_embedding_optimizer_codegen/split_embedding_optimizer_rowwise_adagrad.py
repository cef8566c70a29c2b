"""Row-wise Adagrad as a step of its own, on the kernels of the fused one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._tbe.definitions import WeightDecayMode
from .._tbe.split import SplitTableBatchedEmbeddingBagsCodegen
from .._tbe.storage import Spec
from ..split_embedding_configs import EmbOptimType, SparseType
from ..split_table_batched_embeddings_ops_common import BoundsCheckMode, ComputeDevice, EmbeddingLocation, PoolingMode
from .optimizer_args import SplitEmbeddingArgs, SplitEmbeddingOptimizerParams

__all__ = ["SplitEmbeddingRowwiseAdagrad"]


class SplitEmbeddingRowwiseAdagrad(torch.optim.Optimizer):
    """Updates the rows that a sparse gradient has. Its state is `momentum1_dev`, an FP32 number for each row.

    `param_groups[0]` has the `learning_rate`, `eps` and `weight_decay`, which may be changed between steps.
    """

    def __init__(
        self,
        params: SplitEmbeddingOptimizerParams,
        embedding_args: SplitEmbeddingArgs,
        embedding_specs: list[Spec],
        feature_table_map: list[int] | None = None,
        stochastic_rounding: bool = True,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
    ) -> None:
        weights = params.weights_dev
        shape = [sum(spec[0] for spec in embedding_specs), embedding_args.max_D]
        if list(weights.shape) != shape or not weights.is_contiguous():
            raise ValueError(f"`weights_dev` must be contiguous and of shape {shape}, but is {list(weights.shape)}")
        settings = {"learning_rate": learning_rate, "eps": eps, "weight_decay": weight_decay}
        super().__init__([weights], {**settings, "weight_decay_mode": int(weight_decay_mode)})
        self.params = params
        self.embedding_args = embedding_args
        self.stochastic_rounding = stochastic_rounding
        self._join(None)

    def _join(self, saved: dict[str, Tensor] | None) -> None:
        """Make a fused module of one table, which is the parameter's memory."""
        (group,) = self.param_groups
        (weights,) = group["params"]
        rows, dim = weights.shape
        is_cpu = weights.device.type == "cpu"
        location = EmbeddingLocation.HOST if is_cpu else EmbeddingLocation.DEVICE
        precision = SparseType.from_dtype(weights.dtype)
        fused = SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, dim, location, ComputeDevice.CPU if is_cpu else ComputeDevice.CUDA)],
            weights_precision=precision,
            output_dtype=precision,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            stochastic_rounding=self.stochastic_rounding,
            learning_rate=group["learning_rate"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            weight_decay_mode=WeightDecayMode(group["weight_decay_mode"]),
            pooling_mode=PoolingMode.NONE,
            bounds_check_mode=BoundsCheckMode.FATAL,
            device="meta",
        )
        # Loading by assignment takes the table's memory, and makes all else on the placeholder's device.
        given = {
            "weights_host" if is_cpu else "weights_dev": weights.detach().view(-1),
            "placeholder_autograd_tensor": torch.empty(0, dtype=torch.float32, device=weights.device),
        }
        fused.load_state_dict(given, strict=False, assign=True)
        self._fused = fused
        self._address = weights.data_ptr()
        self._settings = self._group_settings()
        #: As in FBGEMM, writing to this changes the rate too.
        self.learning_rate_tensor = fused.learning_rate_tensor
        state = {"momentum1_dev": fused.split_optimizer_states()[0][0], "rounding": fused._rounding}
        for name in state.keys() & (saved or {}):
            state[name].copy_((saved or {})[name])
        self.state[weights] = state

    def _group_settings(self) -> dict[str, float]:
        group = self.param_groups[0]
        return {"lr": group["learning_rate"], "eps": group["eps"], "weight_decay": group["weight_decay"]}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise NotImplementedError("a SplitEmbeddingRowwiseAdagrad updates only the parameter that it is made with")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch's own would round the state to the tables' type."""
        (saved,) = state_dict["state"].values()
        expected = self.params.weights_dev.shape[:1]
        if saved["momentum1_dev"].shape != expected:
            raise ValueError(f"`momentum1_dev` must be of {expected}, but is of {saved['momentum1_dev'].shape}")
        super().load_state_dict({**state_dict, "state": {}})
        self._join(saved)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("params", "embedding_args", "stochastic_rounding")}
        return {**super().__getstate__(), **own, "_address": None}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        weights = self.params.weights_dev
        gradient = weights.grad
        if gradient is None:
            return loss
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            raise ValueError(f"the gradient of `weights_dev` must be sparse by rows, but is {gradient.layout}")
        if weights.data_ptr() != self._address:
            self._join(self.state[weights])
        settings = self._group_settings()
        if changes := dict(settings.items() - self._settings.items()):
            self._fused.update_hyper_parameters(changes)
            self._settings = settings
        rows = gradient._indices()[0]
        with torch.enable_grad():
            self._fused(rows, torch.arange(2, device=rows.device) * len(rows)).backward(gradient._values())
        torch.autograd.graph.increment_version(weights)
        return loss
