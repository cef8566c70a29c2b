"""A trainer keeps a quantized server fresh, while old ids are evicted and new ones arrive.

    python examples/fresh_server.py

After each step the server asks for one chunk of what has changed. Half way, the trainer crashes and resumes from an
older checkpoint, and the server follows it back.
"""

import argparse
import pickle
import tempfile

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.ssd import Changes, EvictionPolicy, KVZCHParams, SSDTableBatchedEmbeddingBags
from torch import Tensor

DIM = 16
BATCH = 256
#: The ids in use at one time, and how many of them are replaced in each step.
POPULAR = 1000
TURNOVER = 50
CHUNK_ROWS = 512


def open_trainer(directory: str) -> SSDTableBatchedEmbeddingBags:
    """Every 10 steps counts are halved, and the rows whose count falls below 1 go."""
    policy = EvictionPolicy(
        eviction_trigger_mode=1,
        eviction_step_intervals=10,
        eviction_strategy=1,
        counter_thresholds=[1],
        counter_decay_rates=[0.5],
    )
    growing = KVZCHParams(eviction_policy=policy)
    return SSDTableBatchedEmbeddingBags([(2**62, DIM)], None, 1024, directory, learning_rate=0.1, kv_zch_params=growing)


def ids_in_use(step: int, device: torch.device) -> Tensor:
    """Scattered over all 64 bits, as hashes are."""
    return torch.arange(step * TURNOVER, step * TURNOVER + POPULAR, device=device) * 0x2545F4914F6CDD1D


def one_per_bag(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ids, torch.arange(len(ids) + 1, device=ids.device)


def train(trainer: SSDTableBatchedEmbeddingBags, step: int, device: torch.device) -> None:
    ids = ids_in_use(step, device)[torch.randint(POPULAR, (BATCH,))]
    targets = (ids[:, None] >> torch.arange(40, 40 + DIM, device=device) & 1).float()
    (trainer(*one_per_bag(ids)) - targets).square().sum().backward()


def send_chunk(trainer: SSDTableBatchedEmbeddingBags, server: KVEmbeddingInference) -> Changes:
    """Marks are strings and chunks can be pickled, so any transport will do."""
    message = pickle.dumps(trainer.get_changes(server.get_marks(), CHUNK_ROWS))
    changes: Changes = pickle.loads(message)
    server.apply_changes(changes)
    return changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = options.device
    location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    spec = ("items", 1, DIM, SparseType.INT8, location)
    server = KVEmbeddingInference([spec], device=device, output_dtype=SparseType.FP32, embedding_cache_mode=True)

    with tempfile.TemporaryDirectory() as directory:
        trainer = open_trainer(directory)
        sent = []
        for step in range(options.steps):
            train(trainer, step, device)
            if step == options.steps // 3:
                trainer.flush()
            if step == options.steps // 2:
                del trainer
                trainer = open_trainer(directory)
            sent.append(send_chunk(trainer, server))
        while not sent[-1].is_last:
            sent.append(send_chunk(trainer, server))

        batch = one_per_bag(torch.cat([ids_in_use(step, device) for step in range(options.steps)]).unique())
        kept = trainer.split_embedding_weights()[1]
        assert kept is not None
        exists = torch.isin(batch[0], kept[0].to(device))
        with torch.no_grad():
            error = (server(*batch) - trainer(*batch) * exists[:, None]).abs().max()

    tables = [changes.tables[0] for changes in sent]
    print(f"chunks: {len(sent)}, full exports: {sum(changes.since is None for changes in sent)}")
    print(f"rows sent: {sum(len(t.ids) for t in tables)}, evicted: {sum(len(t.evicted) for t in tables)}")
    print(f"rows kept: {int(exists.sum())} of {len(exists)}, largest error: {float(error):.4f}")


if __name__ == "__main__":
    main()
