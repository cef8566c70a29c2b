"""Calls of the operators on lists of cache keys. `cache_scenario.py` has those on the cache itself."""

import torch
from operators import Case

FIRST_KEYS = torch.tensor([0, -1, 20, 50])
ON_GPU = {"peer": ("cuda",), "needs_gpu": True, "any_strides": False}


def lookups():
    return FIRST_KEYS, torch.randint(20, (12,)), torch.tensor([0, 2, 3, 3, 7, 10, 12])


def rows():
    return FIRST_KEYS, torch.tensor([0, 2, 1, 2]), torch.tensor([3, 4, 5, 29])


def locations():
    return torch.tensor([3, -1, 70, -1, 3]).int()


def tags():
    """One set, since the set of a key is a matter of `lxu_cache_slot`."""
    return torch.randint(50, (40,)), torch.randperm(50)[:32].view(1, 32), 49


# FBGEMM writes nothing after the last distinct key, so these have only distinct ones.
CASES = [
    Case("get_unique_indices", lambda: (torch.randperm(90), 100, True), peer=("cuda",)),
    Case("get_unique_indices_with_inverse", lambda: (torch.randperm(90), 100, True, True), peer=("cuda",)),
    Case("linearize_cache_indices", lookups, **ON_GPU),
    Case("linearize_cache_indices_from_row_idx", rows, **ON_GPU),
    Case("lxu_cache_slot", lambda: (2**40 + 12345, 977), peer=("cuda",)),
    Case("lxu_cache_lookup", tags, **ON_GPU),
    Case("direct_mapped_lxu_cache_lookup", lambda: (torch.arange(5), torch.tensor([[3]]), 5), **ON_GPU),
    Case("lxu_cache_locations_update", lambda: (locations(), torch.arange(5).int()), **ON_GPU),
    Case("lxu_cache_locking_counter_decrement", lambda: (torch.full((3, 32), 2).int(), locations()), **ON_GPU),
]
