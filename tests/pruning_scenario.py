"""Hashing and pruning over several calls, for ours and FBGEMM's to run."""

import sys

import fbgemm_gpu  # noqa: F401
import torch

ops = torch.ops.fbgemm
NAMES = ["inserted", "remapped", "pruned", "reset"]


def copies(*values):
    return [value.cpu().clone() if isinstance(value, torch.Tensor) else value for value in values]


def inserted(device):
    """Ids come one at a time, since on FBGEMM the faster thread wins where two contend."""

    def expiring(step, **more):
        return {"input_metadata": torch.tensor([step + 1]).int().to(device), "eviction_threshold": step - 9, **more}

    variants = {
        "plain": lambda step: {},
        "strict": lambda step: {"disable_fallback": True},
        "expired": lambda step: expiring(step + 10),
        "oldest": lambda step: expiring(step + 10, eviction_policy=1),
        "part": lambda step: {"local_sizes": ids.new_tensor([12]), "offsets": ids.new_tensor([step % 2 * 12])},
        "admitted": lambda step: {
            "opt_in_prob": 50,
            "num_reserved_slots": 4,
            "opt_in_rands": torch.tensor([step * 37 % 100]).int().to(device),
        },
    }
    ids, results = torch.randint(60, (120, 1), generator=torch.Generator().manual_seed(0)).to(device) * 7919, {}
    for name, options in variants.items():
        for wide in (False, True):
            identities, stamps = ops.create_zch_buffer(24, "input_metadata" in options(0), torch.device(device), wide)
            steps = [
                copies(*ops.zero_collision_hash(own, identities, 6, True, metadata=stamps, **options(step)))
                for step, own in enumerate(ids)
            ]
            results[name, wide] = [steps, *copies(identities, stamps)]
    return results


def tables(device, ids):
    offsets, rows = torch.tensor([0, *ids]).cumsum(0).to(device), (torch.tensor(ids) // 3).to(device)
    addresses = torch.zeros(sum(ids), dtype=torch.int64, device=device)
    ops.init_address_lookup(addresses, offsets, rows)
    return addresses, offsets, rows


def remapped(device):
    """Three features on two tables, at steps that count uses and steps that do not."""
    (addresses, offsets, _), generator = tables(device, [90, 300]), torch.Generator().manual_seed(0)
    features = torch.tensor([1, 0, 1]).int(), torch.tensor([40, 25, 35]), torch.tensor([0, 40, 65])
    utilities, results = torch.zeros(len(addresses), device=device), []
    for step, options in [*((step, {}) for step in (0, 9, 10, 18, 37, 38, 113, 116)), (11, {"update_util": True})]:
        indices = torch.randint(90, (100,), generator=generator).to(device)
        rows = ops.remap_indices_update_utils(step, *features, indices, addresses, utilities, offsets, **options)
        results.append(copies(rows, utilities))
    # A feature's full list repeats the ids of its list without repeats.
    indices = torch.arange(100, device=device) % 90
    full = [own[torch.randint(len(own), (70,), generator=generator)] for own in indices.split([40, 25, 35])]
    rows = ops.remap_indices_update_utils(1, *features, indices, addresses, utilities, offsets, full)
    return [*results, copies(rows, utilities)]


def pruned(device, ids=(30_000, 11_500)):
    """Two prunings, of which the second lets uses fade."""
    (addresses, offsets, rows), generator, results = tables(device, ids), torch.Generator().manual_seed(0), []
    for step in (10, 20):
        utilities = torch.randint(1000, (sum(ids),), generator=generator).float().to(device)
        results.append(copies(*ops.prune_embedding_tables(step, 10, addresses, utilities, offsets, rows)))
        results[-1] += copies(addresses, utilities)
    return results


def reset_arguments(cached):
    """Two tables of 50 rows, with 8 and 4 columns. The second is in host memory, and `cached` has some of its rows."""
    tags, location = torch.full((1, 32), -1), 2 if cached else 1
    tags[0, :25] = torch.arange(25) * 2
    placements, ones = torch.tensor([0, location]).int(), torch.ones
    weights = ones(400), ones(200), ones(32 * cached, 8), placements, torch.tensor([0, 0])
    momentum = ones(50), ones(50), torch.tensor([0, 1]).int(), torch.tensor([0, 0])
    rows = torch.tensor([4, 7, 48, 0, 49]), torch.tensor([0, 3, 5]), *torch.tensor([[0, 1], [1, 0]]).int()
    cache = torch.tensor([-1, 0, 50]), tags[: int(cached)], 50 * cached
    return *weights, *momentum, torch.tensor([0, 8, 12]).int(), *rows, *cache


def reset(device):
    """The rows as a lookup would find them, and their momentum."""
    results = []
    for cached in (False, True):
        arguments = [own.to(device) if isinstance(own, torch.Tensor) else own for own in reset_arguments(cached)]
        ops.reset_weight_momentum(*arguments)
        on_device, on_host, lines = arguments[:3]
        if cached:
            on_host.view(50, 4)[::2] = lines[:25, :4]
        results.append(copies(on_device, on_host, lines, *arguments[5:7]))
    return results


def everything(device):
    return {name: globals()[name](device) for name in NAMES}


if __name__ == "__main__":
    function, given = torch.load(sys.argv[1])
    torch.save(globals()[function](*given), sys.argv[1])
