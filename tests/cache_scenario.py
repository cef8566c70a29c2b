"""The operators that fill and flush a cache, for ours and FBGEMM's to run. The way that a row takes is left open."""

import sys

import fbgemm_gpu  # noqa: F401
import torch

ROWS, DIM, SETS = 400, 8, 3
OPERATORS = {"lru_cache_populate", "lfu_cache_populate", "direct_mapped_lru_cache_populate_byte", "lxu_cache_flush"}
OPERATORS |= {"lru_cache_populate_byte", "lfu_cache_populate_byte"}


def filled(device):
    """For each operator, the keys of each set, the rows that a lookup finds, and the table after a flush."""
    ops, results = torch.ops.fbgemm, {}
    with torch.device(device):
        for name in sorted(OPERATORS - {"lxu_cache_flush"}):
            ways, as_bytes = 1 if "direct" in name else 32, "byte" in name
            table, keys = torch.arange(ROWS * DIM).float(), torch.arange(1 if ways == 1 else 40).repeat(2) * 7
            first_keys, tables, starts = torch.tensor([0, ROWS]), torch.zeros(ROWS).int(), torch.tensor([0])
            columns, tags = torch.tensor([0, DIM]).int(), torch.full((SETS, ways), -1)
            lines, fp32 = torch.zeros(SETS * ways, DIM), [torch.zeros(1).byte()] * as_bytes
            weights, rows = (own.view(torch.uint8) if as_bytes else own for own in (table, lines))
            scores = [torch.zeros(ROWS + 1).long()] if "lfu" in name else [1, torch.zeros_like(tags)]
            scores += [torch.zeros_like(tags)] * (ways == 1) + [False] * (not as_bytes)
            getattr(ops, name)(weights, first_keys, ROWS, tables, starts, *fp32, columns, keys, tags, rows, *scores)
            look_up = ops.direct_mapped_lxu_cache_lookup if ways == 1 else ops.lxu_cache_lookup
            found = lines[look_up(keys, tags, ROWS).long()]
            if not as_bytes:
                ops.lxu_cache_flush(table, first_keys, tables, starts, columns, DIM, tags, lines + 0.5, False)
            results[name] = [own.cpu() for own in (tags.sort().values, found, table)]
    return results


if __name__ == "__main__":
    function, given = torch.load(sys.argv[1])
    torch.save(globals()[function](*given), sys.argv[1])
