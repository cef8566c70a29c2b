"""Training on tables in a key-value store."""

from ..._tbe.unsupported import Unbuilt


class SSDTableBatchedEmbeddingBags(Unbuilt):
    pass
