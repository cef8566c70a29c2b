"""The operators that TorchRec calls around the lookups of a step, on batches from tiny to huge."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Call, offsets_of, operator, with_gradient


class Shape(NamedTuple):
    features: int
    #: On a GPU. The CPU takes a sixteenth of a large batch.
    samples: int
    #: The lengths of bags are uniform, from 0 to this.
    longest: int
    #: The columns of a feature's embedding.
    dim: int


SHAPES = {
    "tiny": Shape(4, 32, 4, 16),
    "usual": Shape(26, 4096, 10, 128),
    "huge": Shape(256, 8192, 24, 64),
    "short": Shape(26, 65536, 1, 16),
    "long": Shape(4, 64, 40000, 512),
}
RANKS = 8
ROWS = 10**6


def sweep(shape: Shape, device: str) -> Iterator[Call]:
    if device == "cpu" and shape.samples > 1024:
        shape = shape._replace(samples=shape.samples // 16)
    lengths = torch.randint(shape.longest + 1, (shape.features * shape.samples,), dtype=torch.int32, device=device)
    ids = torch.randint(ROWS, (int(lengths.sum()),), device=device)
    for part in (_keyed, _sharding, _distinct, _sequences, _requests):
        yield from part(shape, lengths, ids)
    yield from _pooled(shape, device)
    yield from _codecs(shape, device)


def _keyed(shape: Shape, lengths: Tensor, ids: Tensor) -> Iterator[Call]:
    """The methods of `KeyedJaggedTensor`."""
    order = partial(torch.randperm, dtype=torch.int32, device=ids.device)
    offsets = offsets_of(lengths)
    weights = torch.rand(len(ids), device=ids.device)
    by_key = lengths.view(shape.features, -1)
    keys = order(shape.features)
    bags = order(len(lengths))
    key_starts = torch.arange(0, len(lengths) + 1, shape.samples, dtype=torch.int32, device=ids.device)
    yield operator("asynchronous_complete_cumsum", lengths)
    yield operator("offsets_range", offsets[:-1].long(), len(ids))
    yield operator("segment_sum_csr", 1, key_starts, lengths, label="keys")
    yield operator("segment_sum_csr", 1, offsets, weights, label="bags")
    yield operator("permute_2D_sparse_data", keys, by_key, ids, None, len(ids))
    yield operator("permute_2D_sparse_data", keys, by_key, ids, weights, label="weighted-unhinted")
    yield operator("permute_1D_sparse_data", bags, lengths, ids, weights, len(ids))
    yield operator("permute_1D_sparse_data", keys, by_key.sum(1), ids, None, len(ids), label="keys")
    yield operator("invert_permute", bags)
    yield operator("expand_into_jagged_permute", keys, key_starts, key_starts, len(lengths))
    if ids.is_cuda:
        samples = order(shape.samples)
        yield operator("keyed_jagged_index_select_dim1", ids, lengths, offsets, samples, shape.samples, None, len(ids))


def _sharding(shape: Shape, lengths: Tensor, ids: Tensor) -> Iterator[Call]:
    blocks = torch.full((shape.features,), ROWS // RANKS, device=ids.device)
    weights = torch.rand(len(ids), device=ids.device)
    name = "block_bucketize_sparse_features"
    yield operator(name, lengths, ids, False, False, blocks, RANKS)
    yield operator(name, lengths, ids, True, True, blocks, RANKS, weights, label="everything")
    if len(lengths) < 10**6:
        yield operator(name, lengths, ids, False, True, blocks // 16, 16 * RANKS, label="many-ranks")


def _distinct(shape: Shape, lengths: Tensor, ids: Tensor) -> Iterator[Call]:
    if not ids.is_cuda:
        return
    features = torch.arange(shape.features + 1, device=ids.device)
    yield operator("jagged_unique_indices", features * ROWS, features, offsets_of(lengths.long()), ids)
    unique = operator("get_unique_indices", ids, ROWS, True)
    keys, length, counts = torch.ops.fbgemm.get_unique_indices(ids, ROWS, True)
    # FBGEMM leaves the rest of each list unwritten.
    yield unique._replace(result=(keys[:length], length, counts[:length]))
    identities = torch.full((ROWS, 1), -1, device=ids.device)
    known = ids[:ROWS] // 2
    slots = torch.ops.fbgemm.zero_collision_hash(known, identities, 128, True)[0]
    yield operator("zero_collision_hash", known, identities, 128, True)._replace(result=identities[slots])

    filled = identities.clone()
    mixed = torch.where(torch.rand(len(known), device=ids.device) < 0.02, known + ROWS, known)

    def take_new(_: int) -> Tensor:
        """One id in fifty is new."""
        slots: Tensor = torch.ops.fbgemm.zero_collision_hash(mixed, identities.copy_(filled), 128, True)[0]
        return slots

    slots = take_new(0)
    yield Call("zero_collision_hash-new", take_new, identities[slots])


def _sequences(shape: Shape, lengths: Tensor, ids: Tensor) -> Iterator[Call]:
    """The unpooled embeddings of one feature."""
    lengths = lengths[: shape.samples].long()
    offsets = offsets_of(lengths)
    total = int(offsets[-1])
    picks = torch.randperm(shape.samples, device=ids.device)
    rows = torch.randn(total, min(shape.dim, 64), device=ids.device)
    yield operator("jagged_to_padded_dense", ids[:total], [offsets], [shape.longest], label="ids")
    pad = operator("jagged_2d_to_dense", rows, offsets, shape.longest)
    yield pad
    yield operator("dense_to_jagged", pad.run(0), [offsets], total)
    learned = rows.clone().requires_grad_()
    yield with_gradient(operator("jagged_2d_to_dense", learned, offsets, shape.longest), [learned])
    yield operator("jagged_index_select_2d_forward_v2", ids[:total, None], picks, offsets[1:], lengths[picks].cumsum(0))


def _requests(shape: Shape, lengths: Tensor, ids: Tensor) -> Iterator[Call]:
    """The batch as 16 requests."""
    requests = torch.arange(0, shape.samples + 1, shape.samples // 16, dtype=torch.int32, device=ids.device)
    reorder = operator("reorder_batched_ad_lengths", lengths, requests, shape.samples, False)
    yield reorder
    offsets = offsets_of(lengths), offsets_of(reorder.run(0))  # type: ignore[arg-type]
    yield operator("reorder_batched_ad_indices", offsets[0], ids, offsets[1], requests, shape.samples, False, len(ids))


def _pooled(shape: Shape, device: str) -> Iterator[Call]:
    """Each operator without gradients, and then with them."""
    pooled = torch.randn(shape.samples, shape.features * shape.dim, device=device)
    halves = [half.contiguous() for half in pooled.chunk(2, 1)]
    parts = [part.contiguous() for part in pooled.split(shape.dim, 1)]
    yield operator("merge_pooled_embeddings", halves, shape.samples, pooled.device)
    yield operator("merge_pooled_embeddings", parts, shape.samples, pooled.device, label="features")
    # FBGEMM adds to the first tensor in place.
    yield operator("sum_reduce_to_one", [half.clone() for half in halves], pooled.device)
    yield operator("recat_embedding_grad_output_mixed_D", pooled, [pooled.shape[1] // 4] * 4)

    order = torch.randperm(shape.features, device=device)
    starts = torch.arange(shape.features + 1, device=device) * shape.dim
    names = [str(feature) for feature in range(shape.features)]
    middle = shape.features // 2
    regrouping = [names[:middle], names[middle:]], [[shape.dim] * middle] * 2, [names[::2], names[1::2]]
    table = torch.ops.fbgemm.kt_regroup_arguments(pooled, *regrouping)
    picks = list(torch.randint(shape.samples, (shape.features, shape.samples), device=device))
    calls: list[tuple[str, list[Tensor], Callable[[list[Tensor]], tuple[Any, ...]]]] = [
        ("permute_pooled_embs_auto_grad", [pooled], lambda own: (*own, starts, order, starts, order.argsort())),
        ("permute_multi_embedding", halves, lambda own: (own, *table)),
        ("regroup_keyed_tensor", halves, lambda own: (own, *regrouping)),
        ("group_index_select_dim0", parts, lambda own: (own, picks)),
    ]
    for name, inputs, arguments in calls:
        yield operator(name, *arguments(inputs))
        learned = [tensor.detach().requires_grad_() for tensor in inputs]
        yield with_gradient(operator(name, *arguments(learned)), learned)


def _codecs(shape: Shape, device: str) -> Iterator[Call]:
    """What the quantized collectives send."""
    values = torch.randn(shape.samples * shape.features * shape.dim // 32, 32, device=device)
    encode = operator("FloatToFused8BitRowwiseQuantized", values)
    yield encode
    yield operator("Fused8BitRowwiseQuantizedToFloat", encode.run(0))
    encode = operator("FloatToHFP8Quantized", values, 4, 7, 448.0)
    yield encode
    yield operator("HFP8QuantizedToFloat", encode.run(0), 4, 7)
    if device == "cuda":
        encode = operator("FloatToFP8RowwiseQuantized", values.view(-1, 256), True)
        yield encode
        yield operator("FP8RowwiseQuantizedToFloat", encode.run(0), True)
