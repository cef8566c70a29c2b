import torch
from operators import Case

INTS = (torch.int32, torch.int64)
ROWS = (50, 0, 21)


def maps():
    """Every third row is pruned, and the second table is whole."""
    return [torch.where(torch.arange(rows) % 3 == 1, -1, torch.randperm(rows)) for rows in ROWS]


def starts(sizes):
    return torch.tensor([0, *sizes]).cumsum(0)


def batch(dtype):
    lengths = torch.randint(5, (3, 9))
    indices = torch.cat([torch.randint(rows or 99, (int(own.sum()),)) for rows, own in zip(ROWS, lengths, strict=True)])
    return indices.to(dtype), starts(lengths.flatten()).to(dtype)


def insertion(dtype):
    indices, table = torch.cat([torch.arange(rows) for rows in ROWS]), torch.full((96, 2), -1)
    return *(t.to(dtype) for t in (indices, torch.cat(maps()), starts(ROWS), table)), starts([64, 0, 32])


def hash_map(dtype):
    arguments = insertion(dtype)
    torch.ops.fbgemm.pruned_hashmap_insert(*arguments)
    return arguments[3:]


def update(location):
    """INT8, FP16 and INT4 tables of 8, 4 and 16 columns, whose rows are padded to 16 bytes."""
    tables, rows = torch.tensor([2, 0, 1, 0], dtype=torch.int32), torch.tensor([1, 7, 0, 2])
    described = (
        torch.full((3,), location, dtype=torch.int32),
        torch.tensor([0, 128, 256]),
        torch.tensor([2, 1, 3], dtype=torch.uint8),
    )
    buffers = torch.zeros(384, dtype=torch.uint8), torch.zeros(0, dtype=torch.uint8)
    new = torch.randint(256, (64,), dtype=torch.uint8)
    return *buffers, *described, starts([8, 4, 16]).int(), new, tables, rows, torch.arange(5) * 16, 16


def lookup(pooling, output, weighted=False, padding=0):
    """Three features of an INT8 and an INT4 table, or without pooling of two INT8 ones."""
    types, dims = ([2, 2, 2], [8, 8, 8]) if pooling == 2 else ([2, 3, 3], [8, 16, 16])
    rows = torch.randint(256, (200, 16), dtype=torch.uint8)
    rows[:, :4] = torch.rand(200, 2).half().view(torch.uint8)
    indices, offsets = batch(torch.int32)
    indices = torch.cat([indices, indices[:padding]])
    lists = torch.full([3], 3).int(), torch.tensor([0, 1600, 1600]), torch.tensor(types).byte(), starts(dims).int()
    tables = rows.flatten(), rows[0, :0], *lists, sum(dims), 0, 0 if pooling == 2 else 16, 8, 0, 0
    weights = torch.rand(len(indices)) if weighted else None
    return *tables, indices, offsets, pooling, weights, output, None, None, 16


LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"
#: FBGEMM's GPU takes no tables that are placed on the host.
OF_LOOKUPS = {"peer": ("cpu",), "any_strides": False, "tolerance": 1e-5}

CASES = [
    Case(LOOKUP, lambda: lookup(0, 0, weighted=True), **OF_LOOKUPS),
    Case(LOOKUP, lambda: lookup(1, 0, padding=3), label="padded", **OF_LOOKUPS),
    Case(LOOKUP, lambda: lookup(2, 0), label="unpooled", **OF_LOOKUPS),
    Case(LOOKUP, lambda: lookup(2, 2), label="stored", same_on_devices=False, **OF_LOOKUPS),
    Case(LOOKUP.replace("codegen", "uvm_caching_codegen"), lambda: lookup(0, 0), **OF_LOOKUPS),
    *(
        Case("pruned_array_lookup", lambda d=d: (*batch(d), torch.cat(maps()).to(d), starts(ROWS)), label=str(d))
        for d in INTS
    ),
    *(Case("pruned_hashmap_lookup", lambda d=d: (*batch(d), *hash_map(d)), label=str(d)) for d in INTS),
    *(Case("pruned_hashmap_insert", lambda d=d: insertion(d), label=str(d), on_host=range(5)) for d in INTS),
    Case(
        "pruned_array_lookup_from_row_idx",
        lambda: (torch.tensor([4, 3, 77, 20]), torch.tensor([0, 0, 1, 2]).int(), torch.cat(maps()).int(), starts(ROWS)),
    ),
    Case("emb_inplace_update", lambda: update(3), label="host", peer=("cpu",), any_strides=False),
    Case("emb_inplace_update", lambda: update(0), label="device", peer=("cuda",), any_strides=False),
]
