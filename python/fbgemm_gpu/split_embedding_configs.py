"""Element types and optimizers by name."""

import enum
from itertools import accumulate
from typing import Any

import torch

from .split_table_batched_embeddings_ops_common import EmbeddingLocation, SplitState, round_up

__all__ = [
    "ELEMENT_SIZE",
    "EmbOptimType",
    "EmbeddingLocation",
    "FP8QuantizationConfig",
    "QuantizationConfig",
    "SparseType",
    "SplitState",
    "pad4",
    "pad16",
    "sparse_type_int_to_dtype",
    "sparse_type_to_int",
]

#: The type of some states of an optimizer, by name. The others are FP32.
_StateTypes = dict[str, "SparseType"] | None


def pad4(value: int) -> int:
    """The least multiple of 4 that is at least `value`."""
    return round_up(int(value), 4)


def pad16(value: int) -> int:
    """The least multiple of 16 that is at least `value`."""
    return round_up(int(value), 16)


def _state_dtype(types: _StateTypes, name: str) -> torch.dtype:
    return (types or {}).get(name, SparseType.FP32).as_dtype()


@enum.unique
class EmbOptimType(enum.Enum):
    """The optimizers' names. `docs/optimizers.md` says which of them can be used.

    The methods describe state as FBGEMM's stored tables lay it out, and know only the optimizers that those have.
    """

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
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"

    def __str__(self) -> str:
        return self.value

    def state_size_table(self, D: int) -> dict[str, int]:
        """The elements of each state for a row of dim `D`."""
        sizes = {
            "EXACT_ROWWISE_ADAGRAD": {"momentum1": 1},
            "ROWWISE_RMSPROP_AR": {"momentum1": 1, "prev_iter": 1},
            "PARTIAL_ROWWISE_ADAM": {"momentum1": D, "momentum2": 1},
            "ADAM": {"momentum1": D, "momentum2": D},
        }
        return sizes.get(self.name, {})

    def state_names(self) -> list[str]:
        """The states, in the order of `split_optimizer_states`."""
        return list(self.state_size_table(1))

    def byte_offsets_along_row(
        self, D: int, weights_precision: "SparseType", optimizer_state_dtypes: _StateTypes = None
    ) -> dict[str, tuple[int, int]]:
        """Where each state starts and ends in a row that has the weights first."""
        # There the row-wise state comes first, and has a word to itself.
        is_partial = self is EmbOptimType.PARTIAL_ROWWISE_ADAM
        sizes = list(self.state_size_table(D).items())
        start = pad4(D) * weights_precision.as_dtype().itemsize
        ranges = {}
        for name, elements in reversed(sizes) if is_partial else sizes:
            dtype = torch.float32 if name == "prev_iter" else _state_dtype(optimizer_state_dtypes, name)
            size = elements * dtype.itemsize
            ranges[name] = (start, start + size)
            start += pad4(size) if is_partial else size
        return ranges

    def state_size_nbytes(self, D: int, optimizer_state_dtypes: _StateTypes = None) -> int:
        """The bytes of all states for a row of dim `D`, with the padding between them."""
        ranges = list(self.byte_offsets_along_row(D, SparseType.FP32, optimizer_state_dtypes).values())
        return ranges[-1][1] - ranges[0][0] if ranges else 0

    def empty_states(
        self, rows: list[int], dims: list[int], optimizer_state_dtypes: _StateTypes = None
    ) -> list[list[torch.Tensor]]:
        """For each table, an uninitialised CPU tensor for each state."""
        if len(rows) != len(dims):
            raise ValueError(f"`rows` and `dims` must be of one length, but have {len(rows)} and {len(dims)} entries")

        def empty(name: str, count: int, elements: int) -> torch.Tensor:
            shape = (count, elements) if elements > 1 else (count,)
            return torch.empty(shape, dtype=_state_dtype(optimizer_state_dtypes, name), device="cpu")

        return [
            [empty(name, count, elements) for name, elements in self.state_size_table(dim).items()]
            for count, dim in zip(rows, dims, strict=True)
        ]

    def ssd_state_splits(
        self,
        embedding_specs: list[tuple[int, int]],
        optimizer_state_dtypes: _StateTypes = None,
        enable_optimizer_offloading: bool = False,
    ) -> list[tuple[SplitState, str, torch.dtype]]:
        """The layout, name and dtype of each state's flat tensor on the device. An offloaded one takes no room."""
        splits = []
        for name in self.state_names() + (["row_counter"] if self is EmbOptimType.ADAM else []):
            sizes = [rows * self.state_size_table(dim).get(name, 1) for rows, dim in embedding_specs]
            *starts, total = accumulate(sizes, initial=0)
            on_device = 0 if enable_optimizer_offloading else total
            layout = SplitState(on_device, 0, 0, [EmbeddingLocation.DEVICE] * len(sizes), starts)
            splits.append((layout, name, _state_dtype(optimizer_state_dtypes, name)))
        return splits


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
#: The bytes of an element, for the types that have whole ones.
ELEMENT_SIZE = {kind: bits // 8 for kind, (_, bits) in _FACTS.items() if bits >= 8}


def sparse_type_to_int(sparse_type: SparseType) -> int:
    return sparse_type.as_int()


def sparse_type_int_to_dtype(ty: int) -> torch.dtype:
    return SparseType.from_int(ty).as_dtype()
