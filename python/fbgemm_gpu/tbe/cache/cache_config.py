"""The settings and the descriptions of row caches."""

from ..._row_cache import DEFAULT_ASSOC, UVMCacheStatsIndex
from ...split_table_batched_embeddings_ops_common import CacheAlgorithm, CacheState, MultiPassPrefetchConfig

__all__ = ["DEFAULT_ASSOC", "CacheAlgorithm", "CacheState", "MultiPassPrefetchConfig", "UVMCacheStatsIndex"]
