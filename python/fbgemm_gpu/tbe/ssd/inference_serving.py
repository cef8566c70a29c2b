"""A serving module on an SSD whose cache is sized from a target."""

import torch
from torch import Tensor

from ..._inference.layout import rounded_row_size_in_bytes
from ...split_embedding_configs import SparseType
from ...split_table_batched_embeddings_ops_common import PoolingMode
from .common import ASSOC
from .inference import SSDIntNBitTableBatchedEmbeddingBags

__all__ = ["TurboSSDInferenceModule"]

_Specs = list[tuple[str, int, int, SparseType]]


def _set_bytes(specs: _Specs) -> int:
    return ASSOC * max(rounded_row_size_in_bytes(dim, kind, 16) for _, _, dim, kind in specs)


def _sets(specs: _Specs, share: float) -> int:
    """Those that hold this share of all rows."""
    if not specs or not 0 < share <= 1:
        raise ValueError(
            f"`specs` must have a table and `cache_hit_rate` be in (0, 1], but they are {specs} and {share}"
        )
    rows = int(share * sum(spec[1] for spec in specs))
    return max(1, -(-rows // ASSOC))


class TurboSSDInferenceModule(torch.nn.Module):
    """Wraps an `SSDIntNBitTableBatchedEmbeddingBags`. The cache that FBGEMM has on the GPU is in RAM here."""

    def __init__(self, tbe: SSDIntNBitTableBatchedEmbeddingBags) -> None:
        super().__init__()
        self.tbe = tbe

    @classmethod
    def from_embedding_specs(
        cls,
        specs: _Specs,
        ssd_directory: str = "/tmp",
        hbm_budget_gb: float = 0.0,
        cache_hit_rate: float = 0.90,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        ssd_shards: int = 8,
        ssd_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 16,
        ssd_rate_limit_mbps: int = 0,
        enable_cache_locking: bool = False,
    ) -> "TurboSSDInferenceModule":
        """The cache holds `cache_hit_rate` of all rows, or at most `hbm_budget_gb` if that is above 0."""
        sets = _sets(specs, cache_hit_rate)
        if hbm_budget_gb > 0:
            sets = min(sets, max(1, int(hbm_budget_gb * 2**30) // _set_bytes(specs)))
        return cls(
            SSDIntNBitTableBatchedEmbeddingBags(
                specs, pooling_mode=pooling_mode, cache_sets=sets, ssd_storage_directory=ssd_directory
            )
        )

    @staticmethod
    def estimate_hbm_gb(specs: _Specs, cache_hit_rate: float = 0.90) -> float:
        """The GiB of the rows in such a cache."""
        return _sets(specs, cache_hit_rate) * _set_bytes(specs) / 2**30

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        return self.tbe(indices, offsets, per_sample_weights)  # type: ignore[no-any-return]

    def streaming_update(self, indices: Tensor, weights: Tensor) -> None:
        self.tbe.streaming_update(indices, weights)

    def load_snapshot(self, ssd_storage_directory: str, ssd_shards: int = 1) -> None:
        self.tbe.load_snapshot(ssd_storage_directory)

    @property
    def max_D_cache(self) -> int:
        return self.tbe.max_D_cache

    @property
    def embedding_specs(self) -> _Specs:
        return self.tbe.embedding_specs
