"""The enums and records that the table-batched embedding modules share."""

import enum
from typing import NamedTuple, TypeVar

import torch

__all__ = [
    "DEFAULT_SCALE_BIAS_SIZE_IN_BYTES",
    "MAX_PREFETCH_DEPTH",
    "BackendType",
    "BoundsCheckMode",
    "CacheAlgorithm",
    "CacheState",
    "ComputeDevice",
    "EmbeddingLocation",
    "EmbeddingSpecInfo",
    "EvictionPolicy",
    "KVZCHParams",
    "KVZCHTBEConfig",
    "MultiPassPrefetchConfig",
    "PoolingMode",
    "RecordCacheMetrics",
    "SplitState",
    "construct_cache_state",
    "get_bounds_check_version_for_platform",
    "get_new_embedding_location",
    "round_up",
    "tensor_to_device",
]

#: The most batches that FBGEMM lets wait between their prefetch and their lookup.
MAX_PREFETCH_DEPTH = 100
#: The bytes of the scale and the bias in an integer row for inference.
DEFAULT_SCALE_BIAS_SIZE_IN_BYTES = 4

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

    @classmethod
    def from_device_and_clf(cls, device: torch.device, cache_load_factor: float) -> "EmbeddingLocation":
        """The location that keeps this share of a table's rows on the device."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"`device` must be a CPU or a GPU, but is {device}")
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"`cache_load_factor` must be from 0 to 1, but is {cache_load_factor}")
        if device.type == "cpu":
            return cls.HOST
        return {0.0: cls.MANAGED, 1.0: cls.DEVICE}.get(cache_load_factor, cls.MANAGED_CACHING)


class EmbeddingSpecInfo(enum.IntEnum):
    """The positions in one of an inference module's `embedding_specs`."""

    feature_names = 0
    rows = 1
    dims = 2
    sparse_type = 3
    embedding_location = 4


class ComputeDevice(enum.IntEnum):
    """Where a table's kernels run."""

    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        """CUDA if there is a GPU, else CPU."""
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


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


class CacheState(NamedTuple):
    """How the rows of cached tables are numbered, as the operators on linear cache indices take it."""

    #: The number of each feature's first row, or -1 without a cache, and then that of all rows.
    cache_hash_size_cumsum: list[int]
    #: For each row, the last feature of its table.
    cache_index_table_map: list[int]
    total_cache_hash_size: int

    @classmethod
    def construct(
        cls, row_list: list[int], location_list: list[EmbeddingLocation], feature_table_map: list[int]
    ) -> "CacheState":
        last_features = {table: feature for feature, table in enumerate(feature_table_map)}
        first_rows = []
        features: list[int] = []
        for table, (rows, location) in enumerate(zip(row_list, location_list, strict=True)):
            if location == EmbeddingLocation.MANAGED_CACHING:
                first_rows.append(len(features))
                features += [last_features.get(table, -1)] * rows
            else:
                first_rows.append(-1)
        return cls([*(first_rows[table] for table in feature_table_map), len(features)], features, len(features))


def construct_cache_state(
    row_list: list[int], location_list: list[EmbeddingLocation], feature_table_map: list[int]
) -> CacheState:
    """An older name for `CacheState.construct`."""
    return CacheState.construct(row_list, location_list, feature_table_map)


class BackendType(enum.IntEnum):
    """Where a key-value store keeps its rows."""

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3

    @classmethod
    def from_str(cls, key: str) -> "BackendType":
        return _named(cls, key)


class EvictionPolicy(NamedTuple):
    """When and which rows of growing tables go. `docs/growing-tables.md` says what each mode and strategy does here."""

    #: 0 never, 1 every few updates, 2 at the memory limit, 3 by hand, 4 at a number of rows, 5 when free memory is low.
    eviction_trigger_mode: int = 0
    #: 0 and 4 by age, 1 by count, 2 by both, 3 by norm, 5 by feature score.
    eviction_strategy: int = 0
    eviction_step_intervals: int | None = None
    eviction_mem_threshold_gb: float | None = None
    counter_thresholds: list[int] | None = None
    ttls_in_mins: list[float] | None = None
    counter_decay_rates: list[float] | None = None
    feature_score_counter_decay_rates: list[float] | None = None
    training_id_eviction_trigger_count: list[int] | None = None
    training_id_keep_count: list[int] | None = None
    l2_weight_thresholds: list[float] | None = None
    threshold_calculation_bucket_stride: float | None = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    interval_for_insufficient_eviction_s: int = 600
    interval_for_sufficient_eviction_s: int = 60
    interval_for_feature_statistics_decay_s: int = 86_400
    meta_header_lens: list[int] | None = None
    eviction_free_mem_threshold_gb: int | None = None
    eviction_free_mem_check_interval_batch: int | None = None
    enable_eviction_for_feature_score_eviction_policy: list[bool] | None = None
    #: Whether rows only move to the module's directory, if it has one, and are never dropped.
    enable_ssd_writeback: bool = False

    def validate(self) -> None:
        mode = self.eviction_trigger_mode
        strategy = self.eviction_strategy
        if mode not in range(6) or (mode and strategy not in range(6)):
            raise ValueError(
                f"`eviction_trigger_mode` and `eviction_strategy` must be from 0 to 5, but are {mode} and {strategy}"
            )
        of_mode = {
            1: ["eviction_step_intervals"],
            2: ["eviction_mem_threshold_gb"],
            4: ["training_id_eviction_trigger_count"],
            5: ["eviction_free_mem_threshold_gb", "eviction_free_mem_check_interval_batch"],
        }
        of_strategy = {
            0: ["ttls_in_mins"],
            1: ["counter_thresholds", "counter_decay_rates"],
            2: ["ttls_in_mins", "counter_thresholds", "counter_decay_rates"],
            3: ["l2_weight_thresholds"],
            4: ["ttls_in_mins"],
            5: ["feature_score_counter_decay_rates", "training_id_keep_count"],
        }
        for name in of_mode.get(mode, []) + of_strategy[strategy] if mode else ():
            if getattr(self, name) is None:
                raise ValueError(f"`{name}` must be given for trigger mode {mode} with strategy {strategy}")


class KVZCHParams(NamedTuple):
    """Makes a stored module's tables grow. Each of `bucket_offsets` is the range of a rank's buckets of ids."""

    bucket_offsets: list[tuple[int, int]] = []  # noqa: RUF012
    bucket_sizes: list[int] = []  # noqa: RUF012
    enable_optimizer_offloading: bool = False
    backend_return_whole_row: bool = False
    eviction_policy: EvictionPolicy = EvictionPolicy()
    #: Whether rows start as zeros.
    embedding_cache_mode: bool = False
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    #: A stored module takes only None.
    enrichment_policy: object = None
    #: Whether TorchRec takes a pooled feature's weights for its scores.
    feature_score_collection_enabled: bool = False

    def validate(self) -> None:
        sizes = self.bucket_sizes or []
        if len(self.bucket_offsets or []) != len(sizes) or min(sizes, default=1) < 1:
            raise ValueError(
                f"`bucket_sizes` must have a size above 0 for each of `bucket_offsets`, but is {self.bucket_sizes}"
            )
        self.eviction_policy.validate()


class KVZCHTBEConfig(NamedTuple):
    """What TorchRec passes on to `EvictionPolicy` and `KVZCHParams`."""

    kvzch_eviction_trigger_mode: int = 2
    eviction_free_mem_threshold_gb: int = 200
    eviction_free_mem_check_interval_batch: int = 1000
    threshold_calculation_bucket_stride: float = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    enrichment_policy: object = None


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


def tensor_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `tensor.to(device)`, but a meta tensor gives an uninitialised one."""
    return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


def get_new_embedding_location(device: torch.device, cache_load_factor: float) -> EmbeddingLocation:
    """An older name for `EmbeddingLocation.from_device_and_clf`."""
    return EmbeddingLocation.from_device_and_clf(device, cache_load_factor)


def get_bounds_check_version_for_platform() -> int:
    """The `bounds_check_version` that FBGEMM gives `bounds_check_indices` on this machine. One kernel serves both."""
    return 2 if torch.version.hip and torch.cuda.is_available() else 1
