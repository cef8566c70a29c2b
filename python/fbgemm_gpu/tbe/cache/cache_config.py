"""The settings and the descriptions of row caches."""

from typing import NamedTuple

from ..._row_cache import UVMCacheStatsIndex
from ...split_table_batched_embeddings_ops_common import CacheAlgorithm, EmbeddingLocation, MultiPassPrefetchConfig

__all__ = ["DEFAULT_ASSOC", "CacheAlgorithm", "CacheState", "MultiPassPrefetchConfig", "UVMCacheStatsIndex"]

#: The lines in a set of a cache.
DEFAULT_ASSOC = 32


class CacheState(NamedTuple):
    """How the rows of cached tables are numbered, as the operators on linear cache indices take it."""

    #: The number of each feature's first row, or -1 without a cache, and then that of all rows.
    cache_hash_size_cumsum: list[int]
    #: For each row, the last feature of its table.
    cache_index_table_map: list[int]
    total_cache_hash_size: int

    @classmethod
    def construct(
        cls, row_list: list[int], location_list: list[EmbeddingLocation], feature_table_map: list[int]
    ) -> "CacheState":
        last_features = {table: feature for feature, table in enumerate(feature_table_map)}
        first_rows = []
        features: list[int] = []
        for table, (rows, location) in enumerate(zip(row_list, location_list, strict=True)):
            if location == EmbeddingLocation.MANAGED_CACHING:
                first_rows.append(len(features))
                features += [last_features.get(table, -1)] * rows
            else:
                first_rows.append(-1)
        return cls([*(first_rows[table] for table in feature_table_map), len(features)], features, len(features))
