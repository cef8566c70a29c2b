"""The settings of stored and growing tables."""

from ...split_table_batched_embeddings_ops_common import BackendType, EvictionPolicy, KVZCHParams, KVZCHTBEConfig

__all__ = ["BackendType", "EvictionPolicy", "KVZCHParams", "KVZCHTBEConfig"]
