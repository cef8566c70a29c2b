"""FBGEMM's cache operators."""

import torch
from torch import Tensor

from .. import _native
from .register import composite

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
