"""Calls of the operators of fbgemm-sparse."""

import torch
from operators import Case

I32, I64 = torch.int32, torch.int64


def draw(high, *shape, dtype=I64):
    return torch.randint(high, shape, dtype=dtype)


def offsets_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0).to(lengths.dtype)])


def learned(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return draw(5, *shape).to(dtype)


def summed(dtype, index=I32, scale=1, longest=30):
    offsets = offsets_of(draw(longest, 40, dtype=index))
    return scale, offsets, whole(int(offsets[-1]) * scale, dtype=dtype)


def ranged(dtype):
    offsets = offsets_of(draw(9, 700, dtype=dtype))
    return offsets[:-1], int(offsets[-1])


def expanded():
    lengths, order = draw(9, 30, dtype=I32), torch.randperm(30).int()
    return order, offsets_of(lengths), offsets_of(lengths[order]), int(lengths.sum())


def permuted(shape, order=None, dtype=I32, weighted=True, hinted=True, gradient=False):
    lengths = draw(9, *shape, dtype=dtype)
    order = torch.randperm(shape[0]).int() if order is None else torch.tensor(order, dtype=I32)
    count = int(lengths.sum())
    weights = torch.randn(count).requires_grad_(gradient) if weighted else None
    return order, lengths, draw(1000, count), weights, int(lengths[order].sum()) if hinted else None


def in_runs():
    order, lengths, *rest = permuted((5, 7), [4, 0, 0])
    return order, lengths.flatten(), rest[0], 7, *rest[1:]


def embeddings():
    order, lengths, _, weights, _ = permuted((4, 6))
    return order, lengths, weights


def bucketed(bags=60, dtype=I64, lengths=I32, sizes=(10, 7, 25), buckets=4, extras=True):
    """Ids reach beyond their blocks, and below zero."""
    lengths = draw(12, bags, dtype=lengths)
    ids = draw(130, int(lengths.sum()), dtype=dtype) - 5
    weights = torch.randn(len(ids)) if extras else None
    return lengths, ids, extras, extras, torch.tensor(sizes, dtype=dtype), buckets, weights


def cyclic():
    lengths, ids, *_, weights = bucketed(lengths=I64)
    return lengths, ids, True, 3, weights


def with_rows_of_weights():
    lengths, ids, *rest, _ = bucketed()
    return lengths, ids, *rest, torch.randn(len(ids), 3), 3


def mapped():
    lengths = draw(9, 20)
    mapping = draw(3, int(lengths.sum()))
    return lengths, torch.bincount(mapping * 20 + torch.arange(20).repeat_interleave(lengths), minlength=60), mapping


def packed(counts, by_index, wrap=list):
    rows, widths = [5, 9, 3], [4, 12, 8]
    indices = torch.cat([draw(high, count) for high, count in zip(rows, counts, strict=True)])
    return learned(152), indices, wrap(counts), wrap(rows), wrap(widths), by_index


def ads(broadcast, width=()):
    """The offsets of bags for three features of seven ads, their values, the reordered offsets and the requests."""
    sizes = [2, 1, 4]
    parts = [draw(6, 3, 1 if broadcast else size, dtype=I32) for size in sizes]
    lengths = torch.cat([part.flatten() for part in parts])
    reordered = torch.cat([part.expand(3, size) for part, size in zip(parts, sizes, strict=True)], 1)
    values = torch.randn(int(lengths.sum()), *width) if width else draw(999, int(lengths.sum()))
    return offsets_of(lengths), values, offsets_of(reordered), offsets_of(torch.tensor(sizes, dtype=I32)), 7


def ad_lengths(broadcast, padded=0):
    offsets, _, _, *requests = ads(broadcast)
    return offsets.diff(), *requests, broadcast, padded


def ad_values(broadcast, split=False):
    offsets, values, reordered, *requests = ads(broadcast)
    if split:
        values = list(values.tensor_split(offsets[[3, 6] if broadcast else [6, 9]].tolist()))
    return offsets, values, reordered, *requests, broadcast, int(reordered[-1])


def unary(dtype=torch.float32):
    offsets = offsets_of(draw(6, 3 * 20))
    return learned(2, 19, 1, dtype=dtype), torch.tensor([0, 5, 12, 19]), offsets, draw(5, int(offsets[-1]))


def transposed(dtype=I64, unpooled=False, variable=False, selects=False):
    """The lists of runs get exactly the room that they need, since FBGEMM leaves any more unwritten."""
    first_rows, lengths = torch.tensor([0, 50, 50, 120]), draw(9, 3, 10, dtype=dtype)
    indices, ends = draw(50, int(lengths.sum()), dtype=dtype), offsets_of(lengths.sum(1))
    room = len((indices + first_rows[:3].repeat_interleave(ends.diff())).unique())
    bags = (torch.arange(3)[:, None] << 8 | torch.arange(10)).flatten().int() if variable else None
    rest = (True, ends, 16, 6) if selects else ()
    return first_rows, 7, indices, offsets_of(lengths), unpooled, bags, 8, 255, room, *rest


def layers(dtype):
    return whole(3, 72, dtype=dtype), whole(150, 3, 40, dtype=dtype), whole(3, 40, 72, dtype=dtype)


def into_buffers():
    order, lengths, values, weights, total = permuted((4, 6))
    buffers = torch.zeros_like(lengths), torch.zeros_like(values), torch.zeros_like(weights)
    return order, lengths, values, weights, total, *buffers


def variable(unpooled):
    """Two features, whose samples two ranks share unequally."""
    samples = torch.tensor([[0, 1, 3], [0, 4, 4]], dtype=I32)
    starts = torch.tensor([0, 3, 7], dtype=I32), samples, torch.tensor([0, 4, 36, 44, 44])
    return *starts, torch.tensor([0, 4, 12], dtype=I32), 4 if unpooled else -1, unpooled, 4, 26, 7


BLOCKS = "block_bucketize_sparse_features"
BORDERS = [torch.tensor(borders) for borders in ([0, 5, 5, 40, 90], [0, 30, 31, 70, 101], [0, 1, 2, 3, 50])]
VARIABLE = {"batch_size_per_feature": torch.tensor([25, 0, 35], dtype=I32), "max_B": 35}
TOTALS = {"total_num_blocks": torch.tensor([8, 4, 12])}
SUMS = 1e-5

CASES = [
    Case("asynchronous_complete_cumsum", lambda: (draw(9, 20_000, dtype=I32),)),
    Case("asynchronous_complete_cumsum", lambda: (draw(1 << 40, 3, 50),), label="rows"),
    Case("asynchronous_complete_cumsum", lambda: (draw(9, 0),), label="empty"),
    Case("asynchronous_complete_cumsum", lambda: (whole(3000),), label="floats", peer=("cpu",)),
    Case("asynchronous_batched_complete_cumsum", lambda: (draw(9, 7, 300),)),
    Case("asynchronous_exclusive_cumsum", lambda: (draw(9, 4, 25, dtype=I32),)),
    Case("asynchronous_inclusive_cumsum", lambda: (draw(9, 100),)),
    Case("segment_sum_csr", lambda: summed(torch.float32)),
    Case("segment_sum_csr", lambda: summed(I32, I64, scale=3, longest=900), label="integers"),
    Case("segment_sum_csr", lambda: summed(torch.float16), label="half"),
    Case("offsets_range", lambda: ranged(I64)),
    Case("offsets_range", lambda: ranged(I32), label="narrow"),
    Case("lengths_range", lambda: (draw(9, 50, dtype=I32),)),
    Case("lengths_range", lambda: (torch.tensor([2, 0, 4]), [2, 3]), label="shape"),
    Case("invert_permute", lambda: (torch.randperm(3000).int(),)),
    Case("expand_into_jagged_permute", expanded),
    Case("permute_1D_sparse_data", lambda: permuted((900,))),
    Case("permute_1D_sparse_data", lambda: permuted((6,), [5, 5, 0], I64, False, False), label="repeats"),
    Case("permute_1D_sparse_data", lambda: permuted((6,), []), label="none", peer=("cpu",)),
    Case("permute_2D_sparse_data", lambda: permuted((6, 700))),
    Case("permute_2D_sparse_data", lambda: permuted((6, 7), gradient=True), label="gradient"),
    Case("permute_2D_sparse_data", lambda: permuted((4, 3), [3, 1, 3], I64, True, False), label="repeats"),
    Case("permute_2D_sparse_data", lambda: permuted((4, 3), [3, 1, 3], gradient=True), label="sums", peer=()),
    Case("permute_2D_sparse_data", lambda: permuted((4, 0)), label="no-samples"),
    Case("permute_2D_sparse_data_input1D", in_runs),
    Case("permute_2D_sparse_preallocated_out", into_buffers, peer=()),
    Case("generate_vbe_metadata", lambda: variable(False)),
    Case("generate_vbe_metadata", lambda: variable(True), label="unpooled", peer=("cuda",)),
    Case("get_infos_metadata", lambda: (torch.zeros(1), 9, 64), traceable=False),
    Case("permute_sparse_data", lambda: permuted((5, 8))),
    Case("permute_sparse_features", lambda: permuted((5, 8), dtype=I64)[:4]),
    Case("permute_sequence_embeddings", embeddings),
    Case("bucketize_sparse_features", cyclic),
    Case(BLOCKS, bucketed),
    Case(BLOCKS, lambda: bucketed(3000, I32, I64, extras=False), label="narrow"),
    Case(BLOCKS, lambda: bucketed(0), label="no-samples", peer=("cpu",)),
    Case(BLOCKS, lambda: bucketed(buckets=300, sizes=(1, 0, 2)), label="many-buckets"),
    Case(BLOCKS, bucketed, VARIABLE, label="variable"),
    Case(BLOCKS, bucketed, {"keep_orig_idx": True}, label="keep"),
    Case(BLOCKS, bucketed, {"keep_orig_idx_per_feature": torch.tensor([True, False, True])}, label="keep-some"),
    Case(BLOCKS, lambda: bucketed(sizes=(10, 0, 3)), TOTALS, label="blocks"),
    Case(BLOCKS, bucketed, {"block_bucketize_pos": BORDERS}, label="borders"),
    Case(BLOCKS, lambda: bucketed(sizes=(0, 0, 0)), {"block_bucketize_pos": BORDERS, **TOTALS}, label="scaled"),
    Case(f"{BLOCKS}_2d_weights", with_rows_of_weights),
    Case(f"{BLOCKS}_inference", bucketed, {"return_bucket_mapping": True}),
    Case("populate_bucketized_permute", mapped),
    Case("index_select_dim0", lambda: (learned(9, 2, 4), draw(9, 200)), tolerance=SUMS),
    Case("index_select_dim0", lambda: (draw(99, 9, 3), draw(9, 20, dtype=I32)), label="integers", peer=("cpu",)),
    Case(
        "group_index_select_dim0",
        lambda: ([learned(9, 4 + at % 3) for at in range(35)], [draw(9, 11) for _ in range(35)]),
        tolerance=SUMS,
    ),
    Case(
        "group_index_select_dim0",
        lambda: ([learned(9, 3), draw(9, 4), learned(2, 2, 2)], [draw(9, 5), draw(4, 7, dtype=I32), draw(2, 0)]),
        label="mixed",
        peer=("cpu",),
        peer_gradients=False,
        tolerance=SUMS,
    ),
    Case("batch_index_select_dim0", lambda: packed([7, 20, 1], False), tolerance=SUMS),
    Case("batch_index_select_dim0", lambda: packed([6, 6, 6], True), label="by-index", tolerance=SUMS),
    Case(
        "batch_index_select_dim0_tensor",
        lambda: packed([6, 6, 6], True, torch.tensor),
        on_host=(2, 3, 4),
        tolerance=SUMS,
    ),
    Case("reorder_batched_ad_lengths", lambda: ad_lengths(False)),
    Case("reorder_batched_ad_lengths", lambda: ad_lengths(True), label="broadcast"),
    Case("reorder_batched_ad_lengths", lambda: ad_lengths(False, 9), label="padded", peer=("cpu",)),
    Case("reorder_batched_ad_indices", lambda: ad_values(True)),
    Case("reorder_batched_ad_indices", lambda: ads(False), label="plain"),
    Case("reorder_batched_sequence_embeddings", lambda: ads(False, (8,))),
    Case("cat_reorder_batched_ad_indices", lambda: ad_values(False, True), peer=("cpu",)),
    Case("cat_reorder_batched_ad_indices", lambda: ad_values(True, True), label="broadcast", peer=("cpu",)),
    Case("batched_unary_embeddings", unary, peer=("cuda",), tolerance=SUMS),
    Case("batched_unary_embeddings", unary, label="forward", peer_gradients=False, tolerance=SUMS),
    Case("bottom_k_per_row", lambda: (draw(20, 2, 9, 30), torch.tensor([0, 6]), True), peer=("cpu",)),
    Case(
        "bottom_k_per_row",
        lambda: (draw(20, 2, 9, 30), offsets_of(draw(9, 18)), False),
        label="variable",
        peer=("cpu",),
    ),
    Case("transpose_embedding_input", transposed, peer=("cuda",)),
    Case("transpose_embedding_input", lambda: transposed(I32, unpooled=True), label="unpooled", peer=("cuda",)),
    Case("transpose_embedding_input", lambda: transposed(variable=True), label="variable", peer=("cuda",)),
    Case("transpose_embedding_input", lambda: transposed(unpooled=True, selects=True), label="select", peer=("cuda",)),
    Case("permute102_baddbmm_permute102", lambda: layers(torch.float16)),
    Case("permute102_baddbmm_permute102", lambda: layers(torch.float32), label="single", peer=("cpu",)),
    Case("lengths_range_out", lambda: (torch.zeros(6, dtype=I64), torch.tensor([2, 0, 4]), [6]), peer=("cpu",)),
]
