"""TorchRec on one rank with its tables in each tier: `torchrec_tiers.py DEVICE FOLDER`. It raises if any differs."""

import copy
import gc
import sys
from functools import partial

import process_groups
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu import amp
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.serving import save_tables
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import KVZCHTBEConfig
from torch.testing import assert_close
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

DEVICE, FOLDER = torch.device("cuda:0" if sys.argv[1] == "cuda" else "cpu"), sys.argv[2]
ROWS = 1000


def features(seed, rows=ROWS):
    values = torch.randint(rows, (48,), generator=torch.Generator().manual_seed(seed))
    return torchrec.KeyedJaggedTensor(["a", "b"], values, lengths=torch.full((16,), 3)).to(DEVICE)


def shard(module, sharder, placements):
    sizes = {"local_size": 1, "world_size": 1, "device_type": DEVICE.type}
    plan = sharding_plan.construct_module_sharding_plan(module, placements, sharder=sharder, **sizes)
    return torchrec.distributed.DistributedModelParallel(
        module, device=DEVICE, plan=ShardingPlan({"": plan}), sharders=[sharder], init_data_parallel=False
    )


def bags(kernel, rows=ROWS, fused=(), **table):
    configs = [
        torchrec.EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=8, feature_names=[name], **table)
        for name in "ab"
    ]
    settings = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, **dict(fused)}
    placement = (sharding_plan.row_wise if table else partial(sharding_plan.table_wise, 0))(compute_kernel=kernel)
    module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    return shard(module, EmbeddingBagCollectionSharder(fused_params=settings), dict.fromkeys("ab", placement))


def train(model, rows=ROWS):
    outputs = []
    for seed in range(4):
        outputs.append(model(features(seed, rows)).wait().values())
        outputs[-1].square().sum().backward()
    return outputs


def local(state):
    return {name: value.local_shards()[0].tensor.clone().cpu() for name, value in state.items()}


def tiers():
    stored = {"ssd_storage_directory": FOLDER, "cache_load_factor": 0.01}
    kernels = {"key_value": stored}
    if DEVICE.type == "cuda":
        kernels |= {"fused_uvm": {}, "fused_uvm_caching": {"cache_load_factor": 0.01}}
    for kernel, settings in kernels.items():
        plain, model = bags("fused"), bags(kernel, fused=settings)
        model.load_state_dict(plain.state_dict())
        assert_close(train(model), train(plain), rtol=0, atol=0)
        assert_close(local(model.state_dict()), local(plain.state_dict()), rtol=0, atol=0)
        found, expected = (m.fused_optimizer.state_dict()["state"]["embedding_bags.a.weight"] for m in (model, plain))
        assert_close(local(found), local(expected), rtol=0, atol=0)


def loss_scaling():
    """The second step overflows, and is skipped."""
    plain, model = bags("fused"), bags("fused")
    model.load_state_dict(plain.state_dict())
    scaler, optimizer = torch.amp.GradScaler(DEVICE.type, init_scale=256.0), model.fused_optimizer
    amp.attach(scaler, model)
    for seed, factor in [(0, 1), (9, torch.inf), (1, 1), (2, 1), (3, 1)]:
        scaler.scale(model(features(seed)).wait().values().square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    train(plain)
    assert_close(local(model.state_dict()), local(plain.state_dict()), rtol=0, atol=0)


def early_state():
    """A cached table's parameter and `state_dict` are current, and a distributed checkpoint fills them in place."""
    kernel = "fused_uvm_caching" if DEVICE.type == "cuda" else "fused"
    plain, model = bags("fused"), bags(kernel, fused={"cache_load_factor": 0.5})
    model.load_state_dict(plain.state_dict())
    state, parameters = model.state_dict(), dict(model.named_parameters())
    for each in (plain, model, plain, model):
        train(each)
    assert_close(local(state), local(plain.state_dict()), rtol=0, atol=0)
    assert all(torch.equal(parameters[name], own) for name, own in plain.named_parameters())
    checkpoint.save(state, checkpoint_id=f"{FOLDER}/early")
    train(model)
    checkpoint.load(state, checkpoint_id=f"{FOLDER}/early")
    assert_close(model(features(0)).wait().values(), plain(features(0)).wait().values(), rtol=0, atol=0)


def virtual_tables():
    policy = {"virtual_table_eviction_policy": CountBasedEvictionPolicy(), "use_virtual_table": True}
    for kernel in ("ssd_virtual_table", "dram_virtual_table"):
        settings = {"max_l1_cache_size": 1, "l2_cache_size": 1, "kvzch_tbe_config": KVZCHTBEConfig()}
        model = bags(
            kernel, 2**50, {"ssd_storage_directory": f"{FOLDER}/{kernel}", **settings}, total_num_buckets=4, **policy
        )
        assert not torch.equal(train(model, 2**50)[0], train(model, 2**50)[0])
        state, seen = local(model.state_dict()), torch.cat([features(seed, 2**50)["a"].values() for seed in range(4)])
        assert state["embedding_bags.a.weight_id"].flatten().tolist() == seen.unique().tolist()
        assert (state["embedding_bags.a.weight"].shape, state["embedding_bags.a.bucket"].sum()) == ((96, 8), 96)


def resuming():
    policy = {"virtual_table_eviction_policy": CountBasedEvictionPolicy(), "use_virtual_table": True}
    virtual = {"max_l1_cache_size": 1, "l2_cache_size": 1, "kvzch_tbe_config": KVZCHTBEConfig()}
    kinds = [("key_value", {}, {}), ("ssd_virtual_table", virtual, {"total_num_buckets": 4, **policy})]
    for kernel, settings, table in kinds:
        settings = {"ssd_storage_directory": f"{FOLDER}/resumed-{kernel}", **settings}
        model = bags(kernel, ROWS, settings, **table)
        train(model)
        output, state = model(features(0)).wait().values().detach(), local(model.state_dict())
        assert not torch.equal(bags(kernel, ROWS, settings, **table)(features(0)).wait().values(), output)
        del model
        gc.collect()
        model = bags(kernel, ROWS, {**settings, "resume": True}, **table)
        assert_close(model(features(0)).wait().values(), output, rtol=0, atol=0)
        assert_close(local(model.state_dict()), state, rtol=0, atol=0)


def snapshot(model):
    return copy.deepcopy([model.state_dict(), model.fused_optimizer.state_dict()])


def restore(model, saved, optimizer_first=False):
    loads = list(zip((model, model.fused_optimizer), copy.deepcopy(saved), strict=True))
    for target, state in reversed(loads) if optimizer_first else loads:
        target.load_state_dict(state)


def counting(**definition):
    counter = tbe.CounterBasedRegularizationDefinition(tbe.CounterWeightDecayMode.DECOUPLE, **definition)
    mode = {"weight_decay": 0.1, "weight_decay_mode": tbe.WeightDecayMode.COUNTER}
    return {**mode, "counter_based_regularization": counter}


def rolling_back():
    """A checkpoint has its own step, or asks for it, whether or not the model has trained."""
    adam = {"optimizer": EmbOptimType.ADAM}
    stored = {"max_l1_cache_size": 1, "l2_cache_size": 1, "kvzch_tbe_config": KVZCHTBEConfig()}
    virtual = {"virtual_table_eviction_policy": CountBasedEvictionPolicy(), "use_virtual_table": True}
    average = tbe.EmainplaceModeDefinition(3, 0, 0.5)
    cases = [
        ("fused", adam, True),
        ("dram_virtual_table", adam | stored, True),
        ("fused", {"optimizer": EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD, "emainplace_mode": average}, True),
        ("fused", counting(counter_halflife=0, adjustment_iter=2), True),
        ("dram_virtual_table", counting(counter_halflife=0, adjustment_iter=2) | stored, True),
        ("fused", counting(counter_halflife=3), False),
        ("dram_virtual_table", counting(counter_halflife=3) | stored, False),
    ]
    for kernel, settings, asks in cases:
        table = {} if kernel == "fused" else {"total_num_buckets": 2, **virtual}
        model, fresh = (bags(kernel, 50, settings, **table) for _ in range(2))
        train(model, 50)
        saved = snapshot(model)
        model.load_state_dict(copy.deepcopy(saved[0]))
        later = train(model, 50)
        for target, optimizer_first in ((fresh, False), (model, False), (model, True)):
            restore(target, saved, optimizer_first and kernel == "fused")
            if asks:
                with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
                    train(target, 50)
                target.fused_optimizer.set_optimizer_step(4)
            assert_close(train(target, 50), later, rtol=0, atol=0)


def rolling_back_in_place():
    """Dictionaries from before any training are filled, and nothing is loaded."""
    model = bags("fused", 50, {"optimizer": EmbOptimType.ADAM})
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    train(model, 50)
    checkpoint.save(state, checkpoint_id=f"{FOLDER}/in-place")
    later = train(model, 50)
    checkpoint.load(state, checkpoint_id=f"{FOLDER}/in-place")
    with pytest.raises(RuntimeError, match="`set_optimizer_step`"):
        train(model, 50)
    model.fused_optimizer.set_optimizer_step(4)
    assert_close(train(model, 50), later, rtol=0, atol=0)


def editing_state():
    """TorchRec resets evicted rows and averages replicas. Neither is a checkpoint, even around a load of weights."""
    model = bags("fused", 50, {"optimizer": EmbOptimType.ADAM})
    module = model.fused_optimizer.optimizers[0][1].optimizers[0][1]._emb_module
    train(model, 50)
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([1], [0, 1], [0], [0])))
    for view in module.get_optimizer_state()[0].values():
        view.mul_(1)
    model.load_state_dict(model.state_dict())
    train(model, 50)
    assert module.iter == 8


def largest_count():
    model, fresh = (bags("fused", 50, counting(max_counter_update_freq=3)) for _ in range(2))
    train(model, 50)
    restore(fresh, snapshot(model))
    fresh(features(0, 50))
    module = fresh.fused_optimizer.optimizers[0][1].optimizers[0][1]._emb_module
    assert module.max_counter == 5


def accumulating():
    model = bags("fused", fused={"gradient_accumulation_steps": 3})
    saved = snapshot(model)
    first = train(model)
    with pytest.raises(RuntimeError, match="pending gradients"):
        model.state_dict()
    save_tables(model, f"{FOLDER}/accumulating.safetensors")
    restore(model, saved)
    assert_close(train(model), first, rtol=0, atol=0)


def hashed_ids():
    """Zero-collision hashing gives distinct ids distinct rows, and gives them the same ones in evaluation."""
    config = torchrec.EmbeddingBagConfig(name="t", num_embeddings=ROWS, embedding_dim=8, feature_names=["a", "b"])
    eviction = HashZchEvictionConfig(features=[], single_ttl=1)
    policy = {"eviction_policy_name": HashZchEvictionPolicyName.SINGLE_TTL_EVICTION, "eviction_config": eviction}
    hashing = HashZchManagedCollisionModule(ROWS, DEVICE, total_num_buckets=4, input_hash_size=2**50, **policy)
    collection = ManagedCollisionCollection({"t": hashing}, [config])
    tables = torchrec.EmbeddingBagCollection([config], device=DEVICE)
    model = ManagedCollisionEmbeddingBagCollection(tables, collection, return_remapped_features=True)
    output, rows = model(features(0, 2**50))
    output.values().sum().backward()
    assert len(rows.values().unique()) == 48 and rows.values().max() < ROWS
    assert_close(model.eval()(features(0, 2**50))[1].values(), rows.values())


def pruned_in_training():
    """The ids in use come to have rows of their own in tables a tenth of their range."""
    model = bags("fused")
    pruning = GenericITEPModule(dict.fromkeys("ab", 10 * ROWS), model.module._lookups, pruning_interval=5)
    for step in range(12):
        rows = pruning(features(0, 10 * ROWS), step)
        model(rows).wait().values().sum().backward()
    for name in "ab":
        assert len(rows[name].values().unique()) == len(features(0, 10 * ROWS)[name].values().unique())


def work():
    checkpoints = (
        early_state,
        resuming,
        rolling_back,
        rolling_back_in_place,
        editing_state,
        largest_count,
        accumulating,
    )
    for scenario in (tiers, loss_scaling, virtual_tables, *checkpoints, hashed_ids, pruned_in_training):
        scenario()


if __name__ == "__main__":
    process_groups.as_rank(0, 1, DEVICE.type, FOLDER, work)
