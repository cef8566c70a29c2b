"""Table-batched embeddings for training."""

from ._row_cache import DEFAULT_ASSOC, UVMCacheStatsIndex
from ._tbe.allocation import apply_split_helper, construct_split_state
from ._tbe.definitions import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    GradSumDecay,
    LearningRateMode,
    RESParams,
    StepMode,
    TailIdThreshold,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)
from ._tbe.dense import DenseTableBatchedEmbeddingBagsCodegen
from ._tbe.split import SplitTableBatchedEmbeddingBagsCodegen
from .split_embedding_configs import EmbOptimType as OptimType
from .split_embedding_configs import SparseType
from .split_table_batched_embeddings_ops_common import (
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    MultiPassPrefetchConfig,
    PoolingMode,
    RecordCacheMetrics,
    SplitState,
)
from .tbe.config import INT8_EMB_ROW_DIM_OFFSET, DoesNotHavePrefix

__all__ = [
    "DEFAULT_ASSOC",
    "INT8_EMB_ROW_DIM_OFFSET",
    "MAX_PREFETCH_DEPTH",
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "CounterBasedRegularizationDefinition",
    "CounterWeightDecayMode",
    "CowClipDefinition",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "DoesNotHavePrefix",
    "EmainplaceModeDefinition",
    "EmbeddingLocation",
    "EnsembleModeDefinition",
    "GlobalWeightDecayDefinition",
    "GradSumDecay",
    "LearningRateMode",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "RESParams",
    "RecordCacheMetrics",
    "SparseType",
    "SplitState",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "StepMode",
    "TailIdThreshold",
    "UVMCacheStatsIndex",
    "UserEnabledConfigDefinition",
    "WeightDecayMode",
    "apply_split_helper",
    "construct_split_state",
    "get_available_compute_device",
]


def get_available_compute_device() -> ComputeDevice:
    """An older name for `ComputeDevice.get_available`."""
    return ComputeDevice.get_available()
