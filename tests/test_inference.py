"""The inference module, against FBGEMM and plain PyTorch."""

import copy
import io

import inference_scenario as scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_embedding_inference_converter import SplitEmbInferenceConverter
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_gpu.tbe.utils import dequantize_embs, fake_quantize_embs
from inference_scenario import ROWS, Module, batch, build, remapping
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

FP32, INT8, INT4 = SparseType.FP32, SparseType.INT8, SparseType.INT4


def values_of(module):
    pairs = zip(module.split_embedding_weights(), module.embedding_specs, strict=True)
    return [dequantize_embs(*pair, spec[3], module.use_cpu).float() for pair, spec in pairs]


def reference(tables, indices, offsets, weights):
    bags, pooled = (len(offsets) - 1) // len(tables), []
    for t, table in enumerate(tables):
        own = offsets[t * bags : (t + 1) * bags + 1].long()
        rows = slice(own[0], own[-1])
        options = {"mode": "sum", "per_sample_weights": weights[rows], "include_last_offset": True}
        pooled.append(torch.nn.functional.embedding_bag(indices[rows].long(), table, own - own[0], **options))
    return torch.cat(pooled, 1)


def test_agrees_with_the_peer(device, on_peer, strict):
    ours, theirs = scenario.everything(device), on_peer("everything", device, script="inference_scenario.py")
    assert ours["signatures"] == theirs["signatures"]
    assert_close(ours["layouts"], theirs["layouts"], rtol=0, atol=0, equal_nan=True)
    found_on_device = scenario.lookups(device)
    for name, expected in theirs["lookups on the cpu"].items():
        for found, due in zip(tree_leaves(found_on_device[name]), tree_leaves(expected), strict=True):
            tolerance = max(torch.finfo(due.dtype).eps, 1e-5)
            assert_close(
                found.cpu(), due, rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
            )
    for found, due in zip(ours["codes"], theirs["codes"], strict=True):
        if device == "cuda":
            assert found.shape == due.shape
            found, due = (torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(own.view(-1, 24)) for own in (found, due))
        # On a GPU, sums that differ in their last bits may round to neighbouring codes.
        assert_close(found, due, rtol=0, atol=float(due.abs().max()) / 127 if device == "cuda" else 0)


def test_bf16_odd_widths_strides_and_mixed_index_types(device, strict):
    types, dims = [SparseType.INT2, SparseType.BF16, INT8, FP32, INT4], [4, 3, 1, 5, 6]
    module, _ = build(device, types, dims, row_alignment=1, cacheline_alignment=False, output_dtype=FP32)
    indices, offsets, weights = batch(device, 5)
    expected = reference(values_of(module), indices, offsets, weights)
    assert_close(module(indices.long().repeat_interleave(2)[::2], offsets, weights.double()), expected)
    assert_close(module(indices.cpu(), offsets.cpu(), weights.cpu()), expected)
    assert module(indices[:0], offsets[:1]).shape == (0, 19)


@pytest.mark.parametrize("use_array", [True, False])
def test_pruned_shared_tables_take_updates_and_bad_indices(device, use_array, strict):
    options = {"index_remapping": [None, remapping()], "use_array_for_index_remapping": use_array}
    module, _ = build(device, [INT4, FP32], [8, 4], feature_table_map=[1, 0, 1], output_dtype=FP32, **options)
    rows = torch.tensor([[1.0] * 4, [2.0] * 4, [3.0] * 4, [4.0] * 4])
    module.embedding_inplace_update_internal([1, 1, 1, 1], [58, 0, 1, 58], rows.view(torch.uint8))
    indices, offsets = torch.tensor([58, 1, 5, 60], device=device), torch.tensor([0, 2, 3, 4], device=device)
    assert_close(module(indices, offsets)[0].cpu(), torch.cat([rows[3], values_of(module)[0][5].cpu(), rows[1]]))
    assert indices.tolist() == [58, 1, 5, 60]


def test_bad_input_is_named_and_changes_nothing(device, strict):
    module, _ = build(device, [INT8], [12], bounds_check_mode=BoundsCheckMode.FATAL)
    before, place = module.split_embedding_weights(False)[0][0].clone(), scenario.location(device)
    good, row = torch.tensor([0, 1], device=device), torch.ones(1, 16, dtype=torch.uint8)
    for call, error, message in [
        (lambda: module(good[1:] * 30, good), RuntimeError, r"`indices\[0\]`.* is 30"),
        (lambda: module(good[1:].float(), good), RuntimeError, "`indices`.* is f32"),
        (lambda: module(good[1:], good, torch.ones(2)), RuntimeError, "`per_sample_weights`"),
        (
            lambda: module.embedding_inplace_update([0, 0], [[1], [30]], [row, row]),
            ValueError,
            "`update_row_indices`.* 30",
        ),
        (lambda: module.embedding_inplace_update([0], [[1]], [row[:, 1:]]), ValueError, r"`update_weights`.*\(1, 15\)"),
        (lambda: module.embedding_inplace_update([1], [[1]], [row]), ValueError, "`update_table_indices`.* 1"),
        (lambda: module.assign_embedding_weights([(before[:, 4:], None)]), ValueError, "table 0"),
        (lambda: module.set_index_remappings([torch.tensor([30])]), ValueError, r"`index_remapping\[0\]`.* 30"),
        (lambda: Module([("", 3, 3, INT4, place)]), ValueError, r"`tables\[0\].dim`.* is 3"),
        (lambda: Module([("", -3, 4, INT4, place)]), ValueError, "`embedding_specs`.* -3"),
        (lambda: Module([("", 3, 4, INT4, place)], reverse_qparam=True), NotImplementedError, "`reverse_qparam`"),
        (lambda: Module([("", 3, 4, INT4, place)])(good[:1], good), RuntimeError, "`initialize_weights`"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(module.split_embedding_weights(False)[0][0], before)
    counting, _ = build(device, [INT8], [12])
    assert torch.equal(counting(good[1:] * 30, good), counting(good[:1], good)) and counting.bounds_check_warning == 0
    counting(good[1:] * -7, good)
    assert counting.bounds_check_warning == 1


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_script
def test_can_be_scripted(device):
    module, _ = build(device, [INT8, INT4], [16, 8], index_remapping=[remapping(), None])
    inputs = batch(device, 2)
    for source in (module, torch.fx.symbolic_trace(module)):
        assert torch.equal(reloaded(torch.jit.script(source))(*inputs), module(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_can_be_copied_traced_compiled_and_exported(device):
    module, _ = build(device, [INT8, INT4], [16, 8], index_remapping=[remapping(), None])
    inputs = batch(device, 2)
    for twin in (
        copy.deepcopy(module),
        torch.fx.symbolic_trace(module),
        torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
        torch.export.export(module, inputs).module(),
    ):
        assert torch.equal(twin(*inputs), module(*inputs))
    for pooling in (PoolingMode.SUM, PoolingMode.NONE):
        codes, _ = build(device, [INT8] * 2, [8, 8], pooling_mode=pooling, output_dtype=INT8)
        arguments = (codes._plan, codes._storage(), *inputs, codes.bounds_check_warning)
        torch.library.opcheck(
            torch.ops.fbgemm_rs.tbe_inference_counting, arguments, test_utils=("test_schema", "test_faketensor")
        )


def test_moves_from_the_meta_device_and_between_devices(device):
    module = Module([("", ROWS, 16, kind, EmbeddingLocation.HOST) for kind in scenario.TYPES], device="meta")
    module.initialize_weights()
    assert module(*batch("cpu", 6)).shape == (7, 96)
    module.move_to_device_with_cache(torch.device("cpu"), 1.0)
    module.fill_random_weights()
    module.set_index_remappings([remapping()] * 6, use_array_for_index_remapping=False)
    assert all(0.1 < table.std() and table.abs().max() < 2 for table in values_of(module))
    expected = module(*batch("cpu", 6))
    module.move_to_device_with_cache(torch.device(device), 1.0)
    assert_close(module(*batch(device, 6)).cpu(), expected)


def test_replays_in_a_graph(gpu):
    module, _ = build(gpu, [INT8, INT4], [16, 8], index_remapping=[remapping(), None], output_dtype=INT8)
    inputs, graph = batch(gpu, 2), torch.cuda.CUDAGraph()
    module(*inputs)
    with torch.cuda.graph(graph):
        output = module(*inputs)
    inputs[0].floor_divide_(2)
    graph.replay()
    assert torch.equal(output, module(*inputs))


def test_the_converter_keeps_features_and_modes(device):
    specs = [(ROWS, dim, scenario.location(device), training.ComputeDevice[device.upper()]) for dim in (6, 5)]
    trained = training.SplitTableBatchedEmbeddingBagsCodegen(specs, [1, 0, 1], pooling_mode=PoolingMode.MEAN)
    trained.init_embedding_weights_uniform(-1, 1)
    with pytest.warns(UserWarning, match="5 values of int4"):
        model = SplitEmbInferenceConverter(INT4, None).convert_model(
            torch.nn.Sequential(trained, torch.nn.Sequential(trained))
        )
    assert model[0] is model[1][0] and [spec[3] for spec in model[0].embedding_specs] == [INT4, SparseType.FP16]
    assert_close(model[0](*batch(device, 3)).float(), trained(*batch(device, 3)).detach(), rtol=0, atol=1 / 15 + 2e-3)


def test_fake_quantizing_makes_a_table_and_its_values_agree(device):
    module, _ = build(device, scenario.TYPES, [8] * 6)
    values = [torch.randn(ROWS, 8, device=device).half().float() for _ in range(6)]
    for pair, own, kind in zip(module.split_embedding_weights(), values, scenario.TYPES, strict=True):
        fake_quantize_embs(*pair, own, kind, device == "cpu")
    assert_close(values_of(module), values, rtol=0, atol=0)
