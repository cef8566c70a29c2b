"""TorchRec programs whose results must not depend on whose `fbgemm_gpu` they import.

`torchrec_scenarios.py DEVICE FOLDER NAME...` runs them on two CPU ranks or one GPU. Each rank saves its tensors.
"""

import io
import sys
from unittest import mock

import fbgemm_gpu
import process_groups
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils._pytree import tree_map_only
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan, train_pipeline
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan
from torchrec.fx import Tracer
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

TABLES = {"user": (60, ["id"]), "item": (37, ["seen", "bought"]), "tag": (11, ["tags"])}
ROWS = {feature: rows for rows, features in TABLES.values() for feature in features}
SAMPLES = 6
OURS = hasattr(fbgemm_gpu, "fbgemm_rs_version")


def device():
    return torch.device("cuda", 0) if dist.get_backend() == "nccl" else torch.device("cpu")


def random(*shape):
    return torch.randn(shape).to(device())


def batch(weighted=False, variable=False):
    """With `variable`, each feature has its own number of bags, which the samples share."""
    # Gloo needs each rank's output to have the same size.
    counts = [*(2 + (f + dist.get_rank()) % 3 for f in range(3)), 5] if variable else [SAMPLES] * len(ROWS)
    lengths = [torch.randint(5, (count,), dtype=torch.int32) for count in counts]
    ids = torch.cat([torch.randint(rows, (int(own.sum()),)) for rows, own in zip(ROWS.values(), lengths, strict=True)])
    more = {"weights": torch.rand(len(ids))} if weighted else {}
    if variable:
        more["stride_per_key_per_rank"] = [[count] for count in counts]
        more["inverse_indices"] = (list(ROWS), torch.stack([torch.randint(count, (SAMPLES,)) for count in counts]))
    return KeyedJaggedTensor(keys=list(ROWS), values=ids, lengths=torch.cat(lengths), **more).to(device())


def parts(keyed):
    return [keyed.values(), keyed.lengths(), keyed.offsets(), keyed.weights_or_none()]


def local(value):
    return [shard.tensor for shard in value.local_shards()] if isinstance(value, ShardedTensor) else [value]


def state(model):
    return {name: [part.clone() for part in local(value)] for name, value in model.state_dict().items()}


def placement(kind):
    ranks = list(range(dist.get_world_size()))
    return {
        "table": lambda: sharding_plan.table_wise(rank=ranks[-1]),
        "row": sharding_plan.row_wise,
        "column": lambda: sharding_plan.column_wise(ranks=[ranks[-1], 0]),
        "node": lambda: sharding_plan.table_row_wise(host_index=0),
        "copy": sharding_plan.data_parallel,
    }[kind]()


def distribute(collection, sharder, places):
    world = dist.get_world_size()
    plan = sharding_plan.construct_module_sharding_plan(
        collection, places, sharder=sharder, local_size=world, world_size=world, device_type=device().type
    )
    model = torch.nn.Sequential(collection)
    return DistributedModelParallel(model, device=device(), sharders=[sharder], plan=ShardingPlan({"0": plan}))


def filled(model):
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for _, value in sorted(model.state_dict().items()):
            for part in local(value):
                part.copy_(torch.randn(part.shape))
    return model


def shard(collection, sharder, kinds):
    """Places each table, gives those that are not copied a fused optimizer, and fills all from torch's seed."""
    kinds = dict(zip(TABLES, kinds, strict=True))
    for name, parameter in collection.named_parameters():
        if kinds[name.split(".")[1]] != "copy":
            _apply_optimizer_in_backward(RowWiseAdagrad, [parameter], {"lr": 0.1, "eps": 1e-3})
    return filled(distribute(collection, sharder, {name: placement(kind) for name, kind in kinds.items()}))


def bags(kinds, weighted=False, data_type=torchrec.DataType.FP32, **sharding):
    """The last table has another width and, without weights, another pooling, which gives it a module of its own."""
    tables = [
        torchrec.EmbeddingBagConfig(
            name=name,
            num_embeddings=rows,
            embedding_dim=16 if name == "tag" else 32,
            feature_names=features,
            pooling=PoolingType.MEAN if name == "tag" and not weighted else PoolingType.SUM,
            data_type=data_type,
        )
        for name, (rows, features) in TABLES.items()
    ]
    collection = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted, device=torch.device("meta"))
    return shard(collection, EmbeddingBagCollectionSharder(**sharding), kinds)


def configs(kind):
    return [
        kind(name=name, num_embeddings=rows, embedding_dim=16, feature_names=own)
        for name, (rows, own) in TABLES.items()
    ]


def sequences(kinds, **sharding):
    collection = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig), device=torch.device("meta"))
    return shard(collection, EmbeddingCollectionSharder(**sharding), kinds)


def train(model, **kind):
    outputs = []
    for _ in range(3):
        found = model(batch(**kind)).wait()
        if isinstance(found, KeyedTensor):
            outputs.append(torch.cat([found[feature] for feature in ROWS], 1))
        else:
            outputs.append(torch.cat([found[feature].to_padded_dense(3) for feature in ROWS]))
        outputs[-1].backward(random(*outputs[-1].shape))
    return outputs, state(model), [p.grad for p in model.parameters() if not hasattr(p, "_in_backward_optimizers")]


def keyed_jagged_tensors():
    found = []
    for keyed in (batch(), batch(weighted=True), batch(variable=True)):
        made = [keyed.permute([3, 0, 0, 2]), *keyed.split([1, 0, 3]), keyed["seen"], *keyed.to_dict().values()]
        found += [parts(each) for each in made]
    keyed = batch(weighted=True)
    jagged = keyed["bought"]
    found += [parts(KeyedJaggedTensor.concat([keyed, batch(weighted=True)]))]
    found += [parts(KeyedJaggedTensor.from_jt_dict(keyed.to_dict())), jagged.to_dense()]
    found += [jagged.to_padded_dense(3, -1), jagged.to_padded_dense_weights(3)]
    return [*found, parts(JaggedTensor.from_dense_lengths(random(SAMPLES, 4, 2), jagged.lengths()))]


def keyed_tensors():
    values = [random(SAMPLES, 12).requires_grad_(), random(SAMPLES, 24).requires_grad_()]
    keyed = [KeyedTensor(["a", "b"], [4, 8], values[0]), KeyedTensor(["c", "d"], [16, 8], values[1])]
    groups = [["d", "a"], ["c", "a", "b"]]
    outputs = [*KeyedTensor.regroup(keyed, groups), *KTRegroupAsDict(groups, ["x", "y"])(keyed).values()]
    return outputs, torch.autograd.grad(outputs, values, [random(*output.shape) for output in outputs])


def pooled():
    return [train(bags(kinds)) for kinds in (["table", "row", "column"], ["column", "node", "copy"])]


def weighted():
    return train(bags(["row", "column", "table"], weighted=True), weighted=True)


def half_precision():
    options = {"stochastic_rounding": False, "output_dtype": SparseType.FP32}
    return train(bags(["table", "row", "column"], data_type=torchrec.DataType.FP16, fused_params=options))


def variable_batches():
    """FBGEMM's modules cannot share an output on the CPU, so there TorchRec is told to join their outputs itself."""
    shares, switch = OURS or device().type == "cuda", torch._utils_internal.justknobs_check

    def decide(name, *rest, **options):
        return shares if name.endswith("preallocated_vbe_merge") else switch(name, *rest, **options)

    with mock.patch.object(torch._utils_internal, "justknobs_check", decide):
        return [train(bags([kind] * 3), variable=True) for kind in ("table", "row", "column")]


def sequence():
    return train(sequences(["row", "table", "column"]))


def sequence_without_duplicates():
    """FBGEMM can drop duplicates only on a GPU. Keeping them gives the same result."""
    return train(sequences(["row", "table", "row"], use_index_dedup=OURS))


def quantized_collectives():
    found = []
    for forward, backward in [(CommType.FP16, CommType.BF16), (CommType.BF16, CommType.FP16)]:
        codecs = get_qcomm_codecs_registry(QCommsConfig(forward, backward), device=device())
        found.append(train(bags(["table", "column", "table"], qcomm_codecs_registry=codecs)))
    return found


def checkpoints():
    """Tables and optimizer state, saved under one plan and loaded under another."""
    models, folder = [bags(["table", "row", "table"]), bags(["row", "table", "table"])], f"{sys.argv[2]}/checkpoint"
    saved, loaded = ({"model": m.state_dict(), "fused": m.fused_optimizer.state_dict()} for m in models)
    train(models[0])
    checkpoint.save(saved, checkpoint_id=folder)
    checkpoint.load(loaded, checkpoint_id=folder)
    models[1].load_state_dict(loaded["model"])
    models[1].fused_optimizer.load_state_dict(loaded["fused"])
    found = []
    for model in models:
        torch.manual_seed(dist.get_rank())
        found.append(train(model))
    torch.testing.assert_close(found[0][0], found[1][0])
    return found


def managed_collisions():
    """More ids than rows, so that some are evicted. FBGEMM cannot reset rows on the CPU, and there a mock does."""
    tables = [torchrec.EmbeddingBagConfig(name="user", num_embeddings=8, embedding_dim=16, feature_names=["id"])]
    remapper = mc_modules.MCHManagedCollisionModule(8, torch.device("meta"), mc_modules.LRU_EvictionPolicy(), 1)
    collection = ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")),
        mc_modules.ManagedCollisionCollection({"user": remapper}, tables),
    )
    _apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.1, "eps": 1e-3})
    model = distribute(collection, ManagedCollisionEmbeddingBagCollectionSharder(), {"user": placement("row")})
    module, outputs = SplitTableBatchedEmbeddingBagsCodegen, []

    def reset(self, pruned_indices, **_):
        self.split_embedding_weights()[0][pruned_indices] = self.split_optimizer_states()[0][0][pruned_indices] = 0

    chosen = module.reset_embedding_weight_momentum if OURS or device().type == "cuda" else reset
    with mock.patch.object(module, "reset_embedding_weight_momentum", autospec=True, side_effect=chosen) as calls:
        for _ in range(4):
            outputs.append(model(batch().split([1, 3])[0])[0].wait().values())
            outputs[-1].backward(random(SAMPLES, 16))
    assert calls.called
    return outputs, state(model)


def inference():
    """Always on the CPU."""
    found = []
    for dtype in (torch.int8, torch.quint4x2):
        pooled_tables = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig))
        model = torch.nn.Sequential(pooled_tables, torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig)))
        served, ids = quantize_inference_model(model, quantization_dtype=dtype), batch().to(torch.device("cpu"))
        found.append([served[0](ids).values(), [rows.values() for rows in served[1](ids).values()]])
    return found


class Ranker(torch.nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, samples):
        pooled = self.collection(samples.sparse_features).values()
        return (pooled.sum(1) - samples.labels).square().mean(), pooled.detach()


def pipelined(pipeline, kernel, **settings):
    """The planner places the tables. On a GPU the next batches arrive on other streams while this one trains."""
    collection = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, collection.parameters(), {"lr": 0.1, "eps": 1e-3})
    model, sharders = Ranker(collection), [EmbeddingBagCollectionSharder(fused_params=settings)]
    wish = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=[kernel])
    topology = Topology(dist.get_world_size(), device().type)
    planner = EmbeddingShardingPlanner(topology, constraints=dict.fromkeys(TABLES, wish))
    plan = planner.collective_plan(model, sharders)
    model = filled(DistributedModelParallel(model, device=device(), sharders=sharders, plan=plan))
    samples = (Batch(torch.zeros(SAMPLES, 1), batch().to(torch.device("cpu")), torch.randn(SAMPLES)) for _ in range(8))
    steps = pipeline(model, torch.optim.SGD([torch.zeros(1)]), device())
    return [steps.progress(samples) for _ in range(8)], state(model)


def pipelines():
    found = [pipelined(train_pipeline.TrainPipelineSparseDist, "fused")]
    if device().type == "cuda":
        cached = {"prefetch_pipeline": True, "cache_load_factor": 0.9}
        found.append(pipelined(train_pipeline.PrefetchTrainPipelineSparseDist, "fused_uvm_caching", **cached))
    return found


def position_weights():
    """The lookup's per-sample weights are parameters."""
    meta = torch.device("meta")
    collection = FeatureProcessedEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), is_weighted=True, device=meta),
        PositionWeightedModuleCollection(dict.fromkeys(ROWS, 4), device=meta),
    )
    _apply_optimizer_in_backward(
        RowWiseAdagrad, collection._embedding_bag_collection.parameters(), {"lr": 0.1, "eps": 1e-3}
    )
    places = dict(zip(TABLES, map(placement, ["table", "column", "table"]), strict=True))
    return train(filled(distribute(collection, FeatureProcessedEmbeddingBagCollectionSharder(), places)))


def fused_collections():
    """Tables with a fused optimizer, and no sharding. TorchRec has the unpooled kind only on a GPU."""
    options = RowWiseAdagrad, {"lr": 0.1, "eps": 1e-3}
    models = [FusedEmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), *options, device=device())]
    outputs = [filled(models[0])(batch()).values()]
    if device().type == "cuda":
        models.append(FusedEmbeddingCollection(configs(torchrec.EmbeddingConfig), *options, device()))
        outputs.append(torch.cat([rows.values() for rows in filled(models[1])(batch()).values()]))
    torch.autograd.backward(outputs, [random(*output.shape) for output in outputs])
    return outputs, [state(model) for model in models]


class Server(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig))
        self.sequences = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig))

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor):
        features = KeyedJaggedTensor(list(ROWS), ids, lengths=lengths)
        return self.bags(features).values(), self.sequences(features)["bought"].values()


def serving():
    """Quantized, sharded, traced, scripted, saved and loaded. FBGEMM's GPU decodes in FP16, so its CPU stands in."""
    kind = device().type if OURS else "cpu"
    model, ids = Server(), batch().to(torch.device(kind))
    for collection in model.children():
        quant_prep_enable_quant_state_dict_split_scale_bias(collection)
    model = quantize_inference_model(model)
    weights = {name: value.clone() for name, value in model.state_dict().items() if ".tbes." not in name}
    set_propogate_device(True)
    sharded, _ = shard_quant_model(model, compute_device=kind, sharding_device=kind)
    sharded.load_state_dict(weights, strict=False)
    eager = sharded(ids.values(), ids.lengths())
    graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(sharded)
    served = torch.fx.GraphModule(sharded, graph)
    # The newest torch has no TorchScript in Python.
    if hasattr(torch.jit, "script"):
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(served), file)
        served = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(served(ids.values(), ids.lengths()), eager)
    set_propogate_device(False)
    return eager


def work(folder, names):
    rank = dist.get_rank()
    results = {}
    for name in names:
        torch.manual_seed(rank)
        results[name] = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), globals()[name]())
    torch.save(results, f"{folder}/{rank}.pt")


if __name__ == "__main__":
    kind, folder, *names = sys.argv[1:]
    process_groups.run(kind, folder, work, folder, names)
