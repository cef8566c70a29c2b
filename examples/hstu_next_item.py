"""Trains HSTU to predict each user's next movie, with its table in TorchRec, on a GPU if there is one.

python examples/hstu_next_item.py ml-latest-small/ratings.csv

Each user's last ratings are held out, and each is predicted from those before it. A hit is a movie among the ten best
that the user has not rated yet. Recommending the most popular movies is scored in the same way.
"""

import argparse
import csv
import gc
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.experimental.hstu import HSTULayer, split_2D_jagged
from torch import Tensor, nn
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torch.nn import functional
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.optimizers import in_backward_optimizer_filter

COLUMNS = ("userId", "movieId", "timestamp")
TOP = 10
#: A score is a cosine over this.
TEMPERATURE = 0.1


def read_histories(path: Path) -> tuple[list[Tensor], int]:
    """Each user's movies in the order of time, numbered from zero, and how many movies there are."""
    ratings = defaultdict(list)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        if not set(COLUMNS) <= set(reader.fieldnames or ()):
            raise ValueError(f"the first line must name {', '.join(COLUMNS)}, with commas, but has {reader.fieldnames}")
        for row in reader:
            try:
                user, movie, time = (int(row[name]) for name in COLUMNS)
            except (TypeError, ValueError):
                raise ValueError(f"line {reader.line_num} must have whole numbers, but has {row}") from None
            ratings[user].append((time, movie))
    movies = sorted({movie for own in ratings.values() for _, movie in own})
    numbers = {movie: number for number, movie in enumerate(movies)}
    # Files list the ratings of one second by movie, and a model would learn that order.
    shuffle = random.Random(0).random
    ordered = [sorted(sorted(ratings[user]), key=lambda rating: (rating[0], shuffle())) for user in sorted(ratings)]
    return [torch.tensor([numbers[movie] for _, movie in own]) for own in ordered], len(movies)


class NextItem(nn.Module):
    def __init__(self, movies: int, options: argparse.Namespace) -> None:
        super().__init__()
        table = EmbeddingConfig(movies, options.dim, "movies", feature_names=["history", "candidates"])
        self.table = EmbeddingCollection([table], device=torch.device("meta"))
        self.positions = nn.Embedding(options.length, options.dim)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.dropout = nn.Dropout(options.dropout)
        shape = options.dim, options.heads, options.dim // options.heads
        self.layers = nn.ModuleList(
            HSTULayer(*shape, max_seq_len=options.length, dropout=options.dropout) for _ in range(options.layers)
        )

    def forward(self, batch: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        """For each movie of a history but the last: the score of the next one, and those of all candidates."""
        rows = self.table(batch)
        history = rows["history"]
        lengths = history.lengths() - 1
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        past, _ = split_2D_jagged(None, history.values(), offsets_left=offsets, max_len_right=1)
        _, following = split_2D_jagged(None, history.values(), max_len_left=1, offsets_right=offsets)
        positions = torch.ops.fbgemm.offsets_range(offsets[:-1], len(past))
        x = self.dropout(functional.layer_norm(past, past.shape[1:]) + self.positions(positions))
        for layer in self.layers:
            x = layer(x, offsets)
        x = functional.normalize(x) / TEMPERATURE
        candidates = functional.normalize(rows["candidates"].values())
        return (x * functional.normalize(following)).sum(1), x @ candidates.T


def batch_of(histories: list[Tensor], candidates: Tensor, device: torch.device) -> Any:
    """All histories share the candidates, so the first sample holds them."""
    lengths = [*map(len, histories), len(candidates)] + [0] * (len(histories) - 1)
    values = torch.cat([*histories, candidates])
    return KeyedJaggedTensor(["history", "candidates"], values, lengths=torch.tensor(lengths).int()).sync().to(device)


def train(model: nn.Module, histories: list[Tensor], movies: int, options: argparse.Namespace) -> None:
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adam(dense, lr=options.learning_rate)
    # Neighbouring windows share a movie, so that every movie but a user's first is predicted once.
    windows = [
        own[start : start + options.length + 1] for own in histories for start in range(0, len(own) - 1, options.length)
    ]
    for epoch in range(1, options.epochs + 1):
        losses = []
        for chosen in torch.randperm(len(windows)).split(options.batch_size):
            negatives = torch.randint(movies, (options.negatives,))
            of_next, of_negatives = model(batch_of([windows[at] for at in chosen], negatives, options.device))
            loss = (torch.logaddexp(of_next, of_negatives.logsumexp(1)) - of_next).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {float(torch.stack(losses).mean()):.3f}", flush=True)


def hits(scores: Tensor, history: Tensor) -> int:
    """`scores` has a row for each of the history's last movies. A tie counts against the movie."""
    count = 0
    for at, row in enumerate(scores.cpu().clone(), len(history) - len(scores)):
        own = float(row[history[at]])
        row[history[: at + 1]] = -torch.inf
        count += len(row) - int((row < own).sum()) < TOP
    return count


@torch.no_grad()
def model_hits(model: nn.Module, histories: list[Tensor], movies: int, options: argparse.Namespace) -> int:
    count = 0
    for first in range(0, len(histories), 8):
        chosen = histories[first : first + 8]
        windows = [own[-options.length - 1 :] for own in chosen]
        _, scores = model(batch_of(windows, torch.arange(movies), options.device))
        for own, rows in zip(chosen, scores.split([len(window) - 1 for window in windows]), strict=True):
            count += hits(rows[-options.held_out :], own)
    return count


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ratings", type=Path, help=f"a CSV file with the columns {', '.join(COLUMNS)}")
    parser.add_argument("--device", type=torch.device, default="cuda:0" if torch.cuda.is_available() else "cpu")
    sizes = {"dim": 64, "heads": 2, "layers": 2, "length": 100, "negatives": 512, "batch-size": 64, "epochs": 8}
    rates = {"dropout": 0.3, "learning-rate": 0.003, "table-learning-rate": 0.01}
    for name, default in {**sizes, **rates, "held-out": 5}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    for name in [*sizes, "held-out"]:
        if (size := getattr(options, name.replace("-", "_"))) < 1:
            parser.error(f"--{name} must be at least 1, but is {size}")
    if options.held_out > options.length:
        parser.error(f"--held-out must be at most the length, {options.length}, but is {options.held_out}")
    try:
        histories, movies = read_histories(options.ratings)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{options.ratings}: {error}")
    histories = [own for own in histories if len(own) >= options.held_out + 2]
    if not histories:
        parser.error(f"{options.ratings}: no user has {options.held_out + 2} ratings")
    known = [own[: -options.held_out] for own in histories]

    options.device = torch.empty(0, device=options.device).device
    backend = "nccl" if options.device.type == "cuda" else "gloo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    torch.manual_seed(0)
    with options.device:
        model: nn.Module = NextItem(movies, options)
    # The table is updated inside the backward pass.
    table = model.get_submodule("table")
    _apply_optimizer_in_backward(torch.optim.Adam, table.parameters(), {"lr": options.table_learning_rate})
    model = DistributedModelParallel(model, device=options.device)
    train(model, known, movies, options)

    popularity = torch.cat(known).bincount(minlength=movies).float().expand(options.held_out, movies)
    predictions = options.held_out * len(histories)
    of_popular = sum(hits(popularity, own) for own in histories) / predictions
    of_model = model_hits(model.eval(), histories, movies, options) / predictions
    print(f"hit rate at {TOP} of {predictions} predictions: HSTU {of_model:.4f}, most popular {of_popular:.4f}")
    del model, table
    # Gloo's threads end only with their group, and can abort the process if they last until it exits.
    # A model holds the group until it is collected.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
