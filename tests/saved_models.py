"""Models that one `fbgemm_gpu` saves and another loads. Each function runs alike on our package and on FBGEMM's."""

import io
import re
import sys
import zipfile
from pathlib import Path

import inference_scenario as scenario
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, PoolingMode

ops = torch.ops.fbgemm
INT8, INT4 = SparseType.INT8, SparseType.INT4


class Tables(torch.nn.Module):
    def __init__(self, device):
        super().__init__()

        def build(types, dims, **options):
            return scenario.build(device, types, dims, **{"output_dtype": SparseType.FP32, **options})[0]

        pruned = scenario.remapping()
        self.mixed = build(scenario.TYPES, [8, 16, 24, 32, 128, 64], feature_table_map=[0, 1, 2, 3, 3, 4, 5])
        self.means = build([INT4], [16], pooling_mode=PoolingMode.MEAN, bounds_check_mode=BoundsCheckMode.NONE)
        self.rows = build([INT8], [16], pooling_mode=PoolingMode.NONE)
        self.by_array = build([INT8] * 7, [16] * 7, index_remapping=[pruned, None] * 3 + [pruned])

    def forward(self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor):
        beyond = torch.where(indices == 3, 1000, indices)
        plain = [self.mixed(beyond, offsets, weights), self.means(indices, offsets), self.rows(indices, offsets)]
        return plain + [self.by_array(indices, offsets)]


def tables(device):
    return Tables(device), scenario.batch(device, 7)


class Hashed(torch.nn.Module):
    """FBGEMM cannot export its hash map, and spoils one of several tables as it loads a script."""

    def __init__(self, device):
        super().__init__()
        pruning = {"index_remapping": [scenario.remapping()], "use_array_for_index_remapping": False}
        self.bags, _ = scenario.build(device, [INT4], [32], output_dtype=SparseType.FP32, **pruning)

    def forward(self, indices: torch.Tensor, offsets: torch.Tensor):
        return [self.bags(indices, offsets)]


def hashed(device):
    return Hashed(device), scenario.batch(device, 1, 2 * scenario.ROWS)[:2]


class Sequences(torch.nn.Module):
    """Every operator that FBGEMM or we trace as another."""

    def forward(self, dense: torch.Tensor, offsets: torch.Tensor, rows: torch.Tensor, picks: torch.Tensor):
        values = ops.dense_to_jagged(dense, [offsets], rows.size(0))[0]
        values = ops.jagged_dense_elementwise_mul(values, [offsets], dense)[0]
        values = ops.jagged_dense_elementwise_add_jagged_output(values, [offsets], dense)[0]
        values = ops.jagged_dense_dense_elementwise_add_jagged_output(values, [offsets], dense, dense * 2)[0]
        weights = ops.jagged_softmax(values, offsets, 6)[0]
        squares = ops.jagged_jagged_bmm(weights, rows, offsets, 6)
        mixed = ops.jagged_dense_bmm(rows, offsets, squares, 6)[0]
        pooled = ops.batched_dense_vec_jagged_2d_mul(dense[:, :, 0].contiguous(), mixed, offsets)
        padded = [ops.jagged_to_padded_dense(mixed, [offsets], [5], 1.5), ops.jagged_2d_to_dense(mixed, offsets, 4)]
        chosen = ops.group_index_select_dim0([pooled, mixed], [picks, picks])
        packed = ops.batch_index_select_dim0(mixed.flatten(), picks, [2], [7], [8])
        return padded + chosen + [packed]


def sequences(device):
    inputs = torch.randn(3, 6, 8), torch.tensor([0, 2, 2, 7]), torch.randn(7, 8), torch.tensor([2, 0])
    return Sequences(), tuple(own.to(device) for own in inputs)


def sharded(device):
    """A TorchRec model, quantized, sharded and traced."""
    import torchrec
    from torchrec.distributed.global_settings import set_propogate_device
    from torchrec.fx import Tracer
    from torchrec.inference.modules import quantize_inference_model, shard_quant_model
    from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

    def configs(kind):
        features = {"user": ["id"], "item": ["seen", "bought"]}
        return [kind(scenario.ROWS, 16, name, feature_names=names) for name, names in features.items()]

    class Server(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig))
            self.sequences = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig))

        def forward(self, ids: torch.Tensor, lengths: torch.Tensor):
            features = torchrec.KeyedJaggedTensor(["id", "seen", "bought"], ids, lengths=lengths)
            return [self.bags(features).values(), self.sequences(features)["bought"].values()]

    model = Server()
    for collection in model.children():
        quant_prep_enable_quant_state_dict_split_scale_bias(collection)
    model = quantize_inference_model(model, per_table_weight_dtype={"user": torch.quint4x2, "item": torch.int8})
    weights = {name: value.clone() for name, value in model.state_dict().items() if ".tbes." not in name}
    set_propogate_device(True)
    model, _ = shard_quant_model(model, compute_device=device, sharding_device=device)
    model.load_state_dict(weights, strict=False)
    indices, offsets, _ = scenario.batch(device, 3)
    model(indices, offsets.diff())
    graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(model)
    set_propogate_device(False)
    return torch.fx.GraphModule(model, graph), (indices, offsets.diff())


def exported(model, inputs):
    if any(hasattr(module, "lxu_cache_locations_list") for module in model.modules()):
        from torchrec.pt2.utils import register_fake_classes

        register_fake_classes()
    return torch.export.export(model, inputs)


def compile_ahead(model, inputs, file):
    torch._inductor.aoti_compile_and_package(exported(model, inputs), package_path=file)


def load_exported(file):
    return torch.export.load(file).module()


#: How to save a model, and how to load it.
FORMS = {
    "script.pt": (lambda model, _, file: torch.jit.save(torch.jit.script(model), file), lambda f: torch.jit.load(f)),
    "trace.pt": (
        lambda model, inputs, file: torch.jit.save(torch.jit.trace(model, inputs, strict=False), file),
        lambda file: torch.jit.load(io.BytesIO(Path(file).read_bytes())),
    ),
    "export.pt2": (lambda model, inputs, file: torch.export.save(exported(model, inputs), file), load_exported),
    "core.pt2": (
        lambda model, inputs, file: torch.export.save(exported(model, inputs).run_decompositions(), file),
        load_exported,
    ),
    "aot.pt2": (compile_ahead, lambda file: torch._inductor.aoti_load_package(file)),
}


def save(folder, device, files):
    """Writes files such as `tables-script.pt`. Returns the inputs of each, and the outputs of its eager model."""
    found, made = {}, {}
    for file in files:
        name, form = file.split("-")
        if name not in made:
            torch.manual_seed(0)
            made[name] = globals()[name](device)
        model, inputs = made[name]
        found[file] = inputs, model(*(own.clone() for own in inputs))
        FORMS[form][0](model, tuple(own.clone() for own in inputs), f"{folder}/{file}")
    return found


def load(folder, inputs):
    return {file: list(FORMS[file.split("-")[1]][1](f"{folder}/{file}")(*own)) for file, own in inputs.items()}


def private_operators(file):
    with zipfile.ZipFile(file) as archive:
        graphs = [archive.read(name) for name in archive.namelist() if name.endswith((".py", ".json"))]
    return {name for text in graphs for name in re.findall(rb"(?:ops\.fbgemm_rs\.|fbgemm_rs::)(\w+)", text)}


def exchange(folder, inputs):
    """Runs the saved models, saves one of its own in their place, and names the libraries of its operators."""
    return load(folder, inputs), save(folder, "cpu", ["sequences-core.pt2"]), sorted(torch.ops.loaded_libraries)


def objects():
    """One object of each class, pickled."""
    counter = torch.classes.fbgemm.AtomicCounter()
    counter.set(-(2**40))
    queue = torch.classes.fbgemm.TensorQueue(torch.tensor([-1]))
    pruned = torch.classes.fbgemm.PrunedMapCPU()
    pruned.insert(*torch.tensor([[5, 900, 7], [1, 0, -1]]).int(), torch.tensor([0, 3]).int(), 1)
    return [torch.tensor(list(torch._C._pickle_save(own)), dtype=torch.uint8) for own in (counter, queue, pruned)]


def use_objects(pickles):
    counter, queue, pruned = (torch._C._pickle_load_obj(bytes(own.tolist())) for own in pickles)
    found = [counter.increment(), counter.get(), counter.decrement(), counter.__obj_flatten__(), counter.reset()]
    found += [counter.get(), queue.pop(), queue.push(torch.ones(1)), queue.push(torch.ones(2)), queue.size()]
    found += [queue.__obj_flatten__(), queue.__getstate__()[0], queue.top(), queue.pop(), queue.pop(), queue.top()]
    found += [pruned.lookup(torch.tensor([900, 7, 5, 6]).to(own), torch.tensor([0, 1, 4]).to(own)) for own in INTS]
    names = "|".join(["AtomicCounter", "TensorQueue", "PrunedMapCPU"])
    return repr(found), sorted(
        str(own) for own in torch._C._jit_get_custom_class_schemas() if re.search(names, str(own))
    )


INTS = (torch.int32, torch.int64)

if __name__ == "__main__":
    function, arguments = torch.load(sys.argv[1])
    torch.save(globals()[function](*arguments), sys.argv[1])
