"""Element types and optimizers by name."""

import enum
from typing import Any

import torch

from .split_table_batched_embeddings_ops_common import EmbeddingLocation, SplitState

__all__ = [
    "EmbOptimType",
    "EmbeddingLocation",
    "FP8QuantizationConfig",
    "QuantizationConfig",
    "SparseType",
    "SplitState",
    "sparse_type_int_to_dtype",
    "sparse_type_to_int",
]


@enum.unique
class EmbOptimType(enum.Enum):
    """The optimizers' names. `docs/compatibility.md` says which of them can be used."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"

    def __str__(self) -> str:
        return self.value


class QuantizationConfig:
    """The settings of a type that has none."""

    def __init__(self) -> None:
        self.config: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        return -1


class FP8QuantizationConfig(QuantizationConfig):
    """An 8-bit float. Its `max_position` leaves the highest exponent unused."""

    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        largest = 2.0 ** (2**exponent_bits - 2 - exponent_bias) * (2 - 2.0 ** (exponent_bits - 7))
        self.config = {"exponent_bits": exponent_bits, "exponent_bias": exponent_bias, "max_position": largest}

    def get(self, name: str) -> Any:
        if name not in self.config:
            raise RuntimeError(f"`name` must be one of {list(self.config)}, but is {name!r}")
        return self.config[name]


@enum.unique
class SparseType(enum.Enum):
    """The types of tables and outputs."""

    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if ty not in range(len(_FACTS)):
            raise ValueError(f"`ty` must be from 0 to {len(_FACTS) - 1}, but is {ty}")
        return list(_FACTS)[ty]

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if dtype in (torch.uint8, torch.int8):
            return SparseType.MX4 if is_mx else SparseType.INT8
        for sparse_type, (own, _) in _FACTS.items():
            if own == (torch.float8_e4m3fn if dtype == torch.float8_e4m3fnuz else dtype):
                return sparse_type
        raise ValueError(f"no SparseType has the dtype {dtype}")

    def as_int(self) -> int:
        return list(_FACTS).index(self)

    def as_dtype(self) -> torch.dtype:
        return _FACTS[self][0]

    def bit_rate(self) -> int:
        return _FACTS[self][1]

    def align_size(self) -> int:
        """The elements in four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return self is SparseType.FP8 or self.as_dtype().is_floating_point

    def default_config(self) -> QuantizationConfig:
        return FP8QuantizationConfig(4, 7) if self is SparseType.FP8 else QuantizationConfig()


# The dtype and the bits of each type, in the order of their numbers.
_FACTS = {
    SparseType.FP32: (torch.float32, 32),
    SparseType.FP16: (torch.float16, 16),
    SparseType.INT8: (torch.uint8, 8),
    SparseType.INT4: (torch.quint4x2, 4),
    SparseType.INT2: (torch.quint2x4, 2),
    SparseType.BF16: (torch.bfloat16, 16),
    SparseType.FP8: (torch.uint8, 8),
    SparseType.MX4: (torch.uint8, 4),
    SparseType.NFP8: (torch.float8_e4m3fn, 8),
}


def sparse_type_to_int(sparse_type: SparseType) -> int:
    return sparse_type.as_int()


def sparse_type_int_to_dtype(ty: int) -> torch.dtype:
    return SparseType.from_int(ty).as_dtype()
