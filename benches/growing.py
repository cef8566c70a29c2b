"""Times a step of growing tables on a GPU beside that of static tables with the same rows, as a Markdown table."""

import itertools
import tempfile
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from side_by_side import microseconds
from torch import Tensor
from workloads.tables import M, Shape

tbe: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
common: Any = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_common")
ssd: Any = import_module("fbgemm_gpu.tbe.ssd")

SHAPES = {
    "sequence": Shape(10, [2 * M], [128], [10], 10_485, pooling="NONE"),
    "pooled": Shape(26, [2 * M], [128], [8], 8192, traits="ragged"),
}
IDS = 2**50
Batch = tuple[Tensor, Tensor]


def tables(shape: Shape, cache_rows: int | None) -> Any:
    """Static ones, or growing ones with so many rows on the GPU."""
    options = {"optimizer": tbe.OptimType[shape.optimizer], "pooling_mode": tbe.PoolingMode[shape.pooling]}
    if cache_rows is None:
        spec = (shape.rows[0], shape.dims[0], tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        return tbe.SplitTableBatchedEmbeddingBagsCodegen([spec] * shape.count, **options)
    options |= {"backend_type": common.BackendType.DRAM, "l2_cache_size": 32}
    options["kv_zch_params"] = common.KVZCHParams([(0, 1)] * shape.count, [IDS] * shape.count)
    specs = [(IDS, shape.dims[0])] * shape.count
    return ssd.SSDTableBatchedEmbeddingBags(specs, None, cache_rows // 32, tempfile.gettempdir(), **options)


def stepper(module: Any, batches: list[Batch]) -> Callable[[int], None]:
    """Each call trains on the next batch."""
    with torch.no_grad():
        gradient = torch.randn_like(module(*batches[0]))
    turns = itertools.cycle(batches)
    return lambda _: module(*next(turns)).backward(gradient)


def distinct_rows(shape: Shape, batches: list[Batch]) -> int:
    keys = []
    for ids, offsets in batches:
        sizes = offsets[:: shape.samples].diff()
        keys.append(ids + IDS * torch.arange(shape.count, device="cuda").repeat_interleave(sizes))
    return len(torch.cat(keys).unique())


def with_new_ids(shape: Shape, batches: list[Batch]) -> float:
    """The microseconds of a step in which a tenth of the lookups have ids that were never seen."""
    module = tables(shape, 2**24)
    known = stepper(module, batches)
    for number in range(len(batches)):
        known(number)
    fresh = []
    for ids, offsets in batches * 8:
        is_new = torch.rand(len(ids), device="cuda") < 0.1
        fresh.append((torch.where(is_new, torch.randint_like(ids, IDS), ids), offsets))
    step = stepper(module, fresh)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for number in range(len(fresh)):
        step(number)
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / len(fresh)


def with_little_room(shape: Shape, batches: list[Batch]) -> float:
    """Those with room for 80% of the rows in use, once each row has been in RAM."""
    step = stepper(tables(shape, int(0.8 * distinct_rows(shape, batches))), batches)
    for number in range(40):
        step(number)
    return microseconds(step, "cuda")


def main() -> None:
    print("| Case | Static, µs | Growing | Of static's speed | A tenth of the ids new | Room for 80% of the rows |")
    print("|---|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        torch.manual_seed(0)
        batches = [shape.batch("cuda", torch.int64)[:2] for _ in range(4)]
        # An odd factor keeps the rows apart.
        spread = [(ids * 0x2545_F491_4F6D % IDS, offsets) for ids, offsets in batches]
        static = microseconds(stepper(tables(shape, None), batches), "cuda")
        growing = microseconds(stepper(tables(shape, 2**23), spread), "cuda")
        others = f"{with_new_ids(shape, spread):.0f} | {with_little_room(shape, spread):.0f}"
        print(f"| `{name}` | {static:.0f} | {growing:.0f} | {static / growing:.2f} | {others} |", flush=True)


if __name__ == "__main__":
    main()
