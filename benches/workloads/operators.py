"""The jagged, sparse and quantize operators. `times` multiplies the batch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .call import Call, offsets_of, operator


def jagged(device: str, times: int = 1) -> Iterator[Call]:
    """Sequences of up to 200 rows of 128 values: 8192 in FP16 on a GPU, and 512 in FP32 on the CPU."""
    count, dtype = (8192 * times, torch.float16) if device == "cuda" else (512 * times, torch.float32)
    normal, lengths = partial(torch.randn, dtype=dtype, device=device), torch.randint(201, (count,), device=device)
    offsets, total = offsets_of(lengths), int(lengths.sum())
    rows, padded = normal(total, 128), normal(count, 200, 128)
    calls: list[tuple[Any, ...]] = [
        ("jagged_to_padded_dense", rows, [offsets], [200]),
        ("dense_to_jagged", padded, [offsets], total),
        ("jagged_dense_elementwise_add_jagged_output", rows, [offsets], padded),
        ("jagged_index_select", rows, lengths, torch.randperm(count, device=device), total),
        ("jagged_softmax", rows, offsets, 200),
        ("jagged_dense_bmm", rows, offsets, normal(count, 128, 64), 200),
        ("jagged_jagged_bmm", rows, normal(total, 64), offsets, 200),
        ("pack_segments", rows, lengths, 200),
    ]
    yield from (operator(*call) for call in calls)


def sparse(device: str, times: int = 1) -> Iterator[Call]:
    """Bags of up to 20 ids: 128 features of 8192 samples on a GPU, and 64 of 2048 on the CPU."""
    features, samples = (128, 8192 * times) if device == "cuda" else (64, 2048 * times)
    lengths = torch.randint(21, (features * samples,), dtype=torch.int32, device=device)
    total, order = int(lengths.sum()), partial(torch.randperm, dtype=torch.int32, device=device)
    ids, dims = torch.randint(10**6, (total,), device=device), torch.tensor([16, 64, 128, 32], device=device)
    dims, moves = dims.repeat(features // 4), order(features).long()
    pooled = torch.randn(samples, int(dims.sum()), device=device)
    yield operator("asynchronous_complete_cumsum", lengths)
    yield operator("asynchronous_complete_cumsum", lengths[:256], label="tiny")
    yield operator("permute_2D_sparse_data", order(features), lengths.view(features, -1), ids, None, total)
    yield operator("permute_1D_sparse_data", order(len(lengths)), lengths, ids, None, total)
    yield operator("block_bucketize_sparse_features", lengths, ids, False, False, torch.full_like(dims, 10**6 // 8), 8)
    yield operator("offsets_range", offsets_of(lengths[:-1].long()), total)
    yield operator("segment_sum_csr", 1, offsets_of(lengths), torch.rand(total, device=device))
    yield operator("permute_pooled_embs", pooled, offsets_of(dims), moves, offsets_of(dims[moves]), moves.argsort())


def quantize(device: str, times: int = 1) -> Iterator[Call]:
    """Rows of 128 values: a million on a GPU, and a tenth of that on the CPU."""
    rows = torch.randn(times * (10**6 if device == "cuda" else 10**5), 128, device=device)
    for stem, rest in [("Fused8BitRowwiseQuantized", ()), ("FusedNBitRowwiseQuantizedSBHalf", (4,))]:
        encode = operator(f"FloatTo{stem}", rows, *rest)
        yield encode
        yield operator(f"{stem}ToFloat", encode.run(0), *rest)
    yield operator("FloatToHFP8Quantized", rows, 4, 7, 448.0)
    if device == "cuda":
        yield operator("FloatToFP8RowwiseQuantized", rows, True)
