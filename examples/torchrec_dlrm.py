"""Trains a DLRM on generated clicks, with its tables sharded over all ranks: by NCCL on GPUs, and else by Gloo.

torchrun --standalone --nproc-per-node 2 examples/torchrec_dlrm.py
"""

import argparse
import gc
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

DENSE_FEATURES = 13


def make_model(options: argparse.Namespace, device: torch.device) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    tables = [
        EmbeddingBagConfig(
            name=f"t{t}", num_embeddings=options.rows, embedding_dim=options.dim, feature_names=[f"f{t}"]
        )
        for t in range(options.tables)
    ]
    bags = EmbeddingBagCollection(tables=tables, device=torch.device("meta"))
    # The tables are updated inside the backward pass, and only the dense layers by `optimizer.step()`.
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.02, "eps": 1e-6})
    wide = [4 * options.dim, 2 * options.dim]
    dlrm = DLRM(bags, DENSE_FEATURES, [*wide, options.dim], [*wide, 1], dense_device=device)
    model = DistributedModelParallel(dlrm, device=device)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    return model, torch.optim.Adam(dense, lr=0.003)


def make_batch(options: argparse.Namespace, random: torch.Generator) -> tuple[Tensor, KeyedJaggedTensor, Tensor]:
    """Ids are skewed toward the first rows. A click depends on a dense feature and on the first id."""
    like: dict[str, Any] = {"generator": random, "device": random.device}
    lengths = torch.randint(1, 2 * options.pooling, (options.tables, options.batch_size), **like)
    ids = (options.rows ** torch.rand(int(lengths.sum()), **like)).long() - 1
    dense = torch.randn(options.batch_size, DENSE_FEATURES, **like)
    clicks = dense[:, 0] + ids[lengths[0].cumsum(0) - lengths[0]] % 2 > 0.5
    keys = [f"f{t}" for t in range(options.tables)]
    return dense, KeyedJaggedTensor(keys=keys, values=ids, lengths=lengths.flatten().int()).sync(), clicks.float()


def train(options: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    model, optimizer = make_model(options, device)
    random = torch.Generator(device).manual_seed(dist.get_rank())

    for first in range(0, options.steps, 20):
        batches = [make_batch(options, random) for _ in range(min(20, options.steps - first))]
        total = torch.zeros((), device=device)
        dist.all_reduce(total)
        float(total)  # waits for the batches, and for the other ranks
        start = time.perf_counter()
        for dense, sparse, clicks in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse).flatten(), clicks)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        mean = float(total) / len(batches)
        if dist.get_rank() == 0:
            milliseconds = 1e3 * (time.perf_counter() - start) / len(batches)
            print(f"step {first + len(batches)}: loss {mean:.5f}, {milliseconds:.2f} ms a step", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "tables": 4,
        "rows": 10_000,
        "dim": 16,
        "pooling": 3,
        "batch-size": 256,
        "steps": 100,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options, device)
    # Gloo's threads end only with their group, and can abort the process if they last until it exits.
    # A model holds the group until it is collected.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
