"""The distributions of a benchmark's batch sizes, bag lengths and indices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._records import DISTRIBUTIONS, Fields, Record, require_at_least, require_one_of

__all__ = ["BatchParams", "IndicesParams", "PoolingParams", "str_to_int_dtype"]

_INTEGERS = {"torch.int32": torch.int32, "torch.int64": torch.int64}


def str_to_int_dtype(dtype: str) -> torch.dtype:
    require_one_of(_INTEGERS, dtype=dtype)
    return _INTEGERS[dtype]


@dataclass(frozen=True, eq=False)
class IndicesParams(Record):
    """The first rows have the shares `heavy_hitters`. Any other row `i` has the weight `(i + zipf_q) ** -zipf_s`."""

    heavy_hitters: Tensor
    zipf_q: float
    zipf_s: float
    index_dtype: torch.dtype | None = None
    offset_dtype: torch.dtype | None = None

    @classmethod
    def from_dict(cls, data: Fields) -> "IndicesParams":
        fields = dict(data)
        if not isinstance(fields["heavy_hitters"], Tensor):
            fields["heavy_hitters"] = torch.tensor(fields["heavy_hitters"], dtype=torch.float32)
        for name in ("index_dtype", "offset_dtype"):
            if isinstance(fields.get(name), str):
                # FBGEMM writes None as text.
                fields[name] = None if fields[name] == "None" else str_to_int_dtype(fields[name])
        return cls(**fields)

    def __eq__(self, other: object) -> bool:
        """Shares count as equal if single precision cannot tell them apart."""
        if not isinstance(other, IndicesParams):
            return NotImplemented
        own, others = ({**each.dict(), "heavy_hitters": each.heavy_hitters.shape} for each in (self, other))
        return own == others and bool(((self.heavy_hitters - other.heavy_hitters).abs() < 1e-6).all())

    def validate(self) -> "IndicesParams":
        require_at_least(0, zipf_q=self.zipf_q, zipf_s=self.zipf_s)
        require_one_of(_INTEGERS.values(), index_dtype=self.index_dtype, offset_dtype=self.offset_dtype)
        return self


@dataclass(frozen=True)
class BatchParams(Record):
    """The batch size `B`, or with `sigma_B` a random one for each feature and rank. `Bs` has one for each feature."""

    B: int
    sigma_B: int | None = None
    vbe_distribution: str | None = "normal"
    vbe_num_ranks: int | None = None
    Bs: list[int] | None = None

    def validate(self) -> "BatchParams":
        require_at_least(1, B=self.B if self.Bs is None else None, Bs=self.Bs, vbe_num_ranks=self.vbe_num_ranks)
        require_at_least(0, sigma_B=self.sigma_B)
        require_one_of(DISTRIBUTIONS, vbe_distribution=self.vbe_distribution)
        return self


@dataclass(frozen=True)
class PoolingParams(Record):
    """The bags' length `L`, or with `sigma_L` a random one for each bag. `Ls` is by feature, and prevails."""

    L: int
    sigma_L: int | None = None
    length_distribution: str | None = "normal"
    Ls: list[float] | None = None

    def validate(self) -> "PoolingParams":
        require_at_least(1, L=self.L)
        require_at_least(0, sigma_L=self.sigma_L, Ls=self.Ls)
        require_one_of(DISTRIBUTIONS, length_distribution=self.length_distribution)
        return self
