"""Table-batched embeddings for inference."""

import torch

from ._inference.graphs import beside
from ._inference.layout import (
    align_to_cacheline,
    nbit_construct_split_state,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from ._inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from .split_embedding_configs import SparseType
from .split_table_batched_embeddings_ops_common import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    round_up,
)

__all__ = [
    "DEFAULT_SCALE_BIAS_SIZE_IN_BYTES",
    "MAX_PREFETCH_DEPTH",
    "BoundsCheckMode",
    "CacheAlgorithm",
    "EmbeddingLocation",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "PoolingMode",
    "RecordCacheMetrics",
    "SparseType",
    "SplitState",
    "align_to_cacheline",
    "inputs_to_device",
    "nbit_construct_split_state",
    "random_quant_scaled_tensor",
    "round_up",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]


def random_quant_scaled_tensor(
    shape: torch.Size, device: torch.device, output_tensor: torch.Tensor | None = None
) -> torch.Tensor:
    """Random bytes below 255, in `output_tensor` if there is one."""
    return torch.randint(255, shape, dtype=torch.uint8, device=device, out=output_tensor)


@torch.fx.wrap
def inputs_to_device(
    indices: torch.Tensor,
    offsets: torch.Tensor,
    per_sample_weights: torch.Tensor | None,
    bounds_check_warning: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """A batch on the device of the last argument, unless that is `meta`."""
    if per_sample_weights is not None:
        per_sample_weights = beside(per_sample_weights, bounds_check_warning)
    return beside(indices, bounds_check_warning), beside(offsets, bounds_check_warning), per_sample_weights
