"""The small modules around the tables."""

import copy
import io
import os

import pytest
import torch
from fbgemm_gpu import split_embedding_optimizer_ops as optimizers
from fbgemm_gpu.batched_unary_embeddings_ops import wrap_weight_to_parameter
from fbgemm_gpu.config import FeatureGateName
from fbgemm_gpu.enums import create_enums
from fbgemm_gpu.split_table_batched_embeddings_ops_training_common import check_allocated_vbe_output
from fbgemm_gpu.tbe.config import tensor_to_device
from fbgemm_gpu.utils import FileStore, TorchLibraryFragment, loader, updated_env, writeback_util
from tables import split, step, tbe


def test_gates_follow_the_environment_which_comes_back(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_V2", "0")
    before = dict(os.environ)
    gates = [FeatureGateName.TBE_V2, FeatureGateName.RES_HBM_STREAMING]
    with pytest.raises(KeyError), updated_env({f"FBGEMM_{gate.name}": "1" for gate in gates}):
        assert [gate for gate in FeatureGateName if gate.is_enabled()] == gates
        raise KeyError
    assert os.environ == before and not any(gate.is_enabled() for gate in gates)


def test_a_file_store_keeps_what_it_is_given_and_overwrites_nothing(tmp_path):
    store = FileStore(str(tmp_path)).create_directory("a/b")
    store.write("a/tensor", torch.arange(3)).write("bytes", io.BytesIO(b"old")).write("copy", tmp_path / "bytes")
    with pytest.raises(FileExistsError):
        store.write("copy", io.BytesIO(b"new"))
    with pytest.raises(TypeError):
        store.write("text", io.StringIO("no bytes"))
    with pytest.raises(OSError):
        store.remove_directory("a")
    assert torch.load(store.read("a/tensor")).tolist() == [0, 1, 2] and store.read("copy").read() == b"old"
    store.remove("bytes").remove("bytes").remove_directory("a/b")
    assert [name for name in ("a", "a/b", "bytes", "copy", "text") if store.exists(name)] == ["a", "copy"]
    with pytest.raises(ValueError, match="`bucket` must be a directory"):
        FileStore(str(tmp_path / "copy"))


def test_a_fragment_keeps_the_first_definition_and_kernel():
    fragments = [TorchLibraryFragment("twice") for _ in range(2)]
    for factor, fragment in enumerate(fragments, 2):
        fragment.define("\n scale(Tensor x) -> Tensor\n")
        fragment.register("scale", {"CPU": lambda x, factor=factor: x * factor, "Meta": torch.empty_like})
    assert torch.ops.twice.scale(torch.ones(1)) == 2 and torch.ops.twice.scale(torch.ones(3, device="meta")).is_meta
    with pytest.raises(ValueError, match="`schema` must be"):
        fragments[0].define("scale")


def test_a_library_is_tried_under_its_second_name(tmp_path):
    with pytest.raises(OSError, match="library_(cuda|hip)"):
        loader.load_torch_module(str(tmp_path / "library"))


def test_small_conversions():
    parameter = torch.nn.Parameter(torch.ones(1))
    first, second = wrap_weight_to_parameter([parameter, torch.ones(2)])
    assert first is parameter and isinstance(second, torch.nn.Parameter)
    assert tensor_to_device(torch.empty(2, 3, device="meta"), torch.device("cpu")).is_cpu
    namespace = {}
    create_enums(namespace, lambda: [("Advice", [("first", 3)])])
    assert namespace["Advice"](3).name == "first"


def test_a_shared_output_is_checked():
    output, offsets = torch.empty(9), torch.zeros(3, 2)
    check_allocated_vbe_output(0, [[1, 2, 3], [4, 5, 6]], output, offsets)
    with pytest.raises(ValueError, match="dtype of `vbe_output` must be torch.float16"):
        check_allocated_vbe_output(1, [[1, 2, 3], [4, 5, 6]], output, offsets)
    with pytest.raises(ValueError, match=r"shape of `vbe_output_offsets` must be \[2, 3\]"):
        check_allocated_vbe_output(0, [[1, 2]] * 3, output, offsets)


def test_writing_back_keeps_one_lookup_of_each_row_of_each_table(device):
    lengths = torch.randint(3, (30,))
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    indices = torch.tensor([0, 5, 2**62])[torch.randint(3, (int(offsets[-1]),))]
    features = [1, 0, 1]
    first = {}
    for position, bag in enumerate(torch.arange(30).repeat_interleave(lengths).tolist()):
        first.setdefault((features[bag // 10], int(indices[position])), (position, bag))
    positions, bags = zip(*(first[key] for key in sorted(first)), strict=True)
    batch = (indices.to(device), offsets.to(device), features)
    assert writeback_util.compute_writeback_indices_nobag(*batch).tolist() == list(positions)
    assert writeback_util.compute_writeback_indices(*batch).tolist() == list(bags)


SHAPES = [(30, 8), (4, 8)]


def separate(device, dtype, **options):
    """A module with sparse gradients, and its optimizer."""
    module = split(device, SHAPES, "NONE", dtype=dtype)
    (weights,) = (each for each in module.parameters() if each.numel())
    arguments = optimizers.SplitEmbeddingArgs(module.weights_placements, module.weights_offsets, module.max_D)
    parameters = optimizers.SplitEmbeddingOptimizerParams(weights)
    return module, optimizers.SplitEmbeddingRowwiseAdagrad(parameters, arguments, module.embedding_specs, **options)


def train(module, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        step(module, seed)
        optimizer.step()


@pytest.mark.parametrize("mode", ["NONE", "L2", "DECOUPLE"])
def test_a_separate_optimizer_updates_as_the_fused_one(device, mode):
    decay = {"weight_decay": 0.1 * (mode != "NONE"), "weight_decay_mode": tbe.WeightDecayMode[mode]}
    options = {"learning_rate": 0.1, "eps": 0.05, **decay}
    fused = split(device, SHAPES, "EXACT_ROWWISE_ADAGRAD", gradient_accumulation_steps=2, **options)
    module, optimizer = separate(device, "FP32", **options)
    optimizer.step()
    for update, rate in enumerate([0.1, 0.3, 0.3]):
        optimizer.param_groups[0]["learning_rate"] = rate
        fused.set_learning_rate(rate)
        optimizer.zero_grad()
        for each in (module, fused):
            step(each, 2 * update)
            step(each, 2 * update + 1)
        with torch.no_grad():
            optimizer.step()
    torch.testing.assert_close(module.split_embedding_weights(), fused.split_embedding_weights())
    (state,) = optimizer.state.values()
    torch.testing.assert_close(state["momentum1_dev"], torch.cat([own for (own,) in fused.split_optimizer_states()]))


def test_a_separate_optimizer_resumes_with_the_same_bits(device):
    module, optimizer = separate(device, "FP16", learning_rate=0.2)
    train(module, optimizer, range(2))
    resumed = separate(device, "FP16")
    for new, old in zip(resumed, (module, optimizer), strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    runs = [(module, optimizer), resumed, copy.deepcopy((module, optimizer))]
    before = module.split_embedding_weights()[0].clone()
    for run in runs:
        train(*run, range(2, 4))
    assert not torch.equal(module.split_embedding_weights()[0], before)
    for other, _ in runs[1:]:
        torch.testing.assert_close(other.split_embedding_weights(), module.split_embedding_weights(), rtol=0, atol=0)


def test_optimizer_args_show_the_settings_and_take_changes(device):
    counter = tbe.CounterBasedRegularizationDefinition(tbe.CounterWeightDecayMode.DECOUPLE, counter_halflife=5)
    options = {"weight_decay_mode": tbe.WeightDecayMode.COUNTER, "counter_based_regularization": counter}
    first, second = (split(device, optimizer="EXACT_ROWWISE_ADAGRAD", eps=eps, **options) for eps in (0.5, 0.25))
    given = first.optimizer_args
    assert (given.eps, given.counter_halflife, given.weight_decay_mode, given.regularization_mode) == (0.5, 5, 2, 3)
    first.optimizer_args = given._replace(eps=0.25)
    with pytest.raises(NotImplementedError, match="`max_norm` is now 2"):
        first.optimizer_args = given._replace(max_norm=2.0)
    assert first.optimizer_args == second.optimizer_args
    for module in (first, second):
        step(module, 0)
    torch.testing.assert_close(first.split_embedding_weights(), second.split_embedding_weights(), rtol=0, atol=0)
