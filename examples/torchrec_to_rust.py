"""Trains in TorchRec, exports, quantizes, and serves from Rust, with a new model swapped in under load.

cargo build --release -p fbgemm-cli -p fbgemm --bin fbgemm --example serve
python examples/torchrec_to_rust.py target/release
"""

import argparse
import gc
import itertools
import json
import subprocess
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from fbgemm_gpu.serving import save_tables
from torch import Tensor
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

ROWS = 100
#: The bags that the server is asked for. Each table has a feature of its own name.
BAGS = {"user": [7], "history": [3, 8, 8, 40]}


def make_model() -> torch.nn.Module:
    poolings = {"user": PoolingType.SUM, "history": PoolingType.MEAN}
    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=ROWS, embedding_dim=16, feature_names=[name], pooling=pooling)
        for name, pooling in poolings.items()
    ]
    bags = EmbeddingBagCollection(tables=tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.1, "eps": 1e-6})
    model: torch.nn.Module = DistributedModelParallel(bags, device=torch.device("cpu"))
    return model


def pool(model: torch.nn.Module, ids: dict[str, Tensor]) -> dict[str, Tensor]:
    """`ids` are `[samples, bag length]` for each feature."""
    lengths = torch.cat([torch.full([len(own)], own.shape[1], dtype=torch.int32) for own in ids.values()])
    values = torch.cat([own.flatten() for own in ids.values()])
    pooled: dict[str, Tensor] = model(KeyedJaggedTensor(list(ids), values, lengths=lengths)).wait().to_dict()
    return pooled


def train(model: torch.nn.Module) -> None:
    """A user clicks if most of the history has the parity of the user's id."""
    for _ in range(30):
        ids = {"user": torch.randint(ROWS, [256, 1]), "history": torch.randint(ROWS, [256, 3])}
        clicks = (ids["history"] % 2 == ids["user"] % 2).sum(1) >= 2
        pooled = pool(model, ids)
        logits = (pooled["user"] * pooled["history"]).sum(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks.float()).backward()


def publish(model: torch.nn.Module, build: Path, served: Path) -> dict[str, tuple[Tensor, float]]:
    """Returns what each table should answer, and how far quantizing can have moved that."""
    exported = served.with_name("exported.safetensors")
    save_tables(model, exported)
    command: list[str | Path] = [build / "fbgemm", "quantize", exported, served, "--bits", "8", "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    with torch.no_grad():
        pooled = pool(model, {name: torch.tensor([bag]) for name, bag in BAGS.items()})
    return {table["name"]: (pooled[table["name"]][0], table["max_error"] + 1e-6) for table in report["tables"]}


def ask(requests: IO[str], room: threading.Semaphore, stop: threading.Event) -> None:
    """Keeps the server busy."""
    with requests:
        for name, bag in itertools.cycle(BAGS.items()):
            room.acquire()
            if stop.is_set():
                return
            print(name, *bag, file=requests, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the directory with `fbgemm` and `examples/serve`")
    build = parser.parse_args().build.resolve()
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=0, world_size=1)
        model = make_model()
        served = Path(folder) / "model.safetensors"
        train(model)
        expected = {1: publish(model, build, served)}
        command = [build / "examples/serve", served]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout is not None
            room = threading.Semaphore(64)
            stop = threading.Event()
            threading.Thread(target=ask, args=(server.stdin, room, stop), daemon=True).start()
            answers: Counter[int] = Counter()
            try:
                for line in server.stdout:
                    room.release()
                    request, version, values = line.split("\t")
                    pooled, tolerance = expected[int(version)][request.split()[0]]
                    difference = float((torch.tensor(json.loads(values)) - pooled).abs().max())
                    assert difference <= tolerance, line
                    answers[int(version)] += 1
                    if answers.total() == 500:
                        train(model)
                        expected[2] = publish(model, build, served)
                    if answers[2] >= 500:
                        stop.set()
            finally:
                stop.set()
                room.release()
        del model
        # Gloo's threads end only with their group, and can abort the process if they last until it exits.
        # A model holds the group until it is collected.
        gc.collect()
        dist.destroy_process_group()
    for number, count in sorted(answers.items()):
        print(f"version {number}: {count} answers, all as in TorchRec")
    if server.returncode:
        raise SystemExit(server.returncode)


if __name__ == "__main__":
    main()
