"""The enums and records of the tables, where later releases of FBGEMM have them."""

from ...split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
)

__all__ = ["BoundsCheckMode", "ComputeDevice", "EmbeddingLocation", "PoolingMode", "RecordCacheMetrics", "SplitState"]
