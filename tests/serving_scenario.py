"""`serving_scenario.py DEVICE FOLDER` saves and loads TorchRec's collections, on two CPU ranks or one GPU."""

import sys

import process_groups
import pytest
import torch
import torch.distributed as dist
import torchrec
import torchrec_scenarios as scenarios
from fbgemm_gpu._serving import tables as chunking
from fbgemm_gpu.serving import load_tables, read_tables, save_tables
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardingEnv
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias
from torchrec_scenarios import ROWS, TABLES, batch, configs


def exactly(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def pooled(output):
    return torch.cat([output[feature] for feature in ROWS], 1).float().cpu()


def on_cpu(ids):
    """`to` would keep the features that `ids` has split off, on their old device."""
    return torchrec.KeyedJaggedTensor(ids.keys(), ids.values().cpu(), lengths=ids.lengths().cpu())


def unsharded_twin(path):
    """It computes with torch's own `EmbeddingBag`."""
    twin = torchrec.EmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(
                name=name,
                num_embeddings=rows,
                embedding_dim=16 if name == "tag" else 32,
                feature_names=features,
                pooling=torchrec.PoolingType.MEAN if name == "tag" else torchrec.PoolingType.SUM,
            )
            for name, (rows, features) in TABLES.items()
        ]
    )
    load_tables(twin, path)
    return twin


def across_shardings(path):
    first = scenarios.bags(["table", "row", "column"])
    second = scenarios.bags(["column", "node", "copy"])
    for source, target in [(first, second), (second, first)]:
        scenarios.train(source)
        save_tables(source, path)
        assert list(read_tables(path)) == list(TABLES)
        load_tables(target, path)
        ids = batch()
        expected = pooled(source(ids).wait())
        assert_close(pooled(target(ids).wait()), expected)
        assert_close(pooled(unsharded_twin(path)(on_cpu(ids))), expected)

    # The first rank has no part of the first table, and so cannot see its type.
    half = scenarios.bags(["table", "row", "column"], data_type=torchrec.DataType.FP16)
    values = read_tables(path)
    load_tables(half, path)
    save_tables(half, path)
    exactly(read_tables(path), {name: table.half() for name, table in values.items()})

    with pytest.raises(OSError, match="cannot write"):
        save_tables(first, f"{path}-missing/tables")
    with pytest.raises(ValueError, match="no table `a`"):
        load_tables(first, path, names=["a", "b", "c"] if dist.get_rank() == 0 else None)


def as_dtensors(path):
    collection = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), device=torch.device("meta"))
    whole = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig))
    if dist.get_rank() == 0:
        save_tables(whole, path)
    dist.barrier()
    values = read_tables(path)
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    env.output_dtensor = True
    env.device_mesh = dist.device_mesh.init_device_mesh(scenarios.device().type, (dist.get_world_size(),))
    places = dict(zip(TABLES, map(scenarios.placement, ["row", "column", "table"]), strict=True))
    sharder = EmbeddingBagCollectionSharder()
    world = dist.get_world_size()
    plan = scenarios.sharding_plan.construct_module_sharding_plan(
        collection, places, sharder, world, world, scenarios.device().type
    )
    model = DistributedModelParallel(collection, env, scenarios.device(), scenarios.ShardingPlan({"": plan}), [sharder])
    assert all(isinstance(weight, dist.tensor.DTensor) for weight in model.state_dict().values())
    load_tables(model, path)
    load_tables(whole, path)
    ids = batch()
    assert_close(pooled(model(ids).wait()), pooled(whole(on_cpu(ids))))
    save_tables(model, path)
    exactly(read_tables(path), values)


def sequences(path):
    model = scenarios.sequences(["row", "table", "column"])
    save_tables(model, path)
    twin = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig))
    load_tables(twin, path)
    ids = batch()
    found = model(ids).wait()
    for feature, rows in twin(on_cpu(ids)).items():
        exactly(found[feature].values().cpu(), rows.values())


def sharded_by_torch(path):
    model = torch.nn.Sequential(torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig)))
    kind = "cpu" if "gloo" in dist.get_backend() else "cuda"
    fully_shard(model, mesh=init_device_mesh(kind, (dist.get_world_size(),)))
    with pytest.raises(NotImplementedError, match="fully_shard"):
        save_tables(model, path)


def fused(path):
    model = FusedEmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), torch.optim.SGD, {"lr": 0.1})
    save_tables(scenarios.filled(model), path)
    exactly(read_tables(path), {name: model.embedding_bags[name].weight.detach() for name in TABLES})


def quantized(path):
    def make(dtype):
        model = scenarios.Server()
        for collection in model.children():
            quant_prep_enable_quant_state_dict_split_scale_bias(collection)
        return quantize_inference_model(model, quantization_dtype=dtype)

    ids = batch().to(torch.device("cpu"))
    set_propogate_device(True)
    for dtype, sharding in [(torch.int8, "row_wise"), (torch.quint4x2, "column_wise")]:
        model = make(dtype)
        expected = model(ids.values(), ids.lengths())
        save_tables(model, path)
        values = read_tables(path)
        assert list(values) == [f"{collection}.{name}" for collection in ("bags", "sequences") for name in TABLES]
        assert_close(values["sequences.item"][ids["bought"].values()], expected[1])

        wishes = {name: ParameterConstraints(sharding_types=[sharding], min_partition=8) for name in TABLES}
        other = make(dtype)
        del other.sequences
        sharded, _ = shard_quant_model(other, 2, "cpu", "cpu", constraints=wishes)
        assert sum(len(module.embedding_specs) for module in sharded.bags.tbes_configs()) == 2 * len(TABLES)
        names = [f"bags.{name}" for name in TABLES]
        load_tables(sharded, path, names)
        assert_close(pooled(sharded.bags(ids)), pooled(model.bags(ids)))
        save_tables(sharded, path, names)
        exactly(read_tables(path), {name: values[name] for name in names})


def work(folder):
    torch.manual_seed(dist.get_rank())
    # Chunks then cut through the shards.
    chunking._STAGING_ELEMENTS = 400
    for check in (across_shardings, as_dtensors, sequences, sharded_by_torch):
        check(f"{folder}/{check.__name__}")
    # These are not sharded over ranks, so one may save alone.
    if dist.get_rank() == 0:
        for check in (fused, quantized):
            check(f"{folder}/{check.__name__}")


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    process_groups.run(kind, folder, work, folder)
