"""Tables that outgrow memory."""

from .changes import Changes, TableChanges
from .checkpoints import pack_virtual_tables, unpack_virtual_tables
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
    "pack_virtual_tables",
    "unpack_virtual_tables",
]
