"""Tables that outgrow memory."""

from .changes import Changes, TableChanges
from .common import ASSOC
from .inference import SSDIntNBitTableBatchedEmbeddingBags
from .inference_serving import TurboSSDInferenceModule
from .ssd_config import BackendType, EvictionPolicy, KVZCHParams, KVZCHTBEConfig
from .training import SSDTableBatchedEmbeddingBags

__all__ = [
    "ASSOC",
    "BackendType",
    "Changes",
    "EvictionPolicy",
    "KVZCHParams",
    "KVZCHTBEConfig",
    "SSDIntNBitTableBatchedEmbeddingBags",
    "SSDTableBatchedEmbeddingBags",
    "TableChanges",
    "TurboSSDInferenceModule",
]
