"""Tables that outgrow memory."""

from .training import ASSOC, SSDTableBatchedEmbeddingBags

__all__ = ["ASSOC", "SSDTableBatchedEmbeddingBags"]
