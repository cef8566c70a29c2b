"""Trains matrix factorization on MovieLens with tables of each type, and prints the AUC on held-out ratings.

python benches/table_types.py ml-latest-small/ratings.csv

A rating of 4 or more counts as a like. Each seed holds out another fifth of the ratings, and draws other first rows.
"""

import argparse
import csv
import statistics
from pathlib import Path

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.metrics import auc
from torch import Tensor

DIM = 32
BATCH = 512
#: The tables' type, and whether it is rounded stochastically.
KINDS = [
    ("FP32", False),
    ("FP16", True),
    ("BF16", True),
    ("NFP8", True),
    ("INT8", True),
    ("NFP8", False),
    ("INT8", False),
]


def read(path: Path) -> tuple[Tensor, Tensor]:
    """The user and the movie of each rating, each numbered from 0, and whether it is a like."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        ratings = list(csv.DictReader(file))
    columns = [torch.tensor([int(rating[name]) for rating in ratings]) for name in ("userId", "movieId")]
    ids = torch.stack([column.unique(return_inverse=True)[1] for column in columns])
    return ids, torch.tensor([float(rating["rating"]) >= 4 for rating in ratings]).float()


def logits(tables: torch.nn.Module, ids: Tensor) -> Tensor:
    """The first column of a row is its bias."""
    offsets = torch.arange(ids.numel() + 1, device=ids.device)
    user, movie = tables(ids.flatten(), offsets).split(DIM, dim=1)
    return user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)  # type: ignore[no-any-return]


def held_out_auc(ids: Tensor, likes: Tensor, kind: tuple[str, bool], seed: int, epochs: int, rate: float) -> float:
    precision, is_stochastic = kind
    torch.manual_seed(seed)
    order = torch.randperm(len(likes)).to(ids.device)
    held_out, training = order.tensor_split([len(order) // 5])
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    if ids.is_cuda:
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(int(column.max()) + 1, DIM, *place) for column in ids],
        weights_precision=tbe.SparseType[precision],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding=is_stochastic,
        learning_rate=rate,
    )
    tables.init_embedding_weights_uniform(-0.01, 0.01)
    for _ in range(epochs):
        for batch in training.split(BATCH):
            torch.nn.functional.binary_cross_entropy_with_logits(logits(tables, ids[:, batch]), likes[batch]).backward()
    with torch.no_grad():
        labels = likes[None, held_out]
        return float(auc(1, logits(tables, ids[:, held_out])[None], labels, torch.ones_like(labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ratings", type=Path, help="a CSV file with the columns userId, movieId and rating")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=0.02)
    arguments = parser.parse_args()
    ids, likes = (tensor.to(arguments.device) for tensor in read(arguments.ratings))

    print("| Tables | Rounding | Mean AUC | Largest loss against FP32 |\n|---|---|---|---|")
    exact: list[float] = []
    for kind in KINDS:
        seeds = range(arguments.seeds)
        found = [held_out_auc(ids, likes, kind, seed, arguments.epochs, arguments.learning_rate) for seed in seeds]
        exact = exact or found
        loss = max(best - own for best, own in zip(exact, found, strict=True))
        print(f"| {kind[0]} | {'stochastic' if kind[1] else 'nearest'} | {statistics.mean(found):.4f} | {loss:.4f} |")


if __name__ == "__main__":
    main()
