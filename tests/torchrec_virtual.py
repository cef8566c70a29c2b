"""TorchRec's virtual tables on two CPU ranks or one GPU: `torchrec_virtual.py DEVICE FOLDER`. It raises on a fault."""

import gc
import itertools
import sys

import process_groups
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from fbgemm_gpu.tbe.ssd import KVZCHTBEConfig, SSDTableBatchedEmbeddingBags, pack_virtual_tables, unpack_virtual_tables
from torch.testing import assert_close
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import embedding_configs as configs

DEVICE, FOLDER = torch.device("cuda:0" if sys.argv[1] == "cuda" else "cpu"), sys.argv[2]
ROWS = 2**50
#: Both halves of the range have some.
IDS = torch.arange(64) * (ROWS // 64) + 5
BY_HAND = 3


def features(seed, rank=None):
    generator = torch.Generator().manual_seed(2 * seed + (dist.get_rank() if rank is None else rank))
    values = IDS[torch.randint(len(IDS), (24,), generator=generator)]
    return torchrec.KeyedJaggedTensor(["a", "b"], values, lengths=torch.full((8,), 3)).to(DEVICE)


def build(kernel, pooled, name, policy=configs.CountBasedEvictionPolicy, **fused):
    torch.manual_seed(0)
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    virtual = {"num_embeddings": ROWS, "embedding_dim": 8, "use_virtual_table": True, "total_num_buckets": 4}
    tables = [config(name=t, feature_names=[t], virtual_table_eviction_policy=policy(), **virtual) for t in "ab"]
    collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    module = collection(tables, device=torch.device("meta"))
    settings = {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": 0.1,
        "max_l1_cache_size": 1,
        "l2_cache_size": 1,
        "kvzch_tbe_config": KVZCHTBEConfig(kvzch_eviction_trigger_mode=BY_HAND),
        "ssd_storage_directory": f"{FOLDER}/{kernel}-{pooled}-{name}",
    }
    sharder = (EmbeddingBagCollectionSharder if pooled else EmbeddingCollectionSharder)(fused_params=settings | fused)
    sizes = {"local_size": dist.get_world_size(), "world_size": dist.get_world_size(), "device_type": DEVICE.type}
    placements = dict.fromkeys("ab", sharding_plan.row_wise(compute_kernel=kernel))
    plan = sharding_plan.construct_module_sharding_plan(module, placements, sharder=sharder, **sizes)
    return torchrec.distributed.DistributedModelParallel(
        torch.nn.Sequential(module), device=DEVICE, plan=ShardingPlan({"0": plan}), sharders=[sharder]
    )


def look_up(model, batch):
    output = model(batch).wait()
    return torch.cat([output[name].values() for name in "ab"]) if isinstance(output, dict) else output.values()


def train(model, seeds):
    outputs = []
    for seed in seeds:
        outputs.append(look_up(model, features(seed)))
        (outputs[-1] - 1).square().sum().backward()
    return outputs


def local(state):
    return {name: value.local_shards()[0].tensor.clone() for name, value in state.items()}


def contents(model):
    states = model.fused_optimizer.state_dict()["state"]
    return [local(model.state_dict()), {name: local(state) for name, state in states.items()}]


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def load(model, file):
    saved = torch.load(file, weights_only=False)
    assert model.load_state_dict(saved["model"]) == ([], [])
    model.fused_optimizer.load_state_dict(saved["optimizer"])


def checkpoints(kernel, pooled):
    file = f"{FOLDER}/{kernel}-{pooled}-{dist.get_rank()}.pt"
    model = build(kernel, pooled, "first")
    train(model, range(3))
    torch.save({"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}, file)
    saved = contents(model)
    seen = torch.cat([features(s, rank)["a"].values() for s in range(3) for rank in range(dist.get_world_size())])
    own = seen[seen // (ROWS // dist.get_world_size()) == dist.get_rank()].unique().cpu()
    key = f"0.{'embedding_bags' if pooled else 'embeddings'}.a"
    same(saved[0][f"{key}.weight_id"].flatten(), own)
    same(
        model.state_dict()[f"{key}.weight"].local_shards()[0].tensor.get_weights_by_ids(own), saved[0][f"{key}.weight"]
    )
    assert saved[1][f"{key}.weight"]["a.momentum1"].count_nonzero() == len(own)
    later = train(model, range(3, 6))

    if kernel == "ssd_virtual_table":
        del model
        # The outputs' graphs refer to the module.
        later = [output.detach() for output in later]
        gc.collect()
        model = build(kernel, pooled, "first", resume=True)
        same(contents(model), saved)
        same(train(model, range(3, 6)), later)

    fresh = build(kernel, pooled, "second")
    with pytest.raises(ValueError, match="before the optimizer's"):
        fresh.fused_optimizer.load_state_dict(torch.load(file, weights_only=False)["optimizer"])
    for target in (fresh, model):
        load(target, file)
        same(contents(target), saved)
        same(train(target, range(3, 6)), later)


def distributed_checkpoint():
    def packed(model):
        return pack_virtual_tables({"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()})

    model, fresh = (build("ssd_virtual_table", True, name) for name in ("saved", "loaded"))
    train(model, range(3))
    dcp.save(packed(model), checkpoint_id=f"{FOLDER}/distributed")
    dcp.load(state := packed(fresh), checkpoint_id=f"{FOLDER}/distributed")
    state = unpack_virtual_tables(state)
    fresh.load_state_dict(state["model"])
    fresh.fused_optimizer.load_state_dict(state["optimizer"])
    same(contents(fresh), contents(model))
    same(train(fresh, [3]), train(model, [3]))


def plain_tensors():
    """The rows of all ranks together load under any number of ranks."""
    model = build("dram_virtual_table", True, "plain")
    rows = torch.arange(64 * 8.0).view(64, 8)
    parts = {"weight": rows, "weight_id": IDS[:, None]}
    state = {f"0.embedding_bags.{table}.{name}": part for table in "ab" for name, part in parts.items()}
    model.load_state_dict(dict(state))
    same(local(model.state_dict())["0.embedding_bags.b.weight"], rows.chunk(dist.get_world_size())[dist.get_rank()])
    # As many rows as before, so that only their ids show the wrong order.
    train(model, [0])
    model.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())
    with pytest.raises(ValueError, match="before the optimizer's"):
        model.load_state_dict(state | {"0.embedding_bags.a.weight_id": IDS[:, None] + 1})
    with pytest.raises(ValueError, match="without `.*weight_id`"):
        model.load_state_dict({name: part for name, part in state.items() if name.endswith("weight")})


def plain_state():
    """The optimizer's state follows those rows, in whatever order the ranks were joined."""
    model = build("dram_virtual_table", True, "plain-state")
    sums = torch.arange(64.0)
    parts = {"weight": torch.ones(64, 8), "weight_id": IDS.roll(20)[:, None]}
    model.load_state_dict({f"0.embedding_bags.{table}.{name}": part for table in "ab" for name, part in parts.items()})
    states = {f"0.embedding_bags.{table}.weight": {f"{table}.momentum1": sums.roll(20)} for table in "ab"}
    model.fused_optimizer.load_state_dict({"state": states})
    found = contents(model)[1]["0.embedding_bags.b.weight"]["b.momentum1"]
    same(found, sums.chunk(dist.get_world_size())[dist.get_rank()])


def feature_scores():
    """Every lookup of `a` scores 2, so its most frequent ids stay."""

    def policy():
        scores = {"feature_score_mapping": {"a": 2.0}, "feature_score_default_value": 0.0}
        return configs.FeatureScoreBasedEvictionPolicy(
            training_id_keep_count=5, decay_rate=0.5, enable_auto_feature_score_collection=True, **scores
        )

    model = build("dram_virtual_table", False, "scores", policy)
    train(model, range(4))
    SSDTableBatchedEmbeddingBags.find_all(model)[0].evict_rows()
    state = local(model.state_dict())
    seen = torch.cat([features(s, rank)["a"].values() for s in range(4) for rank in range(dist.get_world_size())]).cpu()
    ids, counts = seen[seen // (ROWS // dist.get_world_size()) == dist.get_rank()].unique(return_counts=True)
    scores = (state["0.embeddings.a.metadata"].flatten() >> 32).int().view(torch.float32)
    same(scores, counts[torch.isin(ids, state["0.embeddings.a.weight_id"])].float())
    same(scores.sort().values, counts.sort().values[-5:].float())


def one_server():
    """All ranks feed one server. A rank's full export leaves the others' rows alone."""
    model = build("dram_virtual_table", False, "served", max_tracked_changes=1000)
    (trainer,) = SSDTableBatchedEmbeddingBags.find_all(model)
    specs = [(name, 1, 8, SparseType.FP32, EmbeddingLocation.HOST) for name in "ba"]
    server = KVEmbeddingInference(specs, feature_table_map=[1, 0], pooling_mode=2, output_dtype=SparseType.FP32)
    for seed in range(3):
        train(model, [seed])
        restarts = seed == 2 and dist.get_rank() == 0
        own = trainer.get_changes(None if restarts else server.get_marks())
        assert own.is_last and (own.since is None) == (seed == 0 or restarts)
        torch.save(own, f"{FOLDER}/changes-{seed}-{dist.get_rank()}.pt")
        dist.barrier()
        for rank in range(dist.get_world_size()):
            server.apply_changes(torch.load(f"{FOLDER}/changes-{seed}-{rank}.pt"))
    batch = features(0)
    same(server(batch.values().cpu(), batch.offsets().cpu().long()), look_up(model, batch).detach().cpu())


def columns():
    """Each rank's directory has its own columns of a stored table, so the ranks cannot trade them."""

    def sharded(ranks):
        table = torchrec.EmbeddingBagConfig(name="a", num_embeddings=10, embedding_dim=8, feature_names=["a"])
        module = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
        settings = {"ssd_storage_directory": f"{FOLDER}/columns", "resume": True}
        sharder = EmbeddingBagCollectionSharder(fused_params=settings)
        placement = {"a": sharding_plan.column_wise(ranks, compute_kernel="key_value")}
        plan = sharding_plan.construct_module_sharding_plan(module, placement, sharder, 2, 2, DEVICE.type)
        return torchrec.distributed.DistributedModelParallel(
            module, device=DEVICE, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    if dist.get_world_size() == 2:
        saved = local(sharded([0, 1]).state_dict())
        gc.collect()
        dist.barrier()
        same(local(sharded([0, 1]).state_dict()), saved)
        gc.collect()
        with pytest.raises(OSError, match="another sharding plan"):
            sharded([1, 0])


def work():
    for kernel, pooled in itertools.product(("dram_virtual_table", "ssd_virtual_table"), (True, False)):
        checkpoints(kernel, pooled)
    for scenario in (distributed_checkpoint, plain_tensors, plain_state, feature_scores, one_server, columns):
        scenario()


if __name__ == "__main__":
    process_groups.run(DEVICE.type, FOLDER, work)
