"""The enums, records and constants of the tables."""

from ...split_table_batched_embeddings_ops_common import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbeddingSpecInfo,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
    get_bounds_check_version_for_platform,
    get_new_embedding_location,
    round_up,
    tensor_to_device,
)

__all__ = [
    "DEFAULT_SCALE_BIAS_SIZE_IN_BYTES",
    "INT8_EMB_ROW_DIM_OFFSET",
    "MAX_PREFETCH_DEPTH",
    "BoundsCheckMode",
    "ComputeDevice",
    "EmbeddingLocation",
    "EmbeddingSpecInfo",
    "PoolingMode",
    "RecordCacheMetrics",
    "SplitState",
    "get_bounds_check_version_for_platform",
    "get_new_embedding_location",
    "round_up",
    "tensor_to_device",
]

#: The bytes of the scale and the bias that follow an INT8 row in training.
INT8_EMB_ROW_DIM_OFFSET = 8
