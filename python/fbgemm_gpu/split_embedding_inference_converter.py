"""Turns the training modules of a model into inference modules."""

import math
import warnings

import torch
from torch import Tensor

from ._tbe.table_types import decode
from .split_embedding_configs import QuantizationConfig, SparseType
from .split_table_batched_embeddings_ops_common import EmbeddingLocation
from .split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from .split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from .tbe.utils import quantize_embs

__all__ = ["SplitEmbInferenceConverter"]


class SplitEmbInferenceConverter:
    """Quantizes each table, after dropping the share `pruning_ratio` of its rows that have the smallest norms."""

    def __init__(
        self,
        quantize_type: SparseType,
        pruning_ratio: float | None,
        use_array_for_index_remapping: bool = True,
        quantization_config: QuantizationConfig | None = None,
    ) -> None:
        if pruning_ratio is not None and not 0 <= pruning_ratio < 1:
            raise ValueError(f"`pruning_ratio` must be at least 0 and below 1, but is {pruning_ratio}")
        self.quantize_type = quantize_type
        self.pruning_ratio = pruning_ratio
        self.use_array_for_index_remapping = use_array_for_index_remapping
        self.quantization_config = quantization_config

    def convert_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Replace the training modules inside `model`, and return it. Given such a module itself, return its twin."""
        if isinstance(model, SplitTableBatchedEmbeddingBagsCodegen):
            return self._converted(model)
        children = [(parent, name, child) for parent in model.modules() for name, child in parent._modules.items()]
        # All are converted before any is replaced, and a shared module stays shared.
        twins = {
            own: self._converted(own)
            for own in model.modules()
            if isinstance(own, SplitTableBatchedEmbeddingBagsCodegen)
        }
        for parent, name, child in children:
            if child in twins:
                setattr(parent, name, twins[child])
        return model

    def _pruned(self, table: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows to keep, with any that tie with the last, and where each index now has its row."""
        count = math.ceil(len(table) * (1 - (self.pruning_ratio or 0)))
        if count == len(table):
            return table, None
        norms = table.float().norm(dim=1)
        kept = ~(norms < norms.kthvalue(len(table) - count + 1).values)
        return table[kept], torch.where(kept, kept.cumsum(0) - 1, -1).int()

    def _row_type(self, dim: int) -> SparseType:
        if dim * self.quantize_type.bit_rate() % 8 == 0:
            return self.quantize_type
        warnings.warn(
            f"{dim} values of {self.quantize_type} fill no whole bytes: that table becomes FP16", stacklevel=2
        )
        return SparseType.FP16

    def _converted(self, module: SplitTableBatchedEmbeddingBagsCodegen) -> IntNBitTableBatchedEmbeddingBagsCodegen:
        location = EmbeddingLocation.HOST if module.current_device.type == "cpu" else EmbeddingLocation.DEVICE
        config = self.quantization_config or self.quantize_type.default_config()
        specs = []
        weights = []
        remappings = []
        for table in module.split_embedding_weights():
            rows, remapping = self._pruned(decode(table))
            row_type = self._row_type(rows.shape[1])
            specs.append(("", rows.shape[0], rows.shape[1], row_type, location))
            weights.append(quantize_embs(rows, row_type, config))
            remappings.append(remapping)
        is_fp8 = self.quantize_type == SparseType.FP8
        return IntNBitTableBatchedEmbeddingBagsCodegen(
            specs,
            module.feature_table_map,
            None if self.pruning_ratio is None else remappings,
            module.pooling_mode,
            module.current_device,
            weight_lists=weights,
            use_array_for_index_remapping=self.use_array_for_index_remapping,
            fp8_exponent_bits=config.get("exponent_bits") if is_fp8 else None,
            fp8_exponent_bias=config.get("exponent_bias") if is_fp8 else None,
        )
