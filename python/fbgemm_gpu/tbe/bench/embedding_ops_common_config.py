"""The options of a benchmark's module."""

from dataclasses import dataclass
from typing import Any

import torch

from ...split_embedding_configs import SparseType
from ...split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from ._records import Command, require_one_of, with_options

__all__ = ["EmbeddingOpsCommonConfig", "EmbeddingOpsCommonConfigLoader"]


@dataclass(frozen=True)
class EmbeddingOpsCommonConfig:
    """The types, location and modes of a module."""

    weights_dtype: SparseType
    cache_dtype: SparseType | None
    output_dtype: SparseType
    stochastic_rounding: bool
    pooling_mode: PoolingMode
    uvm_host_mapped: bool
    embedding_location: EmbeddingLocation
    bounds_check_mode: BoundsCheckMode

    def validate(self) -> "EmbeddingOpsCommonConfig":
        types = {name: getattr(self, name) for name in ("weights_dtype", "cache_dtype", "output_dtype")}
        require_one_of(list(SparseType), **types)
        return self

    def split_args(self) -> dict[str, Any]:
        """Keywords for `SplitTableBatchedEmbeddingBagsCodegen`."""
        names = ("stochastic_rounding", "output_dtype", "pooling_mode", "bounds_check_mode", "uvm_host_mapped")
        return {"weights_precision": self.weights_dtype, **{name: getattr(self, name) for name in names}}


class EmbeddingOpsCommonConfigLoader:
    """`options` adds the `--emb-*` options to a `click` command, and `load` reads them from its context."""

    @classmethod
    def options(cls, func: Command) -> Command:
        modes = ", ".join(f"{mode.value} for {mode.name}" for mode in BoundsCheckMode)
        options = [
            ("--emb-weights-dtype", SparseType, SparseType.FP32, "The tables' type"),
            ("--emb-cache-dtype", SparseType, None, "The type of cached rows"),
            ("--emb-output-dtype", SparseType, SparseType.FP32, "The output's type"),
            ("--emb-stochastic-rounding", bool, False, "Round updates at random"),
            ("--emb-pooling-mode", ["sum", "mean", "none"], "sum", "How a bag's rows are pooled"),
            ("--emb-uvm-host-mapped", bool, False, "Keep managed tables in mapped host memory"),
            ("--emb-location", EmbeddingLocation.str_values(), "device", "Where the tables are"),
            ("--emb-bounds-check", int, BoundsCheckMode.WARNING.value, f"What a bad index leads to: {modes}"),
        ]
        return with_options(func, options)

    @classmethod
    def load(cls, context: Any) -> EmbeddingOpsCommonConfig:
        """Without a GPU, the location `device` means `host`."""
        given = context.params
        location = EmbeddingLocation.from_str(given["emb_location"])
        if location == EmbeddingLocation.DEVICE and not torch.cuda.is_available():
            location = EmbeddingLocation.HOST
        return EmbeddingOpsCommonConfig(
            weights_dtype=given["emb_weights_dtype"],
            cache_dtype=given["emb_cache_dtype"],
            output_dtype=given["emb_output_dtype"],
            stochastic_rounding=given["emb_stochastic_rounding"],
            pooling_mode=PoolingMode.from_str(given["emb_pooling_mode"]),
            uvm_host_mapped=given["emb_uvm_host_mapped"],
            embedding_location=location,
            bounds_check_mode=BoundsCheckMode(given["emb_bounds_check"]),
        ).validate()
