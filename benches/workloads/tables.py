"""Table-batched embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from .call import Call, offsets_of


@dataclass
class Shape:
    """Lists that are shorter than `count` repeat."""

    count: int
    rows: Sequence[int]
    dims: Sequence[int]
    lengths: Sequence[float]
    samples: int
    dtype: str = "fp32"
    #: The exponent of Zipf's law, where 0 is uniform.
    skew: float = 1.05
    #: Any of `ragged`, `weighted` and `vbe`.
    traits: str = ""
    pooling: str = "SUM"
    optimizer: str = "EXACT_ROWWISE_ADAGRAD"
    #: The share of the rows that a cache on the GPU has room for.
    cache: float = 0.0
    #: What the batch is multiplied by, on any device.
    times: int = 1

    def on(self, device: str) -> list[tuple[int, int, float, int]]:
        """Each table's rows, width, mean length and bags. The CPU gets 250 million elements and 400,000 lookups."""
        tables = list(islice(zip(cycle(self.rows), cycle(self.dims), cycle(self.lengths)), self.count))
        cut, samples = 1.0, self.samples
        if device == "cpu":
            cut = max(cut, sum(rows * dim for rows, dim, _ in tables) / 250e6)
            samples = min(samples, max(64, int(400_000 / sum(length for _, _, length in tables))))
        halvings = cycle(range(4) if "vbe" in self.traits else [0])
        return [
            (int(rows / cut) if rows >= 10_000 else rows, dim, length, self.times * samples >> halved)
            for (rows, dim, length), halved in zip(tables, halvings, strict=False)
        ]

    def batch(self, device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        all_lengths, all_ids = [], []
        for rows, _, mean, bags in self.on(device):
            scales = torch.ones(bags, device=device)
            all_lengths.append((mean * (scales.exponential_() if "ragged" in self.traits else scales)).round().long())
            shares = torch.rand(int(all_lengths[-1].sum()), dtype=torch.float64, device=device)
            power = 1 - self.skew
            ranks = torch.lerp(shares.new_ones(()), shares.new_tensor((rows + 1) ** power), shares) ** (1 / power) - 1
            all_ids.append(ranks.long().clamp(max=rows - 1) * 1_000_000_007 % rows)
        ids = torch.cat(all_ids).to(dtype)
        weights = torch.rand(len(ids), device=device) if "weighted" in self.traits else None
        return ids, offsets_of(torch.cat(all_lengths).to(dtype)), weights


M = 1_000_000
#: The tables and bag lengths of MLPerf's DLRM-DCNv2, with at most ten million rows.
CRITEO = [10 * M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10 * M, 3067956, 405282, 10]
CRITEO += [2209, 11938, 155, 4, 976, 14, 10 * M, 10 * M, 10 * M, 590152, 12973, 108, 36]
MULTI_HOT = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
LISTED = [169694, 66932, 3717056, 335, 101083], [128], [4.45, 8.08, 1.55, 9.1, 37.09]
MIXED = [500_000], [4, 8, 16, 32, 64, 92, 128, 160, 256, 384], [1, 1, 3, 8, 20, 2, 50]
MANY = [1000, 50_000, 400_000, 2 * M], [16, 32, 64, 128, 32], [1, 1, 2, 5, 20, 1, 60]

TRAINING = {
    "uniform-fp32": Shape(32, [M], [128], [20], 4096, skew=0),
    "zipf-fp16": Shape(32, [2 * M], [128], [20], 8192, "fp16", traits="ragged"),
    "mlperf": Shape(26, CRITEO, [128], MULTI_HOT, 8192),
    "one-hot-d16": Shape(26, CRITEO, [16], [1], 16384, optimizer="EXACT_SGD"),
    "speclist": Shape(5, *LISTED, 245760, "fp16", 1.2, "ragged"),
    "mixed-dims": Shape(100, *MIXED, 2048, "fp16", traits="ragged weighted"),
    "sequence": Shape(4, [4 * M], [256], [200], 1024, traits="ragged", pooling="NONE"),
    "vbe": Shape(32, [M], [128], [10], 8192, "fp16", traits="ragged vbe"),
    "adam-d512": Shape(8, [500_000], [512], [10], 4096, pooling="MEAN", optimizer="ADAM"),
    "small-batch": Shape(32, [100_000], [64], [10], 128),
    "long-bags": Shape(4, [2 * M], [96], [400], 2048, traits="ragged"),
    "many-tables": Shape(240, *MANY, 4096, traits="ragged"),
}
CACHED = {
    "zipf-fp32": Shape(8, [2 * M], [128], [20], 4096, cache=0.01),
    "zipf-fp16-d64": Shape(16, [4 * M], [64], [10], 8192, "fp16", 1.15, "ragged", cache=0.002),
}
INFERENCE = {
    "int8": Shape(32, [2 * M], [128], [20], 8192, "int8", skew=0),
    "int4": Shape(32, [2 * M], [128], [20], 8192, "int4", skew=0),
    "int4-zipf": Shape(64, [2 * M], [64], [30], 4096, "int4", traits="ragged"),
    "int2": Shape(32, [2 * M], [256], [20], 4096, "int2"),
    "fp16-weighted": Shape(32, [M], [128], [20], 4096, "fp16", traits="weighted"),
    "int8-mlperf": Shape(26, CRITEO, [128], MULTI_HOT, 8192, "int8"),
    "int8-sequence": Shape(4, [4 * M], [128], [200], 1024, "int8", traits="ragged", pooling="NONE"),
    "int8-small-batch": Shape(64, [200_000], [64], [10], 32, "int8"),
}


def training(shape: Shape, device: str) -> Iterator[Call]:
    tbe: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    location = "MANAGED_CACHING" if shape.cache else "DEVICE" if device == "cuda" else "HOST"
    placement = tbe.EmbeddingLocation[location], tbe.ComputeDevice[device.upper()]
    dtype = tbe.SparseType(shape.dtype)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *placement) for rows, dim, _, _ in shape.on(device)],
        optimizer=tbe.OptimType[shape.optimizer],
        pooling_mode=tbe.PoolingMode[shape.pooling],
        weights_precision=dtype,
        learning_rate=0.05,
        eps=0.01,
        **(
            {"cache_load_factor": shape.cache, "cache_precision": dtype, "uvm_host_mapped": True} if shape.cache else {}
        ),
    )
    torch.manual_seed(0)
    batches = [shape.batch(device, torch.int64) for _ in range(4)]
    for table in module.split_embedding_weights():
        table.copy_(torch.rand(table.shape, dtype=table.dtype, device=device) / 5 - 0.1)
    sizes = [[bags] for *_, bags in shape.on(device)] if "vbe" in shape.traits else None

    def lookup(number: int) -> Any:
        return module(*batches[number % 4], batch_size_per_feature_per_rank=sizes)

    def step(number: int) -> None:
        lookup(number).backward(gradients[number % 4])

    forward = torch.no_grad()(lookup)
    gradients, before = [torch.randn_like(forward(number)) for number in range(4)], forward(0)
    step(0)
    change = forward(0) - before
    if not shape.cache:
        yield Call("forward", forward, before)
    yield Call("step", step, change)


def inference(shape: Shape, device: str) -> Iterator[Call]:
    tbe: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    location = tbe.EmbeddingLocation["DEVICE" if device == "cuda" else "HOST"]
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, dim, tbe.SparseType(shape.dtype), location) for rows, dim, _, _ in shape.on(device)],
        pooling_mode=tbe.PoolingMode[shape.pooling],
        device=torch.empty(0, device=device).device,
    )
    module.initialize_weights()
    torch.manual_seed(0)
    batches = [shape.batch(device, torch.int32) for _ in range(4)]
    for codes, parameters in module.split_embedding_weights():
        if parameters is not None:
            codes.copy_(torch.empty(codes.shape, dtype=torch.uint8, device=device).random_())
        halves = codes if parameters is None else parameters
        halves.copy_(torch.rand(len(halves), halves.shape[1] // 2, device=device).div(100).half().view(torch.uint8))
    yield Call("forward", lambda number: module(*batches[number % 4]))
