"""Tables that outgrow memory."""

from .training import SSDTableBatchedEmbeddingBags

__all__ = ["ASSOC", "SSDTableBatchedEmbeddingBags"]

#: The rows in one set of the cache.
ASSOC = 32
