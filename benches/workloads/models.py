"""Training steps of whole TorchRec models on one rank, with their dense layers and optimizers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .call import Call
from .tables import TRAINING, M, Shape

DENSE_FEATURES = 13
HISTORIES = Shape(4, [4 * M], [128], [200], 2048, traits="ragged", pooling="NONE")


class Ranker(nn.Module):
    """Two towers, each over every other of many pooled features."""

    def __init__(self, tables: nn.Module, dims: list[int]) -> None:
        super().__init__()
        self.tables = tables
        self.groups = [[f"f{table}" for table in range(first, len(dims), 2)] for first in (0, 1)]
        self.towers = nn.ModuleList([nn.Linear(sum(dims[first::2]), 256) for first in (0, 1)])
        self.top = nn.Linear(DENSE_FEATURES + 2 * 256, 1)

    def forward(self, dense: Tensor, sparse: Any) -> Any:
        from torchrec import KeyedTensor

        groups = KeyedTensor.regroup([self.tables(sparse)], self.groups)
        hidden = [tower(group).relu() for tower, group in zip(self.towers, groups, strict=True)]
        return self.top(torch.cat([dense, *hidden], dim=1))


class History(nn.Module):
    """A query from the dense features attends over each history."""

    def __init__(self, tables: nn.Module, dims: list[int], attend: Callable[[Tensor, Any], Tensor]) -> None:
        super().__init__()
        self.tables = tables
        self.attend = attend
        self.query = nn.Linear(DENSE_FEATURES, dims[0])
        self.top = nn.Linear(DENSE_FEATURES + sum(dims), 1)

    def forward(self, dense: Tensor, sparse: Any) -> Any:
        query = self.query(dense)
        pooled = [self.attend(query, history) for history in self.tables(sparse).values()]
        return self.top(torch.cat([dense, *pooled], dim=1))


def padded_attention(query: Tensor, history: Any) -> Tensor:
    """In its cheapest form: histories are cut at three times their mean length, and the padding is not masked."""
    rows: Tensor = history.to_padded_dense(3 * int(HISTORIES.lengths[0]))
    weights = torch.softmax(rows @ query.unsqueeze(2), dim=1)
    return (weights.mT @ rows).squeeze(1)


def ragged_attention(query: Tensor, history: Any) -> Any:
    rows = history.values()
    attend = import_module("fbgemm_gpu.experimental.hstu").single_query_attention
    return attend(query, rows, rows, history.offsets(), scale=1.0)


def collection(shape: Shape, device: str) -> tuple[nn.Module, list[int]]:
    """The tables, still without memory, and their dims."""
    import torchrec

    is_pooled = shape.pooling != "NONE"
    config = torchrec.EmbeddingBagConfig if is_pooled else torchrec.EmbeddingConfig
    kind = torchrec.EmbeddingBagCollection if is_pooled else torchrec.EmbeddingCollection
    tables = [config(rows, dim, f"t{t}", feature_names=[f"f{t}"]) for t, (rows, dim, *_) in enumerate(shape.on(device))]
    return kind(tables, device=torch.device("meta")), [table.embedding_dim for table in tables]


def sharded(model: nn.Module, tables: nn.Module, device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.optimizers import in_backward_optimizer_filter
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    if not dist.is_initialized():
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=0, world_size=1)
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.02, "eps": 0.01})
    whole = {name.split(".")[1]: sharding_plan.table_wise(rank=0) for name, _ in tables.named_parameters()}
    path = next(name for name, module in model.named_modules() if module is tables)
    own_plan = sharding_plan.construct_module_sharding_plan(
        tables, whole, local_size=1, world_size=1, device_type=device
    )
    plan = ShardingPlan({path: own_plan})
    model = DistributedModelParallel(model, device=torch.empty(0, device=device).device, plan=plan)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    return model, torch.optim.Adam(dense, lr=0.001, fused=device == "cuda")


def training(shape: Shape, make: Callable[[nn.Module, list[int]], nn.Module], device: str) -> Iterator[Call]:
    from torchrec import KeyedJaggedTensor

    if device == "cpu":
        shape = replace(shape, rows=[min(rows, 20_000) for rows in shape.rows], samples=64)
    tables, dims = collection(shape, device)
    with torch.device(device):
        model = make(tables, dims)
    model, optimizer = sharded(model, tables, device)
    torch.manual_seed(0)
    keys = [f"f{table}" for table in range(shape.count)]
    batches = []
    for _ in range(4):
        ids, offsets, _ = shape.batch(device, torch.int64)
        sparse = {"values": ids, "lengths": offsets.diff().int()}
        totals = offsets[:: shape.samples].diff().tolist()
        batches.append((torch.randn(shape.samples, DENSE_FEATURES, device=device), sparse, totals))

    def step(number: int) -> Tensor:
        dense, sparse, totals = batches[number % 4]
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            # A loader's batch is a new object, which has cached nothing.
            logits = model(dense, KeyedJaggedTensor(keys, length_per_key=totals, **sparse))
        loss = nn.functional.binary_cross_entropy_with_logits(logits.flatten().float(), (dense[:, 0] > 0).float())
        loss.backward()
        optimizer.step()
        return loss.detach()

    yield Call("step", step, [step(number) for number in range(8)])


def dlrm_dcn(device: str) -> Iterator[Call]:
    """MLPerf's DLRM-DCNv2, at one GPU's share of its batch."""
    from torchrec.models.dlrm import DLRM_DCN

    def make(tables: nn.Module, dims: list[int]) -> Any:
        return DLRM_DCN(tables, DENSE_FEATURES, [512, 256, dims[0]], [1024, 1024, 512, 256, 1], 3, 512)

    return training(TRAINING["mlperf"], make, device)


def ranker(device: str) -> Iterator[Call]:
    return training(TRAINING["many-tables"], Ranker, device)


def padded_history(device: str) -> Iterator[Call]:
    return training(HISTORIES, lambda tables, dims: History(tables, dims, padded_attention), device)


def history(device: str) -> Iterator[Call]:
    """Each package at its best: FBGEMM has no attention that does without padding."""
    if not hasattr(import_module("fbgemm_gpu"), "fbgemm_rs_version"):
        return padded_history(device)
    return training(HISTORIES, lambda tables, dims: History(tables, dims, ragged_attention), device)


MODELS = {"dlrm-dcn": dlrm_dcn, "ranker": ranker, "padded-history": padded_history, "history": history}
