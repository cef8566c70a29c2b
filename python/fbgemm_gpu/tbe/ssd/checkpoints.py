"""TorchRec's virtual tables in distributed checkpoints. FBGEMM has no such module.

A distributed checkpoint fills tensors whose sizes are known beforehand, and theirs are not. So each rank's part of them
goes as an opaque value under a key of its own.
"""

from collections.abc import Mapping
from typing import Any

from ._directories import rank_and_ranks
from ._torchrec import is_sharded

__all__ = ["pack_virtual_tables", "unpack_virtual_tables"]

#: What TorchRec puts beside a virtual table's `weight`.
_COMPANIONS = ("weight_id", "bucket", "metadata")


def _suffix() -> str:
    rank, ranks = rank_and_ranks()
    return f"@rank-{rank}-of-{ranks}"


def _is_virtual(value: Any) -> bool:
    return is_sharded(value) and any(getattr(shard.tensor, "is_virtual", False) for shard in value.local_shards())


def pack_virtual_tables(state: Mapping[str, Any]) -> dict[str, Any]:
    """A form of nested `state_dict`s that `torch.distributed.checkpoint` can save, and load under as many ranks."""
    packed: dict[str, Any] = {}
    for key, value in state.items():
        table, _, last = str(key).rpartition(".")
        if isinstance(value, Mapping):
            packed[key] = pack_virtual_tables(value)
        elif _is_virtual(state.get(f"{table}.weight") if last in _COMPANIONS else value):
            # A checkpoint does not look into a tuple.
            packed[key + _suffix()] = (value,)
        else:
            packed[key] = value
    return packed


def unpack_virtual_tables(state: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `pack_virtual_tables`, for `load_state_dict`."""
    unpacked = {}
    for key, value in state.items():
        if isinstance(value, Mapping):
            unpacked[key] = unpack_virtual_tables(value)
        elif str(key).endswith(_suffix()):
            (unpacked[key.removesuffix(_suffix())],) = value
        else:
            unpacked[key] = value
    return unpacked
