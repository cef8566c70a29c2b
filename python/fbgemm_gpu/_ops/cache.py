"""FBGEMM's cache operators."""

import torch
from torch import Tensor

from .. import _native
from .register import composite, shapes


@shapes(
    "lru_cache_populate",
    "lru_cache_populate_byte",
    "direct_mapped_lru_cache_populate_byte",
    "lfu_cache_populate",
    "lfu_cache_populate_byte",
    "lxu_cache_flush",
    "lxu_cache_locking_counter_decrement",
    "lxu_cache_locations_update",
    "reset_weight_momentum",
    "copy_to_shared",
    "fbgemm_rs::lxu_cache_lookup",
)
def _nothing(*args: object, **kwargs: object) -> None:
    return None


@shapes("get_unique_indices_with_inverse")
def _unique_with_inverse(
    keys: Tensor, largest: int, count: bool, inverse: bool = False
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    counts, order = (keys.new_empty(keys.shape, dtype=torch.int32) if wanted else None for wanted in (count, inverse))
    return keys.new_empty(keys.shape), keys.new_empty(1, dtype=torch.int32), counts, order


@shapes("get_unique_indices")
def _unique(keys: Tensor, largest: int, count: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    return _unique_with_inverse(keys, largest, count)[:3]


@shapes("linearize_cache_indices")
def _linearize(first_keys: Tensor, indices: Tensor, *args: object, **kwargs: object) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int64)


@shapes("linearize_cache_indices_from_row_idx")
def _linearize_rows(first_keys: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape)


_LOOKUP = (
    "(Tensor linear_cache_indices, Tensor lxu_cache_state, int invalid_index=-1, bool gather_cache_stats=False, "
    "Tensor(a!)? uvm_cache_stats=None"
)


@composite(f"direct_mapped_lxu_cache_lookup{_LOOKUP}) -> Tensor")
@composite(f"{_LOOKUP}, Tensor? num_uniq_cache_indices=None, Tensor(b!)? lxu_cache_locations_output=None) -> Tensor")
def lxu_cache_lookup(
    keys: Tensor,
    state: Tensor,
    invalid: int = -1,
    gather: bool = False,
    stats: Tensor | None = None,
    count: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    output = keys.new_full(keys.shape, -1, dtype=torch.int32) if output is None else output
    torch.ops.fbgemm_rs.lxu_cache_lookup(keys, state, invalid, gather, stats, count, output)
    return output


@composite("(int h_in, int C) -> int")
def lxu_cache_slot(key: int, sets: int) -> int:
    if sets < 1:
        raise RuntimeError(f"lxu_cache_slot: `C` must be at least 1, but is {sets}")
    return _native.cache_set(key, sets)
