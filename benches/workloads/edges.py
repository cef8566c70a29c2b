"""Operators and shapes that suit our kernels least: tiny segments, narrow rows, small inputs and long lists."""

from collections.abc import Iterator
from functools import partial

import torch

from .call import Call, offsets_of, operator, with_gradient


def edges(device: str) -> Iterator[Call]:
    count = 65536 if device == "cuda" else 4096
    normal, below = partial(torch.randn, device=device), partial(torch.randint, device=device)

    offsets = offsets_of(below(11, (count,)))
    rows = normal(int(offsets[-1]), 32)
    yield operator("jagged_dense_bmm", rows, offsets, normal(count, 32, 16), 10)
    yield operator("jagged_jagged_bmm", rows, rows, offsets, 10)
    yield operator("batched_dense_vec_jagged_2d_mul", normal(count, 10), rows, offsets)

    few = rows[: int(offsets[128])].clone().requires_grad_()
    yield with_gradient(operator("jagged_to_padded_dense", few, [offsets[:129]], [10]), [few])

    lengths = below(2, (26 * count,), dtype=torch.int32)
    ids, order = below(10**7, (int(lengths.sum()),)), torch.randperm(len(lengths), dtype=torch.int32, device=device)
    yield operator("permute_1D_sparse_data", order, lengths, ids, normal(len(ids)), len(ids))
    yield operator("offsets_range", offsets_of(lengths[:-1].long()), len(ids))
    yield operator("invert_permute", order)
    lists = lengths[:64_000].view(1000, 64)
    parts = list(ids[: int(lists.sum())].int().split(lists.sum(1).tolist()))
    yield operator("tbe_input_combine_with_length", parts, list(lists), [part.float() for part in parts])

    encode = operator("FloatToFused8BitRowwiseQuantized", normal(64 * count, 16))
    yield encode
    yield operator("Fused8BitRowwiseQuantizedToFloat", encode.run(0))
