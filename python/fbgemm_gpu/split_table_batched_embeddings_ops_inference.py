"""Table-batched embeddings for inference."""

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
    "nbit_construct_split_state",
    "round_up",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]
