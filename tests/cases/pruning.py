"""Calls of zero-collision hashing and of pruning."""

import torch
from operators import Case


def probing(dtype=torch.int64, first=0):
    identities = torch.full((64, 1), -1, dtype=dtype)
    identities[torch.randperm(64)[:50], 0] = torch.arange(50, dtype=dtype)
    return first + torch.arange(80), identities, 64, True, -1, True


def addresses():
    """Two tables with 5 of 9 and 4 of 7 rows."""
    return torch.tensor([0, 1, 2, 3, 4, 0, 0, 0, 0, 0, 1, 2, 3, 0, 0, 0]), torch.rand(16), torch.tensor([0, 9, 16])


def features():
    return torch.tensor([1, 0]).int(), torch.tensor([6, 9]), torch.tensor([0, 6]), torch.randint(7, (15,))


def table():
    return torch.randn(20, 8), torch.randn(20), 0.5, torch.int32


CASES = [
    Case("murmur_hash3", lambda: (torch.tensor([5]), 1, 2), peer=("cpu",)),
    Case("create_zch_buffer", lambda: (9, True), peer=("cpu",)),
    Case("zero_collision_hash", probing, label="finding"),
    Case("zero_collision_hash", lambda: probing(torch.int32, 9 * (2**31 - 1)), label="remainders"),
    Case(
        "zero_collision_hash",
        lambda: (torch.randint(99, (80,)), torch.full((64, 1), -1), 8),
        peer=(),
        any_strides=False,
    ),
    Case(
        "init_address_lookup",
        lambda: (torch.full((16,), 7), torch.tensor([0, 9, 16]), torch.tensor([5, 4])),
        peer=("cuda",),
        any_strides=False,
    ),
    Case(
        "prune_embedding_tables",
        lambda: (20, 10, *addresses(), torch.tensor([5, 4])),
        peer=(),  # FBGEMM makes an illegal access on tables this small.
        tolerance=1e-6,
        any_strides=False,
        traceable=False,
    ),
    Case(
        "remap_indices_update_utils",
        lambda: (3, *features(), *addresses()),
        peer=(),
        on_host=(1, 2, 3),
        any_strides=False,
    ),
    Case("embedding_bag_rowwise_prune", table, peer=("cpu",)),
    Case("embedding_bag_rowwise_prune", lambda: (*table(), False, 15), label="at-least", peer=("cpu",)),
    Case("embedding_bag_rowwise_prune", lambda: (*table(), True, 0, 0.1), label="whole", peer=("cpu",)),
    Case("embedding_bag_rowwise_prune", lambda: (*table()[:2], 0.0, torch.int32), label="all-kept", peer=("cpu",)),
]
