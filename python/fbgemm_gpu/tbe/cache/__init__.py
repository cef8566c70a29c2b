"""Tables behind a row cache."""

from .cache_config import DEFAULT_ASSOC, CacheAlgorithm, CacheState, MultiPassPrefetchConfig, UVMCacheStatsIndex
from .split_embeddings_cache_ops import get_unique_indices_v2

__all__ = [
    "DEFAULT_ASSOC",
    "CacheAlgorithm",
    "CacheState",
    "MultiPassPrefetchConfig",
    "UVMCacheStatsIndex",
    "get_unique_indices_v2",
]
