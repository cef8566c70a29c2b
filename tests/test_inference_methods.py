"""The inference module's methods for moving, counting and TorchScript, and the loose arguments that FBGEMM takes."""

import inference_scenario as scenario
import pytest
import torch
from conftest import needs_script
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode, RecordCacheMetrics
from fbgemm_gpu.tbe.cache.kv_embedding_ops_inference import KVEmbeddingInference
from inference_scenario import ROWS, Module, batch, build, remapping
from test_inference import reloaded
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FP16, BF16, INT8, INT4 = SparseType.FP16, SparseType.BF16, SparseType.INT8, SparseType.INT4
DEVICE, MANAGED, CACHED, HOST = (EmbeddingLocation[name] for name in ("DEVICE", "MANAGED", "MANAGED_CACHING", "HOST"))


def torch_device(name):
    return "cpu" if name == "emulator" else name


def placed(device, locations, types=(INT8, INT4, FP16), dims=(16, 40, 12), **options):
    specs = [("", ROWS, *own) for own in zip(dims, types, locations, strict=True)]
    module = Module(specs, device=torch_device(device), **{"row_alignment": 16, **options})
    torch.manual_seed(0)
    module.fill_random_weights()
    return module


def test_loose_arguments_agree_with_the_peer(on_peer):
    assert_close(scenario.loose(), on_peer("loose", script="inference_scenario.py"), rtol=1e-6, atol=1e-6)


def test_weights_that_are_no_bytes_or_do_not_broadcast_change_nothing():
    module, _ = build("cpu", [INT8] * 2, [8, 8])
    before = scenario.stored(module)
    zeros = torch.zeros(8), torch.zeros(4)
    for bad, message in [
        ((torch.full([8], 0.5), zeros[1]), "values of table 1 must be bytes"),
        ((torch.full([8], 256), zeros[1]), "values of table 1 must be bytes"),
        ((zeros[0], torch.zeros(2, 4)), r"biases of table 1 must be of shape \(30, 4\), but are of shape \(2, 4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.assign_embedding_weights([zeros, bad])
    assert_close(scenario.stored(module), before)


def test_int4_output_is_the_stored_rows(any_device, strict):
    location = HOST if any_device == "cpu" else DEVICE
    options = {"pooling_mode": PoolingMode.NONE, "output_dtype": INT4}
    module = placed(any_device, [location] * 2, [INT4] * 2, [10, 10], **options)
    indices, offsets = (torch.tensor(own, device=torch_device(any_device)) for own in ([7, -1, 2, 99], [0, 2, 4]))
    output = module(indices, offsets)
    first, second = (rows[:, :9] for rows, _ in module.split_embedding_weights(False))
    assert (output.dtype, output.shape) == (torch.quint4x2, (4, 18))
    assert torch.equal(scenario.bytes_of(output), torch.cat([first[7], first[0] * 0, second[2], second[0]]))
    assert module(indices[:0], offsets * 0).shape == (0, 18)
    with pytest.raises(ValueError, match="`output_dtype` is INT4, which needs INT4 tables"):
        placed(any_device, [location], [INT8], [8], **options)


@needs_script
@pytest.mark.parametrize("kind", [INT4, BF16], ids=["portable", "private"])
def test_exported_methods_do_what_eager_ones_do(device, kind):
    names, metrics = [["a", "b"], ["c"]], RecordCacheMetrics(True, True)
    options = {"feature_table_map": [0, 1, 0], "feature_names_per_table": names, "record_cache_metrics": metrics}
    module, _ = build(device, [INT8, kind], [12, 8], **options)

    def use(own):
        inputs = batch(device, 3)
        own.prefetch(*inputs[:2])
        own.recompute_module_buffers()
        own.initialize_weights()
        own.embedding_inplace_update([0], [[4, 1, 4]], [torch.arange(48).view(3, 16).byte()])
        with pytest.raises(Exception, match="`update_row_indices` must be from 0 to 29"):
            own.embedding_inplace_update([0, 0], [[2], [30]], [torch.ones(1, 16).byte()] * 2)
        own.split_embedding_weights()[0][0][3] = 7
        found = [own(*inputs), scenario.stored(own), own.get_feature_num_per_table(), own.get_table_wise_cache_miss()]
        own.set_index_remappings_array([remapping(), remapping()[:40]])
        return found, own(*batch(device, 3, 40))

    assert_close(use(reloaded(torch.jit.script(module))), use(module), rtol=0, atol=0)


@needs_script
def test_a_script_from_the_meta_device_is_laid_out_and_filled(device):
    source, _ = build(device, [INT8, INT4], [12, 8])
    specs = [(*spec[:4], DEVICE) for spec in source.embedding_specs]
    script = reloaded(torch.jit.script(Module(specs, device="meta")))
    script.reset_weights_placements_and_offsets(source.current_device, int(scenario.location(device)))
    script.recompute_module_buffers()
    script.initialize_weights()
    for (to, _), (rows, _) in zip(*(own.split_embedding_weights(False) for own in (script, source)), strict=True):
        to.copy_(rows)
    assert torch.equal(script(*batch(device, 2)), source(*batch(device, 2)))


@needs_script
def test_a_script_repairs_and_counts_as_the_module_does(device):
    module, _ = build(device, [INT8], [12])
    script = reloaded(torch.jit.script(module))
    indices, offsets = torch.tensor([1, 77, -5], device=device), torch.tensor([0, 2, 1, 3], device=device).int()
    assert torch.equal(script(indices, offsets), module(indices, offsets))
    assert script.bounds_check_warning == module.bounds_check_warning == 3
    assert (indices.tolist(), offsets.tolist()) == ([1, 77, -5], [0, 2, 1, 3])


@needs_script
def test_tables_that_could_grow_can_be_scripted_until_they_do():
    module, _ = build("cpu", [INT8], [12])
    growing = KVEmbeddingInference(module.embedding_specs, weight_lists=module.split_embedding_weights())
    assert torch.equal(torch.jit.script(growing)(*batch("cpu", 1)), module(*batch("cpu", 1)))


@needs_script
def test_tables_behind_a_cache_can_be_scripted(any_gpu, strict):
    module = placed(any_gpu, [CACHED, DEVICE, MANAGED], cache_sets=1)
    inputs = batch(torch_device(any_gpu), 3)
    assert_close(reloaded(torch.jit.script(module))(*inputs), module(*inputs))


def test_only_a_compiled_graph_keeps_our_own_operator():
    module, _ = build("cpu", [INT8], [12])
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes if "fbgemm" in str(node.target))
        return graph

    torch.compile(module, backend=backend, fullgraph=True)(*batch("cpu", 1))
    assert targets == ["fbgemm_rs.tbe_inference"]
    for program in (torch.export.export(module, batch("cpu", 1), strict=True), torch.fx.symbolic_trace(module)):
        assert "fbgemm_rs" not in str(program.graph) and "int_nbit_split" in str(program.graph)


def test_the_miss_counters_and_the_statistics_are_reset_apart(any_gpu, capsys):
    module = placed(any_gpu, [CACHED] * 3, cache_sets=1, record_cache_metrics=RecordCacheMetrics(True, True))
    inputs = [torch.tensor(own, device=torch_device(any_gpu)) for own in ([1, 1, 2, 1, 5], [0, 3, 4, 5])]
    module(*inputs), module(*inputs)
    assert module.get_cache_miss_counter().tolist() == [1, 4, 8, 10]
    module.reset_uvm_cache_stats()
    assert module.get_cache_miss_counter().tolist() == [1, 4, 8, 10] and not module.get_uvm_cache_stats().any()
    assert module.get_table_wise_cache_miss().tolist() == [2, 1, 1]
    module(*inputs)
    module.reset_cache_miss_counter()
    assert module.get_uvm_cache_stats()[:3].tolist() == [1, 5, 4]
    module(*inputs)
    module.print_cache_miss_counter()
    assert '"unique_misses": 0, "unique_indices": 4, "requested_indices": 5' in capsys.readouterr().out


def test_linear_indices_prefetch_and_a_new_load_factor_resizes(any_gpu, strict):
    module = placed(any_gpu, [CACHED, DEVICE, CACHED], feature_table_map=[2, 1, 0], cache_load_factor=0.1)
    device = torch_device(any_gpu)
    module.prefetch_32way(torch.tensor([3, ROWS + 9, 2 * ROWS, -1], device=device))
    assert module.get_cache_miss_counter()[1] == 2
    inputs = torch.tensor([9, 0, 3], device=device), torch.arange(4, device=device)
    before = module(*inputs)
    assert module.get_cache_miss_counter()[1] == 2 and len(module.lxu_cache_weights) == 32
    module.update_cache_load_factor(1.0)
    assert len(module.lxu_cache_weights) == 64 and torch.equal(module(*inputs), before)


def test_moving_takes_fbgemms_row_alignment_and_keeps_the_rows(any_gpu):
    module = placed(any_gpu, [DEVICE] * 3, row_alignment=1)
    inputs = batch(torch_device(any_gpu), 3)
    expected = module(*inputs)
    module.initialize_physical_weights_placements_and_offsets(cacheline_alignment=False)
    module.initialize_logical_weights_placements_and_offsets()
    assert module.weights_offsets.tolist() == [0, 20 * ROWS, 44 * ROWS]
    module.move_to_device_with_cache(module.current_device, 0.0)
    module.reset_embedding_spec_location(module.current_device, MANAGED)
    assert module.row_alignment == 16
    assert_close(module(*inputs), expected)
    module.reset_embedding_spec_location(module.current_device, DEVICE)
    assert not module.weight_initialized and module.weights_placements.tolist() == [0] * 3


def arguments_of(module, inputs):
    dims = [getattr(module, f"max_{kind}_D") for kind in ("int2", "int4", "int8", "float16", "float32")]
    lists = module.weights_placements, module.weights_offsets, module.weights_tys, module.D_offsets
    return module.weights_dev, module.weights_uvm, *lists, module.total_D, *dims, *inputs[:2], 0, inputs[2]


def test_the_cached_twin_fills_its_cache_and_reads_it(any_gpu, strict):
    device = torch_device(any_gpu)
    module = placed(any_gpu, [MANAGED] * 3)
    module.weights_placements.fill_(int(CACHED))
    inputs = batch(device, 3, rows=9)
    expected = module(*inputs)
    cache = {
        "lxu_cache_weights": torch.zeros(32, 32, dtype=torch.uint8),
        "cache_hash_size_cumsum": torch.arange(4) * ROWS,
        "cache_index_table_map": torch.arange(3).repeat_interleave(ROWS).int(),
        "lxu_cache_state": torch.full((1, 32), -1),
        "lxu_state": torch.zeros(1, 32, dtype=torch.int64),
    }
    options = {name: own.to(device) for name, own in cache.items()} | {"total_cache_hash_size": 3 * ROWS}
    twin = torch.ops.fbgemm.int_nbit_split_embedding_uvm_caching_codegen_lookup_function
    for _ in range(2):
        assert_close(twin(*arguments_of(module, inputs), **options), expected)
        module.weights_uvm.zero_()


def test_fbgemms_operator_replays_in_a_graph_with_a_new_description(gpu):
    module = placed(gpu, [DEVICE] * 2, [INT8] * 2, [16, 16])
    inputs, graph = batch(gpu, 2), torch.cuda.CUDAGraph()
    lookup = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function
    assert_close(lookup(*arguments_of(module, inputs)), module(*inputs))
    with torch.cuda.graph(graph):
        output = lookup(*arguments_of(module, inputs))
    module.weights_offsets.zero_()
    graph.replay()
    assert torch.equal(output, lookup(*arguments_of(module, inputs))) and not torch.equal(output, module(*inputs))


def test_the_helpers_move_a_batch_and_draw_bytes(device):
    moved = inference.inputs_to_device(*batch("cpu", 1), torch.zeros(1, device=device))
    assert_close(moved, batch(device, 1))
    table = torch.zeros(40, 24, dtype=torch.uint8, device=device)
    inference.random_quant_scaled_tensor(torch.Size([40, 20]), table.device, table[:, 4:])
    assert table[:, 4:].unique().numel() > 200 and not table[:, :4].any()
