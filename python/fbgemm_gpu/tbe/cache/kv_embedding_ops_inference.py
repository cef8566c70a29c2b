"""Inference on tables in a key-value store."""

from ..._tbe.unsupported import Unbuilt


class KVEmbeddingInference(Unbuilt):
    pass
