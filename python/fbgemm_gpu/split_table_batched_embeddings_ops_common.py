"""The enums and records that the table-batched embedding modules share."""

import enum
from typing import NamedTuple, TypeVar

from ._tbe.unsupported import Unbuilt

_Member = TypeVar("_Member", bound=enum.Enum)


def _named(kind: type[_Member], key: str) -> _Member:
    members = {member.name.lower(): member for member in kind}
    if key not in members:
        raise ValueError(f"a {kind.__name__} must be one of {list(members)}, but is {key!r}")
    return members[key]


class EmbeddingLocation(enum.IntEnum):
    """Where a table's memory is."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls, key: str) -> "EmbeddingLocation":
        return _named(cls, key)


class ComputeDevice(enum.IntEnum):
    """Where a table's kernels run."""

    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    """How the rows of a bag become output."""

    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE

    @classmethod
    def from_str(cls, key: str) -> "PoolingMode":
        return _named(cls, key)


class BoundsCheckMode(enum.IntEnum):
    """What a bad index or offset leads to. The V2 modes behave as their namesakes."""

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 << 20


class BackendType(enum.IntEnum):
    """Where a key-value store keeps its rows."""

    SSD = 0
    DRAM = 1
    PS = 2


class EvictionPolicy(Unbuilt):
    pass


class KVZCHParams(Unbuilt):
    pass


class KVZCHTBEConfig(Unbuilt):
    pass


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class SplitState(NamedTuple):
    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is at least `a`."""
    return a + -a % b
